"""Random walks and subgraph sampling on a stored graph, for the `sample` stage and the mini-batch loader."""

# ogbn-papers100M (Hu et al. 2020): 111M nodes and 1.6B edges. Allow some hundreds of GB of fast disk, and ask `outcrop plan` first.
# NOT RUN on the data set itself, only on a small folder in its layout. Its settings are not tuned.
# Unpack the data set's archive beside this file, or point `dataset` at the folder that holds raw/ and split/.
version: 1
store: ogbn-papers100M.store
resources:
  memory: 48GiB
stages:
  graph:  {use: ingest, dataset: papers100M-bin, undirected: true}
  parts:  {use: partition, input: graph}
  tiles:  {use: bcsr, input: parts}
  model:  {use: train, input: tiles, model: {name: gcn, layers: 3, hidden: 256, dropout: 0.5}, lr: 0.01, epochs: 100, eval_every: 10}
  scores: {use: predict, input: tiles, trained: model, nodes: test, logits: false, to: ogbn-papers100M.parquet}

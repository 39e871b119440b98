# ogbn-arxiv (Hu et al. 2020): 169k nodes and 1.2M edges.
# NOT RUN on the data set itself, only on a small folder in its layout. Its settings are not tuned.
# Unpack the data set's archive beside this file, or point `dataset` at the folder that holds raw/ and split/.
version: 1
store: ogbn-arxiv.store
resources:
  memory: 2GiB
stages:
  graph:  {use: ingest, dataset: arxiv, undirected: true}
  parts:  {use: partition, input: graph}
  tiles:  {use: bcsr, input: parts}
  model:  {use: train, input: tiles, model: {name: gcn, layers: 3, hidden: 256, dropout: 0.5, norm: batch}, lr: 0.01, epochs: 500}
  scores: {use: predict, input: tiles, trained: model, nodes: test, logits: false, to: ogbn-arxiv.parquet}

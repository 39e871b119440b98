# ogbn-products (Hu et al. 2020): 2.4M nodes and 62M edges.
# NOT RUN on the data set itself, only on a small folder in its layout. Its settings are not tuned.
# Unpack the data set's archive beside this file, or point `dataset` at the folder that holds raw/ and split/.
version: 1
store: ogbn-products.store
resources:
  memory: 4GiB
stages:
  graph:  {use: ingest, dataset: products, undirected: true}
  parts:  {use: partition, input: graph}
  tiles:  {use: bcsr, input: parts}
  model:  {use: train, input: tiles, model: {name: sage, layers: 3, hidden: 256, dropout: 0.5}, lr: 0.01, epochs: 300, eval_every: 5}
  scores: {use: predict, input: tiles, trained: model, nodes: test, logits: false, to: ogbn-products.parquet}

# Trains a GCN on a generated graph with 16 MiB of buffers. The graph's edges, features and one epoch's activations
# are many times that, so they stream from disk.
version: 1
store: demo.store
resources:
  memory: 1GiB
  buffers: 16MiB
stages:
  graph:  {use: generate, kind: communities, nodes: 100000, edges: 1000000, features: 64, undirected: true}
  parts:  {use: partition, input: graph}
  tiles:  {use: bcsr, input: parts}
  model:  {use: train, input: tiles, model: {name: gcn, layers: 2, hidden: 128, dropout: 0.5}, epochs: 10, lr: 0.01}
  scores: {use: predict, input: tiles, trained: model, to: predictions.parquet}

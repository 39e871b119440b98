# Trains on a graph that is compressed ten times, and then predicts twice with the same weights: on the compressed graph,
# where a node takes its group's answer, and on the full one.
version: 1
store: compress.store
resources:
  memory: 1GiB
stages:
  graph:       {use: generate, nodes: 100000, edges: 1000000, features: 64, undirected: true}
  small:       {use: compress, input: graph, ratio: 10}
  small parts: {use: partition, input: small}
  small tiles: {use: bcsr, input: small parts}
  model:       {use: train, input: small tiles, model: {name: gcn, hidden: 128, dropout: 0.5}, epochs: 30, lr: 0.01}
  by group:    {use: predict, input: small tiles, trained: model, to: by-group.parquet}

  parts:       {use: partition, input: graph}
  tiles:       {use: bcsr, input: parts}
  by node:     {use: predict, input: tiles, trained: model, to: by-node.parquet}

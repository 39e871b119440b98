# Trains for most epochs on a graph that is compressed ten times, and goes on from those weights for a few exact ones.
version: 1
store: compress.store
resources:
  memory: 1GiB
stages:
  graph:       {use: generate, nodes: 100000, edges: 1000000, features: 64, undirected: true}
  small:       {use: compress, input: graph, ratio: 10}
  small parts: {use: partition, input: small}
  small tiles: {use: bcsr, input: small parts}
  model:       {use: train, input: small tiles, model: &gcn {name: gcn, hidden: 128, dropout: 0.5}, epochs: 30, lr: 0.01}

  parts:       {use: partition, input: graph}
  tiles:       {use: bcsr, input: parts}
  exact:       {use: train, input: tiles, model: *gcn, init: {stage: model}, epochs: 3, lr: 0.003}
  scores:      {use: predict, input: tiles, trained: exact, to: predictions.parquet}

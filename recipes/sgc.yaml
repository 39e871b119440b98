# SGC: propagate the features two hops once, then train a linear model that needs no edges.
version: 1
stages:
  graph:        {use: generate, nodes: 20000, edges: 200000, undirected: true}
  parts:        {use: partition, input: graph}
  tiles:        {use: bcsr, input: parts}
  smooth:       {use: multiply, factors: [tiles, tiles, tiles.features], normalize: gcn}
  smooth_parts: {use: partition, input: smooth}
  smooth_tiles: {use: bcsr, input: smooth_parts}
  model:        {use: train, input: smooth_tiles, model: {name: mlp, layers: 1}, epochs: 50, lr: 0.1}

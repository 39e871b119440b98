# The store beside this was written from it. Never write it again: every later version must open and reuse it as it is.
version: 1
store: store
resources: {device: cpu}
stages:
  graph:  {use: ingest, edges: {path: edges.csv, weight: w}, nodes: nodes.csv, features: features.npy}
  parts:  {use: partition, input: graph, parts: 3}
  tiles:  {use: bcsr, input: parts, bands: 2}
  model:  {use: train, input: tiles, model: {name: gcn, hidden: 8}, epochs: 3, lr: 0.01}
  scores: {use: predict, input: tiles, trained: model, to: scores.csv}
  walks:  {use: sample, input: tiles, algorithm: walk, length: 4, weighted: true, to: walks.csv}
  near:   {use: sample, input: tiles, algorithm: neighbor, fanout: [2], to: near.csv}
  trees:  {use: bfs, input: tiles, roots: 2, to: trees.csv}
  square: {use: multiply, factors: [tiles, tiles], top_k: 2, to: square.csv}
  small:  {use: compress, input: graph, ratio: 1, merge: 0.5}
  words:  {use: ingest, edges: edges.csv, nodes: nodes.csv, features: sparse.npz}
  drawn:  {use: generate, nodes: 20, edges: 40, features: 2}

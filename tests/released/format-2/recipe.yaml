# The store beside this was written from it. Never write it again: every later version must open and reuse it as it is.
version: 1
store: store
resources: {device: cpu}
stages:
  graph:
    use: ingest
    node_types:
      user: {}
      movie: {nodes: {path: movies.csv, features: year}}
    edge_types:
      rates: {src_type: user, dst_type: movie, edges: {path: ratings.csv, weight: stars}}
      follows: {src_type: movie, dst_type: movie, edges: follows.csv}
    undirected: true
  triples: {use: ingest, edges: {path: follows.csv, relation: kind}, undirected: true}
  parts: {use: partition, input: graph, parts: 2}
  tiles: {use: bcsr, input: parts}
  model: {use: train, input: tiles, model: {name: sage, hidden: 4, embedding: 2}, epochs: 2}
  scores: {use: predict, input: tiles, trained: model}

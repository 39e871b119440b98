# node2vec walks on a generated graph. node2vec.py runs this, and trains a skip-gram model on them.
version: 1
store: node2vec.store
stages:
  graph: {use: generate, nodes: 10000, edges: 100000, undirected: true}
  parts: {use: partition, input: graph}
  tiles: {use: bcsr, input: parts}
  walks: {use: sample, input: tiles, algorithm: node2vec, p: 0.5, q: 2, length: 20, repeats: 5, to: walks.parquet}

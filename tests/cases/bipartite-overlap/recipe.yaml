version: 1
store: graph.store
stages:
  graph: {use: ingest, edges: ratings.csv}

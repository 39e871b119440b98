# Each user's top 10, from a table of ratings. To make one up: python -m outcrop.recipes.make_ratings .
version: 1
store: ratings.store
stages:
  graph:
    use: ingest
    node_types: {user: {}, movie: {}}
    edge_types:
      rated: {src_type: user, dst_type: movie, edges: {path: ratings.csv, src: user_id, dst: movie_id, time: date}}
    undirected: true
  held: {use: split_edges, input: graph, by: time, val: 0.1, test: 0.1}
  parts: {use: partition, input: held}
  tiles: {use: bcsr, input: parts}
  model:
    use: train
    input: tiles
    task: link
    model: {name: lightgcn, layers: 2, out: 32}
    loss: bpr
    metric: recall@10
    epochs: 60
    lr: 0.05
    eval_every: 10
  top: {use: recommend, input: tiles, trained: model, k: 10, to: top.parquet}

# Commit fd2771f wrote the store beside this, and misread some of these files. Never write it again.
version: 1
store: store
stages:
  plain:    {use: ingest, edges: edges.csv, nodes: {path: nodes.csv, label: plain}}
  weighted: {use: ingest, edges: weighted.txt}
  names:    {use: ingest, edges: names.csv}
  counted:  {use: ingest, edges: counted.txt}
  parts:    {use: partition, input: counted, parts: 2}
  floats:   {use: ingest, edges: floats.csv}
  built_on: {use: partition, input: floats, parts: 2}
  timed:    {use: ingest, edges: timed.txt}
  repeat:   {use: ingest, edges: {path: repeat.csv, header: true}}
  word:     {use: ingest, edges: edges.csv, nodes: {path: nodes.csv, label: word}}
  sign:     {use: ingest, edges: edges.csv, nodes: {path: nodes.csv, label: sign}}
  one_hot:  {use: ingest, edges: edges.csv, nodes: {path: nodes.csv, label: [a, b]}}
  ratings:  {use: ingest, edges: ratings.csv}
  leak:     {use: ingest, edges: edges.csv, nodes: {path: nodes.csv, label: plain}, split: {train: some.txt, val: some.txt}}

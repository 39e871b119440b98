"""Features from the columns of a node table: their names, and lists in one cell."""

import numpy as np
from graphs import run_stages
from ingesting import ingest, write_files

from outcrop.pipeline import open_store

EDGES = "src,dst\n0,1\n1,2\n"


def test_features_are_named_in_every_later_graph(tmp_path):
    nodes = {"id": [0, 1, 2], "feat": [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]], "age": [7, 8, 9]}
    write_files(tmp_path, {"edges.csv": EDGES, "nodes.parquet": nodes})
    graph = {"use": "ingest", "edges": "edges.csv", "nodes": {"path": "nodes.parquet", "features": ["age", "feat"]}}
    run_stages(tmp_path, {"graph": graph, "parts": {"use": "partition", "input": "graph"}})
    for name in ("graph", "parts"):
        assert open_store(tmp_path / "test.store")[name].feature_names == ["age", "feat[0]", "feat[1]"]


def test_features_without_names(tmp_path):
    assert ingest(tmp_path, {"edges.csv": EDGES, "features.npy": np.eye(3)})[0].feature_names is None
    files = {"edges.csv": EDGES, "nodes.csv": "0,0.5\n1,1.5\n2,2.5\n"}
    assert ingest(tmp_path, files, nodes={"path": "nodes.csv", "features": 1})[0].feature_names is None

"""Whole graphs on a real GPU."""

import pytest
from graphs import TINY, public_graph
from matching import check_matches_pyg

CUDA = {"device": "cuda"}


@pytest.mark.gpu
@pytest.mark.parametrize("resources", [{}, TINY, {"device_memory": "24MiB"}], ids=["ample", "4MiB", "tiny"])
@pytest.mark.parametrize("name", ["gcn", "sage"])
@pytest.mark.parametrize(("graph", "undirected"), [("cora", True), ("citeseer", True), ("amazon-photo", False)])
def test_public_graphs(tmp_path, graph, undirected, name, resources):
    check_matches_pyg(tmp_path, public_graph(graph, undirected), {"name": name, "layers": 3}, CUDA | resources, parts=4)

"""Whole graphs on a real GPU, from files to predictions. Generated ones of like shape serve where data is absent."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from graphs import DATA, ROOT, TINY, graph_like, public_graph, run_stages, whole_pipeline
from matching import check_matches_pyg
from typer.testing import CliRunner

from outcrop.pipeline.cli.commands import app

pytestmark = pytest.mark.gpu

CUDA = {"device": "cuda"}


def public_or_like(name, undirected, folder):
    return public_graph(name, undirected) if (DATA / name).exists() else graph_like(name, undirected, folder)


@pytest.mark.parametrize("resources", [{}, TINY, {"device_memory": "24MiB"}], ids=["ample", "4MiB", "tiny"])
@pytest.mark.parametrize("name", ["gcn", "sage"])
@pytest.mark.parametrize(("graph", "undirected"), [("cora", True), ("citeseer", True), ("amazon-photo", False)])
def test_public_graphs(tmp_path, graph, undirected, name, resources):
    files = public_or_like(graph, undirected, tmp_path)
    check_matches_pyg(tmp_path, files, {"name": name, "layers": 3}, CUDA | resources, parts=4)


def test_cora_reaches_pygs_accuracy(tmp_path):
    files, keys = public_or_like("cora", True, tmp_path), {"epochs": 100, "lr": 0.01, "weight_decay": 5e-4}
    reports = run_stages(tmp_path, whole_pipeline(files.ingest, {"name": "gcn", "dropout": 0.5}, **keys), CUDA)
    assert reports["model"]["metrics"]["device"] == reports["scores"]["metrics"]["device"] == "cuda:0"
    right = pq.read_table(tmp_path / "predictions.parquet")["prediction"].to_numpy() == files.data.y.numpy()
    assert right[files.data.test_mask].mean() > 0.806 - 2 * 0.009  # PyG's mean on Cora, less two deviations


def test_the_demo_recipe(tmp_path):
    """Its own `memory` has no room for CUDA's libraries. Its `buffers` still make the graph stream from disk."""
    command = ["run", str(shutil.copy(ROOT / "recipes/demo.yaml", tmp_path)), "--json"]
    result = CliRunner().invoke(app, [*command, "--set=resources.device=cuda", "--set=resources.memory=16GiB"])
    assert result.exit_code == 0, result.output
    stages = json.loads(result.stdout)["stages"]
    trained, table = stages["model"]["metrics"], pq.read_table(tmp_path / "predictions.parquet")
    assert trained["device"] == stages["scores"]["metrics"]["device"] == "cuda:0"
    assert trained["bytes_read"] > 0 and trained["test"] > 0.8
    assert len(table) == stages["graph"]["metrics"]["nodes"]
    assert table["prediction"].to_pylist() == np.argmax(table["logits"].to_pylist(), 1).tolist()

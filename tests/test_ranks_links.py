"""Several ranks learn from pairs of nodes, score them and rank them as one does."""

import numpy as np
import pandas as pd
import pytest
from alike import check_alike
from links import Held, link_graph, link_stages, write_pairs

from outcrop.stages.runtime.program import pairs, scans

pytestmark = pytest.mark.usefixtures("together")
GCN, NODES = {"name": "gcn", "hidden": 8, "out": 12, "dropout": 0.2}, 120


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    """By relations: a folder, and ingest's keys."""
    folders = {relations: tmp_path_factory.mktemp("links") for relations in (0, 3)}
    return {count: (each, link_graph(each, relations=count, undirected=True)) for count, each in folders.items()}


@pytest.fixture
def sliced(starved, monkeypatch):
    """Keep nothing, and give the pair op its narrowest slabs and several chunks."""
    monkeypatch.setattr(scans, "cut_pair_slabs", lambda rows, width, arena: pairs.cut_pair_slabs(rows, width, 0))
    monkeypatch.setattr(pairs, "MOST_CHUNK", 500)


def predicting(**keys):
    return {"out": {"use": "predict", "input": "tiles", "trained": "model", **keys}}


@pytest.mark.parametrize(
    ("relations", "trainers", "keys", "predict"),
    [
        (0, 2, {"negatives": 3}, {"pairs": "test", "probabilities": True}),
        (3, 2, {"decoder": "distmult", "loss": "softmax", "metric": "mrr"}, None),
        (0, 3, {"decoder": "mlp", "loss": "bpr", "metric": "ndcg@10"}, None),
        (3, 2, {"decoder": "mlp", "metric": "recall@10", "candidates": 20}, None),
    ],
    ids=["bce", "softmax", "bpr", "candidates"],
)
def test_drawn_negatives(graphs, sliced, relations, trainers, keys, predict):
    folder, ingest = graphs[relations]
    stages = link_stages(ingest, model=GCN, lr=0.5, **keys)
    check_alike(folder, stages | (predicting(**predict) if predict else {}), trainers)


def test_listed_negatives_in_memory(graphs):
    folder, ingest = graphs[0]
    table = write_pairs(folder / "fixed.parquet", Held.of(folder, link_stages(ingest)).negatives(NODES, 2)[:-7])
    check_alike(folder, link_stages(ingest, model=GCN, negatives=table, metric="hits@10") | predicting(pairs=table), 2)


def test_an_edge_task(tmp_path, sliced):
    ingest = link_graph(tmp_path, label=np.random.default_rng(0).choice(3, 500, p=[0.6, 0.3, 0.1]))
    check_alike(tmp_path, link_stages(ingest, model=GCN, level="edge", class_weight="balanced"), 3)


def test_lightgcn_between_two_types(tmp_path, sliced):
    rng = np.random.default_rng(0)
    rated = {"user": np.arange(900) % 150, "movie": rng.integers(90, size=900)}
    pd.DataFrame(rated).to_csv(tmp_path / "rated.csv", index=False)
    rates = {"src_type": "user", "dst_type": "movie", "edges": "rated.csv"}
    ingest = {"node_types": {"user": {}, "movie": {}}, "edge_types": {"rates": rates}, "undirected": True}
    keys = {"model": {"name": "lightgcn", "out": 8}, "loss": "bpr", "metric": "recall@10", "optimizer": "adam"}
    metrics = check_alike(tmp_path, link_stages(ingest, **keys) | predicting(embeddings=True, target="movie"), 3)
    assert metrics["baseline_test"] > 0

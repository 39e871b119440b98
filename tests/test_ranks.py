"""Several ranks train and predict as one does: the named models, users' own, and the tasks on nodes."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from alike import check_alike
from graphs import awkward_graph, run_stages, whole_pipeline, with_sparse_features
from hypothesis import given, settings
from hypothesis import strategies as st
from looping import hub_graph
from matching import check_matches_pyg
from typed_graphs import TARGET, ingest_keys, typed_graph

pytestmark = pytest.mark.usefixtures("together")
NODES = 300


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A graph, and a folder whose store the tests share."""
    return (folder := tmp_path_factory.mktemp("ranks")), awkward_graph(folder, NODES, 900)


def nodes(ingest, model, predict=None, parts=5, **train):
    """`predict` has that stage's keys. Without any, there is none."""
    stages = whole_pipeline(ingest, model, parts, 2, **{"epochs": 2, **train})
    scores = stages.pop("scores")
    return stages if predict is None else stages | {"scores": scores | predict}


NAMED = {
    "gcn": ({"name": "gcn", "layers": 3, "hidden": 40, "dropout": 0.5, "input_dropout": 0.2}, 3, {"embeddings": True}),
    "sage": ({"name": "sage", "hidden": 300, "norm": "batch", "dropout": 0.3}, 2, None),
    "max": ({"name": "sage", "aggr": "max", "hidden": 16}, 5, None),
    "gat": ({"name": "gat", "heads": 2, "hidden": 16, "dropout": 0.3}, 3, None),
    "gin": ({"name": "gin", "hidden": 17, "norm": "layer"}, 2, None),
    "mlp": ({"name": "mlp", "hidden": 16, "norm": "batch", "dropout": 0.3}, 2, None),
}


@pytest.mark.parametrize("name", NAMED)
def test_named_models_out_of_core(shared, starved, name):
    (folder, files), (model, trainers, predict) = shared, NAMED[name]
    assert check_alike(folder, nodes(files.ingest, model, predict), trainers)["bytes_written"]


def test_attention_in_memory(shared):
    assert not check_alike(shared[0], nodes(shared[1].ingest, NAMED["gat"][0]), 2)["bytes_written"]


def test_more_ranks_than_partitions_match_pyg(tmp_path):
    """Of the five, most have no training node, and some have no rows."""
    files = awkward_graph(tmp_path, nodes=70, edges=200, train=0.01)
    keys = {"name": "gcn", "layers": 3, "hidden": 8, "dropout": 0.5, "norm": "batch"}
    assert check_matches_pyg(tmp_path, files, keys, {"trainers": 5}, parts=2, lr=0.02)["trainers"] == 5


def test_bfloat16(shared, starved):
    model = {"name": "gcn", "hidden": 33, "dropout": 0.5}
    check_alike(shared[0], nodes(shared[1].ingest, model, precision="bfloat16"), 2, tolerance=5e-3)


def test_sparse_features_and_listed_nodes(shared, starved):
    folder, files = shared
    (folder / "some.csv").write_text("\n".join(files.ids[[250, 3, 77, 78]]))
    model, predict = {"name": "sage", "hidden": 16, "input_dropout": 0.2}, {"nodes": "some.csv", "probabilities": True}
    check_alike(folder, nodes(with_sparse_features(files, folder).ingest, model, predict), 3)


def test_merged_nodes_with_coded_features(shared, starved):
    stages = nodes(shared[1].ingest, {"name": "gcn", "hidden": 16}, {"nodes": "val"})
    stages["codes"] = {"use": "compress", "input": "graph", "ratio": 1, "merge": 0.5}
    stages["parts"]["input"] = "codes"
    check_alike(shared[0], stages, 3)


@pytest.mark.parametrize(
    ("task", "keys"),
    [
        ("binary", {"class_weight": "balanced"}),
        ("multilabel", {"metric": "average_precision"}),
        ("regression", {"loss": "user_losses:huber", "clip_grad_norm": 0.01}),
        ("multiclass", {"metric": "f1_macro", "epochs": 30, "patience": 2}),
    ],
)
def test_tasks_on_nodes(shared, starved, task, keys):
    (folder, files), rng = shared, np.random.default_rng(0)
    labels = {
        "binary": rng.random(NODES) < 0.3,
        "multilabel": rng.random((NODES, 19)) < 0.3,
        "regression": rng.random((NODES, 2)),
    }
    ingest = files.ingest
    if task in labels:
        np.save(folder / f"{task}.npy", labels[task] + 0)
        ingest = ingest | {"labels": f"{task}.npy", "nodes": {"path": ingest["nodes"], "label": None}}
    metrics = check_alike(folder, nodes(ingest, {"name": "gcn", "hidden": 8}, task=task, **keys), 2)
    assert len(metrics["loss"]) < 30


@pytest.fixture(scope="module")
def rich(tmp_path_factory):
    """A folder, and the keys that ingest a graph with every kind of data on its edges."""
    folder, data = tmp_path_factory.mktemp("rich"), hub_graph()
    for name, array in data.to_dict().items():
        np.save(folder / f"{name}.npy", array)
    edges = dict(zip(("src", "dst", "w"), (*data.edge_index.numpy(), data.edge_weight.numpy()), strict=True))
    pq.write_table(pa.table(edges), folder / "edges.parquet")
    arrays = {"features": "x", "labels": "y", "edge_features": "edge_attr", "edge_type": "edge_type"}
    return folder, {key: f"{name}.npy" for key, name in arrays.items()} | {
        "edges": {"path": "edges.parquet", "weight": "w"},
        "split": {each: f"{each}_mask.npy" for each in ("train", "val", "test")},
    }


@pytest.mark.parametrize(
    ("path", "args", "trainers"),
    [
        ("user_models:Net", {"features": 10, "classes": 4, "layers": ["transformer", "gatv2", "reversed"]}, 2),
        ("rank_models:Whole", {}, 3),
    ],
    ids=["layers", "whole"],
)
def test_users_models(rich, starved, path, args, trainers):
    check_alike(rich[0], nodes(rich[1], {"class": path, "args": args}, parts=3, eval_every=0), trainers)


def test_all_start_from_the_weights_of_rank_0(rich, starved):
    model = {"class": "rank_models:Unseeded", "args": {"features": 10, "classes": 4}}
    stages = nodes(rich[1], model, parts=3, epochs=1, lr=1e-9)
    stages["again"] = stages["model"] | {"init": {"stage": "model"}}
    several = run_stages(rich[0], stages, {"trainers": 3}, stages=["model"])["model"]["metrics"]
    assert several["loss"] == pytest.approx(run_stages(rich[0], stages)["again"]["metrics"]["loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("model", "trainers"),
    [
        ({"name": "sage", "hidden": 16, "embedding": 10, "norm": "batch"}, 3),
        ({"name": "rgcn", "hidden": 8, "bases": 2, "embedding": 10}, 2),
    ],
    ids=["sage", "rgcn"],
)
def test_node_types(tmp_path, starved, model, trainers):
    edges = {("author", "writes", TARGET): 300, (TARGET, "in", "venue"): 90, ("venue", "hosts", "author"): 70}
    data = typed_graph((0, 10, 10), {"author": 130, TARGET: 150, "venue": 3}, edges)
    predict = {} if model["name"] == "sage" else None
    check_alike(tmp_path, nodes(ingest_keys(tmp_path, data), model, predict), trainers)


@settings(max_examples=2)
@given(seed=st.integers(0, 1 << 30))
def test_any_small_graph_and_model(tmp_path_factory, starved, seed):
    def draw(*choices):
        return choices[rng.integers(len(choices))]

    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("case")
    sizes = {"nodes": draw(20, 65, 300), "edges": draw(0, 40, 900), "features": draw(1, 17, 50)}
    files = awkward_graph(folder, **sizes, seed=seed, train=draw(0.01, 0.5), duplicates=draw("merge", "keep"))
    model = draw({"name": "gcn"}, {"name": "sage"}, {"name": "sage", "aggr": "max"}, {"name": "gat"}) | {
        "layers": draw(1, 2, 3),
        "hidden": draw(3, 17, 50),
        "dropout": draw(0, 0.5),
        "norm": draw(None, None, "batch"),
    }
    starved[1]["arena"] = draw(0, 64 << 10, 1 << 20)
    stages = nodes(files.ingest | {"undirected": draw(False, True)}, model, draw(None, {}), draw(1, 3, 90))
    check_alike(folder, stages, draw(2, 3, 5), {"threads": draw(1, 6)})

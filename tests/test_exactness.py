"""Training and prediction against in-memory PyG."""

import numpy as np
import pytest
from graphs import (
    TINY,
    awkward_graph,
    public_graph,
    pyg_model,
    run_stages,
    whole_pipeline,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from matching import OPTIMIZERS, check_matches_pyg
from torch_geometric.utils import to_torch_csr_tensor


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """Preprocessing is shared between the cases of one graph and budget."""
    return tmp_path_factory.mktemp("stores")


def with_sparse_adjacency(conv, arguments):
    """PyG then averages by a sparse product, and does not copy thousands of features for each edge."""
    x, edge_index = arguments
    return x, to_torch_csr_tensor(edge_index.flip(0), size=len(x)).to(x.dtype)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("resources", [TINY | {"buffers": "3MiB"}, {}], ids=["3MiB", "default"])
@pytest.mark.parametrize("name", ["gcn", "sage"])
@pytest.mark.parametrize(("graph", "undirected"), [("cora", True), ("citeseer", True), ("amazon-photo", False)])
def test_public_graphs(tmp_path, stores, graph, undirected, name, resources):
    files, store = public_graph(graph, undirected), stores / f"{graph}{len(resources)}"
    model = pyg_model(keys := {"name": name, "layers": 3}, files.data)
    if name == "sage":
        model.convs[0].register_forward_pre_hook(with_sparse_adjacency)
    metrics = check_matches_pyg(tmp_path, files, keys, resources, parts=4, store=store, model=model)
    assert (metrics["bytes_read"] > 0) == bool(resources)


@pytest.mark.parametrize("resources", [TINY, {}], ids=["4MiB", "default"])
@pytest.mark.parametrize("name", ["gcn", "sage"])
def test_weighted_graph_with_loops_isolated_nodes_and_a_hub(tmp_path, name, resources):
    files = awkward_graph(tmp_path, nodes=12_000, edges=40_000, features=40)
    metrics = check_matches_pyg(tmp_path, files, {"name": name, "layers": 3, "hidden": 96}, resources, parts=7, bands=3)
    assert (metrics["bytes_written"] > 0) == (metrics["bytes_read"] > 0) == bool(resources)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("decay", [{}, {"weight_decay": 0.05}])
def test_optimisers_are_torchs(tmp_path, small, optimizer, decay):
    check_matches_pyg(tmp_path, small, {"name": "gcn"}, {}, optimizer=optimizer, lr=0.01, **decay)


def test_more_nodes_than_a_narrow_column_holds(tmp_path):
    files = awkward_graph(tmp_path, nodes=70_000, edges=100_000, features=3)
    check_matches_pyg(tmp_path, files, {"name": "gcn", "hidden": 8}, {})


def test_every_way_through_a_spilled_source(tmp_path, small, starved):
    seen, settings = starved
    for settings["arena"] in (0, 96 << 10, 4 << 20):
        for keys in ({"name": "gcn", "dropout": 0.5}, {"name": "sage", "input_dropout": 0.2, "hidden": 300}):
            check_matches_pyg(tmp_path, small, {"layers": 3, **keys}, {}, parts=5, bands=2)
    # (packed, several slabs, several bands)
    assert seen >= {
        (True, True, True),
        (True, True, False),
        (True, False, False),
        (False, False, True),
        (False, False, False),
    }


@settings(max_examples=30)
@given(data=st.data())
def test_any_small_graph_and_model(tmp_path_factory, starved, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    folder = tmp_path_factory.mktemp("case")
    files = awkward_graph(
        folder,
        nodes=draw(7, 65, 300),
        edges=draw(0, 40, 900),
        features=draw(1, 17, 50),
        classes=draw(2, 7),
        seed=draw(1, 2, 3),
        train=draw(0.01, 0.5),
        duplicates=draw("merge", "keep"),
        dtype=draw("f2", "f4", "f8"),
    )
    keys = draw({"name": "gcn"}, {"name": "sage"}, {"name": "sage", "aggr": "sum"}) | {
        "layers": draw(1, 2, 3, 4),
        "hidden": draw(3, 17, 50),
        "dropout": draw(0, 0.5),
        "input_dropout": draw(0, 0, 0.6),
    }
    if keys.get("aggr"):  # sums over a hub grow too fast for an absolute tolerance
        keys["layers"] = 1
    starved[1]["arena"] = draw(0, 64 << 10, 1 << 20)
    check_matches_pyg(folder, files, keys, {"threads": draw(1, 3)}, parts=draw(1, 3, 90), bands=draw(1, 2, 9), lr=0.02)


@pytest.mark.parametrize("name", ["gcn", "sage"])
def test_dropout_does_not_depend_on_budget_threads_or_parts(tmp_path, name):
    files = awkward_graph(tmp_path, nodes=6000, edges=30_000, features=30)
    keys, runs = {"name": name, "layers": 3, "hidden": 128, "dropout": 0.5, "input_dropout": 0.1}, []
    for resources, parts in [({}, 1), (TINY, 1), ({**TINY, "threads": 1}, 9), ({"buffers": "24MiB", "threads": 3}, 64)]:
        stages = whole_pipeline(files.ingest, keys, parts, epochs=5, lr=0.01, eval_every=0)
        runs.append(
            run_stages(tmp_path, stages, resources, stages=["model"], force=["model"])["model"]["metrics"]["loss"]
        )
    np.testing.assert_allclose(runs[1:], [runs[0]] * 3, rtol=0, atol=1e-4)

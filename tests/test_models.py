"""GAT, GIN, the maximum, residuals and norms against in-memory PyG."""

from unittest.mock import Mock

import numpy as np
import pytest
from graphs import TINY, awkward_graph, public_graph
from hypothesis import given, settings
from hypothesis import strategies as st
from matching import check_matches_pyg

from outcrop.stages.kernels.cpu import sparse_activations

MODELS = {
    "gat": {"name": "gat", "heads": 4, "dropout": 0.3},
    "gin": {"name": "gin", "norm": "batch"},
    "max": {"name": "sage", "aggr": "max", "norm": "layer"},
    "residual": {"name": "gcn", "residual": True, "norm": "batch", "dropout": 0.3},
}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    return tmp_path_factory.mktemp("stores")


@pytest.mark.parametrize("resources", [TINY, {}], ids=["4MiB", "default"])
@pytest.mark.parametrize("name", MODELS)
def test_on_an_undirected_public_graph(tmp_path, stores, name, resources):
    keys, files = {"layers": 3, "hidden": 32, **MODELS[name]}, public_graph("cora", True)
    if resources:  # sparse features would fit, and nothing would stream
        np.save(dense := tmp_path / "dense.npy", files.data.x.numpy())
        files.ingest["features"] = dense
    metrics = check_matches_pyg(tmp_path, files, keys, resources, parts=4, store=stores / "cora", lr=0.02)
    assert (metrics["bytes_read"] > 0) == bool(resources)


@pytest.mark.parametrize("resources", [TINY, {}], ids=["4MiB", "default"])
@pytest.mark.parametrize("name", MODELS)
def test_on_a_directed_graph_whose_hub_has_more_rows_than_the_cache(tmp_path, name, resources):
    files = awkward_graph(tmp_path, nodes=7000, edges=16_000, features=24)
    keys = {"layers": 3, "hidden": 96, **MODELS[name]}
    metrics = check_matches_pyg(tmp_path, files, keys, resources, parts=7, bands=3, lr=0.02)
    assert (metrics["bytes_read"] > 0) == bool(resources)
    if name in ("gat", "max"):
        assert metrics["cache_hits"] > 0
        assert (metrics["cache_misses"] > 0) == bool(resources)


@settings(max_examples=24)
@given(data=st.data())
def test_any_options_on_any_small_graph(tmp_path_factory, starved, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    folder = tmp_path_factory.mktemp("case")
    shape = {"nodes": draw(300, 30, 65), "edges": draw(900, 0, 40), "features": draw(17, 2, 50), "seed": draw(1, 2)}
    files = awkward_graph(
        folder, **shape, train=draw(0.5, 0.01), duplicates=draw("merge", "keep"), dtype=draw("f4", "f2")
    )
    keys = draw(
        {"name": "gat"},
        {"name": "gat", "heads": 3},
        {"name": "gin"},
        {"name": "sage", "aggr": "max"},
        {"name": "sage"},
        {"name": "gcn"},
    )
    keys |= {"layers": draw(3, 1, 2, 4), "hidden": draw(18, 6, 51), "residual": draw(True, False)}
    keys |= {"dropout": draw(0.5, 0), "input_dropout": draw(0, 0, 0.3), "norm": draw(None, "batch", "layer")}
    if keys["name"] == "gin" and not keys["norm"]:  # sums over a hub grow too fast for an absolute tolerance
        keys["layers"] = 1
    starved[1]["arena"] = draw(0, 64 << 10, 1 << 20)
    check_matches_pyg(folder, files, keys, {"threads": draw(1, 3)}, parts=draw(3, 1, 90), bands=draw(1, 2), lr=0.01)


@pytest.mark.parametrize("name", ["gcn", "sage", "gat", "gin", "mlp"])
def test_the_way_back_that_skips_zeros(tmp_path, monkeypatch, name):
    kernels = {each: Mock(wraps=getattr(sparse_activations, each)) for each in ("linear_back", "weight_gradient")}
    for each, kernel in kernels.items():
        monkeypatch.setattr(sparse_activations, each, kernel)
    monkeypatch.setattr("outcrop.stages.kernels.cpu.device.LEAST_SPARSE_COLUMNS", 64)
    keys = {"name": name, "layers": 4, "hidden": 136, "dropout": 0.6, "residual": name == "sage"}
    keys |= {"norm": "layer"} if name == "gin" else {}  # whose sums over a hub would otherwise diverge
    lr = 0.05 if name == "mlp" else 0.002  # its gradients are so small that float32 weights would round them away
    check_matches_pyg(tmp_path, awkward_graph(tmp_path, 1200, features=64, train=0.7), keys, {}, lr=lr)
    assert kernels["linear_back"].called and (kernels["weight_gradient"].called or name in ("gat", "gin"))

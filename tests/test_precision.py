"""`precision: bfloat16` stays close to float32, and moves half as much."""

from pathlib import Path

import numpy as np
import pytest
import zarr
from graphs import TINY, awkward_graph, flat, run_stages, weights_of, whole_pipeline, with_sparse_features

NET = {"class": "user_models:Net", "args": {"features": 12, "classes": 5, "layers": ["squashed", "transformer", "gcn"]}}
MODELS = [
    {"name": "gcn", "layers": 3, "hidden": 33, "dropout": 0.5, "input_dropout": 0.1},
    {"name": "sage", "hidden": 48, "norm": "batch"},
    {"name": "sage", "layers": 3, "aggr": "max", "hidden": 16},
    {"name": "gat", "heads": 2, "hidden": 16, "dropout": 0.3},
    {"name": "gin", "norm": "layer", "hidden": 17},
    NET,
]


def both(folder, stages, resources):
    """Check that the two precisions differ by rounding and no more, and return their metrics."""
    train = stages.pop("model") | {"optimizer": "sgd", "lr": 0.05, "eval_every": 0}
    runs = {"start": train | {"epochs": 0}, "whole": train, "model": train | {"precision": "bfloat16"}}
    reports = run_stages(folder, stages | runs, resources)
    start, whole, half = (flat(weights_of(reports[name]), lambda key: "running" not in key) for name in runs)
    assert 0 < (half - whole).norm() < 0.04 * (whole - start).norm()
    metrics = reports["whole"]["metrics"], reports["model"]["metrics"]
    np.testing.assert_allclose(metrics[0]["loss"], metrics[1]["loss"], rtol=3e-3)
    assert zarr.open_array(Path(reports["scores"]["path"]) / "logits").dtype == np.float32
    return metrics


@pytest.mark.parametrize("spilled", [False, True])
@pytest.mark.parametrize("model", MODELS, ids=lambda keys: "-".join(map(str, list(keys.values())[:3]))[:20])
def test_every_kind_of_model(tmp_path, small, request, model, spilled):
    if spilled:
        request.getfixturevalue("starved")
    assert bool(both(tmp_path, whole_pipeline(small.ingest, model, parts=3), {})[1]["bytes_written"]) == spilled


@pytest.mark.parametrize("resources", [{}, {"buffers": "2MiB"}], ids=["held", "spilled"])
def test_on_a_gpu(tmp_path, gpu, resources):
    stages = whole_pipeline(awkward_graph(tmp_path, 1500).ingest, MODELS[0] | {"hidden": 129}, epochs=1)
    assert both(tmp_path, stages, {"device": "cuda", **resources})[1]["device"].startswith("cuda")


def test_codes_targets_and_sparse_features_are_not_rounded(tmp_path, small):
    stages = whole_pipeline(small.ingest) | {"codes": {"use": "compress", "input": "graph", "ratio": 1, "merge": 1}}
    stages["parts"]["input"] = "codes"
    both(tmp_path, stages, {})
    both(tmp_path, whole_pipeline(with_sparse_features(small, tmp_path).ingest, task="regression"), {})


def test_it_halves_the_spills_apart_from_masks(tmp_path):
    """A packed row of 128 columns has 20 bytes of offset and mask, and then 32 values."""
    model = {"name": "gcn", "layers": 3, "hidden": 128, "dropout": 0.5}
    whole, half = both(tmp_path, whole_pipeline(awkward_graph(tmp_path, 15_000, 60_000).ingest, model, epochs=1), TINY)
    assert 0 < half["bytes_written"] <= (20 + 64) / (20 + 128) * whole["bytes_written"]

"""What it means for several ranks to give one rank's results."""

import math
from pathlib import Path

import numpy as np
import torch
import zarr
from graphs import arrays_of, flat, run_stages, weights_of
from matching import is_statistic

from outcrop.pipeline.memory.resources import Resources

SCORES = "val", "test", "baseline_val", "baseline_test"


def state_of(report):
    """Return a `train` result's weights, and its embeddings beside them."""
    folders = [each.parent for each in Path(report["path"]).glob("embedding/**/zarr.json")]
    opened = {each.name: zarr.open(each, mode="r") for each in folders}
    rows = {f"rows of {name}": each[...] for name, each in opened.items() if isinstance(each, zarr.Array)}
    return weights_of(report) | {name: torch.from_numpy(each) for name, each in rows.items()}


def outcome(report):
    return report["metrics"], state_of(report)


def check_outcome(found, expected, start, tolerance=5e-4):
    (ours, weights), (theirs, wanted) = found, expected
    np.testing.assert_allclose(ours["loss"], theirs["loss"], rtol=1e-5, atol=tolerance / 5)
    assert weights.keys() == wanted.keys()
    here, there, first = (flat(each, lambda name: not is_statistic(name)) for each in (weights, wanted, start))
    assert (here - there).norm() <= tolerance * (there - first).norm() > 0, "another change in the weights"
    for name in filter(is_statistic, weights):
        torch.testing.assert_close(weights[name], wanted[name], rtol=2 * tolerance, atol=tolerance / 5)
    scores = [
        [*(each.get(key) or 0 for key in SCORES), *(value for row in each["history"] for value in row.values())]
        for each in (ours, theirs)
    ]
    np.testing.assert_allclose(*scores, rtol=0, atol=2 * tolerance)


def check_alike(folder, stages, trainers, resources=None, tolerance=5e-4):
    """The stage `model` and each `predict` give on several ranks what they give on one. Return the ranks' metrics."""
    stages = stages | {"model": {"optimizer": "sgd", "lr": 0.05} | stages["model"]}
    several = (resources or {}) | {"trainers": trainers}
    predicting = [name for name, each in stages.items() if each["use"] == "predict"]

    def run(resources, *names, **more):
        return run_stages(folder, stages | more, resources, stages=names, force=names)

    start = state_of(run(resources, "model", model=stages["model"] | {"epochs": 0})["model"])
    expected = outcome(run(resources, "model")["model"])
    reports, limits = run(several, "model", *predicting), Resources(**several)
    check_outcome(outcome(reports["model"]), expected, start, tolerance)
    assert (expected[0]["trainers"], expected[0]["bytes_exchanged"]) == (1, 0)
    for name in ("model", *predicting):
        assert reports[name]["metrics"]["trainers"] == trainers and reports[name]["metrics"]["bytes_exchanged"]
        assert reports[name]["peak_buffer_bytes"] <= (limits.buffers or math.inf)
    for name in predicting:
        ours = arrays_of(reports[name])
        theirs = arrays_of(run(resources, name)[name])
        assert ours.keys() == theirs.keys() and ours
        for key, array in theirs.items():
            np.testing.assert_allclose(ours[key], array, rtol=1e-4 * (array.dtype.kind == "f"), atol=1e-4, err_msg=key)
    return reports["model"]["metrics"]

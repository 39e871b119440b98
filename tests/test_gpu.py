"""Training through three tiers, on the simulated GPU and on a real one where there is one."""

import json
import os
import re

import numpy as np
import pytest
import torch
from graphs import (
    awkward_graph,
    preprocessing,
    run_stages,
    whole_pipeline,
    write_recipe,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from matching import check_matches_pyg, check_user_model, share_the_host
from typer.testing import CliRunner

from outcrop.pipeline import InputError, OutcropError
from outcrop.pipeline.base.sizes import GIB, MIB
from outcrop.pipeline.cli.commands import app
from outcrop.stages.runtime.planner import placement

CUDA = {"device": "cuda"}
TIERS = {
    "device": CUDA,
    "host": CUDA | {"device_memory": "4MiB"},
    "disk": CUDA | {"device_memory": "4MiB", "buffers": "2MiB"},
}


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("name", ["gcn", "sage"])
def test_each_tier_matches_pyg_within_its_budget(tmp_path, gpu, name, tier):
    files = awkward_graph(tmp_path, nodes=4000, edges=14_000, features=40)
    keys = {"name": name, "layers": 3, "hidden": 96 if name == "gcn" else 64, "dropout": 0.2}
    metrics = check_matches_pyg(tmp_path, files, keys, TIERS[tier], parts=7, bands=2)
    assert metrics["device"] == "cuda:0"
    assert (metrics["bytes_copied"] > 0) == (tier != "device")
    assert (metrics["bytes_read"] > 0) == (metrics["bytes_written"] > 0) == (tier == "disk")
    if gpu and tier != "device":
        assert 2 * MIB < gpu.most <= 4 * MIB
        assert 0 < gpu.most_pinned <= (2 * MIB if tier == "disk" else 64 * MIB)
        assert sum(map(len, gpu.streams.values())) == len(set.union(*gpu.streams.values())), "streams are separate"
        assert not gpu.pinned


@pytest.mark.parametrize("optimizer", ["adam", "adamw"])
def test_optimisers_run_on_the_device(tmp_path, gpu, small, optimizer):
    check_matches_pyg(tmp_path, small, {"name": "gcn", "hidden": 8}, CUDA, optimizer=optimizer, lr=0.01)


def test_tf32_is_off_during_a_run_and_put_back(tmp_path, gpu, small, monkeypatch):
    matmul, seen, place = torch.backends.cuda.matmul, [], placement.Planner.place
    monkeypatch.setattr(placement.Planner, "place", lambda self: seen.append(matmul.allow_tf32) or place(self))
    matmul.allow_tf32 = True
    try:
        run_stages(tmp_path, whole_pipeline(small.ingest, epochs=1), CUDA, stages=["model"])
        assert (seen[-1], matmul.allow_tf32) == (False, True)
    finally:
        matmul.allow_tf32 = False


@settings(max_examples=10)
@given(data=st.data())
def test_any_small_graph_in_slabs_and_bands(tmp_path_factory, gpu, starved, monkeypatch, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    folder = tmp_path_factory.mktemp("case")
    shape = {"nodes": draw(200, 7, 65), "edges": draw(900, 0, 40), "features": draw(17, 1, 36), "seed": draw(1, 2)}
    files = awkward_graph(folder, **shape, train=draw(0.5, 0.01), dtype=draw("f2", "f4"))
    keys = {"name": draw("gcn", "sage"), "layers": draw(3, 1, 2), "hidden": draw(50, 3, 20)}
    keys |= {"dropout": draw(0.5, 0), "input_dropout": draw(0, 0.6)}
    starved[1]["arena"] = draw(0, 64 << 10, 1 << 20)
    share_the_host(monkeypatch, draw(64 << 10, 0, 1 << 20))
    if gpu:
        gpu.eagerness, gpu.hasty = draw(0.3, 0, 0.6), draw(None, "kernels", "transfers")
    check_matches_pyg(
        folder, files, keys, CUDA | {"threads": draw(2, 1)}, parts=draw(3, 1, 90), bands=draw(1, 3), lr=0.02
    )


@pytest.mark.parametrize("tight", [True, False], ids=["regathered", "held"])
@pytest.mark.parametrize(
    "keys",
    [
        {"name": "gat", "heads": 2, "norm": "batch"},
        {"name": "sage", "aggr": "max", "norm": "layer"},
        {"name": "gin", "norm": "batch", "residual": True, "layers": 3},
        {"layers": ["gcn", "squashed", "transformer", "edge mlp"], "norm": True, "jump": "cat"},
    ],
    ids=["gat", "max", "gin", "user"],
)
def test_other_models(tmp_path, gpu, request, monkeypatch, keys, tight):
    files, keys = (
        awkward_graph(tmp_path, nodes=700 if tight else 200, edges=500),
        {"hidden": 16, "dropout": 0.3, **keys},
    )
    if tight:
        request.getfixturevalue("starved")
        share_the_host(monkeypatch, 64 << 10)
    if "name" in keys:
        metrics = check_matches_pyg(tmp_path, files, keys, CUDA, parts=3, bands=2, lr=0.02)
    else:
        if gpu:
            gpu.mixing = True
        metrics = check_user_model(tmp_path, files, CUDA, parts=3, **keys)
    assert (metrics["bytes_read"] > 0) == tight


def test_a_full_disk_is_one_error_and_leaves_the_gpu_clean(tmp_path, simulated, small, starved, monkeypatch):
    def full(*arguments, write=os.pwritev):
        if simulated.seen["write"] > 9:
            raise RuntimeError("POSIX error on pwrite: No space left on device")
        return write(*arguments)

    run_stages(tmp_path, preprocessing(small.ingest))
    share_the_host(monkeypatch, 64 << 10)
    monkeypatch.setattr(os, "pwritev", full)
    with pytest.raises(OutcropError, match=r"cannot spill to .*No space left.*resources.scratch"):
        run_stages(tmp_path, whole_pipeline(small.ingest), CUDA)
    assert simulated.most_pinned
    assert not simulated.pinned and not simulated.busy and simulated.kvikio["num_threads"] == 1


def test_a_damaged_chunk_is_noticed_before_kvikio_reads_it(tmp_path, gpu, small):
    reports = run_stages(tmp_path, preprocessing(small.ingest))
    with open(f"{reports['tiles']['path']}/ordered_features/c/0/0", "r+b") as file:
        file.write(b"damage")
    with pytest.raises(OutcropError, match="missing or damaged"):
        run_stages(tmp_path, whole_pipeline(small.ingest), CUDA)


def test_the_least_device_memory_named_is_enough(tmp_path, gpu):
    stages = whole_pipeline({}, {"name": "sage", "hidden": 200, "layers": 3}, epochs=1, eval_every=0)
    stages["graph"] = {"use": "generate", "nodes": 500, "edges": 2000}
    with pytest.raises(InputError, match=r"minimum of \d+MiB of `resources.device_memory`") as refusal:
        run_stages(tmp_path, stages, CUDA | {"device_memory": "1MiB"})
    assert not (tmp_path / "test.store").exists()
    least = int(re.search(r"(\d+)MiB of", str(refusal.value))[1]) * MIB
    metrics = run_stages(tmp_path, stages, CUDA | {"device_memory": least})["model"]["metrics"]
    assert least / 2 < metrics["peak_device_bytes"] <= least


def test_the_device_is_no_part_of_a_key(tmp_path, gpu, small):
    stages = whole_pipeline(small.ingest, {"name": "gcn", "dropout": 0.5, "hidden": 16}, epochs=3, lr=0.01)
    on_cpu = run_stages(tmp_path, stages)["model"]["metrics"]
    assert {report["status"] for report in run_stages(tmp_path, stages, CUDA).values()} == {"reused"}
    on_gpu = run_stages(tmp_path, stages, {"device": "auto"}, force=["model"])["model"]["metrics"]
    assert (on_cpu["device"], on_gpu["device"]) == ("cpu", "cuda:0")
    np.testing.assert_allclose(on_gpu["loss"], on_cpu["loss"], atol=1e-5)


def test_plan_shows_the_tiers_and_starts_nothing(tmp_path, simulated):
    stages = whole_pipeline({}, {"name": "gcn", "layers": 3, "hidden": 256, "dropout": 0.5})
    stages["graph"] = {
        "use": "generate",
        "nodes": 10_000_000,
        "edges": 145_000_000,
        "features": 128,
        "undirected": True,
    }
    recipe = write_recipe(tmp_path, stages, CUDA | {"device_memory": "3GiB", "memory": "8GiB"})
    model = json.loads(CliRunner().invoke(app, ["plan", str(recipe), "--json"]).stdout)["stages"]["model"]
    assert 2 * GIB < model["device_bytes"] <= 3 * GIB
    assert 6 * GIB < model["memory_bytes"] <= 8 * GIB
    assert model["scratch_bytes"] > GIB
    assert re.search(r"device cuda:0: Simulated.*pinned host memory", model["schedule"], re.DOTALL)
    assert simulated.most == 0

"""Training through three tiers, on the simulated GPU and on a real one where there is one."""

import ast
import faulthandler
import importlib
import json
import multiprocessing
import os
import re
import sys
from dataclasses import replace

import cuda_on_host
import numpy as np
import pytest
import torch
from graphs import (
    ROOT,
    awkward_graph,
    preprocessing,
    run_stages,
    whole_pipeline,
    with_sparse_features,
    write_recipe,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from matching import check_matches_pyg, check_user_model
from typer.testing import CliRunner

from outcrop.pipeline import InputError, OutcropError
from outcrop.pipeline.cli import app
from outcrop.pipeline.memory import transfers
from outcrop.pipeline.sizes import GIB, MIB
from outcrop.stages.graph.cuda import sources
from outcrop.stages.train import blocking, passes, placement

CUDA = {"device": "cuda"}
OTHERS = "diagnosing", "pages", "trees"  # whose waits are not training's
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


def share_the_host(monkeypatch, spills):
    """Let the host hold only this many bytes of spills."""
    monkeypatch.setattr(placement.Planner, "_cache", lambda *_: {placement.SPILLS: spills})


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
        gpu.eagerness = draw(0.3, 0, 0.6)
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
        {"layers": ["gcn", "gatv2", "edge mlp"], "norm": True, "jump": "cat"},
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


def waits():
    """Find every place where training waits for a transfer or a stream."""
    for path in sorted([*ROOT.glob("pipeline/**/*.py"), *ROOT.glob("stages/**/*.py")]):
        module = ".".join(["outcrop", *path.relative_to(ROOT).with_suffix("").parts])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "wait_all" and path.stem not in OTHERS:
                yield pytest.param(module, node.lineno, id=f"{path.stem}-{ast.unparse(node.args[0])[:20]}")


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize(("module", "line"), [pytest.param("none", 0, id="none"), *waits()])
def test_training_fails_without_any_one_wait(tmp_path, simulated, starved, monkeypatch, module, line):
    """A kernel that runs too early may follow a wild address, so each run has a process of its own."""
    files = awkward_graph(tmp_path, nodes=330, edges=18_000, features=20, duplicates="keep")
    run_stages(tmp_path, preprocessing(files.ingest))
    sparse, simulated.eagerness = with_sparse_features(files, tmp_path), 0
    cuda_on_host.build(sources.source())  # once, for every process

    def wait_elsewhere(pending):
        if sys._getframe(1).f_lineno != line:
            transfers.wait_all(pending)

    def fetch_at_once(*arguments, fetch=passes.Pass.fetch):
        transfers.wait_all(fetch(*arguments))  # a read may also finish early, before kernels that were asked first
        return []

    def train():
        faulthandler.disable()
        torch.set_num_threads(1)
        keys = {"name": "gcn", "hidden": 48, "layers": 3}
        share_the_host(monkeypatch, 16 << 10)
        sized = blocking._sized  # strips too small for a block's edges
        monkeypatch.setattr(blocking, "_sized", lambda *each: replace(sized(*each), strip=8 * 4096))
        if module.endswith(("rig", "edges", "none")):
            simulated.mixing = True
            check_user_model(tmp_path, files, CUDA, layers=["gated", "gated"])
        if module.endswith(("passes", "none")):
            with monkeypatch.context() as patch:
                patch.setattr(passes.Pass, "fetch", fetch_at_once)
                check_matches_pyg(tmp_path, sparse, keys, CUDA)
        check_matches_pyg(tmp_path, files, keys, CUDA)
        monkeypatch.setattr(placement.Planner, "_lay_out", starved[1]["lay_out"])
        check_matches_pyg(tmp_path, files, keys, CUDA)

    if line:
        monkeypatch.setattr(importlib.import_module(module), "wait_all", wait_elsewhere)
    process = multiprocessing.get_context("fork").Process(target=train)
    process.start()
    process.join(120)
    status = process.exitcode
    process.kill()
    assert status is not None
    assert (status != 0) == bool(line)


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

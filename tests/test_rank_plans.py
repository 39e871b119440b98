"""What `outcrop plan` says of several ranks, against what they then take and send."""

import json
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from graphs import awkward_graph, preprocessing, run_stages, whole_pipeline, with_sparse_features, write_recipe
from links import link_graph, link_stages
from typed_graphs import COUNTS, ingest_keys, typed_graph
from typer.testing import CliRunner

from outcrop.pipeline.base.errors import BudgetError
from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.cli.commands import app
from outcrop.pipeline.memory import system
from outcrop.pipeline.plan.projection import project
from outcrop.pipeline.plan.steps import make_plan
from outcrop.pipeline.recipe.recipe_file import load_recipe
from outcrop.stages.runtime.planner.placement import Planner
from outcrop.stages.runtime.planner.traffic import TILES

PACKED = {"name": "gcn", "layers": 3, "hidden": 128, "dropout": 0.5}
AGAIN = "--force", "model"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rank-plans")
    files = awkward_graph(folder, nodes=3000, edges=9000, features=40)
    run_stages(folder, preprocessing(files.ingest, 4, 2))
    return folder, files


def planned(folder, stages, resources, *options):
    found = CliRunner().invoke(app, ["plan", str(write_recipe(folder, stages, resources)), *options])
    assert not found.exit_code, found.output
    return json.loads(found.stdout)["stages"] if "--json" in options else found.stdout


def check_against_metric(folder, stages, resources, tolerance=0.01):
    run_stages(folder, {name: each for name, each in stages.items() if each["use"] not in ("train", "predict")})
    plans, reports = (
        planned(folder, stages, resources, "--json", *AGAIN),
        run_stages(folder, stages, resources, force=["model"]),
    )
    for name in plans.keys() & {"model", "scores"}:
        plan, sent = plans[name], reports[name]["metrics"]["bytes_exchanged"]
        assert (
            plan["exchange_counted"]
            and sum(each["bytes_exchanged"] for each in plan["ranks"]) == plan["bytes_exchanged"]
        )
        assert sent == pytest.approx(plan["bytes_exchanged"], rel=tolerance if name == "model" else 0.1)
        assert 0.95 * plan["exchange_bounds"][0] <= sent <= 1.05 * plan["exchange_bounds"][1]
        assert reports[name]["peak_buffer_bytes"] <= plan["buffer_bytes"]
    return plans["model"]


@pytest.mark.parametrize(
    ("model", "keys", "buffers", "packs"),
    [
        ({"name": "sage", "norm": "batch", "hidden": 32}, {}, None, False),
        (PACKED, {}, None, True),
        (PACKED, {"precision": "bfloat16"}, "9MiB", True),
        ({"class": "user_models:Net", "args": {"features": 40, "classes": 5, "layers": ["squashed"]}}, {}, None, False),
    ],
)
def test_the_plan_gives_the_bytes_that_ranks_exchange(stored, together, model, keys, buffers, packs):
    stages = whole_pipeline(stored[1].ingest, model, 4, 2, eval_every=0, epochs=1, **keys)
    if not buffers:
        del stages["scores"]
    resources = {"trainers": 3 if buffers else 2, "buffers": buffers}
    plan = check_against_metric(stored[0], stages, resources, 0.1 if packs else 0.01)
    assert (plan["exchange_bounds"][0] < plan["bytes_exchanged"]) == packs
    assert sum(each["nodes"] for each in plan["ranks"]) == 3000


def test_with_node_types(tmp_path, together):
    stages = whole_pipeline(ingest_keys(tmp_path, typed_graph()), {"name": "sage", "hidden": 8}, 3, eval_every=0)
    del stages["scores"]
    check_against_metric(tmp_path, stages, {"trainers": 2})


def test_the_store_holds_the_table_that_the_ranks_of_predict_read(tmp_path):
    ingest = ingest_keys(tmp_path, typed_graph((0, 10, 3, 5)))
    stages = whole_pipeline(ingest, {"name": "sage", "hidden": 8, "embedding": 500}, 3)
    run_stages(tmp_path, stages, stages=["tiles"])
    one, two = (planned(tmp_path, stages, {"trainers": n}, "--json")["scores"]["store_bytes"] for n in (1, 2))
    assert two - one == 4 * 500 * COUNTS["author"]


def test_with_links(tmp_path, together):
    stages = link_stages(link_graph(tmp_path, 1000, 4000), model={"name": "gcn", "hidden": 16}, metric="roc_auc")
    stages["scores"] = {"use": "predict", "input": "tiles", "trained": "model", "pairs": "test"}
    check_against_metric(tmp_path, stages, {"trainers": 2})


def test_a_rank_keeps_only_its_part_of_the_tiles_and_of_sparse_features(tmp_path, together, monkeypatch):
    files, kept = with_sparse_features(awkward_graph(tmp_path, nodes=12_000, edges=90_000), tmp_path), []
    stages, place = whole_pipeline(files.ingest, {"name": "gcn", "hidden": 4}, 4, 2, eval_every=0), Planner.place
    del stages["scores"]
    alone = run_stages(tmp_path, stages)["model"]["metrics"]
    monkeypatch.setattr(Planner, "place", lambda planner: kept.append(planner._constants) or place(planner))
    for trainers in (1, 3):
        plan = planned(tmp_path, stages, {"trainers": trainers}, "--json", *AGAIN)["model"]
    assert all(kept[-1][name] < 0.55 * kept[0][name] for name in (TILES, "features"))
    shared = run_stages(tmp_path, stages, {"trainers": 3}, force=["model"])["model"]
    assert shared["metrics"]["loss"] == pytest.approx(alone["loss"], rel=1e-5) and not shared["metrics"]["bytes_read"]
    assert shared["peak_buffer_bytes"] <= plan["buffer_bytes"]


def test_without_tiles_it_guesses_and_says_so(stored):
    stages = whole_pipeline(stored[1].ingest, PACKED, 4, 2)
    texts = [planned(stored[0], stages, {"trainers": 2}, "--force", name) for name in ("model", "tiles", "parts")]
    for text, basis in zip(texts, ("counted in", "a guess from the partition", "a guess for a partition"), strict=True):
        assert f"an epoch. The rows are {basis}" in text and text.count("  rank 1: ") == 2
    assert "Run the stages up to `bcsr`" in texts[1] and "Run the stages" not in texts[0]
    counted, guessed = (
        planned(stored[0], stages, {"trainers": 2}, "--json", "--force", each) for each in ("model", "tiles")
    )
    assert guessed["model"]["bytes_exchanged"] == pytest.approx(counted["model"]["bytes_exchanged"], rel=0.5)
    assert not guessed["model"]["exchange_counted"]
    assert guessed["tiles"] == planned(stored[0], stages, {}, "--json", "--force", "tiles")["tiles"] | {
        "memory_bytes": guessed["tiles"]["memory_bytes"]
    }


def test_a_cluster_is_not_asked_and_its_ranks_are_not_counted_here(stored):
    """Nothing listens at port 0, and this machine needs no GPU."""
    stages, resources = whole_pipeline(stored[1].ingest, PACKED, 4, 2), {"trainers": 5, "device": "cuda"}
    resources["cluster"] = "tcp://127.0.0.1:0"
    plan = planned(stored[0], stages, resources, "--json", *AGAIN)["model"]
    assert plan["on_cluster"] and len(plan["ranks"]) == 5 and plan["buffer_bytes"] == plan["scratch_bytes"] == 0
    assert "supervises 5 workers. Each needs at least" in planned(stored[0], stages, resources, *AGAIN)


def test_the_disk_must_hold_the_scratch_of_all_ranks(stored, monkeypatch):
    stages, resources = (
        whole_pipeline(stored[1].ingest, PACKED | {"hidden": 256}, 4, 2),
        {"trainers": 3, "buffers": "12MiB"},
    )
    plan = planned(stored[0], stages, resources, "--json", *AGAIN)["model"]
    assert plan["scratch_bytes"] == sum(each["scratch_bytes"] for each in plan["ranks"]) > 0
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=plan["scratch_bytes"] // 2))
    with pytest.raises(BudgetError, match="of disk for"):
        project(make_plan(load_recipe(stored[0] / "recipe.yaml", {}), (), ["model"]))


@pytest.mark.parametrize(
    ("trainers", "memory", "message"),
    [
        (2, "600MiB", "Raise it. That is for all 2 ranks together; fewer `resources.trainers` need less.$"),
        (20, "600MiB", "for all 20 ranks together; .* This machine allows only 8GiB.$"),
        (200, "600MiB", "for each of its 200 ranks, and this machine allows 8GiB in all. Lower `resources.trainers`"),
        (200, "1TiB", "for each of its 200 ranks"),
    ],
)
def test_too_many_ranks_are_refused_for_what_they_are(stored, monkeypatch, trainers, memory, message):
    monkeypatch.setattr(system, "allowed_memory", lambda: 8 << 30)
    monkeypatch.setattr("outcrop.pipeline.memory.budget.torch_cuda", lambda: None)
    stages = whole_pipeline(stored[1].ingest, PACKED, 4, 2)
    recipe = write_recipe(stored[0], stages, {"trainers": trainers, "memory": memory, "device": "cpu"})
    with pytest.raises(BudgetError, match=message):
        project(make_plan(load_recipe(recipe, {}), (), ["model"]))


def scratch_bytes(processes, folder):
    """The file of activations has no name, so it is found among those that are open."""
    sizes = {}
    for path in (*folder.rglob("*"), *(each for one in processes for each in Path(f"/proc/{one.pid}/fd").iterdir())):
        with suppress(OSError):
            if path.is_file() and path.resolve().is_relative_to(folder):
                sizes[path.stat().st_ino] = path.stat().st_size
    return sum(sizes.values())


def test_real_ranks_run_in_what_a_refusal_names_and_within_the_plan(stored):
    folder, stages = stored[0], whole_pipeline(stored[1].ingest, PACKED | {"hidden": 256}, 4, 2, eval_every=0, epochs=1)
    resources = {"trainers": 2, "memory": "600MiB", "buffers": "1MiB", "scratch": folder / "scratch"}
    del stages["scores"]

    def command(name):
        recipe = write_recipe(folder, stages, resources)
        return [sys.executable, "-m", "outcrop.pipeline", name, recipe, "--json", *AGAIN]

    refused = subprocess.run(command("plan"), capture_output=True, text=True, timeout=120, check=False).stderr
    resources |= {key: size for size, key in re.findall(r"minimum of (\d+MiB) of `resources.(\w+)`", refused)}
    plan, scratch = json.loads(subprocess.check_output(command("plan"), timeout=120))["stages"]["model"], 0
    with psutil.Popen(["timeout", "300", *command("run")], stdout=subprocess.PIPE) as running:
        while running.poll() is None:
            with suppress(OSError, psutil.Error):
                scratch = max(scratch, scratch_bytes(running.children(recursive=True), folder / "scratch"))
            time.sleep(0.1)
        assert not running.returncode
        report = json.load(running.stdout)["stages"]["model"]
    assert 0 < scratch <= plan["scratch_bytes"] + MIB
    assert plan["memory_bytes"] / 2 < report["peak_memory_bytes"] <= plan["memory_bytes"]
    assert plan["memory_bytes"] <= int(resources["memory"].removesuffix("MiB")) * MIB

"""What runs again, and what does not."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr
from graphs import TINY, run_stages, whole_pipeline

from outcrop.pipeline import InputError, OutcropError, open_store, run
from outcrop.pipeline.stage.draft import Draft


@pytest.fixture
def first(tmp_path, small):
    keys = {"edges": {"path": "edges.csv", "weight": "w"}, "nodes": "nodes.csv", "features": "features.npy"}
    return run_stages(tmp_path, whole_pipeline(keys, parts=3))


def ran(folder, *stages, force=(), **overrides):
    reports = run(folder / "recipe.yaml", stages, overrides=overrides, force=force)
    return [name for name, report in reports.items() if report["status"] == "ran"]


def test_a_second_run_reuses_all_and_loads_no_large_library(tmp_path, first):
    script = "import json, sys, outcrop.pipeline.cli.commands as cli\n"
    script += "print(json.dumps([cli.scheduler.run('recipe.yaml'), list(sys.modules)]))"
    second, modules = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
    for name, report in second.items():
        assert (report["status"], report["path"], report["metrics"]) == (
            "reused",
            first[name]["path"],
            first[name]["metrics"],
        )
        assert zarr.open_group(report["path"], mode="r").metadata.zarr_format == 3
    assert not {"torch", "numba", "zarr", "dask", "pyarrow", "numpy"} & set(modules)


def test_keys_decide_what_runs(tmp_path, first):
    assert ran(tmp_path, **{"stages.model.lr": 0.003}) == ["model", "scores"]
    assert ran(tmp_path, **{"stages.parts.seed": 0, "stages.model.model.layers": 2}) == []
    assert ran(tmp_path, resources={**TINY, "memory": "8GiB", "threads": 1, "scratch": "elsewhere"}) == []
    assert ran(tmp_path, "tiles", **{"stages.parts.parts": 2}) == ["parts", "tiles"]
    assert ran(tmp_path, force=["parts"]) == ["parts", "tiles", "model", "scores"]
    assert ran(tmp_path, **{"stages.twin": {"use": "bcsr", "input": "parts"}}) == []


def test_contents_decide_what_runs(tmp_path, first):
    path = tmp_path / "features.npy"
    os.utime(path)
    shutil.copy(path, tmp_path / "copy.npy")
    assert ran(tmp_path) == ran(tmp_path, **{"stages.graph.features": "copy.npy"}) == []
    before = path.stat()
    np.save(path, -np.load(path))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ran(tmp_path) == list(first)
    np.testing.assert_array_equal(open_store(tmp_path / "test.store")["tiles"].features, np.load(path))


def test_a_new_split_repeats_no_work_on_edges_or_features(tmp_path, first):
    path = tmp_path / "nodes.csv"
    path.write_text(path.read_text().replace('"val"', '"train"'))
    second = run(tmp_path / "recipe.yaml")
    assert second["model"]["metrics"]["val"] is None
    for stage, array in [
        ("graph", "edge_sources"),
        ("graph", "features"),
        ("parts", "order"),
        ("tiles", "ordered_features"),
    ]:
        assert second[stage]["path"] != first[stage]["path"]
        assert Path(second[stage]["path"], array, "zarr.json").samefile(Path(first[stage]["path"], array, "zarr.json"))
    for report in first.values():
        shutil.rmtree(report["path"])
    assert ran(tmp_path, force=["model"]) == ["model", "scores"]


def test_a_moved_store_opens_and_is_reused(tmp_path, tmp_path_factory, first):
    moved = shutil.move(tmp_path / "test.store", tmp_path_factory.mktemp("far") / "moved")
    assert open_store(moved)["tiles"].to_scipy().shape == (600, 600)
    assert ran(tmp_path, store=str(moved), **{"stages.model.seed": 1}) == ["model", "scores"]
    assert not [path for path in Path(moved).rglob("*.json") if f'"{tmp_path.parent}' in path.read_text()]


def test_the_exported_file_follows_its_result(tmp_path, first):
    path = tmp_path / "predictions.parquet"
    original, written = path.read_bytes(), path.stat().st_mtime_ns
    assert (ran(tmp_path), path.stat().st_mtime_ns) == ([], written)
    path.unlink()
    assert (ran(tmp_path), path.read_bytes()) == ([], original)
    ran(tmp_path, **{"stages.model.seed": 1})
    assert path.read_bytes() != original
    assert (ran(tmp_path), path.read_bytes()) == ([], original)
    assert ran(tmp_path, **{"stages.scores.to": "out/scores.csv"}) == []
    assert (tmp_path / "out/scores.csv").exists()


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[::-1])])
@pytest.mark.parametrize(("stage", "chunk"), [("tiles", "in_columns/c/0"), ("graph", "labels/c/0")])
def test_damage_is_noticed_and_force_mends_it(tmp_path, first, stage, chunk, damage):
    damage(Path(first[stage]["path"], chunk))
    with pytest.raises(OutcropError, match=f"{chunk} is missing or damaged.*--force {stage}"):
        ran(tmp_path, force=["model"])
    assert ran(tmp_path, force=[stage, "model"]) == list(first)[list(first).index(stage) :]


def test_an_interrupted_stage_leaves_the_earlier_result(tmp_path, first, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Draft, "_seal", interrupt)
        ran(tmp_path, force=["tiles"])
    assert not [*tmp_path.glob("test.store/unfinished/*"), *tmp_path.glob("test.store/scratch/*")]
    assert ran(tmp_path, force=["model"]) == ["model", "scores"]


def test_a_newer_store_is_refused(tmp_path, first):
    (tmp_path / "test.store/outcrop.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        ran(tmp_path)

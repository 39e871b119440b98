"""`gc` keeps what any recipe leads to, and what a run can go on from."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from graphs import TINY, run_stages, whole_pipeline
from typer.testing import CliRunner

from outcrop.pipeline import run
from outcrop.pipeline.cli.commands import app
from outcrop.pipeline.execution.sweep import sweep
from outcrop.pipeline.stage.draft import Draft
from outcrop.stages.train.trainer import Trainer

STAGE = """
from outcrop.pipeline import Outcome, Stage

class Note(Stage):
    value: int

    def run(self, context):
        (context.folder / "value").write_text(str(self.value))
        return Outcome()
"""


def gc(store, *options):
    answer = CliRunner().invoke(app, ["gc", str(store), "--json", *map(str, options)], catch_exceptions=False)
    return json.loads(answer.stdout)


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def interrupt(*_):
    raise KeyboardInterrupt


def write(path, store, **stage):
    path.parent.mkdir(exist_ok=True)
    (path.parent / "notes.py").write_text(STAGE)
    path.write_text(yaml.safe_dump({"store": str(store), "stages": {"model": {"use": "notes:Note"} | stage}}))
    return path


def values(store):
    return sorted(int(path.read_text()) for path in store.glob("results/*/value"))


def test_what_recipes_and_sweeps_lead_to_is_kept(tmp_path):
    store, mine = tmp_path / "store", tmp_path / "mine/recipe.yaml"
    run(write(tmp_path / "theirs/recipe.yaml", store, value=1))
    for value in (2, 3, 4):
        run(write(mine, store, value=value))
    for points in ([5, 6], [7, 8]):
        sweep(mine, {"stages.model.value": points}, (), {}, ())
    for value in (9, 10):
        run(mine, overrides={"stages.model.value": value})
    write(mine, store, value=3)
    before = snapshot(store)
    foreseen = gc(store, "--unused", "--dry-run")
    assert (snapshot(store), gc(store)["removed"]) == (before, [])
    assert (gc(store, "--unused"), values(store)) == (foreseen, [1, 3, 4, 5, 6, 7, 8, 10])
    assert "no such recipe" in gc(store, "--forget", tmp_path / "other.yaml")["error"]
    gc(store, "--forget", mine)
    assert values(store) == [1, 3, 10]


def test_the_results_of_a_store_with_no_record_are_kept(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "released/format-1", tmp_path / "released")
    (folder / "store/names.json").write_text("{}")
    assert gc(folder / "store", "--unused")["removed"] == []
    assert len(gc(folder / "store", "--forget", folder / "recipe.yaml")["removed"]) == 12


def test_a_checkpoint_is_kept_with_its_inputs(tmp_path, small, monkeypatch):
    store, stages = tmp_path / "test.store", whole_pipeline(small.ingest, epochs=2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "conclude", interrupt)
        run_stages(tmp_path, stages)
    run_stages(tmp_path, whole_pipeline(small.ingest, parts=2), stages=["tiles"])
    assert gc(store)["removed"] == gc(store, "--unused")["removed"] == []
    assert gc(store, "--checkpoints", "--dry-run")["removed"] == [str(*store.glob("checkpoints/*"))]
    assert run_stages(tmp_path, stages, stages=["model"])["model"]["metrics"]["resumed_from"] == 2


def test_finished_tasks_outlast_gc_and_another_recipe(tmp_path, monkeypatch, capsys):
    store, stages = tmp_path / "test.store", {"graph": {"use": "generate", "nodes": 50, "edges": 90}}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Draft, "commit", interrupt)
        run_stages(tmp_path, stages, TINY)
    run(write(tmp_path / "theirs/recipe.yaml", store, value=1))
    assert gc(store, "--unused")["removed"] == []
    assert str(*store.glob("unfinished/*")) in gc(store, "--checkpoints", "--dry-run")["removed"]
    run_stages(tmp_path, stages, TINY)
    assert "going on from" in capsys.readouterr().err

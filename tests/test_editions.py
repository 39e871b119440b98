"""What was built on a replaced result is built again."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from outcrop.pipeline import OutcropError, open_store, run
from outcrop.pipeline.stage.draft import Draft
from outcrop.pipeline.store.result import manifest_checksum
from outcrop.stages.ingest import Ingest

STAGES = """
import os
from outcrop.pipeline import Outcome, Stage

class Draw(Stage):
    gives = frozenset({"text"})

    def run(self, context):
        (context.folder / "text").write_text(os.environ["DRAWN"])
        return Outcome()

class Copy(Draw):
    takes, unkeyed = {"input": "text"}, frozenset({"to"})
    input: str
    to: str = ""

    def run(self, context):
        (context.folder / "text").write_text(context.inputs["input"].file("text").read_text())
        return Outcome()

    def target(self):
        return __import__("pathlib").Path(__file__).with_name(self.to) if self.to else None

    def export(self, result, to):
        to.path.write_text(result.file("text").read_text())
"""


@pytest.fixture
def chain(tmp_path, monkeypatch):
    (tmp_path / "drawing.py").write_text(STAGES)
    stages = {
        "drawn": {"use": "drawing:Draw"},
        "copy": {"use": "drawing:Copy", "input": "drawn"},
        "last": {"use": "drawing:Copy", "input": "copy"},
    }
    for name in ("one", "two"):
        stages["last"]["to"] = f"{name}.txt"
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump({"store": "s", "stages": stages}, sort_keys=False))
    monkeypatch.setenv("DRAWN", "old")
    assert (ran(tmp_path / "one.yaml"), ran(tmp_path / "two.yaml")) == (list(stages), [])
    monkeypatch.setenv("DRAWN", "new")
    return tmp_path


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(Path(__file__).parent / "released/format-1", tmp_path / "released") / "recipe.yaml"


def ran(recipe, *stages, **keys):
    return [name for name, report in run(recipe, stages, **keys).items() if report["status"] == "ran"]


def test_force_rebuilds_dependants_and_their_files_in_every_recipe(chain):
    assert ran(chain / "one.yaml", force=["drawn"]) == ["drawn", "copy", "last"]
    assert ran(chain / "two.yaml") == []
    assert (chain / "one.txt").read_text() == (chain / "two.txt").read_text() == "new"


def test_dependants_that_a_run_left_out_are_refused_until_they_are_rebuilt(chain):
    assert ran(chain / "one.yaml", "drawn", force=["drawn"]) == ["drawn"]
    with pytest.raises(OutcropError, match=r"'last'.* is out of date.*'drawn'.*one\.yaml"):
        open_store(chain / "s")["last"]
    assert ran(chain / "two.yaml") == ["copy", "last"]
    assert open_store(chain / "s")["last"].file("text").read_text() == "new"


def test_a_run_that_is_stopped_between_stages_leaves_nothing_stale(chain, monkeypatch):
    def commit(draft, kinds, origin, outcome, real=Draft.commit):
        if origin["stage"] == "last":
            raise KeyboardInterrupt
        return real(draft, kinds, origin, outcome)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Draft, "commit", commit)
        ran(chain / "one.yaml", force=["drawn"])
    assert (ran(chain / "one.yaml"), (chain / "one.txt").read_text()) == (["last"], "new")


@pytest.mark.parametrize(("drawn", "rebuilt"), [("old", []), ("new", ["copy", "last"])])
def test_a_deleted_result_keeps_its_dependants_if_it_comes_out_the_same(chain, monkeypatch, drawn, rebuilt):
    shutil.rmtree(open_store(chain / "s")["drawn"].path)
    monkeypatch.setenv("DRAWN", drawn)
    assert (ran(chain / "one.yaml"), (chain / "one.txt").read_text()) == (["drawn", *rebuilt], drawn)


def test_a_doubted_result_that_comes_out_the_same_keeps_its_dependants(released, monkeypatch):
    monkeypatch.setattr(Ingest, "revision", Ingest.revision + 1)
    monkeypatch.setattr(Ingest, "doubt", lambda *_: "a test doubts it")
    assert (ran(released, "model"), ran(released, "model")) == (["graph"], [])


def test_a_released_store_gives_up_what_was_built_on_a_forced_result(released):
    path = open_store(released.parent / "store")["model"].path / "zarr.json"
    group = json.loads(path.read_text())
    manifest = group["attributes"]["outcrop"]
    manifest["created"] += 3600
    manifest["checksum"] = manifest_checksum(manifest)
    path.write_text(json.dumps(group))
    assert [name for name in ran(released, "scores") if name != "graph"] == ["scores"]

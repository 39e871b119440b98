"""The code that runs is the code that keys the result."""

import importlib
import os
import py_compile
import sys

import pytest
from graphs import run_stages, weights_of, whole_pipeline, write_recipe

from outcrop.pipeline import InputError
from outcrop.pipeline.execution.sweep import sweep
from outcrop.pipeline.stage.user_modules import module_files

STAGE = """
from outcrop.pipeline import Outcome, Stage
{top}

class Tell(Stage):
    turn: int = 0

    def run(self, context):
        {inner}
        return Outcome(metrics=dict(value=VALUE))
"""
LAYER = """
import torch
from torch_geometric.nn import MessagePassing

class Net(MessagePassing):
    def __init__(self):
        super().__init__()
        self.{name} = torch.nn.Linear(12, 5)

    def forward(self, x, edge_index):
        return self.propagate(edge_index, {name}=self.{name}(x))

    def message(self, {name}_j):
        return {name}_j
"""


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.startswith(("telling", "mine", "noted"))]:
        del sys.modules[name]


def edit(path, text):
    """Keep the size and time, and leave bytecode of the old text, which Python then takes for current."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        return path.write_text(text)
    before = path.stat()
    py_compile.compile(path)
    path.write_text(text)
    return os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("notebook", [False, True])
@pytest.mark.parametrize(
    ("file", "top", "inner"),
    [
        ("project/mine.py", "from mine import VALUE", ""),
        ("project/mine/values.py", "from mine import values", "VALUE = values.VALUE"),
        ("path/mine/values.py", "from mine.values import VALUE", ""),
        ("path/mine/__init__.py", "", "from mine import VALUE"),
        ("project/mine.py", "import importlib", "VALUE = importlib.import_module('mi' + 'ne').VALUE"),
        ("src/mine.py", "import sys; sys.path.append(__file__[:-18] + 'src'); from mine import VALUE", ""),
    ],
    ids=["beside", "namespace", "package", "lazy", "importlib", "path"],
)
def test_an_edited_module_runs_as_it_now_is(tmp_path, file, top, inner, notebook):
    folder, seen = tmp_path / "project", []
    edit(folder / "telling.py", STAGE.format(top=top, inner=inner))
    edit(tmp_path / file, "VALUE = 1")
    sys.path.append(str(tmp_path / "path"))
    if notebook:
        sys.path.append(str(folder))
        importlib.invalidate_caches()
        theirs = importlib.import_module("telling")
        theirs.Tell().run(None)
    for value in (1, 1, 2, 2):
        edit(tmp_path / file, f"VALUE = {value}")
        report = run_stages(folder, {"tell": {"use": "telling:Tell"}})["tell"]
        seen.append((report["status"], report["metrics"]["value"]))
    assert seen == [("ran", 1), ("reused", 1), ("ran", 2), ("reused", 2)]
    assert not notebook or importlib.reload(theirs) is theirs


def test_a_layer_that_a_notebook_has_built_is_trained_as_edited(tmp_path, small):
    edit(tmp_path / "noted.py", LAYER.format(name="old"))
    sys.path.append(str(tmp_path))
    importlib.import_module("noted").Net()
    edit(tmp_path / "noted.py", LAYER.format(name="new"))
    report = run_stages(tmp_path, whole_pipeline(small.ingest, {"class": "noted:Net"}))["model"]
    assert set(weights_of(report)) == {"new.weight", "new.bias"}


def test_a_model_follows_a_module_that_it_finds_by_its_arguments(tmp_path, small):
    edit(tmp_path / "noted.py", "import importlib\nNet = lambda kind: importlib.import_module(kind).Net()")
    for name, epochs in (("old", 2), ("new", 2), ("end", 3)):
        edit(tmp_path / "mine.py", LAYER.format(name=name))
        stages = whole_pipeline(small.ingest, {"class": "noted:Net", "args": {"kind": "mine"}}, epochs=epochs)
        report = run_stages(tmp_path, stages, stages=["model"])["model"]
        assert (set(weights_of(report)), report["metrics"]["resumed_from"]) == ({f"{name}.weight", f"{name}.bias"}, 0)


def test_installed_libraries_are_no_part_of_the_key(tmp_path):
    edit(tmp_path / "noted.py", "import json, torch.nn, yaml, outcrop.pipeline, mine_installed, mine_editable")
    for name in ("mine_installed", "mine_editable"):
        edit(tmp_path / f"target/{name}/__init__.py", "")
    edit(tmp_path / "target/mine-1.dist-info/RECORD", "mine_installed/__init__.py,,\n")
    sys.path.append(str(tmp_path / "target"))
    assert set(module_files("noted:Net", tmp_path)) == {"noted", "mine_editable"}


def test_a_stage_that_is_edited_during_a_sweep_is_refused(tmp_path):
    edit(
        tmp_path / "telling.py",
        STAGE.format(top="VALUE = 1", inner="__import__('pathlib').Path(__file__).write_text('')"),
    )
    recipe = write_recipe(tmp_path, {"tell": {"use": "telling:Tell"}})
    with pytest.raises(InputError, match=r"turn=2.*telling\.py changed during the run"):
        sweep(recipe, {"stages.tell.turn": [1, 2]}, (), {}, ())

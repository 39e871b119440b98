"""The command line, and recipes as people write them."""

import json
import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from outcrop.pipeline.cli.commands import app

RECIPE = """\
version: 1
store: test.store
stages:
  scores: {use: predict, input: tiles, trained: model, to: predictions.parquet}
  graph:  {use: ingest, edges: edges.csv, nodes: nodes.csv, features: features.npy, undirected: true}
  parts:  {use: partition, input: graph}
  tiles:  {use: bcsr, input: parts}
  model:
    use: train
    input: tiles
    model: {name: gcn, layers: 2, hidden: 16, dropout: 0.5}
    epochs: 3
    lr: 1e-2
"""


@pytest.fixture
def outcrop(tmp_path, small, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    return lambda *arguments: CliRunner().invoke(app, arguments, catch_exceptions=False)


def edit(name, old, new):
    def change(folder):
        assert old in (folder / name).read_text()
        (folder / name).write_text((folder / name).read_text().replace(old, new))

    return change


def recipe(old, new):
    return edit("recipe.yaml", old, new)


def features(change):
    return lambda folder: np.save(folder / "features.npy", change(np.load(folder / "features.npy")))


@pytest.mark.parametrize(
    ("change", "message", "finished"),
    [
        (recipe("epochs:", "epoch:"), "line 12: stages.model.epoch: unknown key 'epoch'. Did you mean 'epochs'", 0),
        (recipe("hidden:", "hiden:"), "line 11: .* Did you mean 'hidden'", 0),
        (recipe("input: graph", "inptu: graph"), "line 6: .* Did you mean 'input'", 0),
        (recipe("version: 1", "resources: {memroy: 1GiB}"), "line 1: .* Did you mean 'memory'", 0),
        (recipe("use: bcsr", "use: bscr"), "line 7: .* Did you mean 'bcsr'", 0),
        (recipe("input: parts", "input: part"), "line 7: .* Did you mean 'parts'", 0),
        (recipe("input: graph", "input: tiles"), "cycle: (parts -> tiles -> parts|tiles -> parts -> tiles)", 0),
        (recipe("    input: tiles", "    input: graph"), "line 10: .* Name a stage that uses bcsr", 0),
        (recipe("epochs: 3", "epochs: many"), "line 12: .*integer.*'many'", 0),
        (recipe("epochs: 3", "epochs: true"), "line 12: .*expected a number", 0),
        (recipe("epochs: 3", "lr: 3"), "line 13: .*duplicate key", 0),
        (recipe("dropout: 0.5}", "dropout: 0.5"), "line 1[12]: not valid YAML", 0),
        (recipe("version: 1", "version: 2"), "line 1: version", 0),
        (recipe("version: 1", "a: &a [*a]"), "levels", 0),
        (recipe("store: test.store", "store: ."), "not an Outcrop store", 0),
        (recipe("predictions.parquet", "nodes.csv"), "line 4: .* is an input of 'graph'", 0),
        (recipe("edges.csv", "egdes.csv"), "line 5: .*egdes.csv does not exist", 0),
        (edit("edges.csv", '"w"\n', '"w"\n"n1","ghost",1\n'), "edges.csv, line 2: unknown node 'ghost'", 0),
        (features(lambda x: x[1:]), "599 rows, but there are 600 nodes", 0),
        (features(lambda x: np.where(np.arange(600)[:, None] == 77, np.nan, x)), "row 77, column 0 .* NaN", 0),
        (edit("nodes.csv", '"train"', '"test"'), "no training nodes", 3),
        (recipe("version: 1", "resources: {buffers: 10KiB}"), r"minimum of \d+MiB of `resources.buffers`", 0),
        (recipe("version: 1", "resources: {memory: 50MiB}"), r"minimum of \d+MiB of `resources.memory`", 0),
        (recipe("lr: 1e-2", "lr: 1e30"), "became (nan|inf) in epoch", 3),
    ],
)
def test_one_clear_error_and_no_partial_result(tmp_path, outcrop, change, message, finished):
    change(tmp_path)
    result = outcrop("run", "recipe.yaml", "--json")
    error = json.loads(result.stdout)["error"]
    assert result.exit_code == 2
    assert re.search(message, error)
    assert result.stderr.splitlines()[-1] == f"error: {error}"
    assert len(list(tmp_path.glob("test.store/*/*"))) == len(list(tmp_path.glob("test.store/results/*"))) == finished
    assert not (tmp_path / "predictions.parquet").exists()


def test_run_reports_each_stage_and_what_it_wrote(outcrop):
    result = outcrop("run", "recipe.yaml", "--json", "--set", "stages.model.epochs=2", "--set", "stages.model.lr=1e-3")
    stages = json.loads(result.stdout)["stages"]
    assert list(stages) == ["graph", "parts", "tiles", "model", "scores"]
    assert set(stages["model"]) == {"status", "path", "seconds", "peak_memory_bytes", "peak_buffer_bytes", "metrics"}
    assert len(stages["model"]["metrics"]["loss"]) == 2
    assert "wrote predictions.parquet" in result.stderr
    assert "model: epoch 2/2 loss" in result.stderr
    assert "\x1b" not in result.stderr


def test_a_wrong_override_is_named(outcrop):
    result = outcrop("run", "recipe.yaml", "--set", "stages.model.lrr=1")
    assert (result.exit_code, result.stdout) == (2, "")
    assert re.match("error: --set stages.model.lrr: .* Did you mean 'lr'", result.stderr)


def test_plan_changes_nothing_and_says_why(tmp_path, outcrop):
    before = sorted(tmp_path.rglob("*"))
    assert "slab schedule" in outcrop("plan", "recipe.yaml").stdout
    assert sorted(tmp_path.rglob("*")) == before
    outcrop("run", "recipe.yaml")
    stages = json.loads(outcrop("plan", "recipe.yaml", "--json", "--set", "stages.model.lr=0.5").stdout)["stages"]
    reasons = [(stage["status"], stage["reason"]) for stage in stages.values()]
    assert reasons == [("reuse", "nothing changed")] * 3 + [("run", "lr changed"), ("run", "trained changed")]
    assert stages["model"]["memory_bytes"] > stages["model"]["buffer_bytes"] > 0


def test_info_lists_results(outcrop):
    assert outcrop("info", "test.store").exit_code == 2
    outcrop("run", "recipe.yaml", "parts")
    rows = [line.split() for line in outcrop("info", "test.store").stdout.splitlines()]
    assert rows[0][:5] == ["name", "type", "size", "age", "origin"]
    assert [(*row[:2], row[4]) for row in rows[1:]] == [
        ("graph", "ingest", "recipe.yaml:graph"),
        ("parts", "partition", "recipe.yaml:parts"),
    ]


def test_info_tells_the_points_of_a_sweep_apart(outcrop):
    outcrop("run", "recipe.yaml", "tiles", "--sweep", "stages.parts.parts=2,3")
    results = json.loads(outcrop("info", "test.store", "--json").stdout)["results"]
    assert [each["differences"] for each in results if each["type"] != "partition"] == [
        {},
        {"partition: parts": "2"},
        {"partition: parts": "3"},
    ]
    assert re.search(r"differs in\n.*\n.* parts=2\n", outcrop("info", "test.store").stdout)


def test_help_is_whole_and_there_is_a_version(outcrop):
    assert "..." not in outcrop("--help").stdout.partition("Commands:")[2]
    assert re.fullmatch(r"outcrop \d+\.\d+\S*\n", outcrop("--version").stdout)


def test_compiling_is_announced_once_and_only_when_it_happens(tmp_path):
    kernels = (f"@kernel(types.int64)\ndef {name}(x):\n    return x + 1\n" for name in ("one", "two"))
    source = "\n".join(["from numba import types", "from outcrop.stages.graph.jit.decorators import kernel", *kernels])
    (tmp_path / "kernels.py").write_text(source + "one(two(1))")
    runs = (subprocess.run([sys.executable, tmp_path / "kernels.py"], capture_output=True, check=True) for _ in "12")
    assert [done.stderr.count(b"compiling kernels") for done in runs] == [1, 0]


def test_a_terminal_gets_bars(outcrop):
    reader, writer = pty.openpty()
    command = [sys.executable, "-m", "outcrop.pipeline", "run", "recipe.yaml", "graph", "--json"]
    env = os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=writer, env=env) as process:
        os.close(writer)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):  # how a terminal ends
            while True:
                shown += os.read(reader, 1 << 16)
        assert json.load(process.stdout)["stages"]["graph"]["status"] == "ran"
    os.close(reader)
    assert "━" in shown.decode()


@pytest.mark.parametrize("command", ["run", "plan", "init", "info", "verify", "gc", "report"])
def test_a_command_has_help_and_names_a_missing_argument(command):
    """Both fail where typer is older than the click beside it."""
    helped, bare = (CliRunner().invoke(app, [command, *more], catch_exceptions=False) for more in (["--help"], []))
    assert (helped.exit_code, "--json" in helped.stdout) == (0, True)
    assert (bare.exit_code, "Missing argument" in bare.stderr) == (2, True)

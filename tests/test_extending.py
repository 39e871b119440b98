"""Results of other stores, other people's stages, and what a recipe cannot do."""

import json
import re
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from graphs import ROOT, preprocessing, run_stages, whole_pipeline, write_recipe
from typer.testing import CliRunner

from outcrop.pipeline import InputError, OutcropError, open_store, run
from outcrop.pipeline.cli.commands import app
from outcrop.pipeline.stage import registry

STAGE = re.search(r"```python\n(.*?)```", (ROOT / "docs/own-stages.md").read_text(), re.DOTALL)[1]


def snapshot(folder):
    return {path: (path.stat().st_size, path.stat().st_ctime_ns) for path in folder.rglob("*")}


def test_open_reads_another_store_where_it_lies(tmp_path, small):
    stages = whole_pipeline(small.ingest)
    first = run_stages(tmp_path, stages, None, "first.store")
    before, expected = snapshot(tmp_path / "first.store"), pq.read_table(tmp_path / "predictions.parquet")
    stages = {name: stages[name] for name in ("tiles", "model", "scores")}
    stages["parts"] = {"use": "open", "store": "first.store", "name": "parts"}
    second = run_stages(tmp_path, stages, None, "second.store")
    assert (second["parts"]["path"], second["parts"]["metrics"]) == (first["parts"]["path"], first["parts"]["metrics"])
    assert snapshot(tmp_path / "first.store") == before
    assert not list(tmp_path.glob("second.store/results/*/features"))

    # A third store reaches the first through the second.
    opened = {name: {"use": "open", "store": "second.store", "name": name} for name in ("tiles", "model")}
    (tmp_path / "predictions.parquet").unlink()
    run_stages(tmp_path, opened | {"scores": stages["scores"]}, None, "third.store")
    assert pq.read_table(tmp_path / "predictions.parquet") == expected
    assert open_store(tmp_path / "third.store")["tiles"].ids.tolist() == small.ids.tolist()

    shutil.move(tmp_path / "first.store", tmp_path / "moved.store")
    with pytest.raises(OutcropError, match="is gone"):
        open_store(tmp_path / "second.store")["tiles"].to_scipy()
    stages["parts"]["store"] = "moved.store"
    assert {report["status"] for report in run_stages(tmp_path, stages, None, "second.store").values()} == {"reused"}
    assert open_store(tmp_path / "second.store")["tiles"].to_scipy().shape == (600, 600)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"name": "grpah"}, "Did you mean 'graph'"),
        ({"store": "."}, "not an Outcrop store"),
        ({}, "opens a result of ingest"),
    ],
)
def test_a_wrong_open_is_named(tmp_path, small, keys, message):
    run_stages(tmp_path, preprocessing(small.ingest), None, "first.store", stages=["graph"])
    stages = {
        "parts": {"use": "open", "store": "first.store", "name": "graph", **keys},
        "tiles": {"use": "bcsr", "input": "parts"},
    }
    with pytest.raises(InputError, match=message):
        run_stages(tmp_path, stages)


@pytest.mark.parametrize("installed", [False, True])
def test_the_manuals_own_stage(tmp_path, small, monkeypatch, installed):
    module = tmp_path / ("installed_hubs.py" if installed else "hubs.py")
    module.write_text(STAGE)
    if installed:
        (info := tmp_path / "hubs-1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: hubs\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[outcrop.stages]\nhubs = installed_hubs:Hubs\n")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(registry, "stage_types", registry.stage_types.__wrapped__)
    stages = {
        "graph": {"use": "ingest", **small.ingest},
        "top": {"use": "hubs" if installed else "hubs:Hubs", "input": "graph", "count": 2},
    }
    report = run_stages(tmp_path, stages)["top"]
    degrees = np.bincount(small.data.edge_index[1])
    assert report["metrics"] == {"most": degrees.max()}
    assert (
        open_store(tmp_path / "test.store")["top"].path.joinpath("hubs.txt").read_text().split()[0]
        == small.ids[degrees.argmax()]
    )
    assert run_stages(tmp_path, stages)["top"]["status"] == "reused"
    module.write_text(STAGE.replace('"most"', '"top"'))
    assert list(run_stages(tmp_path, stages)["top"]["metrics"]) == ["most" if installed else "top"]
    with pytest.raises(InputError, match="Did you mean 'count'"):
        run(tmp_path / "recipe.yaml", overrides={"stages.top.cuont": 1})


@pytest.mark.parametrize(
    ("use", "message"),
    [
        ("nowhere:Stage", "no module 'nowhere'"),
        ("os:getcwd", "not a stage"),
        ("os:missing", "AttributeError"),
        ("a b:c", "module:Name"),
    ],
)
def test_a_wrong_use_is_named(tmp_path, use, message):
    with pytest.raises(InputError, match=message):
        run_stages(tmp_path, {"mine": {"use": use}})


def doubling(first, again):
    return f"a0: &a0 {first}\n" + "".join(f"a{n + 1}: &a{n + 1} {again.replace('@', f'*a{n}')}\n" for n in range(14))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stages: !!python/object/apply:os.mkdir [ran]", "not valid YAML"),
        (doubling("[x]", "[@, @, @, @, @, @, @, @, @]"), "20,000 values"),
        (doubling("{x: 1}", "{<<: [@, @, @, @, @, @, @, @, @]}"), "20,000 values"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 1000}]", "20,000 values"),
        ("a: " + "[" * 200_000, "16 levels"),
        ("#" * 300_000, "over 256KiB"),
    ],
    ids=["python", "aliases", "merges", "text", "nesting", "size"],
)
def test_a_recipe_runs_no_code_and_has_limits(tmp_path, monkeypatch, text, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        run("recipe.yaml")
    assert [path.name for path in tmp_path.iterdir()] == ["recipe.yaml"]


def test_an_output_cannot_land_among_the_inputs(tmp_path):
    with pytest.raises(InputError, match="is an input of 'graph'"):
        run_stages(tmp_path, whole_pipeline({"edges": "*.parquet"}))


def test_a_stage_that_prints_and_has_a_key_named_to(tmp_path):
    code = "from outcrop.pipeline import *\nclass Talk(Stage):\n to: str\n def run(self, context):\n"
    (tmp_path / "talking.py").write_text(code + "  print('hi')\n  return Outcome(metrics={'a': float(self.to)})\n")
    for to, status, answer in (("1", 0, '"a": 1.0'), ("2", 0, '"a": 2.0'), ("nan", 2, "not JSON")):
        recipe = write_recipe(tmp_path, {"talk": {"use": "talking:Talk", "to": to}})
        result = CliRunner().invoke(app, ["run", str(recipe), "--json"])
        assert result.exit_code == status
        assert answer in json.dumps(json.loads(result.stdout))

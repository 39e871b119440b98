"""The manual's commands and examples run, its reference is current, and every shipped recipe works."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
from graphs import ROOT, preprocessing, run_stages, weights_of
from ingesting import write_files
from sklearn.metrics import roc_auc_score
from test_datasets import ogb
from typer.testing import CliRunner

from outcrop.pipeline import open_store, run
from outcrop.pipeline.cli.commands import app
from outcrop.pipeline.recipe.yaml_document import parse_yaml
from outcrop.recipes.make_tables import make_tables

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RECOMMEND = ROOT / "recipes/recommend.yaml"  # its tutorial runs it


def blocks(page, *kinds):
    found = re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return [(kind, text) for kind, text in found if kind in kinds]


def follow(page, monkeypatch):
    """The test process holds far more than a command would, so it gets a larger budget."""
    for kind, text in blocks(page, "sh", "python", "yaml"):
        if kind == "yaml":
            for name in re.findall(r"\A# (\S+)\n", text):
                Path(name).write_text(text)
            continue
        if kind == "python":
            exec(text, {})
            continue
        for command, *words in map(shlex.split, text.replace("=2GiB", "=8GiB").splitlines()):
            if command == "cd":
                monkeypatch.chdir(words[0])
            elif command == "python":
                subprocess.run([sys.executable, *words], check=True)
            else:
                done = CliRunner().invoke(app, words, catch_exceptions=False)
                assert (command, done.exit_code) == ("outcrop", 0), done.stderr


def test_the_tutorial_and_the_experiments(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    follow("docs/tutorial.md", monkeypatch)
    rows, score = capsys.readouterr().out.splitlines()
    assert "'id': 'paper-0'" in rows and float(score.split()[0]) > 0.6
    Path("recipe.yaml").write_text(re.sub(r"epochs: \d+", "epochs: 2", Path("recipe.yaml").read_text()))
    follow("docs/experiments.md", monkeypatch)
    assert len(pq.read_table("predictions.lr=0.01,seed=0.parquet")) == 3000
    assert "model #7" in Path("report.html").read_text() and os.listdir("logs")


def test_the_tutorial_on_tables(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    follow("docs/tables-tutorial.md", monkeypatch)
    (_, shown), _ = blocks("docs/tables-tutorial.md", "yaml")
    assert parse_yaml(Path("recipe.yaml").read_text(), "")["stages"]["graph"] == parse_yaml(shown, "")["graph"]
    assert "'id': 'acct-000000', 'probabilities'" in capsys.readouterr().out
    scores, labels = pq.read_table("tomorrow.parquet").to_pandas(), make_tables(10_500, seed=1)["labels"].to_pandas()
    both = labels.merge(scores, left_on="account_id", right_on="id")
    assert roc_auc_score(both.is_fraud, both.probabilities.str[0]) > 0.86


def test_the_example_with_types(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    follow("docs/typed-graphs.md", monkeypatch)
    score, shown = capsys.readouterr().out.splitlines()
    assert float(score) > 0.9 and shown == "('user', 'watched', 'movie') [0 1 2]"
    assert pq.read_table("genres.parquet")["id"].to_pylist() == list(range(1500))


def test_the_tutorial_on_ratings(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    follow("docs/recommending.md", monkeypatch)
    assert parse_yaml(Path("recipe.yaml").read_text(), "") == parse_yaml(RECOMMEND.read_text(), "")
    assert capsys.readouterr().out.startswith("1 1 ")
    scores = run("recipe.yaml")["model"]["metrics"]
    assert scores["test"] > 0.28 and scores["baseline_test"] < 0.1
    top, rated = pq.read_table("top.parquet").to_pandas(), pd.read_csv("ratings.csv")
    assert top["rank"].tolist() == list(range(1, 11)) * 1000
    assert top.merge(rated, left_on=["src", "dst"], right_on=["user_id", "movie_id"]).empty


@pytest.mark.parametrize("page", ["docs/products.md", "docs/sampling.md", "docs/compression.md"])
def test_the_stages_that_a_page_shows(tmp_path, page):
    stages = preprocessing({}) | {"graph": {"use": "generate", "nodes": 2000, "edges": 8000, "features": 64}}
    for _, text in blocks(page, "yaml"):
        stages |= parse_yaml(text, page)
    assert {report["status"] for report in run_stages(tmp_path, stages).values()} == {"ran"}
    assert all((tmp_path / keys["to"]).exists() for keys in stages.values() if "to" in keys)


def test_the_readmes_recipe_and_the_python_interface(tmp_path, small, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [(_, recipe)] = blocks("README.md", "yaml")
    Path("recipe.yaml").write_text(recipe.replace("1GiB", "8GiB").replace(".npz", ".npy"))
    exec(blocks("docs/commands.md", "python")[0][1], names := {})
    assert names["data"].num_nodes == len(pq.read_table("predictions.parquet")) == 600


def test_the_pages_on_python(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "script"}
    for page in ("docs/pyg-tutorial.md", "README.md", "docs/python.md"):
        for _, text in blocks(page, "python"):
            exec(text.replace('"2GiB"', '"8GiB"'), names)
    in_memory, out_of_core, *_ = capsys.readouterr().out.splitlines()
    assert in_memory == out_of_core


def test_the_model_and_the_algorithm_of_ones_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (_, net), (_, model), _ = blocks("docs/own-models.md", "python", "yaml")
    (_, loop), (_, algorithm) = blocks("docs/sampling.md", "python")
    Path("nets.py").write_text(net)
    Path("mine.py").write_text(algorithm)
    graph = {"use": "generate", "nodes": 300, "edges": 1500, "features": 1433, "classes": 7}
    stages = preprocessing({}) | {"graph": graph} | parse_yaml(model, "own-models.md")
    stages["model"]["epochs"] = 2
    stages["walks"] = {"use": "sample", "input": "tiles", "algorithm": "mine:toward_hubs"}
    reports = run_stages(tmp_path, stages, None, "pubmed.store")
    assert reports["walks"]["metrics"]["instances"] == 300
    trained = runpy.run_path("nets.py")["Net"](1433, 7)
    trained.load_state_dict(weights_of(reports["model"]))
    exec(loop, names := {"open_store": open_store, "model": trained})
    assert names["logits"].shape == (names["graph"].to_pyg().train_mask.sum(), 7)


def test_the_reference_is_what_make_docs_writes():
    page = (ROOT / "docs/recipes.md").read_text()
    assert runpy.run_path(ROOT / "docs/reference.py")["filled"](page) == page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_scripts_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
    assert all((ROOT / script).exists() for script in re.findall(r"\b(?:benchmarks|tests)/\w+\.py", text))
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text()


@pytest.mark.parametrize("shipped", sorted({*ROOT.glob("recipes/*.yaml")} - {RECOMMEND}), ids=lambda path: path.stem)
def test_every_shipped_recipe(tmp_path, shipped):
    recipe, stages = shutil.copy(shipped, tmp_path), parse_yaml(shipped.read_text(), shipped.name)["stages"]
    overrides = {"stages.graph.nodes": 6000, "stages.graph.edges": 60_000}
    if folder := stages["graph"].get("dataset"):
        write_files(tmp_path / folder, ogb(binary=folder.endswith("-bin")))
        overrides = {"stages.model.epochs": 2}
    reports = run(recipe, overrides=overrides | {"resources.memory": None})
    metrics = [report["metrics"] for report in reports.values()]
    assert all(each.get("ratio", 10) >= 10 and (folder or each.get("test", 1) > 0.8) for each in metrics)
    for name in (name for name in stages if "to" in stages[name]):
        rows = reports[name]["metrics"].get("rows") or reports[name]["metrics"]["instances"]
        assert len(pq.read_table(tmp_path / stages[name]["to"])) == rows >= 100

"""`outcrop report`."""

import json
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from graphs import preprocessing, run_stages
from typer.testing import CliRunner

from outcrop.pipeline.cli.commands import app

NAMES = ["<script>document.title=1</script>", '"><img src=x onerror=alert(1)>', "_$\\frac{$ & </svg> 模型"]
LABEL = "<b>label</b>"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.texts = [], [], set()
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src")) or name.startswith("on")]

    def handle_data(self, data):
        self.texts.add((self.tags[-1] if self.tags else "", data.strip()))


def report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def written(tmp_path, small):
    nodes = tmp_path / "nodes.csv"
    nodes.write_text(nodes.read_text().replace("label", LABEL, 1))
    train = {"use": "train", "input": "tiles", "model": {"name": "gcn"}, "epochs": 3}
    own = [{"lr": 0.03}, {"metric": "f1_macro"}, {"model": {"name": "sage"}}]
    stages = preprocessing(small.ingest | {"nodes": {"path": nodes, "label": LABEL}}, parts=3)
    stages |= {name: train | keys for name, keys in zip(NAMES, own, strict=True)} | {"idle": train | {"epochs": 0}}
    reports = run_stages(tmp_path, stages, {"memory": "16GiB"})
    run_stages(tmp_path, {"graph": stages["graph"], "parts": stages["parts"] | {"parts": 2}})
    done = report(tmp_path / "test.store", "--to", tmp_path / "out" / "report.html", "--json")
    assert json.loads(done.stdout) == {"report": str(tmp_path / "out" / "report.html")}
    return tmp_path / "out" / "report.html", reports


def check_text_stays_text(page):
    assert not {"script", "img", "b", "link", "iframe"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert {(tag, name) for tag in ("td", "text") for name in NAMES} <= page.texts
    assert any(LABEL in text for _, text in page.texts)


def test_the_page_has_every_part_and_users_text_stays_text(written):
    path, reports = written
    check_text_stays_text(page := Page(path.read_text()))
    titles = {"Stages", "Training runs", "Loss and validation", "An epoch's time", "Partition quality", "Memory"}
    assert {("h2", title) for title in titles} <= page.texts
    labels = {"training loss", "validation accuracy", "validation f1_macro", "waiting", "budget", "partition × 2"}
    assert {("text", label) for label in labels} <= page.texts
    assert {("th", "lr"), ("th", "model.name"), ("td", "0.03"), ("td", "default"), ("td", "parts #2")} <= page.texts
    figures = reports[NAMES[0]]["metrics"]["test"], reports["parts"]["metrics"]["expansion"]
    assert {("td", f"{figure:.4g}") for figure in figures} <= page.texts


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the path")
def test_a_browser_reads_it_the_same_way(written, tmp_path):
    quiet = "gpu", "quic", "background-networking", "component-update", "sync"
    options = "--headless", "--no-sandbox", "--no-first-run", *(f"--disable-{each}" for each in quiet)
    command = ["chromium", *options, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", written[0].as_uri()]
    page = Page(subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout)
    check_text_stays_text(page)
    assert ("title", "test.store · Outcrop") in page.texts


def test_opened_results_and_stores_with_no_costs_or_results(tmp_path, small):
    run_stages(tmp_path, preprocessing(small.ingest))
    run_stages(tmp_path, {"far": {"use": "open", "store": "test.store", "name": "parts"}}, {}, "other.store")
    assert report(tmp_path / "other.store", "--to", tmp_path / "a.html").exit_code == 0
    assert {("h2", "Partition quality"), ("td", "far")} <= Page((tmp_path / "a.html").read_text()).texts
    shutil.rmtree(tmp_path / "test.store" / "results")
    assert report(tmp_path / "test.store", "--to", tmp_path / "a.html").exit_code == 0
    assert "no finished result" in (tmp_path / "a.html").read_text()
    for store, to, words in [
        ("none", "a.html", "not an Outcrop store"),
        ("test.store", "edges.csv", "End the name in .html"),
        ("test.store", "edges.csv/a.html", "inside the file"),
    ]:
        done = report(tmp_path / store, "--to", tmp_path / to)
        assert done.exit_code == 2 and words in done.stderr

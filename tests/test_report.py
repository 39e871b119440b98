"""`outcrop report`."""

import json
import math
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import pytest
from graphs import preprocessing, run_stages
from typer.testing import CliRunner

from outcrop.pipeline.base.files import checksum
from outcrop.pipeline.cli.commands import app
from outcrop.pipeline.report.charts import svg
from outcrop.pipeline.report.key_names import default_of, legends, short_names
from outcrop.pipeline.stage.registry import own_types
from outcrop.pipeline.stage.report_content import Entry, Lines
from outcrop.stages.train.report import sections

NAMES = ["<script>document.title=1</script>", '"><img src=x onerror=alert(1)>', "_$\\frac{$ & </svg> 模型"]
LABEL = "<b>label</b>"
HASH = re.compile(r"[0-9a-f]{24}")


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
    assert {(tag, name) for tag in ("td", "span") for name in NAMES} <= page.texts
    assert any(tag == "text" and text.startswith("<script>") for tag, text in page.texts)
    assert any(LABEL in text for _, text in page.texts)


def test_the_page_has_every_part_and_users_text_stays_text(written):
    path, reports = written
    check_text_stays_text(page := Page(path.read_text()))
    titles = {"Stages", "Training runs", "Loss and validation", "An epoch's time", "Partition quality", "Memory"}
    assert {("h2", title) for title in titles} <= page.texts
    labels = {"training loss", "validation accuracy", "validation f1_macro", "partition × 2"}
    assert {("text", label) for label in labels} | {("span", "waiting"), ("span", "budget")} <= page.texts
    assert {("th", "lr"), ("th", "model.name"), ("td", "0.03"), ("td", "default"), ("td", "parts #2")} <= page.texts
    assert ("span", f"{NAMES[2]}: epochs=3, lr=0.001, metric=default, model.name=sage") in page.texts
    assert {("th", "parts"), ("th", "parts asked for"), ("span", "parts #2: parts=2")} <= page.texts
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


def test_files_go_by_their_names_and_versions(tmp_path):
    edges = {"a&b.csv": "0,1\n", "copy.csv": "0,1\n", "day/part-0.csv": "0,2\n"}
    (tmp_path / "day").mkdir()
    for name, rows in edges.items():
        (tmp_path / name).write_text("src,dst\n1,2\n" + rows)

    def ingest(edges, **keys):
        run_stages(tmp_path, {"graph": {"use": "ingest", "edges": edges, **keys}})
        answer = CliRunner().invoke(app, ["info", str(tmp_path / "test.store"), "--json"]).stdout
        return [each["differences"].get("edges.path") for each in json.loads(answer)["results"]]

    ingest("a&b.csv")
    assert ingest(tmp_path / "copy.csv", undirected=True) == [None, None]
    (tmp_path / "a&b.csv").write_text("src,dst\n2,1\n0,1\n")
    ingest("a&b.csv")
    assert ingest("day") == (names := ["a&b.csv", "copy.csv", "a&b.csv (version 2)", "day"])
    report(tmp_path / "test.store", "--to", tmp_path / "a.html")
    texts = [text for _, text in Page((tmp_path / "a.html").read_text()).texts]
    assert all(any(f"edges: {name}" in text for text in texts) for name in names)
    assert not any(map(HASH.search, texts))


def test_a_store_of_format_1_gets_the_names_that_its_index_has(tmp_path):
    store = shutil.copytree(Path(__file__).parent / "released/format-1", tmp_path / "released") / "store"
    known = checksum(store.parent / "edges.csv")
    (store / "sources.json").write_text(json.dumps({"../edges.csv": [0, 0, 0, known]}))
    assert report(store, "--to", tmp_path / "a.html").exit_code == 0
    texts = [text for _, text in Page((tmp_path / "a.html").read_text()).texts]
    assert any("edges: edges.csv" in text and "nodes: unnamed input 1" in text for text in texts)
    assert not any(map(HASH.search, texts))


def test_keys_are_worded_for_a_legend():
    keys = {"ingest: edges.path": "e.csv", "split_edges: val": "0.1", "seed": "1", "partition: seed": "2"}
    assert list(short_names(keys, {"val"})) == ["edges", "split_edges: val", "seed", "partition: seed"]
    kin = {f"#{n}": dict.fromkeys("abcde", str(n // 2)) | {"f": str(n % 2)} for n in range(4)}
    assert legends(kin)["#2"] == "#2: a=1, f=0, …"
    for model, key, expected in [
        ({"name": "gcn"}, "model.hidden", "64"),
        ({"name": "gat"}, "model.heads", "1"),
        ({"name": "gcn"}, "model.heads", "none"),
        ({"class": "nets:Net"}, "model.hidden", "none"),
        ({"class": "nets:Net"}, "model.args.width", "none"),
        ({"name": "gcn"}, "init.path", "none"),
        ({"name": "gcn"}, "patience", "default"),
    ]:
        result = SimpleNamespace(use="train", identity={"parameters": {"model": model}})
        assert default_of(own_types(), result, key) == expected


def run_with(name, values):
    """Its validation error is its loss."""
    history = [{"epoch": epoch, "score": value} for epoch, value in enumerate(values, 1)]
    metrics = {"loss": values, "history": history, "metric": "rmse", "val": values[-1], "test": 1.0}
    metrics |= {"epoch_seconds": [1], "io_wait_seconds": 0, "bytes_read": 0, "bytes_written": 0}
    result = SimpleNamespace(metrics=metrics, identity={"parameters": {}})
    return Entry(name, name, name, result, {"lr": name}, {}, {})


def ticks(plot):
    """Return the figures on its y axis, as they are drawn."""
    axis = svg(Lines("epoch", [plot])).partition('id="ytick_1"')[2]
    return [float(text.replace("−", "-")) for text in re.findall(r">([\d.e+−-]+)</text>", axis)]


@pytest.mark.parametrize("wild", [[1.1, 3e30, 1e7], [1.1, math.inf, math.nan], [1.1, 900, 0.5]])
def test_runs_that_diverge_do_not_flatten_the_others(wild):
    runs = [run_with("wild", [1.1, 1e9, 1e9]), run_with("wilder", wild), run_with("good", [1.0, 0.6, 0.2])]
    (table,), (chart,), _ = (section.parts for section in sections(runs))
    assert list(table.rows[0].items())[:3] == [("run", "good"), ("val", "0.2"), ("test", "1")]
    assert list(chart.notes) == ["wild", "wilder"] and len(chart.plots) == 2
    assert all(min(drawn := ticks(plot)) <= 0.2 and 1 <= max(drawn) <= 1.2 for plot in chart.plots)


def test_an_axis_is_logarithmic_where_no_run_can_be_left_out():
    for runs in ([[1, 1e6, 0.5, 0.1]], [[1e6, 1e5, 1e4], [1, 0.5, 0.1]]):
        (chart,) = list(sections([run_with(str(at), own) for at, own in enumerate(runs)]))[1].parts
        assert min(drawn := ticks(chart.plots[0])) <= 1 and max(drawn) >= 1e5 and 0 not in drawn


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

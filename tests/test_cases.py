"""Layouts that people really have give their right result, or a refusal that names the key that settles them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from graphs import arrays_of

from outcrop.pipeline import InputError, run
from outcrop.pipeline.cli.commands import write_starter
from outcrop.pipeline.recipe.yaml_document import parse_yaml

CASES = Path(__file__).parent / "cases"
READ = {
    "pandas-header-shifts-rows": {"nodes": 12, "features": 3, "row": [0.13, -0.13, 0.64], "labels": [0, 1, 2] * 4},
    "header-true-drops-edge": {"edges": 4},
    "neo4j-type-between": {"nodes": 12},
    "edge-id-first": {"nodes": 12},
    "triples": {"nodes": 12},
    "float-ids-one-column": {"nodes": 12},
    "float-ids-nodes-int-edges": {"nodes": 12, "ids": list(range(12)), "features": 3},
    "r-1e05": {"ids": [99999, 100000, 100001]},
    "label-unknown": {"classes": [1, 2], "task": "binary"},
    "labels-plus-minus-one": {"classes": [-1, 1], "task": "binary"},
    "gephi-label": {"nodes": 12, "task": None},
    "one-hot": {"task": "multiclass"},
    "one-hot-multiclass": {"task": "multiclass"},
    "dgl-csv-init": {"features": 3, "row": [0.13, -0.13, 0.64], "split": [1] * 6 + [2] * 3 + [4] * 3},
    "dgl-csv-feat": {"features": 3},
    "elliptic-as-shipped": {"task": "binary", "classes": [1, 2], "row": [1, 0.13, -0.13, 0.64, 0.5]},
    "embedding-count-line": {"nodes": 12, "features": 3},
}
REFUSED = {
    "pandas-header-edges": "the header that pandas writes.*`edges.header`",
    "adjacency-matrix-bare": "adjacency matrix.*`edges.src`",
    "bipartite-overlap": "two kinds of node.*`edges.same_nodes: true`",
    "excel-rounded-ids": "line 2: .* has lost digits.*`ids: text`",
    "missing-value-as-node": "line 2: .*'NaN' marks a missing value.*`ids: text`",
    "total-row-node": "line 8: .*'Total' looks like.*`ids: text`",
    "one-based": "`first_id: 1`",
    "labels-id-pairs": "rows of node and group.*`nodes.label`",
}


def started(tmp_path, name):
    recipe = shutil.copytree(CASES / name, tmp_path / name) / "recipe.yaml"
    if not recipe.exists():
        write_starter(recipe.parent)
    return recipe


def test_every_case_is_listed():
    assert sorted(READ | REFUSED) == sorted(path.name for path in CASES.iterdir())


@pytest.mark.parametrize("name", READ)
def test_read(tmp_path, name):
    recipe, expected = started(tmp_path, name), dict(READ[name])
    model = parse_yaml(recipe.read_text(), name)["stages"].get("model")
    trains = bool(model and "task" in expected)
    reports = run(recipe, ["model" if trains else "graph"], overrides={"stages.model.epochs": 2} if trains else {})
    arrays = arrays_of(reports["graph"])
    if row := expected.pop("row", None):
        np.testing.assert_allclose(arrays["features"][0], row, rtol=1e-6)
    found = {key: array.tolist() for key, array in arrays.items()} | reports["graph"]["metrics"]
    found["task"] = model and model["task"]
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize("name", REFUSED)
def test_refused(tmp_path, name):
    with pytest.raises(InputError, match=REFUSED[name]):
        run(started(tmp_path, name), ["graph"])


@pytest.mark.parametrize(
    ("name", "keys", "nodes"),
    [
        ("pandas-header-edges", {"edges": {"path": "edges.csv", "header": True}}, 12),
        ("bipartite-overlap", {"edges": {"path": "ratings.csv", "same_nodes": True}}, 3),
        ("missing-value-as-node", {"ids": "text"}, 6),
        ("float-ids-one-column", {"ids": "text"}, 24),
        ("one-based", {"first_id": 1}, 12),
    ],
)
def test_the_key_settles_it(tmp_path, name, keys, nodes):
    overrides = {f"stages.graph.{key}": value for key, value in keys.items()}
    assert run(started(tmp_path, name), ["graph"], overrides=overrides)["graph"]["metrics"]["nodes"] == nodes

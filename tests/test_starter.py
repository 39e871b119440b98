"""`outcrop init` writes a recipe that runs as it is."""

import numpy as np
import pytest
from graphs import public
from ingesting import write_files
from test_datasets import graphbolt, ogb
from typer.testing import CliRunner

from outcrop.pipeline import run
from outcrop.pipeline.cli import app


def init(folder):
    return CliRunner().invoke(app, ["init", str(folder)], catch_exceptions=False)


def started(folder):
    assert init(folder).exit_code == 0
    return run(folder / "recipe.yaml", overrides={"stages.model.epochs": 2})


@pytest.mark.parametrize(
    ("pattern", "metric", "features"),
    [
        ("cora/*", "accuracy", 1433),
        ("minesweeper/*", "roc_auc", 7),
        ("blogcatalog3/*", "f1_micro", 64),
        ("formats/cora.c*", "accuracy", 1433),
    ],
)
def test_public_folders(tmp_path, pattern, metric, features):
    for path in public("").glob(pattern):
        (tmp_path / path.name).symlink_to(path)
    reports = started(tmp_path)
    assert (reports["model"]["metrics"]["metric"], reports["graph"]["metrics"]["features"]) == (metric, features)
    assert (tmp_path / "predictions.parquet").exists()


ROWS = "".join(f"n{node},x,{node / 3},{node % 2},{node / 7}\n" for node in range(20))


@pytest.mark.parametrize(
    ("files", "metric", "features"),
    [
        (ogb(), "accuracy", 5),
        (graphbolt(), "accuracy", 5),
        ({"edges.csv": ",u,v\n0,1,2\n", "nodes.txt": "0 a train\n1 b train\n2 c test\n"}, "accuracy", 64),
        (
            {"edges.txt": "0 1\n", "x.txt": "0.5 1\n1.5 2\n0 0\n", "y.txt": "0\n1\n2\n", "split/train.txt": "0\n1\n"},
            "accuracy",
            2,
        ),
        (
            {
                "edge_index.npy": [[0, 1, 2], [1, 2, 3]],
                "x.npy": np.eye(9),
                "y.npy": np.arange(9) % 3,
                "train.npy": [0, 1, 2],
            },
            "accuracy",
            9,
        ),
        (
            {
                "it's: #links.csv": "id,Source,Target,Weight\n0,n1,n2,2\n",
                "nodes.csv": "node,note,a: b,on,target\n" + ROWS,
            },
            "rmse",
            2,
        ),
    ],
)
def test_other_folders(tmp_path, files, metric, features):
    write_files(tmp_path, files)
    reports = started(tmp_path)
    assert (reports["model"]["metrics"]["metric"], reports["graph"]["metrics"]["features"]) == (metric, features)


def test_without_labels_it_stops_at_the_tiles_and_overwrites_nothing(tmp_path):
    assert "no file of edges" in init(tmp_path).stderr
    write_files(tmp_path, {"web.txt": "# a list\n1 2\n", "README.txt": "About it."})
    assert init(tmp_path).exit_code == 0
    assert list(run(tmp_path / "recipe.yaml")) == ["graph", "parts", "tiles"]
    (tmp_path / "recipe.yaml").write_text("mine")
    assert (init(tmp_path).exit_code, (tmp_path / "recipe.yaml").read_text()) == (2, "mine")

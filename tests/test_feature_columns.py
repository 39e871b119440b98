"""Features from the columns of a node table: their names, and lists in one cell."""

import csv
import io
from itertools import product

import numpy as np
import pyarrow as pa
import pytest
from graphs import run_stages
from ingesting import ingest, write_files

from outcrop.pipeline import open_store
from outcrop.pipeline.base.errors import InputError
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.io.formats.number_lists import holds_number_lists
from outcrop.stages.io.formats.table import Expected
from outcrop.stages.io.readers import open_table

EDGES = "src,dst\n0,1\n1,2\n"


def test_features_are_named_in_every_later_graph(tmp_path):
    nodes = {"id": [0, 1, 2], "feat": [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]], "age": [7, 8, 9]}
    write_files(tmp_path, {"edges.csv": EDGES, "nodes.parquet": nodes})
    graph = {"use": "ingest", "edges": "edges.csv", "nodes": {"path": "nodes.parquet", "features": ["age", "feat"]}}
    run_stages(tmp_path, {"graph": graph, "parts": {"use": "partition", "input": "graph"}})
    for name in ("graph", "parts"):
        assert open_store(tmp_path / "test.store")[name].feature_names == ["age", "feat[0]", "feat[1]"]


def test_features_without_names(tmp_path):
    assert ingest(tmp_path, {"edges.csv": EDGES, "features.npy": np.eye(3)})[0].feature_names is None
    files = {"edges.csv": EDGES, "nodes.csv": "0,0.5\n1,1.5\n2,2.5\n"}
    assert ingest(tmp_path, files, nodes={"path": "nodes.csv", "features": 1})[0].feature_names is None


VECTORS = np.random.default_rng(0).normal(size=(3, 20)).round(3) * [[1], [1], [1e-6]]
SPELLINGS = {
    "commas": lambda row: ",".join(map(str, row)),
    "dgl": lambda row: ", ".join(map(str, row)),
    "semicolons": lambda row: ";".join(map(str, row)),
    "blanks": lambda row: " ".join(map(str, row)),
    "python": lambda row: str(row.tolist()),
    "tuple": lambda row: str(tuple(row.tolist())),
    "postgres": lambda row: "{" + ",".join(map(str, row)) + "}",
    "numpy": str,  # over several lines
    "numpy-scalars": lambda row: str(list(row)),
    "numpy-repr": lambda row: repr(row.astype(np.float32)),
}


def with_cells(folder, cells, delimiter=",", features="feat"):
    text = io.StringIO()
    rows = [(at, cell, 7 + at) for at, cell in enumerate(cells)]
    csv.writer(text, delimiter=delimiter).writerows([("id", "feat", "age"), *rows])
    files = {"edges.csv": EDGES, "nodes.csv": text.getvalue()}
    return ingest(folder, files, nodes={"path": "nodes.csv", "features": features})[0]


@pytest.mark.parametrize(
    ("spelling", "delimiter"),
    [*((name, ",") for name in SPELLINGS), *product(("commas", "semicolons", "numpy"), ";\t")],
)
def test_a_list_in_one_cell(tmp_path, spelling, delimiter):
    cells = list(map(SPELLINGS[spelling], VECTORS))
    assert holds_number_lists(pa.array([*cells, None]))
    graph = with_cells(tmp_path, cells, delimiter, ["age", "feat"])
    np.testing.assert_allclose(graph.to_pyg().x, np.c_[[7, 8, 9], VECTORS], rtol=1e-6)
    assert graph.feature_names == ["age", *(f"feat[{at}]" for at in range(20))]


@pytest.mark.parametrize(("spelling", "width"), [("python", 8000), ("numpy", 600), ("numpy", 1000)])
def test_long_lists_are_read_and_their_rows_foreseen(tmp_path, spelling, width):
    vectors = np.random.default_rng(0).normal(size=(3, width))
    graph = with_cells(tmp_path, map(SPELLINGS[spelling], vectors))
    np.testing.assert_allclose(graph.to_pyg().x, vectors, atol=1e-6)
    assert open_table(File(path=tmp_path / "nodes.csv"), Expected(1, lambda cells: "id" in cells)).rows in range(2, 6)


def test_a_list_in_a_parquet_string(tmp_path):
    files = {"edges.csv": EDGES, "nodes.parquet": {"id": [0, 1, 2], "feat": ["[1,0]", "[0,1]", "[2,5]"]}}
    graph, _ = ingest(tmp_path, files, nodes={"path": "nodes.parquet", "features": "feat"})
    assert graph.to_pyg().x.tolist() == [[1, 0], [0, 1], [2, 5]]


def test_a_decimal_comma_parts_no_list(tmp_path):
    assert with_cells(tmp_path, ["0,5", "1,25", "3"], ";").to_pyg().x.tolist() == [[0.5], [1.25], [3]]
    assert with_cells(tmp_path, ["0,5;1", "1,25;2", "3;4"], ";").to_pyg().x.tolist() == [[0.5, 1], [1.25, 2], [3, 4]]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["0,5", "1,25", "3,0"], "line 2, 'feat': the feature is '0,5'"),
        (["1,234.5", "2,000.0", "3,100.25"], "line 2, 'feat': the feature is '1,234.5'"),
        (["1 234", "2 000", "3 100"], "line 2, 'feat': the feature is '1 234'"),
        (["(1.5)", "(2.5)", "(3.5)"], r"line 2, 'feat': the feature is '\(1.5\)'"),
        (["1,2,3", "4,5", "6,7,8"], "line 3, 'feat': the list has 2 values, and the first has 3"),
        (["1,2,3", "4,5,6", "7,x,9"], "line 4, 'feat': the feature is 'x'"),
        ([str(np.arange(2000.0))] * 3, "line 2, 'feat': the list was printed with `...`"),
        (["[[1, 2], [3, 4]]"] * 3, "line 2, 'feat': the feature is"),
    ],
)
def test_cells_that_are_no_lists_of_features(tmp_path, cells, message):
    assert holds_number_lists(pa.array(cells)) == ("..." in message)
    with pytest.raises(InputError, match=message):
        with_cells(tmp_path, cells)


@pytest.mark.parametrize("cell", ["", "1,,3", "1,nan,3"])
def test_a_missing_value_in_a_list(tmp_path, cell):
    with pytest.raises(InputError, match="line 3, 'feat': the feature is empty or NaN"):
        with_cells(tmp_path, ["1,2,3", cell, "7,8,9"])

"""Published files, Parquet folders and arrays give what SciPy, pandas and NumPy read from them."""

import io
from pathlib import Path

import numcodecs
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.io
import scipy.sparse as sp
import zarr
from graphs import TINY, arrays_of, public, run_stages, whole_pipeline
from ingesting import edges_of, ingest

from outcrop.pipeline import InputError


def assert_same(matrix, other):
    assert matrix.shape == other.shape
    np.testing.assert_allclose((matrix - sp.csr_array(other, dtype=np.float32)).data, 0, atol=0)


@pytest.mark.parametrize(("name", "nodes", "entries"), [("chesapeake", 39, 170), ("GD01_b", 18, 37), ("LFAT5", 14, 30)])
def test_published_matrix_market(tmp_path, name, nodes, entries):
    path = public(f"formats/{name}.mtx")
    graph, _ = ingest(tmp_path, {}, edges=path)
    assert graph.ids.tolist() == list(range(1, nodes + 1))
    assert (graph.to_scipy() if name == "GD01_b" else sp.tril(graph.to_scipy())).nnz == entries
    assert_same(graph.to_scipy(), scipy.io.mmread(path))


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
def test_matrix_market_as_scipy_writes_it(tmp_path, symmetry):
    half = sp.random_array((40, 40), density=0.03, rng=0, dtype=np.float32)
    matrix = {"general": half, "symmetric": half + half.T, "skew-symmetric": half - half.T}[symmetry]
    scipy.io.mmwrite(text := io.BytesIO(), matrix, symmetry=symmetry, comment="two\nlines")
    graph, _ = ingest(tmp_path, {"edges.mtx": text.getvalue(), "features.npy": np.eye(40)})
    assert_same(graph.to_scipy(), matrix)
    assert ingest(tmp_path, {}, edges={"path": "edges.mtx", "weight": False})[0].to_pyg().edge_weight is None


@pytest.mark.parametrize(
    ("name", "nodes", "entries", "comment"),
    [("wiki-Vote.txt", 7115, 103689, "#"), ("foodweb-baydry.konect", 128, 2137, "%"), ("cora.cites", 2708, 5429, None)],
)
def test_published_lists(tmp_path, name, nodes, entries, comment):
    graph, report = ingest(tmp_path, {}, edges=public(f"formats/{name}"))
    assert (report["metrics"]["nodes"], report["metrics"]["edges"]) == (nodes, entries)
    frame = pd.read_csv(public(f"formats/{name}"), sep=r"\s+", comment=comment, header=None)
    ids, rows = np.unique(frame[[0, 1]].to_numpy().T, return_inverse=True)
    assert graph.ids.tolist() == ids.tolist()
    assert_same(graph.to_scipy(), sp.coo_array((frame.get(2, np.ones(entries)), tuple(rows)), shape=(nodes, nodes)))


def test_published_ogb_folder(tmp_path):
    graph, report = ingest(tmp_path, {}, dataset=public("formats/ogbl-ddi"))
    assert (report["metrics"]["nodes"], report["metrics"]["edges"]) == (4267, 1_067_911)
    frame = pd.read_csv(public("formats/ogbl-ddi/raw/edge.csv.gz"), header=None)
    assert_same(graph.to_scipy(), sp.coo_array((np.ones(len(frame)), (frame[0], frame[1])), shape=(4267, 4267)))


def test_the_original_cora_trains_as_it_is(tmp_path):
    content = public("formats/cora.content.gz")
    keys = {"edges": public("formats/cora.cites"), "nodes": {"path": content, "label": 1434, "features": "1..1433"}}
    keys |= {"undirected": True, "split": {"train": 0.6, "val": 0.2, "test": 0.2}}
    reports = run_stages(tmp_path, whole_pipeline(keys, epochs=30, lr=0.01))
    frame, predicted = pd.read_csv(content, sep="\t", header=None), pd.read_parquet(tmp_path / "predictions.parquet")
    np.testing.assert_array_equal(arrays_of(reports["graph"])["features"], frame.iloc[:, 1:-1])
    assert predicted["id"].tolist() == frame[0].tolist()
    assert (predicted["prediction"] == frame[1434]).mean() > reports["model"]["metrics"]["test"] > 0.83


def test_a_symmetric_konect_file_goes_both_ways(tmp_path):
    graph, _ = ingest(tmp_path, {"edges.konect": "% sym unweighted\n1 2 1 999\n2\t3 1 999\n"})
    assert edges_of(graph) == [(1, 2), (2, 1), (2, 3), (3, 2)]


SPARK = {
    "edges/_SUCCESS": "",
    "edges/.part-2.parquet.crc": "crc",
    "edges/_temporary/part-9.parquet": "half written",
    "edges/part-2.parquet": {"a": pa.array([1, 2], pa.int32()), "b": [2, 3]},
    "edges/part-3.parquet": {"a": pa.array([], pa.int32()), "b": pa.array([], pa.int64())},
    "edges/part-10.parquet": {"b": [1], "a": [3]},
}
TEXT_PARTS = {
    "edges/part-0": "",
    "edges/part-1": "src,dst\n1,2\n",
    "edges/part-2": "2,3\n",
    "edges/part-3": "DST,SRC\n1,3",
}


@pytest.mark.parametrize(
    ("files", "path"), [(SPARK, "edges"), (SPARK, "edges/*.parquet"), (SPARK, "**/part-*"), (TEXT_PARTS, "edges")]
)
def test_folders_and_globs(tmp_path, files, path):
    (folder := tmp_path / "odd [1]*").mkdir()
    assert edges_of(ingest(folder, files, edges=path)[0]) == [(1, 2), (2, 3), (3, 1)]
    assert ingest(folder, {}, edges=path)[1]["status"] == "reused"
    more = {"edges/part-11.parquet": {"a": [7], "b": [7]}} if files is SPARK else {"edges/part-4": "7,7\n"}
    assert edges_of(ingest(folder, more, edges=path)[0])[-1] == (7, 7)


def test_folder_names_are_columns_and_parts_keep_their_order(tmp_path):
    files = {
        "edges.csv": "5,6\n",
        "nodes/split=train/label=1/part-10.parquet": {"id": [6]},
        "nodes/split=train/label=1/part-9.parquet": {"id": [5]},
        "nodes/split=__HIVE_DEFAULT_PARTITION__/label=0/part-0.parquet": {"id": [9]},
    }
    arrays = arrays_of(ingest(tmp_path, files)[1])
    assert [arrays[name].tolist() for name in ("ids", "split", "labels", "classes")] == [
        [9, 5, 6],
        [0, 1, 1],
        [0, 1, 1],
        [0, 1],
    ]


@pytest.mark.parametrize(
    ("column", "ids"),
    [
        (pa.array([2**64 - 1, 3], pa.uint64()), [3, 2**64 - 1]),
        (pa.array([-(2**63), 2**63 - 1]), [-(2**63), 2**63 - 1]),
        (pa.array(["7", "10"]).dictionary_encode(), ["10", "7"]),
    ],
)
def test_typed_ids_keep_their_type(tmp_path, column, ids):
    graph, _ = ingest(tmp_path, {"edges.parquet": {"src": column, "dst": column.take([1, 0])}})
    assert (graph.ids.tolist(), edges_of(graph)) == (ids, [tuple(ids), tuple(ids[::-1])])


@pytest.mark.parametrize("kind", [pa.list_(pa.float32()), pa.large_list(pa.float64()), pa.list_(pa.float16(), 3)])
def test_features_in_a_list_column(tmp_path, kind):
    values = np.arange(30, dtype=kind.value_type.to_pandas_dtype()).reshape(10, 3)
    nodes = {"id": np.arange(10), "x": pa.array(list(values), kind), "flag": np.arange(10) > 4}
    files, keys = {"edges.csv": "0,1\n", "nodes.parquet": nodes}, {"path": "nodes.parquet", "features": "x"}
    np.testing.assert_array_equal(
        ingest(tmp_path, files, nodes=keys)[0].features,
        values.astype("f2" if values.itemsize == 2 else "f4"),
        strict=True,
    )
    both = ingest(tmp_path, files, nodes=keys | {"features": ["flag", "x"]})[0].features
    np.testing.assert_array_equal(both, np.column_stack([nodes["flag"], values]))


def test_a_new_column_beside_the_features_does_not_read_them_again(tmp_path):
    nodes, keys = {"id": [0, 1], "x": [[1.0], [2.0]]}, {"path": "nodes.parquet", "features": "x"}
    reports = [
        ingest(tmp_path, {"edges.csv": "0,1\n", "nodes.parquet": nodes | change}, nodes=keys)[1]
        for change in ({}, {"label": [0, 1]}, {"x": [[1.0], [3.0]]})
    ]
    first, second, third = (Path(report["path"], "features/zarr.json") for report in reports)
    assert (first.samefile(second), first.samefile(third)) == (True, False)


@pytest.mark.parametrize("chunks", [(700, 11), (64, 4), (5000, 1)])
@pytest.mark.parametrize("version", [2, 3])
def test_zarr_arrays(tmp_path, chunks, version):
    rng = np.random.default_rng(0)
    arrays = {
        "x": rng.random((5000, 11), np.float32),
        "edges": rng.integers(5000, size=(2, 30)),
        "y": np.arange(5000) % 3,
    }
    group = zarr.open_group(tmp_path / "graph.zarr", mode="w", zarr_format=version)
    for name, values in arrays.items():
        group.create_array(name, data=values, chunks=chunks[: values.ndim])
    keys = {"edges": {"path": "graph.zarr", "array": "edges"}, "features": "graph.zarr/x", "labels": "graph.zarr/y"}
    graph, _ = ingest(tmp_path, {}, TINY, **keys)
    assert edges_of(graph) == sorted(map(tuple, arrays["edges"].T.tolist()))
    np.testing.assert_array_equal(graph.to_pyg().x, arrays["x"])
    np.testing.assert_array_equal(graph.to_pyg().y, arrays["y"])


def test_raw_binary_under_any_name(tmp_path):
    x, y = np.arange(12, dtype="f4").reshape(4, 3), np.array([1, 0, 2, 1], "f4")
    files = {
        "edges.bin": np.array([[0, 1], [2, 3], [3, 0]], "i8").tobytes(),
        "x.npy": x.tobytes(),
        "y.npy": y.tobytes(),
    }
    keys = {
        "edges": {"path": "edges.bin", "dtype": "int64", "shape": [-1, 2]},
        "features": {"path": "x.npy", "format": "raw", "dtype": "float32", "shape": [4, 3]},
        "labels": {"path": "y.npy", "dtype": "float32", "shape": 4},
    }
    graph, _ = ingest(tmp_path, files, **keys)
    assert edges_of(graph) == [(0, 1), (2, 3), (3, 0)]
    assert (graph.to_pyg().x.tolist(), graph.to_pyg().y.tolist()) == (x.tolist(), y.tolist())


@pytest.mark.parametrize("spell", [int, "n{}".format])
def test_random_features_follow_the_node(tmp_path, spell):
    def features(nodes, **keys):
        files = {"edges.parquet": {"a": [spell(1)], "b": [spell(2)]}, "nodes.parquet": {"id": list(map(spell, nodes))}}
        return ingest(tmp_path, files, features={"random": 500, **keys})[0].features.compute()

    first = features([1, 2, 3, 4])
    np.testing.assert_array_equal(features([3, 9, 2, 1])[[3, 2, 0]], first[:3])
    np.testing.assert_allclose(np.cov(np.vstack([first, features([1, 2], seed=1)])), np.eye(6), atol=0.2)


EDGE = {"edges.csv": "0,1\n"}
LISTS = {"nodes": {"path": "nodes.parquet", "features": "x"}}


@pytest.mark.parametrize(
    ("files", "keys", "message"),
    [
        ({"edges/a.csv": "src,dst\n1,2\n", "edges/b.csv": "src,dst\n1,2\n3,\n"}, {}, "b.csv, line 3: an id is empty"),
        ({"edges/a.parquet": {"a": [1], "b": [2]}, "edges/b.parquet": {"a": [1], "c": [2]}}, {}, "files of one table"),
        ({"edges/_SUCCESS": ""}, {}, "has no files"),
        ({"edges/a.parquet": {"a": [1], "b": [2]}, "edges/_delta_log/0.json": "{}"}, {}, "Delta table"),
        ({"edges.pt": b"\x80\x04"}, {}, "a pickle"),
        ({"edges.npy": np.array([[2.0**25, 1, 2], [1, 2, 3]], "f4")}, {}, "are rounded"),
        (EDGE | {"nodes.parquet": {"id": [0, 1], "x": [[1, 2], [3]]}}, LISTS, "row 1 .*'x': the list has 1 values"),
        (EDGE | {"nodes.parquet": {"id": [0, 1], "x": [None, [3]]}}, LISTS, "row 0 .*'x': the feature is empty"),
        (EDGE | {"nodes.parquet": {"id": [0, 1], "x": [{"a": 1}] * 2}}, LISTS, "'x' holds struct"),
        (
            EDGE | {"nodes.csv": "0,1,a\n1,2,b\n"},
            {"nodes": {"path": "nodes.csv", "label": 2, "features": "1..2"}},
            "is two of",
        ),
        (EDGE | {"features.csv": "id,a\n0,1\n1,2\n"}, {}, "not an array"),
        (EDGE | {"features.npy": bytes(24)}, {}, "give its `dtype` and `shape`"),
        (EDGE | {"x": bytes(24)}, {"features": {"path": "x", "dtype": "f2", "shape": [2, 3]}}, "24 bytes.* takes 12"),
        (EDGE | {"x": bytes(16)}, {"features": {"path": "x", "dtype": "O", "shape": [2]}}, "holds object"),
        (EDGE | {"features.npz": {"a": np.eye(2), "b": np.eye(2)}}, {}, "Name one of them in `array`"),
        (EDGE | {"features.npz": {"a": np.array([{}, {}])}}, {}, "holds object"),
        (EDGE, {"features": {"random": 4, "sed": 1}}, "Did you mean 'seed'"),
        (EDGE | {"labels.npy": [0, 1, 0, 1], "t.npy": [True, False]}, {"split": {"train": "t.npy"}}, "mask of 2"),
        ({"edges.txt": "0.0e+00 1.5e+00\n", "labels.npy": [0, 1]}, {}, "Write ids as whole numbers"),
        (EDGE, {"edges": {"path": "edges.csv", "weight": 0}}, "the weight and an endpoint"),
        ({}, {}, "Give `edges`, or `dataset`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(tmp_path, files, keys, message):
    with pytest.raises(InputError, match=message):
        ingest(tmp_path, files, **keys)


def test_a_zarr_array_of_pickles_is_refused(tmp_path):
    zarr.create_array(tmp_path / "x", shape=(2, 2), dtype="f4", zarr_format=2, filters=[numcodecs.Pickle()])
    with pytest.raises(InputError, match="pickle"):
        ingest(tmp_path, EDGE, features="x")


@pytest.mark.parametrize("ids", [[4, 5, 6], [9, 5, 4]])
def test_what_pandas_does_with_an_index(tmp_path, ids):
    """It stores an index last, or in the metadata alone if it counts evenly."""
    frame = pd.DataFrame({"id": ids, "other": ids[::-1], "w": [1.0, 2.0, 3.0]})
    frame.set_index("id").to_parquet(tmp_path / "indexed.parquet")
    frame.iloc[[2, 0, 1]].to_parquet(tmp_path / "shuffled.parquet")
    frame.iloc[[2, 0, 1]][["other"]].to_parquet(tmp_path / "train.parquet")
    with pytest.raises(InputError, match="do not look like source and target"):
        ingest(tmp_path, {}, edges="indexed.parquet")
    edges = {"path": "indexed.parquet", "src": "id", "dst": "other"}
    graph, _ = ingest(tmp_path, {}, edges=edges, nodes="indexed.parquet", split={"train": "train.parquet"})
    assert (graph.ids.tolist(), edges_of(graph)) == (ids, sorted(zip(ids, ids[::-1], strict=True)))
    assert graph.to_pyg().train_mask.all()
    graph, _ = ingest(tmp_path, {}, edges=edges, nodes={"path": "shuffled.parquet", "features": "*"})
    assert graph.features.shape == (3, 2)


def test_bare_text_rows_number_the_nodes(tmp_path):
    np.savetxt(tmp_path / "x.txt", x := np.arange(6).reshape(3, 2))
    np.savetxt(tmp_path / "y.txt", [2, 0, 1])
    keys = {key: {"path": f"{name}.txt", "header": False} for key, name in (("features", "x"), ("labels", "y"))}
    data = ingest(tmp_path, EDGE, **keys)[0].to_pyg()
    assert (data.x.tolist(), data.y.tolist()) == (x.tolist(), [2, 0, 1])

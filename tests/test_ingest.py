"""Files in, the right graph out, or one clear error."""

import gzip

import numpy as np
import pytest
import scipy.sparse as sp
from graphs import TINY, arrays_of
from ingesting import edges_of, ingest

from outcrop.pipeline import InputError

EDGES = [(10, 30), (30, 10), (-5, 10), (2**40, 2**40)]


def text(header="src,dst\n", row="{},{}\n"):
    return header + "".join(row.format(*edge) for edge in EDGES)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("edges.csv", text()),
        ("edges.csv", text("")),
        ("edges.csv", text("user,item,when\n", "{},{},today\n")),
        ("edges.csv", text("\ufeffSource;Target\r\n", "{};{}\r\n")),
        ("edges.csv", text("src,dst\r", "{},{}\r")),
        ("edges.csv", text("An export, from today\n\nsrc, dst\n", " {} , {} \n\n,\n")),
        ("edges.csv", text('"src","dst"\n', '"{}","{}"\n').strip()),
        ("edges.txt", text("# a comment\n# From\tTo\n", "{}\t{}\n")),
        ("edges.csv.gz", gzip.compress(text().encode(), mtime=0)),
        ("edges.it's [1].csv", text()),
        ("edges.npy", np.array(EDGES)),
        ("edges.npy", np.array(EDGES).T),
        ("edges.npy", np.ascontiguousarray(np.array(EDGES, ">i8").T)),
        ("edges.npy", np.array(EDGES, float)),
        ("edges.parquet", {"a": [edge[0] for edge in EDGES], "b": [edge[1] for edge in EDGES]}),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("edges") else "",
)
def test_every_form_gives_the_same_graph(tmp_path, name, content):
    graph, _ = ingest(tmp_path, {name: content})
    assert graph.ids.tolist() == [-5, 10, 30, 2**40]
    assert edges_of(graph) == sorted(EDGES)


@pytest.mark.parametrize("odd", ["007", "A12", "7.5", "Zoë", "+7", "12e34", "0x7", "a,b", "#7", str(2**63)])
@pytest.mark.parametrize("listed", [False, True])
def test_ids_are_integers_only_if_all_read_back_as_typed(tmp_path, odd, listed):
    files = {"edges.csv": f'src,dst\n7,10\n"{odd}",7\n'} | ({"nodes.csv": f'id\n7\n"{odd}"\n10\n'} if listed else {})
    graph, _ = ingest(tmp_path, files)
    assert graph.ids.tolist() == (["7", odd, "10"] if listed else sorted(["7", "10", odd]))
    assert edges_of(graph) == sorted([("7", "10"), (odd, "7")])


@pytest.mark.parametrize("spell", [int, "node {}".format])
def test_many_ids_found_in_a_small_budget(tmp_path, spell):
    pairs = [(spell(a), spell(b)) for a, b in (np.random.default_rng(0).integers(8000, size=(60_000, 2)) * 77).tolist()]
    graph, report = ingest(tmp_path, {"edges.csv": "src,dst\n" + "".join(f"{a},{b}\n" for a, b in pairs)}, TINY)
    assert edges_of(graph) == sorted(set(pairs))
    assert graph.ids.tolist() == sorted({node for pair in pairs for node in pair})
    assert report["peak_buffer_bytes"] <= 4 << 20


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [(0, 1, 3), (1, 0, 2.5), (1, 2, -1), (2, 2, 8)]),
        ({"self_loops": "drop"}, [(0, 1, 3), (1, 0, 2.5), (1, 2, -1)]),
        ({"undirected": True}, [(0, 1, 3), (1, 0, 3), (1, 2, -1), (2, 1, -1), (2, 2, 8)]),
        ({"duplicates": "keep"}, [(0, 1, 1), (0, 1, 2), (1, 0, 2.5), (1, 2, -1), (2, 2, 4), (2, 2, 4)]),
    ],
)
def test_weights_loops_and_duplicates(tmp_path, keys, expected):
    files = {"edges.csv": "w;a;b\n1;0;1\n2;0;1\n2,5;1;0\n-1;1;2\n4;2;2\n4;2;2\n", "nodes.csv": "id\n2\n1\n9\n0\n"}
    graph, report = ingest(tmp_path, files, edges={"path": "edges.csv", "src": "a", "dst": 2, "weight": "w"}, **keys)
    assert edges_of(graph) == expected
    counts = {"nodes": 4, "edges": len(expected), "features": 0, "isolated": 1, "self_loops": 2, "duplicates": 2}
    assert report["metrics"] == counts


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_sparse_matrices_as_edges_and_features(tmp_path, layout):
    edges = sp.random_array((900, 900), density=0.01, rng=0, dtype=np.float32)
    features = sp.random_array((900, 700), density=0.2, rng=1)
    graph, _ = ingest(tmp_path, {"edges.npz": edges.asformat(layout), "features.npz": features.asformat(layout)}, TINY)
    assert (graph.to_scipy() != edges).nnz == 0
    np.testing.assert_array_equal(graph.features.compute(), features.toarray().astype(np.float32))


@pytest.mark.parametrize(("dtype", "stored"), [("f2", "f2"), (">f8", "f4"), ("i2", "f4"), ("?", "f4")])
@pytest.mark.parametrize("order", "CF")
def test_dense_features(tmp_path, dtype, stored, order):
    features = np.array(np.random.default_rng(0).integers(9, size=(5000, 11)), dtype, order=order)
    _, report = ingest(tmp_path, {"edges.csv": "0,1\n", "features.npy": features}, TINY)
    np.testing.assert_array_equal(arrays_of(report)["features"], features.astype(stored), strict=True)


@pytest.mark.parametrize(
    ("cells", "labels", "classes"),
    [
        (["2", "0", "-1", "1"], [2, 0, -1, 1], [0, 1, 2]),
        (["10", "9.0", "", "NA"], [1, 0, -1, -1], [9, 10]),
        (["US", "NA", "NaN", "DE"], [2, 1, -1, 0], ["DE", "NA", "US"]),
        (["01", "1", "1", "2"], [0, 1, 1, 2], ["01", "1", "2"]),
    ],
)
def test_labels_in_a_table(tmp_path, cells, labels, classes):
    splits = ["Train", "valid", "", "test"]
    rows = "".join(f"{label},{node},{split}\n" for node, (label, split) in enumerate(zip(cells, splits, strict=True)))
    arrays = arrays_of(ingest(tmp_path, {"edges.csv": "0,1\n", "nodes.csv": "Label,ID,split\n" + rows})[1])
    assert [arrays[name].tolist() for name in ("labels", "classes", "split")] == [labels, classes, [1, 2, 0, 4]]


def test_split_fractions_are_of_the_labelled_nodes(tmp_path):
    labels = np.where(np.arange(200) % 2, np.nan, 3.0)[:, None]
    files, split = {"edges.csv": "0,1\n", "labels.npy": labels}, {"train": 0.5, "val": 0.2, "test": 0.3}
    first, second = (arrays_of(ingest(tmp_path, files, split={**split, "seed": seed})[1])["split"] for seed in (1, 2))
    assert np.bincount(first[::2]).tolist() == [0, 50, 20, 0, 30]
    assert not first[1::2].any()
    assert (first != second).any()


def test_split_files_name_nodes_by_id(tmp_path):
    (tmp_path / "train.txt").write_text("30\n\n10\n")
    (tmp_path / "val.csv").write_text("id\n20\n")
    np.save(tmp_path / "test.npy", [40])
    split = {"train": "train.txt", "val": "val.csv", "test": "test.npy"}
    _, report = ingest(tmp_path, {"edges.csv": "10,20\n", "nodes.parquet": {"id": [40, 30, 20, 10, 0]}}, split=split)
    assert arrays_of(report)["split"].tolist() == [4, 1, 2, 1, 0]


def test_a_graph_without_edges(tmp_path):
    graph, report = ingest(tmp_path, {"edges.csv": "src,dst\n", "features.npy": np.ones((3, 2))})
    assert graph.to_scipy().shape == (3, 3)
    assert (report["metrics"]["edges"], report["metrics"]["isolated"]) == (0, 3)


WEIGHTED = {"edges": {"path": "edges.csv", "weight": 2}}


@pytest.mark.parametrize(
    ("files", "keys", "message"),
    [
        ({"edges.csv": "src,dst\n1,2\n3\n4,5\n"}, {}, r"line 3: 1 cell\(s\) where the table has 2"),
        ({"edges.csv": "src,dst\n1,2\n3,4,5\n4,5,6\n"}, {}, r"line 3: 3 cell\(s\)"),
        ({"edges.csv": "1,2\n3,4,5\n4,5,6\n"}, {}, r"line 2: 3 cell\(s\)"),
        ({"edges.csv": "src,dst\n1,2\n\n3,\n"}, {}, "line 4: an id is empty"),
        ({"edges.csv": "src,dst\n1,2\n\n2,01\n", "nodes.csv": "id\n1\n2\n"}, {}, "line 4: unknown node '01'"),
        ({"edges.csv": "a,b\n" + "c,d\n" * 300 + "b,c\n"}, {}, "could be a header or an edge"),
        ({"edges.csv": "1:2\n3:4\n"}, {}, "delimiter"),
        ({"edges.csv": ""}, {}, "is empty"),
        ({"edges.csv": "src,dst\n"}, {}, "A graph needs 1 to"),
        ({"edges.csv": "src,dst\nZoë,b\n".encode("latin-1")}, {}, "UTF-8"),
        ({"edges.csv": "src,dst\n1,2\n"}, {"edges": {"path": "edges.csv", "src": "scr"}}, "Did you mean 'src'"),
        ({"edges.csv": "1,2,3\n2,1,heavy\n"}, WEIGHTED, "line 2: the weight is 'heavy'"),
        ({"edges.csv": "1,2,3\n2,1,\n"}, WEIGHTED, "line 2: the weight is empty"),
        ({"edges.csv": "1,2\n", "nodes.csv": "id\n1\n2\n1\n"}, {}, "line 4: id 1 is already on .*line 2"),
        ({"edges.csv": "1,2\n", "nodes.csv": "node,label\n1,a\n2,b\n"}, {}, "no column named 'id'"),
        ({"edges.csv": "1,2\n", "nodes.csv": "id,split\n1,train\n2,tset\n"}, {}, "line 3: unknown split 'tset'"),
        ({"edges.npy": np.zeros((3, 3), int)}, {}, r"\(2, E\) or \(E, 2\)"),
        ({"edges.npy": np.array([[0.5, 1, 2], [1, 2, 3]])}, {}, "integers"),
        ({"edges.npy": np.array([[{}, 1]], object)}, {}, "holds object"),
        ({"edges.npy": "src,dst\n"}, {}, "not a NumPy array"),
        ({"edges.npz": "src,dst\n"}, {}, "not a whole .npz"),
        ({"edges.parquet": "src,dst\n"}, {}, "not a whole Parquet file"),
        ({"edges.csv": "0,1\n", "features.npy": np.array([[1], [1e39]])}, {}, "row 1, column 0 .* 1e\\+39"),
        ({"edges.csv": "0,1\n", "features.npz": sp.csr_array([[0, 0], [0, np.nan]])}, {}, "row 1, column 1 .* NaN"),
        ({"edges.csv": "0,1\n", "labels.npy": np.array([[0, 1], [np.nan, 1]])}, {}, "row 1, column 0 .* is nan"),
        ({"edges.csv": "0,1\n"}, {"split": {"train": 0.9, "val": 0.2}}, "add up to 1.1"),
        ({"edges.csv": "0,1\n"}, {"split": {"train": "edges.csv", "vaal": "edges.csv"}}, "Did you mean 'val'"),
    ],
)
def test_bad_input_is_named(tmp_path, files, keys, message):
    with pytest.raises(InputError, match=message):
        ingest(tmp_path, files, **keys)
    assert not list(tmp_path.glob("test.store/*/*"))

"""Edge features and types, from the user's files to the tiles, against NumPy."""

import gzip
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from graphs import TINY, arrays_of, preprocessing, run_stages
from ingesting import ingest, write_files
from numpy.testing import assert_array_equal

from outcrop.pipeline import InputError, open_store
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.store import chunks
from outcrop.pipeline.store.result import Result
from outcrop.pipeline.tasks.journal import Journal
from outcrop.stages.graph.sort import external_sort
from outcrop.stages.graph.sort.external_sort import Rules, sort_entries
from outcrop.stages.graph.sort.payload import Payload
from outcrop.stages.ingest import Ingest

NODES = 40


def drawn(rows, width=3, nodes=NODES):
    """Few nodes give many repeats and loops. Every value is exact in text."""
    rng = np.random.default_rng(rows)
    src, dst = rng.integers(nodes, size=(2, rows))
    src[:nodes] = np.arange(nodes)
    x, w = (np.float32(rng.integers(-999, 999, size=shape) / 8) for shape in ((rows, width), rows))
    return {"src": src, "dst": dst, "edge_attr": x, "edge_weight": w, "edge_type": rng.integers(5, size=rows)}


def plainly(edges, undirected=False, drop_loops=False):
    """Return the edges by `dst`, then `src`, then row."""
    edges, rows = dict(edges), np.arange(len(edges["src"]))
    if undirected:
        apart, back = edges["src"] != edges["dst"], edges | {"src": edges["dst"], "dst": edges["src"]}
        if "edge_type" in edges:
            back["edge_type"] = edges["edge_type"] + edges["edge_type"].max() + 1
        edges = {name: np.concatenate([edges[name], back[name][apart]]) for name in edges}
        rows = np.concatenate([rows, rows[apart]])
    order = np.lexsort((rows, edges["src"], edges["dst"]))
    order = order[(edges["src"] != edges["dst"])[order]] if drop_loops else order
    return {name: values[order] for name, values in edges.items()}


def only(edges, *names):
    return {name: edges[name] for name in ("src", "dst", *names)}


def check_graph(graph, expected):
    data = graph.to_pyg()
    found = {"src": data.edge_index[0], "dst": data.edge_index[1]}
    found |= {name: data[name] for name in ("edge_attr", "edge_weight", "edge_type") if name in data}
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert_array_equal(found[name].numpy(), values, name, strict=True)


def check_tiles(reports, expected, bands, sides):
    tiles, position = arrays_of(reports["tiles"]), np.argsort(arrays_of(reports["parts"])["order"])
    assert {name.split("_")[0] for name in tiles if "edge" in name} == set(sides)
    for side in sides:
        rows, columns = (position[expected[end]] for end in (("dst", "src") if side == "in" else ("src", "dst")))
        band, local = np.divmod(columns, -(-len(position) // bands))
        order = np.lexsort((local, rows, band))
        assert_array_equal(tiles[f"{side}_columns"], local[order])
        for name, array in (("edge_attr", "edge_features"), ("edge_type", "edge_types"), ("edge_weight", "values")):
            assert (name in expected) == (f"{side}_{array}" in tiles)
            if name in expected:
                assert tiles[f"{side}_{array}"].dtype == (np.int32 if name == "edge_type" else np.float32)
                assert_array_equal(tiles[f"{side}_{array}"], expected[name][order])


def facts_of(report):
    return Result(Path(report["path"])).facts


def frame(edges):
    columns = {"src": edges["src"], "dst": edges["dst"], "w": edges["edge_weight"]}
    return pd.DataFrame(columns | {f"f{at}": values for at, values in enumerate(edges["edge_attr"].T)})


def csv(values, header=False):
    return pd.DataFrame(values).to_csv(header=header, index=False)


@pytest.fixture
def many_tasks(monkeypatch):
    """Several tasks to a phase, and several chunks to an array."""
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 128 << 10)
    monkeypatch.setattr(external_sort, "LEAST_PER_TASK", 2000)


@pytest.mark.parametrize(("rows", "width"), [(30_000, 24), (50, 20_000)], ids=["many runs", "long rows"])
def test_the_sort_keeps_parallel_edges_in_order_through_every_merge(make_tasks, rows, width):
    edges, payload = drawn(rows, width, nodes=6), Payload(width, 5, weighted=True)

    def source(part, room):
        for batch in np.array_split(part, 9):
            values = edges["edge_attr"][batch], np.int32(edges["edge_type"][batch]), edges["edge_weight"][batch]
            yield edges["dst"][batch], edges["src"][batch], payload.pack(*values)

    sources = [partial(source, part) for part in np.array_split(np.arange(rows), 3)]
    rules, expected = Rules(6, True, mirror=True, drop_loops=True, payload=payload), plainly(edges, True, True)
    tasks = make_tasks("2MiB" if width < 100 else "8MiB")
    segments = sort_entries(tasks, "test", sources, rules, expected=rows).segments
    names = {"columns": "src", "weights": "edge_weight", "features": "edge_attr", "types": "edge_type"}
    for part, name in names.items():
        assert_array_equal(np.concatenate([getattr(each, part).read() for each in segments]), expected[name])
    assert sum(each.repeats for each in segments) == rows - len(set(zip(edges["src"], edges["dst"], strict=True)))


@pytest.mark.parametrize(
    ("given", "undirected", "loops"),
    [
        (("edge_attr", "edge_weight", "edge_type"), False, "keep"),
        (("edge_attr",), True, "keep"),
        (("edge_type",), True, "drop"),
    ],
)
def test_from_several_files_to_the_tiles(tmp_path, many_tasks, given, undirected, loops):
    edges = drawn(12_000, 8)
    table = frame(edges)[["src", "dst", "w"]]
    cuts = {"edges/1.csv": table[:7000], "edges/2.csv": table[7000:7003], "edges/10.csv": table[7003:]}
    write_files(tmp_path, {name: csv(rows, True) for name, rows in cuts.items()})
    write_files(tmp_path, {"x.npy": edges["edge_attr"], "t.npy": edges["edge_type"]})
    keys = {"edges": {"path": "edges", "weight": "w" if "edge_weight" in given else None}}
    keys |= {"edge_features": "x.npy"} if "edge_attr" in given else {}
    keys |= {"edge_type": "t.npy"} if "edge_type" in given else {}
    stages = preprocessing(keys | {"undirected": undirected, "self_loops": loops}, parts=3, bands=3)
    reports = run_stages(tmp_path, stages, TINY | {"threads": 2})

    expected, symmetric = plainly(only(edges, *given), undirected, loops == "drop"), given == ("edge_attr",)
    check_graph(open_store(tmp_path / "test.store")["tiles"], expected)
    check_tiles(reports, expected, 3, ["in"] if symmetric else ["in", "out"])
    facts = facts_of(reports["tiles"])
    assert facts["symmetric"] == symmetric
    assert facts.get("edge_features") == (8 if "edge_attr" in given else None)
    assert facts.get("relations") == (5 * (1 + undirected) if "edge_type" in given else None)

    keys = stages["graph"] | {"edges": keys["edges"] | {"path": tmp_path / "edges"}}
    keys |= {key: tmp_path / keys[key] for key in ("edge_features", "edge_type") if key in keys}
    del keys["use"]
    planned = Ingest.model_validate(keys, context={"folder": tmp_path}).estimate({}, 1 << 24, Resources()).facts
    assert (planned.keys(), planned["symmetric"]) == (facts.keys(), symmetric)
    assert planned.get("edge_features") == facts.get("edge_features")


def test_a_run_that_is_stopped_again_and_again_writes_the_same_bytes(tmp_path, many_tasks, monkeypatch):
    edges, add, turns = drawn(5000), Journal.add, count(1)
    write_files(tmp_path, {"e.npy": [edges["src"], edges["dst"]], "x.npy": edges["edge_attr"]})
    write_files(tmp_path, {"t.npy": edges["edge_type"]})
    stages = preprocessing({"edges": "e.npy", "edge_features": "x.npy", "edge_type": "t.npy"}, parts=1, bands=2)
    expected = run_stages(tmp_path, stages, {"threads": 1}, "whole.store")

    def adding(journal, name, done):
        if "#" in name and next(turns) % 5 == 0:
            raise KeyboardInterrupt
        add(journal, name, done)

    monkeypatch.setattr(Journal, "add", adding)
    reports = None
    while not reports:
        with suppress(KeyboardInterrupt):
            reports = run_stages(tmp_path, stages, TINY | {"threads": 2})
    for name, report in reports.items():
        assert Result(Path(report["path"])).guard.files == Result(Path(expected[name]["path"])).guard.files


EDGES = drawn(90)
X, TYPES, TABLE = EDGES["edge_attr"], EDGES["edge_type"], frame(EDGES)
PAIRS = {"edges.npy": np.stack([EDGES["src"], EDGES["dst"]])}
BARE = TABLE.drop(columns="w")


def columns(*features, path="edges.csv", **keys):
    return {"edges": {"path": path, "features": list(features), **keys}}


@pytest.mark.parametrize(
    ("files", "keys"),
    [
        ({"edges.csv": csv(TABLE, True)}, columns("f0", "f1", "f2")),
        ({"edges.csv": csv(BARE)}, columns("2..4")),
        ({"edges.csv": csv(BARE[["f0", "f1", "src", "f2", "dst"]])}, columns(0, 1, 3)),
        ({"edges.csv": csv(BARE.set_axis(["from", "to", "f0", "f1", "f2"], axis=1), True)}, columns("f*")),
        ({"edges.csv": csv(BARE.set_axis([*"uvabc"], axis=1), True)}, columns("*")),
        ({"edges.csv": csv(BARE.set_axis([*"uv", "source", "target", "c"], axis=1), True)}, columns("source..c")),
        ({"edges.csv": csv(TABLE[["src", "dst"]].assign(x=X.tolist()), True)}, columns("x")),
        ({"edges.parquet": dict(TABLE)}, columns("f0..f2", path="edges.parquet")),
        ({"edges.parquet": only(EDGES) | {"x": X.tolist()}}, columns("x", path="edges.parquet")),
        ({"edges.parquet": only(EDGES), "x.npy": np.asfortranarray(X, ">f8")}, {"edge_features": "x.npy"}),
        (PAIRS | {"x.npz": {"x": X.astype("f2")}}, {"edge_features": "x.npz"}),
        (PAIRS | {"x.npz": sp.coo_array(X)}, {"edge_features": "x.npz"}),
        (PAIRS | {"x.csv": csv(X)}, {"edge_features": {"path": "x.csv", "header": False}}),
        (PAIRS | {"x.bin": X.tobytes()}, {"edge_features": {"path": "x.bin", "dtype": "f4", "shape": [-1, 3]}}),
    ],
)
def test_every_form_gives_the_same_features(tmp_path, monkeypatch, files, keys):
    monkeypatch.setattr(external_sort, "LEAST_PER_TASK", 30)
    check_graph(ingest(tmp_path, files, **keys)[0], plainly(only(EDGES, "edge_attr")))


def test_a_vector_is_one_column_and_types_may_be_text(tmp_path):
    files = PAIRS | {"x.npy": X[:, 0], "t.csv": csv({"type": TYPES * 1000}, True)}
    graph, _ = ingest(tmp_path, files, edge_features="x.npy", edge_type={"path": "t.csv", "header": True})
    check_graph(graph, plainly(only(EDGES) | {"edge_attr": X[:, :1], "edge_type": TYPES * 1000}))


def test_a_format_s_weights_are_features_if_they_are_listed(tmp_path):
    files = {"edges.mtx": "%%MatrixMarket matrix coordinate real symmetric\n2 2 1\n2 1 0.5\n"}
    expected = {"src": np.array([1, 0]), "dst": np.array([0, 1]), "edge_attr": np.float32([[0.5], [0.5]])}
    check_graph(ingest(tmp_path, files, **columns(2, path="edges.mtx"))[0], expected)
    graph, _ = ingest(tmp_path, files, **columns(2, path="edges.mtx", weight=2))
    check_graph(graph, expected | {"edge_weight": np.float32([0.5, 0.5])})


def test_a_graph_whose_edges_are_all_dropped(tmp_path):
    write_files(tmp_path, {"edges.csv": "src,dst,x\n1,1,0.5\n", "t.npy": [2]})
    run_stages(tmp_path, preprocessing(columns("x") | {"edge_type": "t.npy", "self_loops": "drop"}))
    data = open_store(tmp_path / "test.store")["tiles"].to_pyg()
    assert (data.edge_attr.shape, data.edge_type.shape) == ((0, 1), (0,))


@pytest.mark.parametrize("binary", [False, True])
def test_ogb_s_edge_features_are_read_only_when_asked(tmp_path, binary):
    raw = {"edge": PAIRS["edges.npy"].T, "edge-feat": X, "num-node-list": [NODES], "num-edge-list": [len(X)]}
    files = {f"dataset/raw/{name}.csv.gz": gzip.compress(csv(values).encode()) for name, values in raw.items()}
    if binary:
        counts = {"num_nodes_list": [NODES], "num_edges_list": [len(X)]}
        files = {"dataset/raw/data.npz": {"edge_index": PAIRS["edges.npy"], "edge_feat": X, **counts}}
    assert "edge_features" not in facts_of(ingest(tmp_path, files)[1])
    graph, _ = ingest(tmp_path, files, dataset={"path": "dataset", "edge_features": True})
    check_graph(graph, plainly(only(EDGES, "edge_attr")))


def changed(values, row, value):
    values = values.astype(float)
    values[row] = value
    return values


@pytest.mark.parametrize(
    ("files", "keys", "message"),
    [
        ({"edges.csv": "src,dst,x\n1,2,3\n2,3,\n"}, columns("x"), "line 3, 'x': the edge feature is empty or NaN"),
        ({"edges.csv": "src,dst,x\n1,2,3\n2,3,red\n"}, columns("x"), "line 3, 'x': the edge feature is 'red'"),
        ({"edges.csv": "src,dst,x\n1,2,3\n"}, columns("y"), "no column 'y' for `edges.features`"),
        ({"edges.csv": "src,dst,x\n1,2,3\n"}, columns("x", "dst", dst="dst"), "'dst' is a feature and an endpoint"),
        ({"edges.csv": "src,dst\n1,2\n"}, columns("*"), r"no column that '\*' stands for"),
        ({"edges.csv": "src,dst,x\n1,2,3\n"}, columns("x") | {"duplicates": "merge"}, "Remove `duplicates`"),
        (PAIRS | {"x.npy": X}, columns(2, path="edges.npy") | {"edge_features": "x.npy"}, "Keep one"),
        (PAIRS | {"x.npy": changed(X, 7, 1e39)}, {"edge_features": "x.npy"}, r"row 7, column 0 .* is 1e\+39"),
        (PAIRS | {"x.npy": X[1:]}, {"edge_features": "x.npy"}, "89 rows, but edges.npy has 90 edges"),
        ({"edges.csv": "src,dst\n1,2\n", "t.npy": [0, 1]}, {"edge_type": "t.npy"}, "2 rows, but edges.csv has 1 "),
        (PAIRS | {"x.npy": X.astype(str)}, {"edge_features": "x.npy"}, "Give `edge_features` numbers"),
        (PAIRS | {"x.csv": csv(X)}, {"edge_features": "x.csv"}, "x.csv is not an array"),
        (PAIRS | {"t.npy": X}, {"edge_type": "t.npy"}, "3 columns. Give `edge_type` one whole number"),
        (PAIRS | {"t.npy": changed(TYPES, 4, -1)}, {"edge_type": "t.npy"}, "row 4, .* type is -1"),
        (PAIRS | {"t.npy": changed(TYPES, 4, 0.5)}, {"edge_type": "t.npy"}, "row 4, .* type is 0.5"),
        (PAIRS | {"t.npy": TYPES + 2**31}, {"edge_type": "t.npy"}, "Give a whole number from 0 to"),
        (
            {"edges.mtx": "%%MatrixMarket matrix coordinate real skew-symmetric\n2 2 1\n2 1 0.5\n"},
            columns(2, path="edges.mtx"),
            "is skew-symmetric",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_clear_error(tmp_path, files, keys, message):
    with pytest.raises(InputError, match=message):
        ingest(tmp_path, files, **keys)


def test_new_edge_features_make_new_tiles_and_new_labels_do_not(tmp_path):
    stages = preprocessing({"edges": "edges.npy", "edge_features": "x.npy", "labels": "y.npy"}, parts=2, bands=1)

    def chunk_of_tiles(x, classes):
        write_files(tmp_path, PAIRS | {"x.npy": x, "y.npy": np.arange(NODES) % classes})
        reports = run_stages(tmp_path, stages)
        check_tiles(reports, plainly(only(EDGES) | {"edge_attr": x}), 1, ["in", "out"])
        return (Path(reports["tiles"]["path"]) / "in_edge_features/c/0/0").stat().st_ino

    assert chunk_of_tiles(X, 2) == chunk_of_tiles(X, 3) != chunk_of_tiles(-X, 3)


def test_other_stages_carry_the_edge_data_or_have_none(tmp_path):
    write_files(tmp_path, PAIRS | {"x.npy": X, "t.npy": TYPES})
    keys = {"edges": "edges.npy", "edge_features": "x.npy", "edge_type": "t.npy", "features": {"random": 64}}
    stages = preprocessing(keys) | {
        "square": {"use": "multiply", "factors": ["tiles", "tiles"]},
        "smooth": {"use": "multiply", "factors": ["tiles", "tiles.features"]},
        "coded": {"use": "compress", "input": "graph", "ratio": 1, "merge": 1},
    }
    reports, store = run_stages(tmp_path, stages), open_store(tmp_path / "test.store")
    for name in ("parts", "smooth", "coded"):
        check_graph(store[name], plainly(only(EDGES, "edge_attr", "edge_type")))
    square = Result(Path(reports["square"]["path"]))
    assert not [name for name in (*square.references, *square.facts) if name.endswith(("_features", "_types", "ions"))]
    stages["coded"]["merge"] = 0.5
    with pytest.raises(InputError, match="edges have features, which merging its nodes would lose"):
        run_stages(tmp_path, stages)

"""Which files an input stands for, and which format and types they have."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from graphs import arrays_of
from ingesting import edges_of, ingest, write_files

from outcrop.pipeline import InputError
from outcrop.pipeline.base.sources import Source
from outcrop.stages.io.formats.parquet import normalised
from outcrop.stages.io.formats.zarr_array import ZarrArray

EDGE = {"edges.csv": "0,1\n"}


@pytest.mark.parametrize("path", ["edges", "edges/**/*.{}", "edges/*/*"])
@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_linked_folders_and_files_are_read_once(tmp_path, suffix, path):
    def part(name, src, weight):
        content = {"src": [src], "dst": [9], "w": [weight]} if suffix == "parquet" else f"src,dst,w\n{src},9,{weight}\n"
        write_files(tmp_path, {f"{name}.{suffix}": content})

    for name, src in (("edges/own/a", 1), ("far/b", 2), ("lone", 3), ("beside", 4)):
        part(name, src, 1.0)
    links = {
        "edges/far": "far",
        "edges/far-again": "far",
        "edges/latest": "edges/own",
        "edges/up": ".",
        "far/to": "edges",
    }
    for link, target in (links | {f"edges/own/c.{suffix}": f"lone.{suffix}"}).items():
        (tmp_path / link).symlink_to(tmp_path / target)
    keys = {"path": path.format(suffix), "weight": "w"}
    assert edges_of(ingest(tmp_path, {}, edges=keys)[0]) == [(1, 9, 1), (2, 9, 1), (3, 9, 1)]
    part("far/b", 2, 7.0)
    assert edges_of(ingest(tmp_path, {}, edges=keys)[0]) == [(1, 9, 1), (2, 9, 7), (3, 9, 1)]


def test_a_folder_keeps_its_own_name_beside_a_link_to_it(tmp_path):
    write_files(tmp_path, {"split=train/a.csv": ""})
    (tmp_path / "latest").symlink_to("split=train")
    assert Source(path=tmp_path).files() == [tmp_path / "split=train/a.csv"]


def test_a_broken_link_is_refused(tmp_path):
    write_files(tmp_path, {"edges/a.csv": "0,1\n"})
    (tmp_path / "edges/more").symlink_to("unmounted")
    with pytest.raises(InputError, match="more is missing"):
        ingest(tmp_path, {}, edges="edges")


def test_a_folder_as_konect_ships_it(tmp_path):
    files = {"README.toy": "A toy\n===\n", "meta.toy": "name: Toy\n", "ent.toy.name": "a b\nc d\n"}
    files["out.toy"] = "% sym unweighted\n% 1 2 2\n1 2\n"
    assert edges_of(ingest(tmp_path, {f"edges/{name}": text for name, text in files.items()})[0]) == [(1, 2), (2, 1)]


@pytest.mark.parametrize("name", ["edges", "edges.parq", "edges.parquet.gz", "edges/000000_0"])
def test_parquet_under_any_name(tmp_path, name):
    assert edges_of(ingest(tmp_path, {name: {"a": [1], "b": [2]}})[0]) == [(1, 2)]


def test_text_that_starts_as_parquet_does(tmp_path):
    assert edges_of(ingest(tmp_path, {"edges": "PAR1 PAR2\nPAR2 PAR1"})[0]) == [("PAR1", "PAR2"), ("PAR2", "PAR1")]


CATEGORY = pa.dictionary(pa.uint32(), pa.string())
TEXTS = [pa.string_view(), pa.large_string(), pa.binary(), CATEGORY]


@pytest.mark.parametrize("kind", TEXTS, ids=str)
def test_text_of_any_arrow_type(tmp_path, kind):
    columns = {"id": ["a", "b", "c"], "label": ["y", None, "x"], "split": ["train", None, "test"], "f": ["1", "2", "3"]}
    nodes = {name: pa.array(cells, kind) for name, cells in columns.items()}
    files = {"edges.parquet": {"src": pa.array(["a"], kind), "dst": pa.array(["c"], kind)}, "nodes.parquet": nodes}
    graph, report = ingest(tmp_path, files, nodes={"path": "nodes.parquet", "features": "f"})
    assert edges_of(graph) == [("a", "c")]
    found = [arrays_of(report)[name].tolist() for name in ("classes", "labels", "split", "features")]
    assert found == [["x", "y"], [1, -1, 0], [1, 0, 4], [[1], [2], [3]]]


@pytest.mark.parametrize("kind", [pa.large_list(CATEGORY), pa.list_(pa.string_view())], ids=str)
def test_lists_of_categories_are_labels(tmp_path, kind):
    nodes = {"id": [0, 1, 2], "label": pa.array([["7", "2"], None, ["2", "5"]], kind)}
    arrays = arrays_of(ingest(tmp_path, EDGE | {"nodes.parquet": nodes})[1])
    assert (arrays["classes"].tolist(), arrays["targets"].ravel().tolist()) == (["2", "5", "7"], [0b101, 0, 0b011])


@pytest.mark.parametrize("outer", [pa.list_view, pa.large_list_view, pa.list_, lambda inner: pa.list_(inner, 2)])
@pytest.mark.parametrize("inner", TEXTS, ids=str)
def test_normalising_keeps_the_values(outer, inner):
    rows = [["x", "y"], ["a", None], None, ["b", "a"]]
    plain = normalised(pa.array(rows, outer(inner))[1:])
    assert plain.to_pylist() == rows[1:]
    assert "view" not in str(plain.type) and plain.type.value_type in (pa.string(), pa.large_string())


def test_features_as_arrow_tensors(tmp_path):
    values = np.arange(6, dtype="f4").reshape(2, 3)
    pq.write_table(pa.table({"id": [0, 1], "x": pa.FixedShapeTensorArray.from_numpy_ndarray(values)}), tmp_path / "n")
    np.testing.assert_array_equal(ingest(tmp_path, EDGE, nodes={"path": "n", "features": "x"})[0].features, values)


@pytest.mark.parametrize("order", "CF")
def test_scipy_coo_with_coords(tmp_path, order):
    coords = np.array([[0, 2, 2], [1, 0, 1]], order=order)
    matrix = {"format": b"coo", "shape": (3, 3), "data": [1.0, 2.0, 3.0], "coords": coords, "_is_array": True}
    graph, _ = ingest(tmp_path, {"edges.npz": matrix, "features.npz": matrix})
    assert edges_of(graph) == [(0, 1, 1), (2, 0, 2), (2, 1, 3)]
    assert graph.to_pyg().x.tolist() == [[0, 1, 0], [0, 0, 0], [2, 3, 0]]
    with pytest.raises(InputError, match="sparse array of 3 dimension"):
        ingest(tmp_path, {"edges.npz": matrix | {"shape": (3, 3, 3)}})


@pytest.mark.parametrize(
    ("options", "lost", "said"),
    [
        ({"zarr_format": 2}, "1.0", "2 of 4 chunks"),
        ({}, "c/1/0", "2 of 4 chunks"),
        ({"shards": (4, 2)}, "c/0/0", "1 of 2 shards"),
    ],
)
def test_absent_zarr_chunks_are_counted(tmp_path, capsys, options, lost, said):
    values = np.r_[np.ones((6, 2)), np.zeros((1, 2))]
    zarr.create_array(tmp_path / "x", data=values, chunks=(2, 2), **options)
    (tmp_path / "x" / lost).unlink()
    ingest(tmp_path, EDGE, features="x")
    assert f"x: {said} are absent, and read as the fill value, 0" in capsys.readouterr().err


def test_only_the_chunks_of_a_zarr_array_count_as_present(tmp_path):
    array = zarr.create_array(tmp_path / "x", shape=(10**15, 2), chunks=(1, 2), dtype="f4", zarr_format=2)
    array[:3] = 1
    for stray in ("0.1", "03.0", "4.0.bak", "5"):
        (tmp_path / "x" / stray).touch()
    assert f"{10**15 - 3:,} of {10**15:,} chunks are absent" in ZarrArray.open(tmp_path / "x").absent


def test_linked_zarr_chunks_enter_the_key(tmp_path):
    array = zarr.create_array(tmp_path / "x", data=np.ones((2, 2)))
    (tmp_path / "x/c").symlink_to((tmp_path / "x/c").rename(tmp_path / "chunks"))
    ingest(tmp_path, EDGE, features="x")
    array[:] = 2
    assert ingest(tmp_path, EDGE, features="x")[0].to_pyg().x.tolist() == [[2, 2], [2, 2]]

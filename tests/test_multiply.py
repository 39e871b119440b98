"""`multiply` against SciPy."""

import shutil
from functools import reduce
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from graphs import TINY, arrays_of, preprocessing, public_graph, run_stages, with_sparse_features
from hypothesis import given, settings
from hypothesis import strategies as st

from outcrop.pipeline import InputError, open_store
from outcrop.pipeline.store.arrays import RawArray
from outcrop.pipeline.store.store import Store
from outcrop.pipeline.store.verification import verify
from outcrop.stages.kernels.hardware import Hardware
from outcrop.stages.multiply import Multiply, product_memory, product_task, run_multiply
from outcrop.stages.multiply.chain import Chain

NODES = 400
CUDA = {"device": "cuda"}


def tiled(name, keys, **layout):
    stages = preprocessing(keys, **layout)
    stages["parts"]["input"], stages["tiles"]["input"] = f"{name} graph", f"{name} parts"
    return {f"{name} graph": stages["graph"], f"{name} parts": stages["parts"], name: stages["tiles"]}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """Graphs over the same nodes, as matrices indexed [dst, src]. `c` lists its nodes in another order."""
    folder, rng, stages, matrices = tmp_path_factory.mktemp("products"), np.random.default_rng(0), {}, {}
    x = rng.standard_normal((NODES, 37)).astype(np.float32)
    np.save(folder / "x.npy", x)
    pq.write_table(pa.table({"id": rng.permutation(NODES)}), folder / "shuffled.parquet")
    kinds = {
        "a": {"undirected": True, "features": "x.npy"},
        "b": {"features": "x.npy", "duplicates": "keep"},
        "c": {"nodes": "shuffled.parquet"},
        "none": {"features": "x.npy"},
    }
    for number, (name, keys) in enumerate(kinds.items()):
        src, dst = (rng.random((2, 900)) ** 2 * (NODES - 10)).astype(int)
        src, dst = (src % 50, 50 + dst % 50) if name == "none" else (src, dst)  # which has no path of two edges
        weights = rng.integers(0, 9, 900) / 4 if name == "c" else np.ones(900)
        pq.write_table(pa.table({"src": src, "dst": dst, "w": weights}), folder / f"{name}.parquet")
        edges = {"path": f"{name}.parquet", **({"weight": "w"} if name == "c" else {})}
        stages |= tiled(name, keys | {"edges": edges}, parts=1 + 2 * number, bands=1 + number)
        matrix = sp.coo_array((weights, (dst, src)), shape=(NODES, NODES))
        matrices[name] = {"a": (matrix + matrix.T > 0).tocoo(), "b": matrix}.get(name, matrix.tocsr().tocoo())
    return folder, stages, matrices, x


def normalised(matrix, how):
    (rows, columns), weights = matrix.coords, matrix.data.astype(float)
    if how == "mean":
        weights = 1 / np.bincount(rows, minlength=matrix.shape[0])[rows]
    if how == "gcn":
        loops, nodes, own = np.ones(matrix.shape[0]), np.arange(matrix.shape[0]), rows == columns
        loops[rows[own]] = weights[own]
        rows, columns, weights = np.r_[rows[~own], nodes], np.r_[columns[~own], nodes], np.r_[weights[~own], loops]
        degrees = np.bincount(rows, weights)
        scales = np.divide(1, degrees**0.5, where=degrees > 0, out=0 * degrees)
        weights = weights * scales[rows] * scales[columns]
    return sp.csr_array((weights, (rows, columns)), shape=matrix.shape)


def multiplied(folder, stages, resources=None, **keys):
    """Return the result, in the order of its ids, and its report."""
    report = run_stages(folder, stages | {"product": {"use": "multiply", **keys}}, resources, stages=["product"])
    graph = open_store(folder / "test.store")["product"]
    order = np.argsort(graph.ids)
    if keys["factors"][-1].endswith(".features"):
        found = graph.features.compute()[order]
    else:
        found, arrays = graph.to_scipy().T.tocsr()[order][:, order], arrays_of(report["product"])
        assert sp.csr_array(
            (arrays["edge_weights"], arrays["edge_sources"], arrays["edge_offsets"]), found.shape
        ).has_canonical_format
        assert report["product"]["metrics"]["edges"] == found.nnz
    shutil.rmtree(report["product"]["path"])
    return found, report["product"]


def assert_equal(found, expected):
    expected = sp.csr_array(expected)
    expected.eliminate_zeros()
    found, expected = found.sorted_indices(), expected.sorted_indices()
    assert np.array_equal(found.indptr, expected.indptr) and np.array_equal(found.indices, expected.indices)
    np.testing.assert_allclose(found.data, expected.data, rtol=1e-5)


def squeeze(patch, block, cache):
    patch.setattr(product_memory, "share", lambda *_: product_memory.Shares(1 << 20, 2, block, cache))


@settings(max_examples=25)
@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=4), st.sampled_from(["none", "gcn", "mean"]), st.data())
def test_chains_equal_scipys(world, names, how, data):
    folder, stages, matrices, _ = world
    expected = reduce(sp.csr_array.__matmul__, [normalised(matrices[name], how) for name in names])
    with pytest.MonkeyPatch.context() as patch:
        if data.draw(st.booleans()):
            squeeze(patch, 32_000, data.draw(st.sampled_from([0, 20_000])))
        assert_equal(multiplied(folder, stages, factors=names, normalize=how)[0], expected)


@pytest.mark.parametrize(
    ("names", "how"), [("aa", "gcn"), ("cbba", "mean"), ("acc", "none"), ("bc", "gcn"), ("", "gcn")]
)
def test_features_last(world, names, how):
    folder, stages, matrices, x = world
    expected = reduce(lambda rows, name: normalised(matrices[name], how) @ rows, reversed(names), x)
    found, _ = multiplied(folder, stages, TINY, factors=[*names, "a.features"], normalize=how, to="x.parquet")
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5 * np.abs(expected).max())
    table = pq.read_table(folder / "x.parquet")
    assert table["id"].to_pylist() == list(range(NODES)) and np.array_equal(table["features"].to_pylist(), found)


def test_rows_too_long_for_a_block_or_for_the_cache(world, monkeypatch):
    folder, stages, matrices, _ = world
    for block, cache in ((1500, 0), (4000, 100)):
        squeeze(monkeypatch, block, cache)
        assert_equal(multiplied(folder, stages, factors=["b", "b"])[0], matrices["b"].tocsr() @ matrices["b"].tocsr())


def test_whole_spills_become_chunks(world, monkeypatch):
    folder, stages, matrices, _ = world
    for module in (product_task, run_multiply):
        monkeypatch.setattr(module, "CHUNK_ENTRIES", 1024)
    linked, link = [], RawArray.link
    monkeypatch.setattr(RawArray, "link", lambda *given: linked.append(link(*given)) or linked[-1])
    product = {"use": "multiply", "factors": ["a", "b"], "threshold": 0.5}
    run_stages(folder, stages | {"kept": product}, stages=["kept"])
    found = open_store(folder / "test.store")["kept"].to_scipy().T.tocsr()
    assert_equal(found, matrices["a"].tocsr() @ matrices["b"].tocsr())
    assert sum(linked) == 2 * (found.nnz // 1024) > 4 and not verify(Store.existing(folder / "test.store"))[2]


def test_a_stopped_run_keeps_the_spills_that_other_threads_wrote(world, monkeypatch):
    folder, stages, matrices, _ = world
    monkeypatch.setattr(product_task, "CHUNK_ENTRIES", 1024)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run_multiply, "copy_joined", Mock(side_effect=KeyboardInterrupt))
        multiplied(folder, stages, factors=["b", "a"])
    monkeypatch.delattr(product_task, "CpuRows")
    assert_equal(multiplied(folder, stages, factors=["b", "a"])[0], matrices["b"].tocsr() @ matrices["a"].tocsr())


def test_a_row_whose_bound_exceeds_the_buffers(tmp_path):
    dense = np.stack(np.divmod(np.arange(1100 * 1000), 1000)) + np.array([[2000], [0]])
    edges = np.hstack([dense, np.stack([np.arange(1000), np.full(1000, 1500)]), [[5], [1501]]])
    np.save(tmp_path / "edges.npy", edges)
    matrix = sp.csr_array((np.ones(edges.shape[1]), tuple(np.unique(edges).searchsorted(edges[::-1]))), (2102, 2102))
    found, report = multiplied(tmp_path, preprocessing({"edges": "edges.npy"}, parts=1), TINY, factors=["tiles"] * 2)
    assert_equal(found, matrix @ matrix)
    assert found.nnz == 2200 and report["peak_buffer_bytes"] <= 4 << 20


@pytest.mark.parametrize("keys", [{"top_k": 3}, {"threshold": 2}, {"top_k": 7, "threshold": 1.5}], ids=str)
def test_pruning_keeps_the_heaviest_and_of_those_the_first(world, keys):
    folder, stages, matrices, _ = world
    expected = (matrices["c"].tocsr() @ matrices["b"].tocsr() @ matrices["a"].tocsr()).toarray()
    ranks = np.argsort(np.argsort(-expected, stable=True))
    expected *= (ranks < keys.get("top_k", NODES)) & (expected >= keys.get("threshold", 0))
    assert_equal(multiplied(folder, stages, factors=["c", "b", "a"], **keys)[0], expected)


def test_the_table_and_an_empty_product(world):
    folder, stages, matrices, _ = world
    for names in (["b", "c"], ["none", "none"]):
        multiplied(folder, stages, factors=names, to="edges.parquet")
        table = pq.read_table(folder / "edges.parquet")
        src, dst, weights = (table[name].to_numpy() for name in ("src", "dst", "weight"))
        expected = matrices[names[0]].tocsr() @ matrices[names[1]].tocsr()
        assert_equal(sp.csr_array((weights, (dst, src)), (NODES, NODES)), expected)
    assert not len(table)


@pytest.mark.parametrize("factors", [["tiles", "tiles"], ["tiles", "tiles.features"]], ids=["edges", "features"])
def test_every_stage_takes_a_product(tmp_path, small, factors):
    files = with_sparse_features(small, tmp_path)
    stages = preprocessing(files.ingest) | {
        "product": {"use": "multiply", "factors": factors, "normalize": "gcn"},
        "smaller": {"use": "compress", "input": "product", "merge": 1, "ratio": 1},
        "parts 2": {"use": "partition", "input": "product"},
        "tiles 2": {"use": "bcsr", "input": "parts 2"},
        "model": {"use": "train", "input": "tiles 2", "model": {"name": "sage"}, "epochs": 2},
        "walks": {"use": "sample", "input": "tiles 2", "algorithm": "walk", "weighted": True},
        "trees": {"use": "bfs", "input": "tiles 2"},
    }
    stages["product"] |= {} if "tiles.features" in factors else {"top_k": 5}
    assert run_stages(tmp_path, stages)["model"]["metrics"]["test"] > 0
    data = open_store(tmp_path / "test.store")["tiles 2"].to_pyg()
    assert data.y.equal(files.data.y) and data.x.allclose(files.data.x, atol=1e-6) == (factors[1] == "tiles")
    stages["again"] = stages["tiles"]
    stages["product"]["factors"] = [each.replace("tiles", "again") for each in factors]
    assert run_stages(tmp_path, stages)["product"]["status"] == "reused"


def test_the_widest_public_features_propagate_in_4_mib(tmp_path):
    files, keys = public_graph("citeseer", True), {"factors": ["tiles", "tiles.features"], "normalize": "gcn"}
    matrix = sp.coo_array((np.ones(files.data.num_edges), tuple(files.data.edge_index.numpy())))
    found, _ = multiplied(tmp_path, preprocessing(files.ingest), TINY, **keys)
    np.testing.assert_allclose(found, normalised(matrix, "gcn") @ files.data.x.numpy(), atol=1e-5)


def test_the_cheaper_order_is_taken():
    stage = Multiply(factors=("dense", "thin", "thin"))
    sizes = dict(zip(stage.references(), (90_000, 500, 500), strict=True))
    assert Chain(stage, {key: {"nodes": 1000, "edges": edges} for key, edges in sizes.items()}).order()[0] == (
        0,
        (1, 2),
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"factors": ["tiles", "more"]}, "'tiles' has other nodes than 'more': it has 3, and the other 4"),
        ({"factors": ["tiles", "other"]}, "'tiles' has other nodes than 'other': the other lacks 3"),
        ({"factors": ["tiles", "tiles.features"]}, "'tiles' has no features"),
        ({"factors": ["tiles.features", "tiles"]}, "only the last factor"),
        ({"factors": ["tiles", "tiles.features"], "top_k": 2}, "prune edges"),
        ({"factors": ["tiles", "parts"]}, "Name a stage that uses bcsr"),
        ({"factors": ["tiles"], "normalize": "gcn"}, "into node 3 add up to -"),
        ({"factors": ["tiles", "tiles"]}, "too large for float32"),
    ],
)
def test_mistakes_are_named(tmp_path, keys, message):
    stages = {}
    for name, text in (("tiles", "1,2,1e30\n2,3,-1e30"), ("more", "1,2,1\n3,4,1"), ("other", "1,2,1\n2,9,1")):
        (tmp_path / f"{name}.csv").write_text(text)
        stages |= tiled(name, {"edges": {"path": f"{name}.csv", "weight": 2}})
    with pytest.raises(InputError, match=message):
        multiplied(tmp_path, stages | {"parts": stages["tiles parts"]}, **keys)


def test_a_product_too_large_for_the_disk_is_refused_before_it_is_begun(tmp_path, monkeypatch):
    np.save(tmp_path / "star.npy", np.stack([np.zeros(30_000, int), np.arange(30_000)]))
    stages, usage = preprocessing({"edges": "star.npy", "undirected": True}, parts=1), shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=5 << 30))
    with pytest.raises(InputError, match=r"needs about (9|1\d|2\d)[.\d]*GiB of disk"):
        multiplied(tmp_path, stages, factors=["tiles"] * 2)


@pytest.mark.parametrize("names", ["bb", "cac"])
def test_a_gpu_gives_the_cpus_product(world, gpu, monkeypatch, names):
    folder, stages, *_ = world
    expected, _ = multiplied(folder, stages, factors=list(names))
    assert (multiplied(folder, stages, CUDA, factors=list(names))[0] != expected).nnz == 0
    monkeypatch.setattr(Hardware, "memory", 0)
    squeeze(monkeypatch, 1 << 20, 1000)
    found, report = multiplied(folder, stages, CUDA, factors=list(names))
    assert_equal(found, expected)
    assert 0 < report["metrics"]["peak_device_bytes"] < 1 << 20


def test_features_propagate_on_a_gpu(world, gpu):
    folder, stages, *_ = world
    found, expected = (multiplied(folder, stages, each, factors=["c", "a", "a.features"])[0] for each in (CUDA, {}))
    np.testing.assert_allclose(found, expected, atol=1e-3)

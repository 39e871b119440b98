"""Searches and products on a GPU against SciPy: in any order that their events allow, and with few waits."""

import shutil
import weakref
from collections import Counter, deque
from concurrent.futures import Future
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from graphs import arrays_of, preprocessing, run_stages
from scipy.sparse import csgraph

from outcrop.pipeline import InputError, open_store
from outcrop.pipeline.base.errors import StoreError
from outcrop.pipeline.base.files import listing_writes
from outcrop.pipeline.base.sizes import KIB, MIB
from outcrop.pipeline.memory.disk import Spool
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.store.result import Result
from outcrop.stages.bfs import Bfs, gpu_searches, run_bfs
from outcrop.stages.bfs.search_memory import LEAST_BUFFER, Needs, Shares
from outcrop.stages.graph import parallel_spool
from outcrop.stages.graph.parallel_spool import ParallelSpool
from outcrop.stages.kernels.cuda.launcher import Launcher
from outcrop.stages.multiply import Multiply, product_memory, product_task, run_multiply

CUDA = {"device": "cuda"}
SEARCHED, MULTIPLIED, TAIL = 3000, 2600, 30


class LateThread(nullcontext):
    """Stands in for a writer, which does each job only when that or a later one is waited for."""

    def __init__(self, *_):
        super().__init__(self)
        self.jobs = deque()

    def submit(self, call, *arguments):
        future = Future()

        def result():
            while not future.done():
                first, job, given = self.jobs.popleft()
                first.set_result(job(*given))
            return Future.result(future)

        future.result = result
        self.jobs.append((future, call, arguments))
        return future


@pytest.fixture(params=["late", "kernels", "transfers", pytest.param("real", marks=pytest.mark.gpu)])
def any_order(request, monkeypatch):
    """All runs as late as it may, but for one kind of work that runs as early."""
    if request.param != "real":
        gpu = request.getfixturevalue("simulated")
        gpu.eagerness, gpu.hasty = 0, None if request.param == "late" else request.param
        monkeypatch.setattr(parallel_spool, "Threads", LateThread)


@pytest.fixture
def counts(simulated, monkeypatch):
    """Count our launches, asynchronous copies, the host's waits for events, and copies that block it."""
    from outcrop.pipeline.memory.gpu import Mark, Runtime

    seen = Counter()

    def count(kind, owner, name):
        call = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, **named: seen.update([kind]) or call(*given, **named))

    count("launches", Launcher, "launch")
    count("copies", Runtime, "copy")
    count("waits", Mark, "result")
    count("blocking", Launcher, "place")
    count("blocking", Launcher, "get")
    return seen


def staged(folder, stages, resources, **keys):
    report = run_stages(folder, stages | {"last": keys}, resources)["last"]
    arrays = arrays_of(report)
    shutil.rmtree(report["path"])
    return arrays, report


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """Node 0 sends to half of the nodes, and node 1 hears from the rest. A path leads from the last to node 2."""
    folder, rng, body = tmp_path_factory.mktemp("network"), np.random.default_rng(0), SEARCHED - TAIL
    hubs = [np.zeros(body, int), np.arange(body)], [np.arange(body), np.ones(body, int)]
    path = np.arange(SEARCHED - 1, body - 1, -1)
    edges = [rng.integers(body, size=(2, 9000)), np.array(hubs[0])[:, ::2], np.array(hubs[1])[:, 1::2]]
    repeated = np.tile([[5], [6]], 70_000)  # more than a buffer holds
    np.save(folder / "edges.npy", np.hstack([*edges, repeated, [path, np.append(path[1:], 2)]]))
    stages = preprocessing({"edges": "edges.npy", "duplicates": "keep"}, parts=4, bands=2)
    order = Result(Path(run_stages(folder, stages)["tiles"]["path"])).cold("order").load()
    matrix = sp.csr_array(open_store(folder / "test.store")["tiles"].to_scipy() > 0)[order][:, order]

    def tree(root):
        levels = csgraph.shortest_path(matrix, unweighted=True, indices=np.argsort(order)[root])
        (sources, targets), parents = matrix.tocoo().coords, np.where(levels == 0, np.arange(SEARCHED), SEARCHED)
        onward = (levels[sources] + 1 == levels[targets]) & (levels[targets] < np.inf)
        np.minimum.at(parents, targets[onward], sources[onward])
        found = levels < np.inf
        return np.stack([order[found], levels[found], order[parents[found]]], 1)

    def search(roots, resources=CUDA):
        arrays, report = staged(folder, stages, resources, use="bfs", input="tiles", roots=roots)
        trees = [tree(root) for root in roots]
        np.testing.assert_array_equal(arrays["reached"], np.concatenate(trees))
        np.testing.assert_array_equal(arrays["roots"], np.c_[roots, list(map(len, trees))])
        assert report["metrics"]["depth"] == max(each[:, 1].max() for each in trees)
        return report

    return search


def place_tiles(patch, tier, batch):
    patch.setattr(Needs, "share", lambda self, *_: Shares(self.least, 1, LEAST_BUFFER * (tier == "disk"), batch))
    if tier != "gpu":
        patch.setattr(Needs, "share_gpu", lambda *_: (LEAST_BUFFER, batch))
        patch.setattr(Needs, "block_rows", lambda *_: 512)


@pytest.mark.parametrize("tier", ["gpu", "host", "disk"])
def test_trees_are_scipys_in_any_order(network, any_order, monkeypatch, tier):
    place_tiles(monkeypatch, tier, 500)
    for module in (gpu_searches, run_bfs):
        monkeypatch.setattr(module, "CHUNK_ROWS", 1024)
    network([0, SEARCHED - 1, 5])


def test_the_doctors_checks_pass_in_any_order(tmp_path, any_order):
    for stage in (Bfs, Multiply):
        assert [finding.ok for finding in stage.diagnose(Resources(device="cuda"), tmp_path)] == [True]


def test_a_held_search_waits_twice_for_a_root(network, counts):
    network([0] * 4)
    assert counts["waits"] == counts["copies"] == 4 * 2 and counts["launches"] <= 4 * 28
    placed = counts["blocking"]
    counts.clear()
    assert network([SEARCHED - 1])["metrics"]["depth"] > TAIL
    assert counts["waits"] <= 5 and counts["blocking"] == placed


def test_a_streamed_search_waits_once_for_a_level(network, counts, monkeypatch):
    """Every row fits a buffer here. The host would wait for the pieces of a longer one."""
    place_tiles(monkeypatch, "host", SEARCHED)
    monkeypatch.setattr(Needs, "share_gpu", lambda *_: (4 * LEAST_BUFFER, SEARCHED))
    depth = network([0])["metrics"]["depth"]
    assert counts["waits"] == depth + 3 and counts["copies"] > 4 * counts["waits"]


@pytest.mark.parametrize("limit", [1100 * KIB, 2 * MIB])
def test_a_search_stays_within_device_memory(network, gpu, limit):
    assert network([0], CUDA | {"device_memory": limit})["metrics"]["peak_device_bytes"] <= limit


@pytest.fixture(scope="module")
def square(tmp_path_factory):
    """Rows have from no terms to hundreds. Weights are small whole numbers, so sums are exact, tie and cancel."""
    folder, rng = tmp_path_factory.mktemp("square"), np.random.default_rng(0)
    src, dst = rng.permutation(MULTIPLIED)[np.unique((rng.random((2, 2500)) ** 5 * MULTIPLIED).astype(int), axis=1)]
    weights = rng.choice([-1.0, 1, 2], len(src))
    pq.write_table(pa.table({"src": src, "dst": dst, "w": weights}), folder / "edges.parquet")
    pq.write_table(pa.table({"id": np.arange(MULTIPLIED)}), folder / "nodes.parquet")
    stages = preprocessing({"edges": {"path": "edges.parquet", "weight": "w"}, "nodes": "nodes.parquet"}, parts=1)
    matrix = sp.csr_array((weights, (dst, src)), shape=(MULTIPLIED, MULTIPLIED))
    whole = (matrix @ matrix).sorted_indices()

    def multiply(resources=CUDA, **keys):
        arrays, report = staged(folder, stages, resources, use="multiply", factors=["tiles"] * 2, **keys)
        expected = whole.copy()
        for row in np.split(expected.data, expected.indptr[1:-1]):
            ranks = np.argsort(np.argsort(-abs(row), stable=True))
            row *= (ranks < keys.get("top_k", MULTIPLIED)) & (abs(row) >= keys.get("threshold", 0))
        expected.eliminate_zeros()
        found = [arrays[f"edge_{name}"] for name in ("offsets", "sources", "weights")]
        np.testing.assert_equal(found, [expected.indptr, expected.indices, expected.data])
        return report

    return multiply


def squeeze(patch, block, cache):
    patch.setattr(product_memory, "share", lambda *_: product_memory.Shares(MIB, 1, block, cache))
    for module in (product_task, run_multiply):
        patch.setattr(module, "CHUNK_ENTRIES", 4096)


@pytest.mark.parametrize(("block", "cache"), [(4 * KIB, 0), (64 * KIB, 600)], ids=["long rows", "waves"])
def test_products_are_scipys_in_any_order(square, any_order, monkeypatch, block, cache):
    squeeze(monkeypatch, block, cache)
    assert square()["metrics"]["blocks"] > 8


def test_the_host_holds_one_long_row_at_a_time(square, simulated, monkeypatch):
    squeeze(monkeypatch, 64 * KIB, 200)
    monkeypatch.setattr(parallel_spool, "Threads", LateThread)
    made, make = [], product_task.Product.make

    def watched(*given):
        assert all(row() is None for row in made)
        made.append(weakref.ref((rows := make(*given)).columns.base))
        return rows

    monkeypatch.setattr(product_task.Product, "make", watched)
    square()
    assert len(made) > 1


@pytest.mark.parametrize("keys", [{"top_k": 3}, {"threshold": 2}, {"top_k": 40, "threshold": 1.5}], ids=str)
def test_a_gpu_prunes(square, gpu, keys):
    square(**keys)


def test_a_block_is_two_copies_and_one_wait(square, counts, monkeypatch):
    squeeze(monkeypatch, 64 * KIB, 0)
    made = square()["metrics"]["blocks"]
    assert counts == {"launches": 2 * made, "copies": 2 * made + 3, "waits": made}


def test_a_product_stays_within_both_budgets(square, gpu):
    report = square(CUDA | {"device_memory": 1100 * KIB, "buffers": 2 * MIB})
    assert report["metrics"]["peak_device_bytes"] <= 1100 * KIB and report["peak_buffer_bytes"] <= 2 * MIB
    assert gpu is None or gpu.most_pinned < MIB


def test_a_gpu_finds_an_overflow(tmp_path, gpu):
    (tmp_path / "edges.csv").write_text("1,2,1e30\n2,3,-1e30")
    stages = preprocessing({"edges": {"path": "edges.csv", "weight": 2}})
    with pytest.raises(InputError, match="too large for float32"):
        staged(tmp_path, stages, CUDA, use="multiply", factors=["tiles"] * 2, top_k=1)


def test_parallel_spills_keep_their_order_are_journalled_and_report_a_failure(tmp_path, monkeypatch):
    rows = np.arange(30_000, dtype=np.int32).reshape(-1, 3)
    with listing_writes() as written, ParallelSpool(tmp_path, np.int32, 16 * MIB, 1000, (3,)) as spool:
        for batch in np.split(rows, [0, 10, 1000, 7777]):
            spool.append(batch)
        spills = spool.finish()
    assert [len(each) for each in spills] == [1000] * 10 and set(written) == {each.path for each in spills}
    np.testing.assert_array_equal(np.concatenate([each.read() for each in spills]), rows)

    def fail(*_):
        raise StoreError("the disk is full")

    monkeypatch.setattr(Spool, "append", fail)
    with ParallelSpool(tmp_path, np.int32, MIB, 1000) as spool, pytest.raises(StoreError, match="full"):
        spool.append(rows[0])
        spool.finish()

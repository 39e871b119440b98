"""`bfs` against SciPy, with Graph500's rules for its trees."""

import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from graphs import TINY, preprocessing, run_stages
from scipy.sparse import csgraph

from outcrop.pipeline import InputError, open_store
from outcrop.pipeline.store.result import Result
from outcrop.stages.bfs import run_bfs, search_kernels
from outcrop.stages.bfs.search_kernels import BATCH, Side, total_degree
from outcrop.stages.bfs.search_memory import LEAST_BUFFER, Needs, Shares
from outcrop.stages.graph.tiles import Strip, Tiles
from outcrop.stages.kernels.hardware import Hardware


def made(kind):
    """Return edges, whether they go both ways, and some roots."""
    rng = np.random.default_rng(0)
    if kind == "path":
        order = rng.permutation(3000)
        return np.stack([order[:-1], order[1:]]), True, [int(order[0]), int(order[1700])]
    if kind == "tails":  # one way only: a path, a dense core, and a grid that leads back to the path
        order, cells = rng.permutation(6000), 6000 + np.arange(120 * 120).reshape(120, 120)
        core, path = order[2000 + rng.integers(4000, size=(2, 60_000))], np.stack([order[:2000], order[1:2001]])
        grid = [cells[:, :-1].ravel(), cells[:, 1:].ravel()], [cells[:-1].ravel(), cells[1:].ravel()]
        bridges = [[order[-1], cells[-1, -1]], [cells[0, 0], order[0]]]
        return np.hstack([path, core, *grid, bridges]), False, [int(order[0]), 6000, int(order[3000])]
    if kind == "wide":  # with columns of four bytes, and more edges than 4 MiB holds
        return rng.integers(70_000, size=(2, 500_000)), False, 3
    if kind == "hub":
        spokes = np.stack([np.full(150_000, 7), rng.integers(900, size=150_000)])
        return (
            np.hstack([rng.integers(1000, size=(2, 900)), spokes, spokes[::-1]]),
            False,
            [7, 30, int(spokes[1, 0]), 7],
        )
    return np.hstack([rng.integers(700, size=(2, 900)), 700 + rng.integers(300, size=(2, 4000))]), kind == "both", 6


def searched(folder, stages, resources=None, **keys):
    stage = {"use": "bfs", "input": "tiles", "to": "trees.parquet", **keys}
    report = run_stages(folder, stages | {"trees": stage}, resources)["trees"]
    shutil.rmtree(report["path"])
    return pq.read_table(folder / "trees.parquet"), report


def ingested(folder, kind):
    edges, undirected, roots = made(kind)
    np.save(folder / "edges.npy", edges)
    keys = {"edges": "edges.npy", "undirected": undirected, "duplicates": "keep" if kind == "hub" else "merge"}
    return preprocessing(keys, parts=5, bands=1 if kind == "wide" else 3), roots


def stream_on_the_cpu(patch):
    patch.setattr(Needs, "share", lambda self, *_: Shares(self.least, 2, LEAST_BUFFER))


@pytest.mark.parametrize("kind", ["one way", "both", "path", "tails", "hub", "wide"])
def test_levels_are_scipys_and_trees_are_valid_at_any_budget(tmp_path, monkeypatch, kind):
    stages, roots = ingested(tmp_path, kind)
    table, report = searched(tmp_path, stages, roots=roots)
    graph = open_store(tmp_path / "test.store")["tiles"]
    matrix, columns = sp.csr_array(graph.to_scipy() > 0), [table[name].to_numpy() for name in table.column_names]
    assert table.column_names == ["root", "id", "level", "parent"]
    found, first = graph.ids.searchsorted(columns[0]), 0
    for number in range(report["metrics"]["roots"]):
        root = found[first]
        assert isinstance(roots, int) or graph.ids[root] == roots[number]
        due = csgraph.shortest_path(matrix, unweighted=True, indices=root)
        _, nodes, levels, parents = (each[first : first + np.isfinite(due).sum()] for each in columns)
        nodes, parents, first = graph.ids.searchsorted(nodes), graph.ids.searchsorted(parents), first + len(nodes)
        assert len(set(nodes)) == len(nodes) and (due[nodes] == levels).all()
        others = nodes != root
        assert (due[parents] == levels - others).all() and matrix[parents[others], nodes[others]].all()
        assert not isinstance(roots, int) or others.any(), "a drawn root has an edge"
    assert first == len(table) == report["metrics"]["reached"] and report["metrics"]["depth"] == columns[2].max()
    again, tight = searched(tmp_path, stages, TINY | {"threads": 1}, roots=roots)
    assert again == table and tight["peak_buffer_bytes"] <= 4 << 20
    stream_on_the_cpu(monkeypatch)
    assert searched(tmp_path, stages, roots=roots)[0] == table


@pytest.mark.parametrize("kind", ["one way", "hub"])
def test_a_gpu_gives_the_same_trees(tmp_path, gpu, monkeypatch, kind):
    stages, roots = ingested(tmp_path, kind)
    table, _ = searched(tmp_path, stages, roots=roots)
    assert searched(tmp_path, stages, {"device": "cuda"}, roots=roots)[0] == table
    monkeypatch.setattr(Hardware, "memory", 0)
    found, report = searched(tmp_path, stages, {"device": "cuda"}, roots=roots)
    assert found == table and report["metrics"]["peak_device_bytes"] > 0


@pytest.mark.parametrize("held", [True, False])
def test_a_gpu_leaves_a_deep_search_and_the_rest_to_the_cpu(tmp_path, gpu, monkeypatch, held):
    np.save(tmp_path / "edges.npy", np.stack([np.arange(300), np.arange(1, 301)]))
    stages, roots = preprocessing({"edges": "edges.npy"}), [297, 0, 299]
    table, _ = searched(tmp_path, stages, roots=roots)
    monkeypatch.setattr("outcrop.stages.bfs.gpu_tree.DEEPEST", 12)
    monkeypatch.setattr(run_bfs, "CpuTree", on_cpu := Mock(wraps=run_bfs.CpuTree))
    if not held:
        monkeypatch.setattr(Hardware, "memory", 0)
    found, report = searched(tmp_path, stages, {"device": "cuda"}, roots=roots)
    assert found == table and report["metrics"]["depth"] == 300 and on_cpu.call_count == 1


@pytest.mark.parametrize("kind", ["path", "grid"])
def test_a_deep_search_reads_its_tiles_about_once_and_seldom_leaves_its_kernel(tmp_path, monkeypatch, kind):
    """The tiles are several times what the least budget has room for."""
    cells = np.random.default_rng(0).permutation(90_000).reshape(-1, 1 if kind == "path" else 60)
    pairs = [cells[:, :-1].ravel(), cells[:, 1:].ravel()], [cells[:-1].ravel(), cells[1:].ravel()]
    np.save(tmp_path / "edges.npy", np.hstack(pairs))
    stages, roots = preprocessing({"edges": "edges.npy", "undirected": True}), [int(cells[0, 0])]
    table, kept = searched(tmp_path, stages, roots=roots)
    stream_on_the_cpu(monkeypatch)
    monkeypatch.setattr(search_kernels, "crawl", crawl := Mock(wraps=search_kernels.crawl))
    monkeypatch.delattr(run_bfs.CpuTree, "cross")
    found, report = searched(tmp_path, stages, roots=roots)
    assert found == table and report["metrics"]["depth"] == sum(cells.shape) - 2
    assert report["metrics"]["bytes_read"] < 2 * kept["metrics"]["bytes_read"] and crawl.call_count < 150


def test_looking_roots_up_draws_those_that_a_pass_over_the_edges_does(tmp_path, monkeypatch):
    """Some nodes have only a loop, and some no edge at all."""
    loops = np.tile(np.arange(0, 900, 2), (2, 1))
    np.save(tmp_path / "edges.npy", np.hstack([np.random.default_rng(0).integers(900, size=(2, 300)), loops]))
    (tmp_path / "nodes.csv").write_text("\n".join(map(str, ["id", *range(900)])))
    stages = preprocessing({"edges": "edges.npy", "nodes": "nodes.csv", "undirected": True})
    table, _ = searched(tmp_path, stages, roots=20)
    monkeypatch.setattr(run_bfs, "LOOKUP_EDGES", 40)  # too few lookups to find them all
    assert searched(tmp_path, stages, roots=20)[0] == table
    monkeypatch.setattr(run_bfs, "LOOKUP_EDGES", 1)
    monkeypatch.delattr(run_bfs.Adjacency, "entries")
    assert searched(tmp_path, stages, roots=20)[0] == table


def test_a_stopped_run_keeps_the_trees_that_other_threads_wrote(tmp_path, monkeypatch):
    stages, roots = ingested(tmp_path, "one way")
    table, _ = searched(tmp_path, stages, roots=roots)
    stream_on_the_cpu(monkeypatch)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run_bfs, "copy_joined", Mock(side_effect=KeyboardInterrupt))
        searched(tmp_path, stages, roots=roots)
    monkeypatch.delattr(run_bfs, "CpuTree")
    assert searched(tmp_path, stages, roots=roots)[0] == table


def test_degrees_are_scipys_for_any_batch_and_stride(tmp_path):
    result = Result(Path(run_stages(tmp_path, ingested(tmp_path, "one way")[0])["tiles"]["path"]))
    degrees = np.diff(open_store(tmp_path / "test.store")["tiles"].to_scipy().tocsr().indptr)
    degrees, tiles = degrees[result.cold("order").load()], Tiles(result, "out", False, 64)
    starts, columns = (array.read().view(np.uint8) for array in tiles.arrays)
    side = Side.of(tiles.index).holding(Strip(tiles.index, 0, 0, 0, starts, columns, starts[:0]))
    asked = np.random.default_rng(0).integers(len(degrees), size=7 * BATCH, dtype=np.int32)
    assert [total_degree(side, np.int32([node]), 1) for node in range(len(degrees))] == degrees.tolist()
    for count in (0, BATCH - 1, BATCH, BATCH + 1, 3 * BATCH + 1, len(asked)):
        for stride in (1, 3, 2 * BATCH):
            assert total_degree(side, asked[:count], stride) == degrees[asked[:count:stride]].sum()


def test_a_search_reads_only_the_tiles_that_it_touches(tmp_path, monkeypatch):
    np.save(tmp_path / "edges.npy", np.hstack([made("wide")[0], [[70_000], [70_001]]]))
    stream_on_the_cpu(monkeypatch)
    table, report = searched(tmp_path, preprocessing({"edges": "edges.npy"}), roots=[70_000])
    assert len(table) == 2 and report["metrics"]["bytes_read"] <= 2 * LEAST_BUFFER


def test_text_ids_seeds_and_mistakes(tmp_path, small):
    stages = preprocessing(small.ingest)
    alone = searched(tmp_path, stages, roots=[small.ids[599]])[0].to_pylist()
    assert alone == [{"root": small.ids[599], "id": small.ids[599], "level": 0, "parent": small.ids[599]}]
    drawn = [set(searched(tmp_path, stages, roots=5, seed=seed)[0]["root"].to_pylist()) for seed in (0, 1)]
    assert drawn[0] != drawn[1] and len(drawn[0]) == 5
    for roots, message in ((["x"], "`roots` has the unknown node 'x'"), (601, "of 600 nodes"), (0, r"write \[0\]")):
        with pytest.raises(InputError, match=message):
            searched(tmp_path, stages, roots=roots)

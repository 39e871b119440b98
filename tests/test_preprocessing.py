"""`generate`, `partition` and `bcsr` against plain references."""

import numpy as np
import pytest
import scipy.sparse as sp
from graphs import TINY, arrays_of, awkward_graph, preprocessing, run_stages

from outcrop.pipeline import open_store
from outcrop.pipeline.store import chunks
from outcrop.stages.graph.edge_ranks import RANKS, rank_edges
from outcrop.stages.graph.jit.gather import gather


def generated(parts=None, **keys):
    return preprocessing({}, parts) | {"graph": {"use": "generate", "nodes": 20_000, "edges": 300_000, **keys}}


def from_tiles(arrays, side, bounds, bands):
    """Read BCSR as its description says, one row at a time. Return the matrix [row, column]."""
    nodes, parts = bounds[-1], len(bounds) - 1
    bits, rank, starts, columns = (arrays[f"{side}_{name}"].tolist() for name in ("bits", "rank", "starts", "columns"))
    values, matrix = arrays.get(f"{side}_values", np.ones(len(columns))), np.zeros((nodes, nodes))
    for tile, (first_word, first_start, first_edge) in enumerate(arrays[f"{side}_tiles"][:-1].tolist()):
        band, part = divmod(tile, parts)
        for row in range(bounds[part + 1] - bounds[part]):
            word = first_word + (row >> 6)
            if bits[word] >> (row & 63) & 1:
                slot = first_start + rank[word] + (bits[word] & ((1 << (row & 63)) - 1)).bit_count()
                for edge in range(first_edge + starts[slot], first_edge + starts[slot + 1]):
                    matrix[bounds[part] + row, band * -(-nodes // bands) + columns[edge]] += values[edge]
    return matrix


@pytest.mark.parametrize(("parts", "bands"), [(1, 1), (5, 3), (700, 2), (2, 47)])
@pytest.mark.parametrize("undirected", [False, True])
def test_partition_and_tiles(tmp_path, small, parts, bands, undirected):
    reports = run_stages(tmp_path, preprocessing({**small.ingest, "undirected": undirected}, parts, bands))
    graph = open_store(tmp_path / "test.store")["tiles"]
    order, bounds = (arrays_of(reports["parts"])[name] for name in ("order", "bounds"))
    assert sorted(order) == list(range(600))
    assert (len(bounds), bounds[0], bounds[-1]) == (parts + 1, 0, 600)

    part_of = np.repeat(np.arange(parts), np.diff(bounds))[np.argsort(order)]
    src, dst = graph.to_pyg().edge_index.numpy()
    halos = {(part_of[v], u) for u, v in zip(src, dst, strict=True) if part_of[u] != part_of[v]}
    expected = {
        "parts": parts,
        "cut": (part_of[src] != part_of[dst]).mean(),
        "expansion": (600 + len(halos)) / 600,
        "balance": np.diff(bounds).max() / (600 / parts),
        "edge_balance": np.bincount(part_of[dst]).max() / (len(dst) / parts),
    }
    assert reports["parts"]["metrics"] == pytest.approx(expected)
    assert np.diff(bounds).max() <= max(1, 1.1 * 600 / parts)

    tiles, matrix = arrays_of(reports["tiles"]), graph.to_scipy().toarray()[order][:, order]
    np.testing.assert_array_equal(from_tiles(tiles, "in", bounds.tolist(), bands), matrix.T)
    np.testing.assert_array_equal(from_tiles(tiles, "in" if undirected else "out", bounds.tolist(), bands), matrix)
    np.testing.assert_array_equal(tiles["ordered_features"], small.data.x[order])
    assert ("out_bits" in tiles) != undirected
    as_csr = (2 - undirected) * (6 * len(src) + 4 * bands * (600 + parts))
    size = sum(array.nbytes for name, array in tiles.items() if not name.endswith(("_tiles", "_features")))
    assert reports["tiles"]["metrics"] == {"bytes": size, "csr_bytes": as_csr}


def test_partition_finds_planted_communities_and_orders_them(tmp_path):
    reports = run_stages(tmp_path, generated(4, undirected=True))
    assert reports["parts"]["metrics"]["cut"] < 0.2  # the planted cut is 0.15, and a random one 0.75
    position = np.argsort(arrays_of(reports["parts"])["order"])
    src, dst = open_store(tmp_path / "test.store")["graph"].to_scipy().nonzero()
    assert np.median(abs(position[src] - position[dst])) < 625  # one community


@pytest.mark.parametrize("source", ["files", "communities", "rmat"])
def test_arrays_are_identical_at_any_budget_and_thread_count(tmp_path, monkeypatch, source):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 300_000)
    if source == "files":
        stages = preprocessing(awkward_graph(tmp_path, nodes=20_000, edges=500_000).ingest, parts=6, bands=2)
    else:
        stages = generated(6, kind=source, edges=600_000)
    runs = []
    for number, resources in enumerate([{"threads": 1}, {"threads": 3}, {**TINY, "threads": 2}]):
        reports = run_stages(tmp_path, stages, resources, f"{number}.store")
        runs.append(
            {(name, key): value for name, report in reports.items() for key, value in arrays_of(report).items()}
        )
    for other in runs[1:]:
        np.testing.assert_equal(other, runs[0])


def test_rmat_has_graph500s_skew(tmp_path):
    stages = {"graph": {"use": "generate", "kind": "rmat", "nodes": 1 << 16, "edges": 20_000}}
    metrics = run_stages(tmp_path, stages)["graph"]["metrics"]
    matrix = sp.csr_array(open_store(tmp_path / "test.store")["graph"].to_scipy())
    assert (metrics["edges"] + metrics["duplicates"], metrics["features"]) == (20_000, 0)
    for axis in (0, 1):
        assert matrix.sum(axis).max() == pytest.approx(20_000 * 0.76**16, rel=0.2)


@pytest.mark.parametrize("count", [0, 1, 1000])
def test_gathering_is_indexing(count):
    values, nodes = np.random.default_rng(0).integers(500, size=(2, 2000), dtype=np.int32)
    np.testing.assert_array_equal(gather(values, nodes[: 2 * count : 2]), values[nodes[: 2 * count : 2]])


def test_edges_rank_by_their_share_of_the_lighter_end():
    rng = np.random.default_rng(0)
    (rows, columns), strengths = rng.integers(100_000, size=(2, 5000), dtype=np.int32), rng.uniform(0, 1e4, 100_000)
    weights = rng.integers(-9, 99, 5000).astype(np.float32)
    jitter = (rows.astype(np.uint32) + 1) * (columns.astype(np.uint32) + 1) * np.uint32(0x9E3779B9) / 2.0**33
    with np.errstate(divide="ignore"):
        rarity = np.abs(np.minimum(strengths[rows], strengths[columns]) / weights * (1 + jitter)).astype(np.float32)
    expected = ((rarity.view(np.int32) >> 14) - (127 << 9)).clip(0, RANKS - 1)
    np.testing.assert_array_equal(rank_edges(rows, columns, weights, strengths), expected)
    np.testing.assert_array_equal(rank_edges(columns, rows, weights, strengths), expected)

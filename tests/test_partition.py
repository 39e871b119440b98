"""`partition`: its quality beside METIS's, its metrics against a plain reference, and awkward graphs."""

import re
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from graphs import DATA, TINY, arrays_of, run_stages

from outcrop.pipeline import InputError, open_store
from outcrop.pipeline.stage import Resources
from outcrop.pipeline.tasks.journal import Journal
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.partition import Partition, limits, refinement
from outcrop.stages.partition.fiduccia_mattheyses import exchange
from outcrop.stages.partition.sketch import Sketch

METIS = {"pubmed": 1.64, "amazon-computers": 4.76, "com-dblp": 1.64}  # expansion with 32 parts, undirected


class Partitioned:
    """A run of `partition`, with the plain arrays that its metrics follow from."""

    def __init__(self, folder, ingest, parts, resources=None, seed=0):
        stages = {
            "graph": {"use": "ingest", "undirected": True, **ingest},
            "parts": {"use": "partition", "input": "graph", "parts": parts, "seed": seed},
        }
        self.report = run_stages(folder, stages, resources, force=["parts"])["parts"]
        self.metrics, arrays = self.report["metrics"], arrays_of(self.report)
        self.order, self.sizes = arrays["order"], np.diff(arrays["bounds"])
        self.position = np.argsort(self.order)
        self.part_of = np.repeat(np.arange(parts), self.sizes)[self.position]
        self._store = folder / "test.store"

    def edges(self):
        return open_store(self._store)["graph"].to_pyg().edge_index.numpy()

    def halos(self):
        """Return how many rows each part [row] takes from each other part [column]."""
        src, dst = self.edges()
        holder, node = np.divmod(np.unique(self.part_of[dst] * len(self.order) + src), len(self.order))
        halos = sp.coo_array((np.ones(len(node)), (holder, self.part_of[node])), shape=(len(self.sizes),) * 2).toarray()
        np.fill_diagonal(halos, 0)
        return halos

    def check(self):
        nodes, parts, (src, dst) = len(self.order), len(self.sizes), self.edges()
        np.testing.assert_array_equal(np.sort(self.order), np.arange(nodes))
        assert self.sizes.max() <= max(-(-nodes // parts), 1.1 * nodes / parts)
        assert self.metrics == pytest.approx(
            {
                "parts": parts,
                "cut": (self.part_of[src] != self.part_of[dst]).sum() / max(1, len(src)),
                "expansion": 1 + self.halos().sum() / nodes,
                "balance": self.sizes.max() * parts / nodes,
                "edge_balance": np.bincount(self.part_of[dst]).max() * parts / len(dst) if len(dst) else 1,
            }
        )
        return self


def public(name):
    if not (DATA / name).is_dir():
        pytest.skip(f"the public graph {name} is not in {DATA}")
    return {"edges": next((DATA / name).glob("edges.csv*"))}


def written(folder, nodes, src, dst, **keys):
    np.save(folder / "edges.npy", np.stack([src, dst]))
    np.save(folder / "features.npy", np.zeros((nodes, 1), np.float32))  # so that isolated nodes count
    return {"edges": "edges.npy", "features": "features.npy", **keys}


def planted(folder, communities, size, degree=16, inside=0.9):
    """Return the keys that ingest shuffled communities, and each node's community."""
    rng, nodes = np.random.default_rng(0), communities * size
    src, dst = rng.integers(nodes, size=(2, nodes * degree // 2))
    dst = np.where(rng.random(len(src)) < inside, src // size * size + dst % size, dst)
    names = rng.permutation(nodes)
    return written(folder, nodes, names[src], names[dst]), np.argsort(names) // size


@pytest.mark.parametrize("name", METIS)
def test_public_graphs_rival_metis(tmp_path, name):
    metrics = Partitioned(tmp_path, public(name), 32, None if name == "com-dblp" else TINY).metrics
    assert metrics["expansion"] <= 1.03 * METIS[name]
    assert metrics["balance"] <= 1.1
    assert metrics["edge_balance"] <= 1.25


def test_a_dense_core_is_shared_out(tmp_path, monkeypatch):
    """Volumes are counted in units of several edges here, as they are in a graph with over 2^30."""
    monkeypatch.setattr(limits, "VOLUME_BITS", 15)
    rng = np.random.default_rng(0)
    src, dst = np.append(rng.integers(8000, size=(2, 16_000)), rng.integers(800, size=(2, 40_000)), axis=1)
    assert Partitioned(tmp_path, written(tmp_path, 8000, src, dst), 8).check().metrics["edge_balance"] <= 1.25


def test_coarse_levels_leave_out_edges_that_the_disk_has_no_room_for(tmp_path, monkeypatch):
    ingest, _ = planted(tmp_path, 1, 10_000, degree=24)
    whole, sizes, add = Partitioned(tmp_path, ingest, 100), [], Journal.add

    def adding(*arguments):
        sizes.append(sum(path.stat().st_size for path in tmp_path.glob("test.store/scratch/*/*")))
        add(*arguments)

    monkeypatch.setattr(limits, "SMALL_BYTES", 0)
    tight = Partitioned(tmp_path, ingest, 100, {"buffers": "2MiB"})
    monkeypatch.setattr(Journal, "add", adding)
    thinned = Partitioned(tmp_path, ingest, 100, {"threads": 1})
    graph = GraphFacts(10_000, 240_000, symmetric=True).with_()
    assert max(sizes) <= Partition(input="").estimate({"input": graph}, 1 << 30, Resources()).scratch_bytes
    np.testing.assert_array_equal(thinned.order, tight.order)
    assert whole.metrics["expansion"] != thinned.metrics["expansion"] < 1.03 * whole.metrics["expansion"]


@pytest.mark.parametrize("keys", [{}, {"undirected": False}, {"duplicates": "keep"}], ids=str)
@pytest.mark.parametrize(("nodes", "parts"), [(3000, 7), (3000, 200), (30, 4)])
def test_metrics_match_a_plain_reference(tmp_path, nodes, parts, keys):
    """Loops and repeats occur, and with 30 nodes the repeats make rows longer than the node count."""
    src, dst = (np.random.default_rng(0).random((2, 9000)) ** 2 * nodes * 0.95).astype(int)
    Partitioned(tmp_path, written(tmp_path, nodes, src, dst, **keys), parts).check()


@pytest.mark.parametrize(("communities", "size"), [(160, 100), (16, 1000)], ids=["small", "larger than a cluster"])
def test_planted_communities_stay_whole_and_in_order(tmp_path, communities, size):
    ingest, community = planted(tmp_path, communities, size)
    result = Partitioned(tmp_path, ingest, 4)
    table = sp.coo_array((np.ones(len(community)), (community, result.part_of))).toarray()
    assert table.max(axis=1).sum() > 0.99 * len(community)
    middles = np.array([np.median(result.position[community == number]) for number in range(communities)])
    assert (abs(result.position - middles[community]) < size).mean() > 0.97


def test_a_grid_is_cut_nearly_into_squares(tmp_path):
    grid = np.random.default_rng(0).permutation(120 * 120).reshape(120, 120)
    src, dst = np.append(grid[1:], grid[:, 1:]), np.append(grid[:-1], grid[:, :-1])
    result = Partitioned(tmp_path, written(tmp_path, grid.size, src, dst), 16).check()
    assert result.halos().sum() < 1.2 * (2 * 6 * 120)


def test_a_star_whose_hub_outgrows_a_batch(tmp_path):
    ingest = written(tmp_path, 90_000, np.zeros(89_999, int), np.arange(1, 90_000))
    result = Partitioned(tmp_path, ingest, 8, TINY).check()
    assert result.sizes[result.part_of[0]] == result.sizes.min()


def test_no_locality_beats_chance_and_ignores_the_budget(tmp_path):
    ingest, _ = planted(tmp_path, 1, 8000, degree=12)
    ample, tight = (Partitioned(tmp_path, ingest, 8, given) for given in [{"threads": 3}, {"buffers": "2MiB"}])
    assert tight.check().metrics["expansion"] < 0.85 * (1 + 7 * (1 - np.exp(-12 / 8)))
    np.testing.assert_array_equal(ample.order, tight.order)
    assert ample.metrics == tight.metrics
    assert not np.array_equal(ample.order, Partitioned(tmp_path, ingest, 8, seed=1).order)


@pytest.mark.parametrize(
    ("nodes", "edges", "parts"), [(1, 1, 1), (1, 1, 3), (50, 200, 64), (50, 200, 49), (5000, 1, 6), (2500, 900, 1100)]
)
def test_few_edges_or_many_parts(tmp_path, nodes, edges, parts):
    src, dst = np.random.default_rng(0).integers(nodes, size=(2, edges))
    Partitioned(tmp_path, written(tmp_path, nodes, src, dst), parts).check()


@pytest.mark.parametrize("undirected", [False, True])
def test_no_edges(tmp_path, undirected):
    ingest = written(tmp_path, 5000, [0], [0], self_loops="drop", undirected=undirected)
    assert Partitioned(tmp_path, ingest, 5).check().metrics["expansion"] == 1


def test_halos_are_concentrated_in_few_parts(tmp_path, monkeypatch):
    def spread():
        """Return how many equal sources a halo is worth on average, and the rows of all halos."""
        halos = Partitioned(tmp_path, public("pubmed"), 32).halos()
        return (halos.sum(axis=1) ** 2 / (halos**2).sum(axis=1)).mean(), halos.sum()

    sources, rows = spread()
    monkeypatch.setattr(refinement, "CONCENTRATION", 0.0)
    plain_sources, plain_rows = spread()
    assert sources < 0.93 * plain_sources
    assert rows < 1.06 * plain_rows


def test_the_least_buffers_named_hold_what_is_allocated(tmp_path):
    """With no locality, the coarse levels keep nearly every edge and the sketch must leave most out."""
    ingest, _ = planted(tmp_path, 1, 60_000, degree=4)
    stages = {
        "graph": {"use": "ingest", "undirected": True, **ingest},
        "parts": {"use": "partition", "input": "graph", "parts": 20},
    }
    run_stages(tmp_path, {"graph": stages["graph"]})
    with pytest.raises(InputError, match="stage parts needs a minimum of") as refusal:
        run_stages(tmp_path, stages, {"buffers": "1MiB"})
    least = int(re.search(r"minimum of (\d+)MiB", str(refusal.value))[1]) << 20
    tracemalloc.start()
    try:
        counted = run_stages(tmp_path, stages, {"buffers": least})["parts"]["peak_buffer_bytes"]
        assert tracemalloc.get_traced_memory()[1] <= counted <= least <= 3 << 20
    finally:
        tracemalloc.stop()


def test_exchange_reports_the_cut_that_it_leaves():
    rng = np.random.default_rng(0)
    upper = np.triu(rng.integers(1, 9, (80, 80)) * (rng.random((80, 80)) < 0.06), 1)
    matrix, sizes = sp.csr_array(upper + upper.T, dtype=np.float32), rng.integers(1, 5, (2, 80), np.int32)
    graph = Sketch(matrix.indptr.astype(np.int64), matrix.indices, matrix.data, sizes)
    sides, most = np.zeros(80, np.int8), np.outer([4, 7], sizes.sum(axis=1)) // 10
    assert exchange(graph, sides, most, 1) == (0, upper[sides[:, None] != sides].sum())
    assert (most >= np.eye(2)[sides].T @ sizes.T).all()

"""Breadth-first search: beside SciPy on M, paths and grids; and after Graph500 on RMAT, as BCSR beside CSR."""

import argparse
import math
import statistics
import tempfile
import time
from itertools import product
from pathlib import Path

import csr_search
import numpy as np
from harness import made_graph, preprocessing, report, run_recipe
from scipy import sparse
from scipy.sparse import csgraph

from outcrop.pipeline import open_store
from outcrop.pipeline.base.sizes import GIB, MIB, ceil_div, format_bytes
from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.memory.disk import spill
from outcrop.pipeline.store.result import Result
from outcrop.stages.bfs import search_kernels
from outcrop.stages.bfs.search_memory import Needs
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.tiles import Strip, Tiles

ROOTS = 64
TREES = {"trees": {"use": "bfs", "input": "tiles", "roots": ROOTS}}
Row = tuple[str, str, str, bool]


def timed(call, *arguments) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def for_scipy(folder: Path) -> sparse.csr_array:
    """Return the graph in the types that SciPy would convert it to."""
    matrix = open_store(folder / "recipe.store")["tiles"].to_scipy()
    indices = (each.astype(np.int32) for each in (matrix.indices, matrix.indptr))
    return sparse.csr_array((matrix.data.astype(float), *indices), matrix.shape)


def deep(folder: Path, name: str, ids: np.ndarray) -> Row:
    """Search a grid of these ids from a corner, with room for half of its tiles. A path is a grid of one row."""
    pairs = [ids[:, :-1].ravel(), ids[:, 1:].ravel()], [ids[:-1].ravel(), ids[1:].ravel()]
    np.save(folder / "edges.npy", np.hstack(pairs))
    stages, root = preprocessing(edges="edges.npy"), int(ids[0, 0])
    tiles = Result(Path(run_recipe(folder, stages, {"memory": 2 * GIB}, quiet=True).answer["stages"]["tiles"]["path"]))
    needs = Needs(GraphFacts(**tiles.facts))
    stages["trees"] = TREES["trees"] | {"roots": [root]}
    resources = {"buffers": needs.least + LEAST_ROOM + needs.tiles // 2}
    runs = [
        run_recipe(folder, stages, resources, "--force=trees", quiet=True).answer["stages"]["trees"] for _ in range(3)
    ]
    done = min(runs, key=lambda run: run["metrics"]["seconds_per_root"])
    ours, matrix = done["metrics"]["seconds_per_root"], for_scipy(folder)
    theirs = min(timed(csgraph.breadth_first_order, matrix, root) for _ in range(3))
    nodes, levels, _ = (tree := Result(Path(done["path"])).raw("reached").read()).T
    assert np.array_equal(levels, csgraph.shortest_path(matrix, unweighted=True, indices=root)[nodes])
    floor = timed(spill, folder, tree, 4 * MIB) + sum(timed(tiles.raw(f"in_{a}").read) for a in ("starts", "columns"))
    print(
        f"{name}: {len(nodes):,} nodes on {levels.max() + 1:,} levels. It read "
        f"{format_bytes(done['metrics']['bytes_read'])} of {format_bytes(tiles.metrics['bytes'])} of tiles. Reading "
        f"them and writing a tree, with no search, takes {1e3 * floor:.0f} ms. The whole stage, which also loads its "
        f"kernels and stores its result, took {done['seconds']:.2f} s"
    )
    return f"{name}, out of core", f"{1e3 * ours:.0f} ms", f"3 times SciPy's {1e3 * theirs:.0f} ms", ours <= 3 * theirs


def against_scipy(folder: Path) -> list[Row]:
    stages = made_graph(folder, "M", "gcn", 0)
    stages = {key: stages[key] for key in ("graph", "parts", "tiles")}
    run_recipe(folder, stages, {"memory": GIB})

    def seconds(roots: int, resources: dict) -> float:
        done = run_recipe(folder, stages | {"trees": TREES["trees"] | {"roots": roots}}, resources, "--force=trees")
        return done.answer["stages"]["trees"]["metrics"]["seconds_per_root"]

    ours, one, streamed = seconds(ROOTS, {"memory": GIB}), seconds(1, {"memory": GIB}), seconds(8, {"buffers": "64MiB"})
    matrix = for_scipy(folder)
    theirs = statistics.median(timed(csgraph.breadth_first_order, matrix, root) for root in range(5))
    print(f"M, a root: {ours:.3f} s; one alone {one:.3f} s; in 64 MiB {streamed:.3f} s; SciPy {theirs:.3f} s")
    return [("M", f"{theirs / ours:.1f} times SciPy's speed", "5 times", theirs >= 5 * ours)]


def validate(edges: sparse.coo_array, root: int, tree: np.ndarray) -> int:
    """Check Graph500's five rules, and return the edges of the root's component."""
    (nodes, depths, parents), level = tree.T, np.full(edges.shape[0], -1, np.int16)
    level[nodes], others, parent = depths, nodes != root, np.full(len(level), -1, np.int32)
    parent[nodes] = parents
    assert parent[root] == root and level[root] == 0 and (depths[others] > 0).all(), "the parents form a tree"
    assert (level[parents] == depths - others).all(), "a tree edge spans one level"
    near, far = level[edges.row], level[edges.col]
    assert ((near < 0) == (far < 0)).all(), "the tree covers the component"
    assert (abs(near - far) <= 1).all(), "an edge spans at most one level"
    assert np.count_nonzero((parent[edges.row] == edges.col) & (near > 0)) == others.sum(), "tree edges are edges"
    return np.count_nonzero(near >= 0) // 2


def as_csr(edges: sparse.coo_array, order: np.ndarray, bands: int) -> tuple[np.ndarray, int]:
    """Return (bands, nodes + 1) offsets into the tiles' own columns, and the width of a band."""
    positions, width = np.argsort(order), ceil_div(len(order), bands)
    counts = np.bincount(
        positions[edges.col] // width * len(order) + positions[edges.row], minlength=bands * len(order)
    )
    ends = np.append(0, counts.cumsum()).astype(np.uint32)
    return np.stack([ends[band * len(order) :][: len(order) + 1] for band in range(bands)]), width


def graph500(folder: Path, scale: int, factor: float) -> list[Row]:
    rmat = {"use": "generate", "kind": "rmat", "nodes": 1 << scale, "edges": int(factor * 2**scale), "undirected": True}
    stages = preprocessing() | {"graph": rmat, "usual": {"use": "bcsr", "input": "parts"}} | TREES
    stages["tiles"]["bands"] = 2
    done = run_recipe(folder, stages, {"memory": 4 * GIB}).answer["stages"]
    result, trees = (Result(Path(done[name]["path"])) for name in ("tiles", "trees"))
    edges, order = open_store(folder / "recipe.store")["tiles"].to_scipy().tocoo(), result.cold("order").load()
    roots, counts = trees.raw("roots").read().T
    spans = zip(roots, counts.cumsum() - counts, counts.cumsum(), strict=True)
    traversed = [validate(edges, root, trees.raw("reached").read(int(low), int(high))) for root, low, high in spans]

    tiles, (offsets, width), positions = Tiles(result, "in", False, 1 << 16), as_csr(edges, order, 2), np.argsort(order)
    starts, columns = (array.read() for array in tiles.arrays)
    side = search_kernels.Side.of(tiles.index).holding(
        Strip(tiles.index, 0, 0, 0, *(a.view(np.uint8) for a in (starts, columns, starts[:0])))
    )
    ways = (search_kernels.search, side, side), (csr_search.search, offsets, columns, width)
    seconds = np.empty((len(roots) + 1, 2))
    for number, root in enumerate(positions[[roots[0], *roots]]):  # the first compiles
        states = [search_kernels.State.clear(len(order)) for _ in ways]
        for state in states:
            state.levels[:] = state.queue[:] = 0
        seconds[number] = [timed(*way, state, root) for way, state in zip(ways, states, strict=True)]
        assert np.array_equal(states[0].parents, states[1].parents)
    asked = np.random.default_rng(0).integers(len(order), size=1 << 24, dtype=np.int32)
    lookups = (search_kernels.total_degree, side), (csr_search.total_degree, offsets)
    assert len({call(each, asked, 1) for call, each in lookups}) == 1
    ours, theirs = (min(timed(*each, asked, 1) for _ in range(3)) / len(asked) for each in lookups)
    (quick, slow), sizes = seconds[1:].sum(0), done["tiles"]["metrics"]
    rates = [statistics.harmonic_mean(np.maximum(1, traversed) / each) / 1e6 for each in seconds[1:].T]
    print(f"RMAT, {len(order):,} nodes and {edges.nnz:,} directed edges; all {len(roots)} trees are valid")
    print(f"The stage: {1e3 * done['trees']['metrics']['seconds_per_root']:.0f} ms a root")
    print(f"One thread, harmonic means: {rates[0]:.1f}M edges a second as BCSR, {rates[1]:.1f}M as CSR")
    print(f"Tiles: {format_bytes(sizes['bytes'])} as BCSR, {format_bytes(sizes['csr_bytes'])} as CSR")
    saved, usual, untiled = (
        1 - sizes["bytes"] / sizes["csr_bytes"],
        done["usual"]["metrics"]["bytes"],
        4 * (edges.nnz + len(order) + 1),
    )
    return [
        ("Bytes saved", f"{saved:.0%}", "33%", saved >= 0.33),
        ("A search", f"{1e3 * quick / len(roots):.0f} ms", f"CSR's {1e3 * slow / len(roots):.0f} ms", quick <= slow),
        ("A degree", f"{1e9 * ours:.1f} ns", f"1.2 times CSR's {1e9 * theirs:.1f} ns", ours <= 1.2 * theirs),
        ("Default bands", format_bytes(usual), f"one CSR's {format_bytes(untiled)}", usual <= untiled),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, default=24, help="RMAT has 2 to this power nodes; 0 leaves it out")
    parser.add_argument("--factor", type=float, default=1.33, help="edges drawn for each node; Graph500 has 16")
    parser.add_argument("--deep", type=int, default=4_000_000, help="nodes of the paths and grids; 0 leaves them out")
    parser.add_argument("--no-m", action="store_true", help="leave M out")
    parser.add_argument("--disk", type=Path, default=Path.cwd(), help="where the graphs and stores go meanwhile")
    arguments, rows = parser.parse_args(), []
    if not arguments.no_m:
        with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
            rows += against_scipy(Path(name))
    if side := math.isqrt(arguments.deep):
        print(
            "Our time includes reading the tiles from disk, and writing each node's level and parent to disk. "
            "SciPy's is the call alone, on a matrix in memory; it gives no levels, and writes nothing."
        )
        orders = {"shuffled": np.random.default_rng(0).permutation(side**2), "ordered": np.arange(side**2)}
        for (shape, height), (order, ids) in product({"path": 1, "grid": side}.items(), orders.items()):
            with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
                rows.append(deep(Path(name), f"A {shape} with {order} ids", ids.reshape(height, -1)))
    if arguments.scale:
        with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
            rows += graph500(Path(name), arguments.scale, arguments.factor)
    report(rows)


if __name__ == "__main__":
    main()

"""The graph whose nodes are the groups: their mean features, and edges that sum or count those merged into them."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numba import float32, float64, int32, int64

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.stage import Context, Facts
from outcrop.pipeline.store.arrays import RawArray
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.compress.groups import Groups
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.edge_ranks import RANKS, last_rank_kept, rank_edges
from outcrop.stages.graph.edge_writer import add_copies
from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.graph.permutation import permute_rows, read_ascending
from outcrop.stages.graph.sort.external_sort import Entries, EntrySource, Rules, sort_entries, task_ranges

MOST_COUNT = (1 << 16) - 1


def coarsen(tasks: Tasks, graph: Adjacency, symmetric: bool, groups: Groups) -> Adjacency:
    sources = [partial(_between_groups, share, symmetric, groups.of_node) for share in graph.shares(tasks)]
    rules = Rules(len(groups), weighted=True, merge=True, mirror=symmetric)
    entries = sort_entries(tasks, "coarse edges", sources, rules, expected=graph.edges, fixed=groups.of_node.nbytes)
    return Adjacency.spilled(tasks, entries, len(groups))


def _between_groups(source: EntrySource, symmetric: bool, stored: DiskArray, room: int) -> Iterator[Entries]:
    """A symmetric graph's edges go one way and are mirrored, so that both directions get the very same sum."""
    of_node = stored.read()
    for rows, columns, weights in source(room):
        rows, columns = of_node[rows], of_node[columns]
        kept = np.flatnonzero(rows <= columns) if symmetric else slice(None)
        yield rows[kept], columns[kept], weights[kept] if len(weights) else np.ones(len(rows[kept]), np.float32)


def write_pruned(context: Context, coarse: Adjacency, most: int, counted: bool) -> Facts:
    """Store at most `most` edges, the lightest left out. A group keeps its edge to itself."""
    tasks, draft, dtype = context.tasks, context.draft, np.uint16 if counted else np.float32
    offsets = draft.raw("edge_offsets", (coarse.nodes + 1,), np.int64)
    prune, fixed = partial(_prune, coarse, most, dtype, offsets, tasks.scratch), 16 * (coarse.nodes + RANKS)
    columns, weights = tasks.run_one("pruning", prune, fixed=fixed, useful=32 * MIB, frees=[coarse])
    named = {"edge_sources": columns, "edge_weights": weights}
    pairs = [([each], draft.raw(name, each.shape, each.dtype)) for name, each in named.items()]
    add_copies(tasks, "writing edges", pairs, frees=[columns, weights])
    tasks.wait()
    return {"edges": len(columns)}


def _kept(coarse: Adjacency, most: int, room: int) -> Iterator[Entries]:
    if coarse.edges <= most:
        yield from coarse.entries(room)
        return
    strengths, counts = np.zeros(coarse.nodes), np.zeros(RANKS, np.int64)
    for rows, columns, weights in coarse.entries(room):
        sizes = np.abs(weights * (rows != columns), dtype=np.float64)
        np.add.at(strengths, np.stack([rows, columns], 1).reshape(-1), sizes.repeat(2))  # edge by edge, in any batches
    for rows, columns, weights in coarse.entries(room):
        between = rows != columns
        counts += np.bincount(rank_edges(rows, columns, weights, strengths)[between], minlength=RANKS)
        most -= len(rows) - int(np.count_nonzero(between))
    worst, _ = last_rank_kept(counts, most)
    for rows, columns, weights in coarse.entries(room):
        kept = np.flatnonzero((rank_edges(rows, columns, weights, strengths) <= worst) | (rows == columns))
        yield rows[kept], columns[kept], weights[kept]


def _prune(
    coarse: Adjacency, most: int, dtype: type, target: RawArray, folder: Path, room: int
) -> tuple[DiskArray, DiskArray]:
    offsets = np.zeros(coarse.nodes + 1, np.int64)
    spools = Spool(folder, np.int32, room // 8), Spool(folder, dtype, room // 8)
    for rows, columns, weights in _kept(coarse, most, room // 2):
        np.add.at(offsets, rows + 1, 1)
        spools[0].append(columns)
        spools[1].append(weights.clip(max=MOST_COUNT) if dtype is np.uint16 else weights)
    target.write(0, len(target), [np.cumsum(offsets, out=offsets)])
    return spools[0].close(), spools[1].close()


def mean_features(tasks: Tasks, features: DiskArray, groups: Groups) -> list[DiskArray]:
    """Return each group's mean features, as (groups, columns) float32 in several spills."""
    together = RawArray.create(tasks.scratch / "features", features.shape, features.dtype, overwrite=False)
    permute_rows(tasks, "features", features, partial(read_ascending, groups.of_node), together, 24 * len(features))
    spans = task_ranges(tasks, len(groups), features.nbytes // 16)
    averagers = [partial(_average, together, groups.sizes, *span, tasks.scratch) for span in spans]
    fixed = groups.sizes.nbytes + 32 * features.shape[1]
    return tasks.run("averaging", averagers, fixed=fixed, useful=16 * MIB, frees=[together])


def _average(together: DiskArray, stored: DiskArray, low: int, high: int, folder: Path, room: int) -> DiskArray:
    sizes, width = stored.read(0, high), together.shape[1]
    first, last = (int(sizes[:end].sum(dtype=np.int64)) for end in (low, high))
    spool, state, total = Spool(folder, np.float32, room // 8, (width,)), np.array([low, 0]), np.zeros(width)
    for rows in together.batches(max(1, room // (16 * width)), first, last):
        means = np.empty(rows.shape, np.float32)
        spool.append(means[: _add_rows(rows.astype(np.float32, copy=False), sizes, state, total, means)])
    return spool.close()


@kernel(given(float32, 2), given(int32), int64[::1], float64[::1], float32[:, ::1])
def _add_rows(rows: np.ndarray, sizes: np.ndarray, state: np.ndarray, total: np.ndarray, means: np.ndarray) -> int:
    """Write the mean of each group that ends, and count those. `state` is the open group, and its rows in `total`."""
    count = 0
    for row in rows:
        for column in range(len(row)):
            total[column] += row[column]
        state[1] += 1
        if state[1] == sizes[state[0]]:
            for column in range(len(row)):
                means[count, column], total[column] = total[column] / state[1], 0
            state[0], state[1], count = state[0] + 1, 0, count + 1
    return count

"""How good a partition is, measured exactly and on disk."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numba import int32

from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.adjacency import Adjacency, CsrBlock
from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.graph.jit.intrinsics import FAR_AHEAD, prefetch
from outcrop.stages.graph.sort.external_sort import Entries, EntrySource, Rules, sort_entries
from outcrop.stages.graph.sort.runs import NO_VALUES
from outcrop.stages.partition.level import BLOCK, Blocks, Level
from outcrop.stages.partition.limits import BYTES_PER_NODE


def measure(tasks: Tasks, graph: Adjacency, finest: Level, part_of: DiskArray, parts: int) -> dict[str, float]:
    """Return the metrics of `graph`'s parts, which takes one round if it is the finest level itself."""
    if finest.graph is graph:
        task = partial(_count_by_rows, finest, part_of, parts)
        cut, halos = finest.run(tasks, "measuring", task, 2 * part_of.nbytes + 4 * parts)
    else:
        cut, halos = _count_by_sorting(tasks, graph, part_of)
    largest = partial(_largest, graph.offsets, part_of)
    nodes, edges = tasks.run_one("measuring balance", largest, fixed=BYTES_PER_NODE * graph.nodes + 8 * parts, useful=0)
    return {
        "cut": cut / max(1, graph.edges),
        "expansion": 1 + halos / graph.nodes,
        "balance": nodes * parts / graph.nodes,
        "edge_balance": edges * parts / graph.edges if edges else 1.0,
    }


def _largest(offsets: DiskArray, stored: DiskArray, room: int) -> tuple[int, int]:
    """Return the most nodes that a part has, and the most in-edges."""
    part_of, degrees = stored.read(), np.diff(offsets.read())
    return int(np.bincount(part_of).max()), int(np.bincount(part_of, degrees).max())


def _count_by_rows(level: Level, stored: DiskArray, parts: int, room: int) -> tuple[int, int]:
    """In a symmetric graph, a node is in the halo of each other part that its own row names."""
    part_of, seen = stored.read(), np.full(parts, -1, np.int32)
    cut = halos = 0
    for block in Blocks(level, room):
        crossing, copies = _count(block, part_of, seen)
        cut, halos = cut + crossing, halos + copies
    return cut, halos


@kernel(BLOCK, given(int32), int32[::1])
def _count(block: CsrBlock, part_of: np.ndarray, seen: np.ndarray) -> tuple[int, int]:
    first, offsets, columns, _ = block
    cut, halos, last = 0, 0, len(columns) - 1
    for row in range(len(offsets) - 1):
        node = first + row
        own = part_of[node]
        seen[own] = node
        for edge in range(offsets[row], offsets[row + 1]):
            prefetch(part_of, np.int64(columns[np.uintp(min(edge + FAR_AHEAD, last))]))
            part = part_of[np.uintp(columns[np.uintp(edge)])]
            cut += part != own
            halos += seen[np.uintp(part)] != node
            seen[np.uintp(part)] = node
    return cut, halos


def _count_by_sorting(tasks: Tasks, graph: Adjacency, part_of: DiskArray) -> tuple[int, int]:
    """Merging the pairs (part, outside in-neighbour) of the cut edges leaves the halos; the rest were repeats."""
    sources = [partial(_halo_pairs, share, part_of) for share in graph.shares(tasks)]
    rules = Rules(graph.nodes, weighted=False, merge=True)
    halos = sort_entries(tasks, "halos", sources, rules, expected=graph.edges, fixed=part_of.nbytes)
    halos.delete()
    return len(halos) + sum(segment.repeats for segment in halos.segments), len(halos)


def _halo_pairs(source: EntrySource, stored: DiskArray, room: int) -> Iterator[Entries]:
    part_of = stored.read()
    for rows, columns, _ in source(room):
        parts = part_of[rows]
        crossing = np.flatnonzero(parts != part_of[columns])
        yield parts[crossing], columns[crossing], NO_VALUES

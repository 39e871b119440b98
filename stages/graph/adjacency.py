"""A graph's edges as CSR on disk: row `dst` lists each `src` that sends to it, in ascending order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.sizes import ceil_div, ranges
from outcrop.pipeline.memory.disk import DiskArray, joined_batches, spill
from outcrop.pipeline.stage.context import Context
from outcrop.pipeline.stage.protocol import Facts
from outcrop.pipeline.store.arrays import RawArray
from outcrop.pipeline.store.result import Result
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.sort.external_sort import Entries, EntrySource, Rules, SortedEntries, sort_entries, task_count
from outcrop.stages.graph.sort.runs import NO_VALUES

EDGES = "edge_offsets", "edge_sources", "edge_weights"
BYTES_PER_ENTRY = 96  # a batch, and the temporaries that a caller derives from it


@dataclass(frozen=True)
class Adjacency:
    offsets: DiskArray  # (nodes + 1,)
    columns: Sequence[DiskArray]  # (edges,) when laid end to end
    weights: Sequence[DiskArray]  # likewise, or none

    @classmethod
    def stored(cls, result: Result, names: Sequence[str] = EDGES) -> "Adjacency":
        weights = [result.raw(names[2])] if result.has(names[2]) else []
        return cls(result.raw(names[0]), [result.raw(names[1])], weights)

    @classmethod
    def spilled(cls, tasks: Tasks, entries: SortedEntries, nodes: int) -> "Adjacency":
        count = partial(_spill_offsets, entries, nodes, tasks.scratch)
        offsets = tasks.run_one("counting rows", count, fixed=8 * nodes, useful=32 * nodes)
        entries.delete_rows()
        return cls(offsets, entries.columns, entries.weights)

    @property
    def nodes(self) -> int:
        return len(self.offsets) - 1

    @property
    def edges(self) -> int:
        return sum(map(len, self.columns))

    def delete(self) -> None:
        """Free one that was spilled."""
        for array in (self.offsets, *self.columns, *self.weights):
            array.delete()

    def unweighted(self) -> "Adjacency":
        return replace(self, weights=[])

    def shares(self, tasks: Tasks) -> list[EntrySource]:
        """Cut the edges, in order, into one source for each task."""
        step = max(1, ceil_div(self.edges, task_count(tasks, self.edges)))
        return [partial(self.entries, low=low, high=high) for low, high in ranges(0, self.edges, step)]

    def entries(self, room: int, low: int = 0, high: int | None = None) -> Iterator[Entries]:
        """Yield edges [low, high) in batches, which may end inside a row and are valid until the next."""
        size = max(1, room // BYTES_PER_ENTRY)
        high = self.edges if high is None else high
        for first, last in ranges(self.offsets.search(low + 1) - 1 if low else 0, self.nodes, size):
            offsets = self.offsets.read(first, last + 1)
            stop = min(high, int(offsets[-1]))
            weights = joined_batches(self.weights, size, low, stop)
            for columns in joined_batches(self.columns, size, low, stop) if low < stop else ():
                begin, end = np.searchsorted(offsets, [low, low + len(columns) - 1], "right")
                counts = np.diff(offsets[begin - 1 : end + 1].clip(low, low + len(columns)))
                rows = np.repeat(np.arange(first + begin - 1, first + end, dtype=np.int32), counts)
                yield rows, columns, next(weights, NO_VALUES).astype(np.float32, copy=False)
                low += len(columns)
            if low >= high:
                return


def longest_row(offsets: DiskArray, room: int) -> int:
    spans = ranges(0, len(offsets) - 1, room // 32)
    return max((int(np.diff(offsets.read(low, high + 1)).max()) for low, high in spans), default=0)


def _spill_offsets(entries: SortedEntries, nodes: int, folder: Path, room: int) -> DiskArray:
    return spill(folder, entries.offsets(0, nodes, room), room // 2)


def copy_joined(tasks: Tasks, label: str, pairs: Sequence[tuple[Sequence[DiskArray], RawArray]]) -> None:
    """Fill each stored array from spills laid end to end, a chunk to a task."""
    copies = [partial(_copy, parts, target, *rows) for parts, target in pairs for rows in target.chunk_ranges()]
    tasks.run(label, copies, useful=max(2 * target.chunk_rows * target.row_bytes for _, target in pairs))


def _copy(parts: Sequence[DiskArray], target: RawArray, low: int, high: int, room: int) -> None:
    starting = dict(zip(accumulate(map(len, parts), initial=0), parts, strict=False))
    if low in starting and target.link(low, starting[low]):
        return
    target.write(low, high, joined_batches(parts, room // max(16, 4 * target.row_bytes), low, high))


def write_edges(
    context: Context,
    sources: Sequence[EntrySource],
    rules: Rules,
    expected: int,
    fixed: int = 0,
    names: Sequence[str] = EDGES,
    rows: int = 0,
) -> Facts:
    """Store entries (row, column, weight) as the three arrays of a CSR, and return what was found in them.

    `rows` is for a matrix of features, which is not square.
    """
    tasks, draft, nodes, label = context.tasks, context.draft, rows or rules.width, "features" if rows else "edges"
    entries = sort_entries(tasks, label, sources, rules, expected=expected, fixed=fixed)
    count = partial(_write_offsets, entries, draft.raw(names[0], (nodes + 1,), np.int64), rules.mirror or rows > 0)
    isolated = tasks.run_one("counting rows", count, fixed=9 * nodes, useful=32 * len(entries))
    entries.delete_rows()
    pairs = [(entries.columns, draft.raw(names[1], (len(entries),), np.int32))]
    if rules.weighted:
        pairs.append((entries.weights, draft.raw(names[2], (len(entries),), np.float32)))
    copy_joined(tasks, f"writing {label}", pairs)
    entries.delete()
    return {
        "edges": len(entries),
        "isolated": isolated,
        "self_loops": sum(segment.loops for segment in entries.segments),
        "duplicates": sum(segment.repeats for segment in entries.segments),
    }


def _write_offsets(entries: SortedEntries, target: RawArray, rows_alone: bool, room: int) -> int:
    """Write the offsets, and return how many nodes have no edge in either direction."""
    offsets = entries.offsets(0, len(target) - 1, room)
    target.write(0, len(target), [offsets])
    isolated = offsets[1:] == offsets[:-1]
    for columns in () if rows_alone else joined_batches(entries.columns, room // 32):
        isolated[columns] = False
    return int(np.count_nonzero(isolated))

"""A graph's edges as CSR on disk: row `dst` lists each `src` that sends to it, in ascending order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.sizes import ceil_div, ranges
from outcrop.pipeline.memory.disk import DiskArray, joined_batches, spill
from outcrop.pipeline.store.result import Result
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.sort.external_sort import Entries, EntrySource, SortedEntries, task_count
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

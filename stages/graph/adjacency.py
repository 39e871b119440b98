"""The one reader of a CSR matrix on disk. In a graph, row `dst` lists each `src` in ascending order.

An entry is a column and its weight. Every read is direct I/O, and may cross from one file of entries to the next.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from outcrop.pipeline.base.sizes import PAGE, ranges, round_up
from outcrop.pipeline.memory.direct import aligned_bytes
from outcrop.pipeline.memory.disk import DiskArray, spill
from outcrop.pipeline.memory.transfers import Buffer, Transfer
from outcrop.pipeline.stage import Result
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.sort.external_sort import Entries, EntrySource, SortedEntries, task_ranges

EDGES = "edge_offsets", "edge_sources", "edge_weights"
BYTES_PER_ENTRY = 96  # a batch, and the temporaries that a caller derives from it


class Span(NamedTuple):
    """Consecutive rows whose entries are yet to be read."""

    first: int
    offsets: np.ndarray  # (rows + 1,) among all the matrix's entries
    oversized: bool = False  # it is one row, which alone exceeds the capacity that it was cut for

    @property
    def stop(self) -> int:
        return self.first + len(self.offsets) - 1


class CsrBlock(NamedTuple):
    """Consecutive rows in memory."""

    first: int
    offsets: np.ndarray  # (rows + 1,) from 0
    columns: np.ndarray
    weights: np.ndarray  # empty if every entry counts 1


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
        offsets = tasks.run_one("counting rows", count, fixed=8 * nodes, useful=32 * nodes, frees=entries.row_spills)
        return cls(offsets, entries.columns, entries.weights)

    @property
    def nodes(self) -> int:
        return len(self.offsets) - 1

    @property
    def edges(self) -> int:
        return sum(map(len, self.columns))

    @property
    def entry_bytes(self) -> int:
        return 4 + 4 * bool(self.weights)

    def delete(self) -> None:
        """Free a matrix that was spilled."""
        for array in (self.offsets, *self.columns, *self.weights):
            array.delete()

    def unweighted(self) -> "Adjacency":
        return replace(self, weights=[])

    def shares(self, tasks: Tasks) -> list[EntrySource]:
        """Cut the edges, in order, into one source for each task."""
        return [partial(self.entries, low=low, high=high) for low, high in task_ranges(tasks, self.edges, self.edges)]

    def offset(self, row: int) -> int:
        return int(self.offsets.read(row, row + 1)[0])

    def whole_rows(self, low: int, high: int) -> tuple[int, int]:
        """Return the entries of the rows that begin among entries [low, high)."""
        return self.offset(self.offsets.search(low)), self.offset(self.offsets.search(high))

    def span(self, low: int, high: int, oversized: bool = False) -> Span:
        return Span(low, self.offsets.read(low, high + 1), oversized)

    def cut(
        self, low: int, high: int, most_rows: int, capacity: int, cost: Callable[[Span], np.ndarray] | None = None
    ) -> Iterator[Span]:
        """Cut rows [low, high) into spans that cost at most `capacity`. By default a row costs its length."""
        for first, last in ranges(low, high, most_rows):
            window, at = self.span(first, last), 0
            totals = np.append(0, cost(window).cumsum()) if cost else window.offsets
            while first + at < last:
                fitting = int(np.searchsorted(totals, totals[at] + capacity, "right")) - 1 - at
                yield Span(first + at, window.offsets[at : at + max(1, fitting) + 1], not fitting)
                at += max(1, fitting)

    def buffers(self, entries: int) -> list[np.ndarray]:
        """Allocate what `read` needs for this many entries: a buffer for the columns, and one for any weights."""
        return [aligned_bytes(4 * entries + 2 * PAGE) for _ in range(1 + bool(self.weights))]

    def read(self, span: Span, buffers: Sequence[np.ndarray] = ()) -> CsrBlock:
        low, high = int(span.offsets[0]), int(span.offsets[-1])
        return CsrBlock(span.first, span.offsets - low, *self.read_entries(low, high, buffers))

    def read_entries(self, low: int, high: int, buffers: Sequence[np.ndarray] = ()) -> tuple[np.ndarray, np.ndarray]:
        """Return the columns and weights of entries [low, high), as views of `buffers` or of new ones."""
        buffers = buffers or self.buffers(high - low)
        columns = _read_joined(self.columns, low, high, buffers[0], np.int32)
        return columns, _read_joined(self.weights, low, high, buffers[-1], np.float32)

    def fetch(self, low: int, high: int, buffers: Sequence[Buffer], read: Callable[..., Transfer]) -> list[Transfer]:
        """Start reading entries of a stored matrix in the background, with a function like `Transfers.read_rows`."""
        return [read(array, low, high, to) for array, to in zip((*self.columns, *self.weights), buffers, strict=False)]

    def entries(self, room: int, low: int = 0, high: int | None = None) -> Iterator[Entries]:
        """Yield the rows, columns and weights of entries [low, high). A batch may split a row, and is then reused."""
        size, high = max(1, room // BYTES_PER_ENTRY), self.edges if high is None else high
        buffers = self.buffers(min(size, high - low))
        for first, last in ranges(self.offsets.search(low + 1) - 1 if low else 0, self.nodes, size):
            offsets = self.offsets.read(first, last + 1)
            for start, stop in ranges(max(low, int(offsets[0])), min(high, int(offsets[-1])), size):
                begin, end = np.searchsorted(offsets, [start, stop - 1], "right")
                counts = np.diff(offsets[begin - 1 : end + 1].clip(start, stop))
                rows = np.repeat(np.arange(first + begin - 1, first + end, dtype=np.int32), counts)
                yield rows, *self.read_entries(start, stop, buffers)
            if offsets[-1] >= high:
                return


def _read_joined(parts: Sequence[DiskArray], low: int, high: int, buffer: np.ndarray, dtype: type) -> np.ndarray:
    """A direct read begins on a page, so a later part lands on the next page and is moved back to close the gap."""
    start = stop = 0
    for part in parts:
        if (first := max(low, 0)) < (last := min(high, len(part))):
            found = part.read_into(first, last, buffer[round_up(stop) :]).view(np.uint8)
            if stop:
                buffer[stop : stop + len(found)] = found
            else:
                start = stop = part.place(first, last).start
            stop += len(found)
        low, high = low - len(part), high - len(part)
    return buffer[start:stop].view(parts[0].dtype if parts else dtype).astype(dtype, copy=False)


def longest_row(offsets: DiskArray, room: int) -> int:
    spans = ranges(0, len(offsets) - 1, room // 32)
    return max((int(np.diff(offsets.read(low, high + 1)).max()) for low, high in spans), default=0)


def _spill_offsets(entries: SortedEntries, nodes: int, folder: Path, room: int) -> DiskArray:
    return spill(folder, entries.offsets(0, nodes, room), room // 2)

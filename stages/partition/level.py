"""One level's graph on disk, read in blocks of whole rows so that a kernel sees all of a node's neighbours at once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from numba import float32, int32, int64

from outcrop.pipeline.base.sizes import KIB, MIB, PAGE, ranges
from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.memory.direct import aligned_bytes
from outcrop.pipeline.memory.disk import DiskArray, Spool, joined_batches
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.jit.decorators import given
from outcrop.stages.graph.sort.external_sort import SortedEntries
from outcrop.stages.graph.sort.runs import NO_VALUES

T = TypeVar("T")

# The first row; offsets (rows + 1,), from 0; columns; and weights, which are empty if all are 1.
Block = tuple[int, np.ndarray, np.ndarray, np.ndarray]
BLOCK = (int64, given(int64), given(int32), given(float32))

SWEEP_ROOM = 32 * MIB
SPARE = 256 * KIB  # of a sweep's room, for spilling what it found
AHEAD = 24  # entries between asking for a neighbour's state and using it


@dataclass(frozen=True)
class Level:
    """A symmetric graph with one file of columns, and no row longer than the node count."""

    graph: Adjacency
    sizes: DiskArray | None = None  # (nodes,) the original nodes in each; None on the finest level

    @classmethod
    def of(cls, tasks: Tasks, entries: SortedEntries, nodes: int, sizes: DiskArray | None = None) -> "Level":
        graph = Adjacency.spilled(tasks, entries, nodes)
        pairs = [(graph.columns, np.int32), *([(graph.weights, np.float32)] if graph.weights else [])]
        joins = [partial(_join, arrays, dtype, tasks.scratch) for arrays, dtype in pairs]
        columns, *weights = tasks.run("joining edges", joins, useful=min(SWEEP_ROOM, 8 * graph.edges))
        entries.delete()
        return cls(Adjacency(graph.offsets, [columns], weights), sizes)

    @property
    def nodes(self) -> int:
        return self.graph.nodes

    @property
    def kept_bytes(self) -> int:
        return 2 * self.graph.offsets.nbytes + sum(array.nbytes for array in (*self.graph.columns, *self.graph.weights))

    def delete(self) -> None:
        self.graph.delete()
        if self.sizes is not None:
            self.sizes.delete()

    def read_sizes(self) -> np.ndarray:
        return np.ones(self.nodes, np.int32) if self.sizes is None else self.sizes.read()

    def run(self, tasks: Tasks, label: str, task: Callable[[int], T], fixed: int) -> T:
        """Run a task that sweeps this level, with room to keep it if the budget has that."""
        kept = self.kept_bytes if fixed + self.kept_bytes + LEAST_ROOM <= tasks.budget.free else 0
        return tasks.run_one(
            label, lambda room: task(room + kept), fixed=fixed + kept, useful=0 if kept else SWEEP_ROOM
        )


def _join(arrays: Sequence[DiskArray], dtype: type, folder: Path, room: int) -> DiskArray:
    spool = Spool(folder, dtype, room // 4)
    for batch in joined_batches(arrays, room // 16):  # between two arrays, two batches are alive
        spool.append(batch)
    return spool.close()


class Blocks:
    """A level's blocks, in order, as often as wanted. It holds `room`, or one entry a node if that is more."""

    def __init__(self, level: Level, room: int) -> None:
        self._graph = graph = level.graph
        self._arrays = (*graph.columns, *graph.weights)
        entry_bytes, room = 4 * len(self._arrays), room - SPARE
        fits = level.kept_bytes <= room
        self._rows = graph.nodes if fits else room // 4 // 32
        self._entries = graph.edges if fits else min(graph.edges, max(graph.nodes, room * 3 // 4 // entry_bytes))
        self._buffers = [aligned_bytes(4 * self._entries + PAGE) for _ in self._arrays]
        self._kept = list(self._read()) if fits else None

    @property
    def entries(self) -> int:
        return self._graph.edges

    def __iter__(self) -> Iterator[Block]:
        return self._read() if self._kept is None else iter(self._kept)

    def _read(self) -> Iterator[Block]:
        for first, last in ranges(0, self._graph.nodes, self._rows):
            offsets, low = self._graph.offsets.read(first, last + 1), 0
            while first + low < last:
                high = int(np.searchsorted(offsets, offsets[low] + self._entries, "right")) - 1
                start, stop = int(offsets[low]), int(offsets[high])
                columns, *weights = (
                    array.read_into(start, stop, buffer)
                    for array, buffer in zip(self._arrays, self._buffers, strict=True)
                )
                yield first + low, offsets[low : high + 1] - start, columns, weights[0] if weights else NO_VALUES
                low = high

"""One level's graph on disk, read in blocks of whole rows so that a kernel sees all of a node's neighbours at once."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numba import float32, int32, int64, types

from outcrop.pipeline.base.sizes import KIB, MIB, PAGE
from outcrop.pipeline.base.threads import Threads
from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.adjacency import Adjacency, CsrBlock

T = TypeVar("T")

BLOCK = types.NamedTuple([int64, int64[::1], int32[::1], float32[::1]], CsrBlock)

ROUND_ROOM = 32 * MIB
SPARE = 256 * KIB  # of a round's room, for spilling what it found
LEAST_HALF = 256 * KIB  # a shorter read is not worth handing to another thread
NODES, VOLUME = range(2)  # the rows of an array of sizes


@dataclass(frozen=True)
class Level:
    """A symmetric graph with no row longer than the node count."""

    graph: Adjacency
    sizes: DiskArray  # (2, nodes): the original nodes in each, and their volume

    @property
    def nodes(self) -> int:
        return self.graph.nodes

    @property
    def kept_bytes(self) -> int:
        return 2 * self.graph.offsets.nbytes + self.graph.edges * self.graph.entry_bytes

    def delete(self) -> None:
        self.graph.delete()
        self.sizes.delete()

    def run(self, tasks: Tasks, label: str, task: Callable[[int], T], fixed: int) -> T:
        """Run a task that reads this level many times. If the budget allows, give it room to keep the level."""
        kept = self.kept_bytes if fixed + self.kept_bytes + LEAST_ROOM <= tasks.budget.free else 0
        return tasks.run_one(
            label, lambda room: task(room + kept), fixed=fixed + kept, useful=0 if kept else ROUND_ROOM
        )


def sum_sizes(sizes: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """Return the sizes of `count` groups of nodes."""
    sums = np.zeros((2, count), np.int32)
    for row in (NODES, VOLUME):
        np.add.at(sums[row], groups, sizes[row])
    return sums


def bulk(sizes: np.ndarray) -> np.ndarray:
    """Return one size for each node, so that a cap on it bounds both: its volume counts in mean degrees."""
    nodes, volume = sizes.sum(axis=1)
    return np.maximum(sizes[NODES], (sizes[VOLUME] * (nodes / max(1, volume))).astype(np.int32))


class Blocks:
    """Iterates over a level's blocks, as often as wanted. It holds `room`, or one entry a node if that is more."""

    def __init__(self, level: Level, room: int) -> None:
        self.graph = graph = level.graph
        fits = level.kept_bytes <= (room := room - SPARE)
        self._rows = graph.nodes if fits else room // 4 // 32
        self._entries = graph.edges if fits else min(graph.edges, max(graph.nodes, room * 3 // 4 // graph.entry_bytes))
        self._buffers = graph.buffers(self._entries)
        self._kept = list(self._read(overlap=False)) if fits else None

    def __iter__(self) -> Iterator[CsrBlock]:
        return self._read(overlap=True) if self._kept is None else iter(self._kept)

    def _read(self, overlap: bool) -> Iterator[CsrBlock]:
        """To `overlap`, read into one half of the buffers while the other is used. A longer row takes them whole."""
        graph, half = self.graph, len(self._buffers[0]) // 2 // PAGE * PAGE
        overlap &= half >= LEAST_HALF
        halves = [each[:half] for each in self._buffers], [each[half:] for each in self._buffers]
        spans = graph.cut(0, graph.nodes, self._rows, (half - 2 * PAGE) // 4 if overlap else self._entries)
        with Threads(1, "io") as reader:
            started: list[Future[CsrBlock]] = []
            for number, span in enumerate(spans):
                earlier, alone = started, span.oversized or not overlap
                started = [] if alone else [reader.submit(graph.read, span, halves[number % 2])]
                yield from (each.result() for each in earlier)
                if alone:
                    yield graph.read(span, self._buffers)
            yield from (each.result() for each in started)

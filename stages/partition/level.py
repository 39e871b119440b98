"""One level's graph on disk, read in blocks of whole rows so that a kernel sees all of a node's neighbours at once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numba import float32, int32, int64, types

from outcrop.pipeline.base.sizes import KIB, MIB
from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.adjacency import Adjacency, CsrBlock

T = TypeVar("T")

BLOCK = types.NamedTuple([int64, int64[::1], int32[::1], float32[::1]], CsrBlock)

ROUND_ROOM = 32 * MIB
SPARE = 256 * KIB  # of a round's room, for spilling what it found
AHEAD = 24  # entries between asking for a neighbour's state and using it


@dataclass(frozen=True)
class Level:
    """A symmetric graph with no row longer than the node count."""

    graph: Adjacency
    sizes: DiskArray | None = None  # (nodes,) the original nodes in each; None on the finest level

    @property
    def nodes(self) -> int:
        return self.graph.nodes

    @property
    def kept_bytes(self) -> int:
        return 2 * self.graph.offsets.nbytes + self.graph.edges * self.graph.entry_bytes

    def delete(self) -> None:
        self.graph.delete()
        if self.sizes is not None:
            self.sizes.delete()

    def read_sizes(self) -> np.ndarray:
        return np.ones(self.nodes, np.int32) if self.sizes is None else self.sizes.read()

    def run(self, tasks: Tasks, label: str, task: Callable[[int], T], fixed: int) -> T:
        """Run a task that reads this level many times. If the budget allows, give it room to keep the level."""
        kept = self.kept_bytes if fixed + self.kept_bytes + LEAST_ROOM <= tasks.budget.free else 0
        return tasks.run_one(
            label, lambda room: task(room + kept), fixed=fixed + kept, useful=0 if kept else ROUND_ROOM
        )


class Blocks:
    """Iterates over a level's blocks, as often as wanted. It holds `room`, or one entry a node if that is more."""

    def __init__(self, level: Level, room: int) -> None:
        self.graph = graph = level.graph
        fits = level.kept_bytes <= (room := room - SPARE)
        self._rows = graph.nodes if fits else room // 4 // 32
        self._entries = graph.edges if fits else min(graph.edges, max(graph.nodes, room * 3 // 4 // graph.entry_bytes))
        self._buffers = graph.buffers(self._entries)
        self._kept = list(self._read()) if fits else None

    def __iter__(self) -> Iterator[CsrBlock]:
        return self._read() if self._kept is None else iter(self._kept)

    def _read(self) -> Iterator[CsrBlock]:
        spans = self.graph.cut(0, self.graph.nodes, self._rows, self._entries)
        return (self.graph.read(span, self._buffers) for span in spans)

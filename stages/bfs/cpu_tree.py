"""One search at a time: its state on the CPU, and the way through its levels where the tiles come by blocks."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np

from outcrop.pipeline.base.sizes import ceil_div
from outcrop.pipeline.memory.transfers import Buffer, Transfer, Transfers
from outcrop.stages.bfs import search_kernels
from outcrop.stages.bfs.search_kernels import Side, State
from outcrop.stages.bfs.search_memory import BATCH_BYTES
from outcrop.stages.graph.tiles import Index, Strip, Tiles

BATCH_ROWS = BATCH_BYTES // 3 // 12


class Tree(Protocol):
    def start(self, root: int) -> None: ...

    def cross(self, strip: Strip, block: int, pulls: bool) -> None:
        """Push from the block's part of the frontier, or pull for its nodes that are not yet found."""

    def settle(self, level: int) -> dict[int, int]:
        """Make the nodes just found the frontier, and count them by block."""


class CpuTree:
    def __init__(self, nodes: int, block_rows: int, outward: Index, inward: Index) -> None:
        self._state, self._rows, self._sides = State.clear(nodes), block_rows, (Side.of(outward), Side.of(inward))
        self._filled = self._high = 0
        self._spans: dict[int, tuple[int, int]] = {}  # of the queue, by block

    def search(self, outward: Strip, inward: Strip, root: int) -> int:
        return int(search_kernels.search(self._sides[0].holding(outward), self._sides[1].holding(inward), self._state, root))

    def start(self, root: int) -> None:
        self._state.parents[root] = self._state.queue[0] = root
        self._high, self._filled = 0, 1

    def cross(self, strip: Strip, block: int, pulls: bool) -> None:
        low, kernel = block * self._rows, search_kernels.pull if pulls else search_kernels.push
        span = (low, min(low + self._rows, len(self._state.parents))) if pulls else self._spans[block]
        self._filled = kernel(self._sides[pulls].holding(strip), strip.band, self._state, *span, self._filled)

    def settle(self, level: int) -> dict[int, int]:
        low, self._high, queue, self._spans = self._high, self._filled, self._state.queue, {}
        queue[low : self._high].sort()
        search_kernels.settle(self._state, low, self._high, level)
        while low < self._high:
            block = int(queue[low]) // self._rows
            last = np.int32(min((block + 1) * self._rows, len(queue)))
            self._spans[block] = low, (low := low + int(queue[low : self._high].searchsorted(last)))
        return {block: high - low for block, (low, high) in self._spans.items()}

    def reached(self, order: np.ndarray) -> Iterator[np.ndarray]:
        """Yield rows of (node, level, parent) by position, each valid until the next, and clear the tree."""
        word, out = 0, np.empty((BATCH_ROWS, 3), np.int32)
        while word < len(self._state.visited):
            word, count = search_kernels.take_reached(self._state, order, word, out)
            yield out[:count]


Wanted = tuple[Tiles, int, Sequence[int]]  # a block, and its bands


@dataclass
class _Slot:
    buffer: Buffer
    strips: Iterable[Strip] = ()
    reads: Sequence[Transfer] = ()
    users: Sequence[Transfer] = ()  # the kernels that last read it


class Reader:
    """Reads one block ahead. It keeps the last few, since on a long path level after level needs the same ones."""

    def __init__(self, buffers: list[Buffer], transfers: Transfers) -> None:
        self._free, self._transfers = [_Slot(buffer) for buffer in buffers], transfers
        self._held: OrderedDict[Wanted, _Slot] = OrderedDict()

    def _start(self, wanted: Wanted) -> None:
        if wanted not in self._held:
            slot = self._held[wanted] = self._free.pop() if self._free else self._held.popitem(last=False)[1]
            tiles, block, bands = wanted
            with self._transfers.after(slot.users):
                strips, slot.reads = tiles.fetch(block, bands, slot.buffer, self._transfers)
            slot.strips = list(strips) if tiles.fits(block, bands, len(slot.buffer)) else strips
        self._held.move_to_end(wanted)

    def strips(self, blocks: list[Wanted]) -> Iterator[tuple[Strip, int]]:
        for wanted, following in pairwise([*blocks, *blocks[-1:]]):
            self._start(wanted)
            self._start(following)
            slot = self._held[wanted]
            self._transfers.before_kernels(slot.reads)
            for strip in slot.strips:
                yield strip, wanted[1]
            slot.reads, slot.users = (), self._transfers.queued()
            if not isinstance(slot.strips, list):  # a hub went through the buffer piece by piece
                self._free.append(self._held.pop(wanted))


def search_by_blocks(tree: Tree, reader: Reader, outward: Tiles, inward: Tiles, rows: int, root: int) -> int:
    """Read only blocks that the frontier is in, or to pull, the bands that it is in. Return the last level."""
    nodes, width, level = outward.nodes, outward.index.band_width, 0
    found, left = np.zeros(ceil_div(nodes, rows), np.int64), nodes
    sizes = np.minimum(rows, nodes - rows * np.arange(len(found)))
    tree.start(root)
    while frontier := tree.settle(level):
        for block, count in frontier.items():
            found[block], left = found[block] + count, left - count
        if pulls := search_kernels.PULL * sum(frontier.values()) > left + nodes // 8:
            ends = ((block * rows, min(block * rows + rows, nodes) - 1) for block in frontier)
            bands = tuple(sorted({band for low, last in ends for band in range(low // width, last // width + 1)}))
            wanted: list[Wanted] = [(inward, block, bands) for block in np.flatnonzero(found < sizes).tolist()]
        else:
            wanted = [(outward, block, range(outward.bands)) for block in frontier]
        for strip, block in reader.strips(wanted):
            tree.cross(strip, block, pulls)
        level += 1
    return level - 1

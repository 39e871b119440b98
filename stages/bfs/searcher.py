"""Run searches on either device: over tiles that are kept in memory, or that `Tiles.fetch` reads by blocks."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from outcrop.pipeline.base.sizes import PAGE, ceil_div
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.memory.transfers import Buffer, Transfer, Transfers
from outcrop.stages.bfs.search_kernels import PULL
from outcrop.stages.bfs.search_memory import BUFFERS
from outcrop.stages.graph.tiles import Strip, Tiles

if TYPE_CHECKING:
    from outcrop.stages.bfs.cpu_tree import CpuTree
    from outcrop.stages.bfs.gpu_tree import GpuTree

Wanted = tuple[Tiles, int, Sequence[int]]  # a block, and its bands


@dataclass
class _Slot:
    buffer: Buffer
    strips: Iterable[Strip] = ()
    reads: Sequence[Transfer] = ()
    users: Sequence[Transfer] = ()  # the kernels that last read it


class StripCache:
    """Fetches one block ahead, and evicts the least recently used: on a long path, many levels need the same few."""

    def __init__(self, size: int, allocate: Callable[[int], Buffer], transfers: Transfers) -> None:
        self._free, self._transfers = [_Slot(allocate(size)) for _ in range(BUFFERS)], transfers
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


@dataclass(frozen=True)
class Searcher:
    """One thread's searches. Without a `cache`, the tiles must be kept. A block has `rows` rows."""

    tree: CpuTree | GpuTree
    outward: Tiles
    inward: Tiles
    rows: int
    cache: StripCache | None

    def search_all(
        self, roots: Iterable[np.ndarray], order: np.ndarray, write: Callable[[np.ndarray], Any], folder: Path
    ) -> tuple[DiskArray, int]:
        """Give `write` the nodes that each root reaches. Return a spill of (root, their count), and the last level."""
        tree, trees, depth = self.tree, Spool(folder, np.int32, 2 * PAGE, (2,)), 0
        if self.cache:
            search = partial(self._search_by_blocks, self.cache)
        else:
            search = partial(tree.search, self.outward.whole(), self.inward.whole())
        for batch in roots:
            for root in batch.tolist():
                depth = max(depth, search(root))
                trees.append(np.array([[order[root], tree.send(write)]]))
        tree.flush()
        return trees.close(), depth

    def _search_by_blocks(self, cache: StripCache, root: int) -> int:
        """Read only blocks that the frontier is in, or to pull, the bands that it is in. Return the last level."""
        tree, outward, inward, rows = self.tree, self.outward, self.inward, self.rows
        nodes, width, level = outward.nodes, outward.index.band_width, 0
        found, left = np.zeros(ceil_div(nodes, rows), np.int64), nodes
        sizes = np.minimum(rows, nodes - rows * np.arange(len(found)))
        tree.start(root)
        while frontier := tree.settle(level):
            for block, count in frontier.items():
                found[block], left = found[block] + count, left - count
            if pulls := PULL * sum(frontier.values()) > left + nodes // 8:
                ends = ((block * rows, min(block * rows + rows, nodes) - 1) for block in frontier)
                bands = tuple(sorted({band for low, last in ends for band in range(low // width, last // width + 1)}))
                wanted: list[Wanted] = [(inward, block, bands) for block in np.flatnonzero(found < sizes).tolist()]
            else:
                wanted = [(outward, block, range(outward.bands)) for block in frontier]
            for strip, block in cache.strips(wanted):
                tree.cross(strip, block, pulls)
            level += 1
        return level - 1

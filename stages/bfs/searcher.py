"""Run searches on either device: over tiles that are kept in memory, or that are read as each level needs them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from outcrop.pipeline.base.sizes import PAGE, ceil_div
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.memory.transfers import Buffer, Transfer, Transfers
from outcrop.stages.bfs.cpu_tree import CpuTree
from outcrop.stages.bfs.page_cache import PageCache
from outcrop.stages.bfs.search_kernels import PULL
from outcrop.stages.graph.tiles import Strip, Tiles

if TYPE_CHECKING:
    from outcrop.stages.bfs.gpu_tree import GpuTree

Wanted = tuple[Tiles, int, Sequence[int]]  # a block, and its bands


class TooDeep(Exception):
    """A GPU leaves this search, and those after it, to the CPU."""


@dataclass
class _Slot:
    buffer: Buffer
    strips: Iterable[Strip] = ()
    reads: Sequence[Transfer] = ()
    users: Sequence[Transfer] = ()  # the kernels that last read it


class StripCache:
    """Fetches one block ahead, and evicts the least recently used."""

    def __init__(self, buffers: Iterable[Buffer], transfers: Transfers) -> None:
        self._free, self._transfers = list(map(_Slot, buffers)), transfers
        self._held: OrderedDict[Wanted, _Slot] = OrderedDict()

    def clear(self) -> None:
        self._free += self._held.values()
        self._held.clear()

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
    """One thread's searches. Without a `cache`, the tiles must be kept. A block has `rows` rows.

    On a CPU, small levels go through `pages`. Those lie where a large level has its queue and its strips.
    """

    tree: CpuTree | GpuTree
    outward: Tiles
    inward: Tiles
    rows: int
    cache: StripCache | None
    pages: PageCache | None = None

    def search_all(
        self, roots: Iterable[np.ndarray], order: np.ndarray, write: Callable[[np.ndarray], Any], folder: Path
    ) -> tuple[DiskArray, int]:
        """Give `write` the nodes that each root reaches. Return a spill of (root, their count), and the last level."""
        tree, trees, depth = self.tree, Spool(folder, np.int32, 2 * PAGE, (2,)), 0
        if self.cache:
            search = partial(self._search_streamed, self.cache)
        else:
            search = partial(tree.search, self.outward.whole(), self.inward.whole())
        with suppress(TooDeep):
            for root in (root for batch in roots for root in batch.tolist()):
                depth = max(depth, search(root))
                trees.append(np.array([[order[root], tree.send(write)]]))
        tree.flush()
        return trees.close(), depth

    def _search_streamed(self, cache: StripCache, root: int) -> int:
        """Return the last level."""
        tree, pages, level, retry, pause = self.tree, self.pages, 0, 0, 1
        tree.start(root)
        while True:
            if pages and isinstance(tree, CpuTree) and level >= retry:
                cache.clear()
                before, level = level, tree.crawl(pages, level)
                pause = 1 if level > before else 2 * pause  # an attempt that fails has read pages for nothing
                retry = level + pause
            if not (frontier := tree.settle(level)):
                return level - 1
            if pages:
                pages.clear()
            self._cross_by_blocks(cache, frontier)
            level += 1

    def _cross_by_blocks(self, cache: StripCache, frontier: dict[int, int]) -> None:
        """Read only the blocks that the frontier is in; or to pull, its bands, of the blocks that still lack a node."""
        tree, outward, rows, nodes = self.tree, self.outward, self.rows, self.outward.nodes
        excess = PULL * sum(frontier.values()) - nodes // 8
        if excess <= 0 or excess <= nodes - tree.found().sum():
            for strip, block in cache.strips([(outward, block, range(outward.bands)) for block in frontier]):
                tree.cross(strip, block, False)
            return
        width, sizes = outward.index.band_width, np.minimum(rows, nodes - rows * np.arange(ceil_div(nodes, rows)))
        ends = ((block * rows, min(block * rows + rows, nodes) - 1) for block in frontier)
        for band in sorted({band for low, last in ends for band in range(low // width, last // width + 1)}):
            lacking = np.flatnonzero(tree.found() < sizes).tolist()
            for strip, block in cache.strips([(self.inward, block, (band,)) for block in lacking]):
                tree.cross(strip, block, True)

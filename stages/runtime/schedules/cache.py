"""The regather schedule's cache: whole records of one source, evicted by next use.

A wave is the rows that are computed together. Which records each wave needs is known before the scan begins, so the
cache keeps those that are needed soonest. It lasts for one scan, and holds nothing that the scan writes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from outcrop.pipeline.base.sizes import ceil_div
from outcrop.pipeline.memory.transfers import Buffer
from outcrop.stages.kernels.device import Record
from outcrop.stages.runtime.planner.arena import MOST_WAVES
from outcrop.stages.runtime.scan.device_graph import DeviceGraph
from outcrop.stages.runtime.scan.storage import Staging, Stored

HORIZON = 64  # waves ahead; any later use counts as equally far


@dataclass(frozen=True)
class BlockUses:
    """Beyond MOST_WAVES, consecutive waves share a row, so that the table does not grow as the square of the graph."""

    bits: np.ndarray  # (MOST_WAVES, blocks / 8): set where a wave reads a row of a block
    blocks: int
    waves_per_row: int

    @classmethod
    def collect(cls, marks: Iterable[np.ndarray], blocks: int) -> "BlockUses":
        bits, share = np.zeros((MOST_WAVES, ceil_div(blocks, 8)), np.uint8), 1
        for wave, marked in enumerate(marks):
            if wave == MOST_WAVES * share:
                bits[: MOST_WAVES // 2], bits[MOST_WAVES // 2 :], share = bits[::2] | bits[1::2], 0, 2 * share
            bits[wave // share] |= np.packbits(marked)
        return cls(bits, blocks, share)

    def of(self, wave: int) -> np.ndarray:
        """Return the blocks that a wave may need."""
        return np.flatnonzero(np.unpackbits(self.bits[wave // self.waves_per_row], count=self.blocks))

    def distances(self, wave: int) -> np.ndarray:
        """Return, for each block, how many rows pass between this wave and the next that needs it."""
        ahead = np.unpackbits(self.bits[(wave + 1) // self.waves_per_row :][:HORIZON], axis=1, count=self.blocks)
        return np.vstack([ahead, np.ones(self.blocks, np.uint8)]).argmax(0)


class Cache:
    def __init__(
        self, graph: DeviceGraph, source: Stored, memory: Buffer, needs: BlockUses, batch: int | None = None
    ) -> None:
        """`batch` limits how many records one eviction makes room for."""
        self._graph, self._source, self._memory, self._needs = graph, source, memory, needs
        self._size = 0 if source.in_memory() else source.staging_bytes()
        count = min(len(memory) // self._size, needs.blocks) if self._size else needs.blocks
        assert count, "the arena holds at least one record"
        self._free, self._batch = [place * self._size for place in range(count)], min(batch or count, count)
        self._held: dict[int, tuple[int, list[Record]]] = {}  # block -> its byte and its records
        self._present = np.diff(source.subset.firsts) > 0

    def visit(self, wave: int, blocks: np.ndarray) -> Iterator[tuple[dict[int, tuple[int, list[Record]]], bool]]:
        """Yield a wave's blocks, in groups that are in memory together, and whether a group is the last.

        What is already there goes first, and what will be needed soonest goes last, so that it stays.
        """
        wanted = [block for block in blocks.tolist() if self._present[block]]
        distances = self._needs.distances(wave).tolist()
        group = [block for block in wanted if block in self._held]
        missing = sorted((block for block in wanted if block not in self._held), key=distances.__getitem__)
        misses = len(missing) if self._size else 0
        self._graph.counts.update(cache_hits=len(wanted) - misses, cache_misses=misses)
        while True:
            if not group:
                self._evict(min(len(missing), self._batch) - len(self._free), distances)
            group += self._load([missing.pop() for _ in range(min(len(missing), len(self._free)))])
            yield {block: self._held[block] for block in group}, not missing
            if not missing:
                return
            group = []

    def _evict(self, count: int, distances: list[int]) -> None:
        for block in sorted(self._held, key=distances.__getitem__, reverse=True)[: max(count, 0)]:
            self._free.append(self._held.pop(block)[0])

    def _load(self, blocks: list[int]) -> list[int]:
        reads = []
        with self._graph.after_kernels():
            for block in blocks:
                offset = self._free.pop()
                records, pending = self._source.fetch(block, Staging(self._memory[offset : offset + self._size]))
                self._held[block] = offset, records
                reads += pending
        self._graph.before_kernels(reads)
        return blocks

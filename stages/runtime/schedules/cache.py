"""The regather schedule's cache: whole records of one source, evicted by next use.

A wave is the rows that are computed together. Which records each wave needs is known before the scan begins, so the
cache keeps those that are needed soonest. It lasts for one scan, and holds nothing that the scan writes.

What each read replaces is settled by need alone. A read may then start as soon as the record that it replaces has been
used for the last time, so reading ahead never reads more.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count, islice

import numpy as np

from outcrop.pipeline.base.sizes import ceil_div
from outcrop.pipeline.memory.transfers import Buffer, Transfer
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


@dataclass(eq=False)
class Entry:
    """A block that has a place in the cache, or will have."""

    block: int
    offset: int  # the byte at which its records lie
    uses: int = 1  # by planned waves that have not finished with it
    records: list[Record] | None = None  # from when its reads start
    reads: list[Transfer] = field(default_factory=list)
    successor: "Entry | None" = None  # takes its place after the last use


class Cache:
    """Waves visit it in order. Close it before its memory is put to another use."""

    def __init__(
        self, graph: DeviceGraph, source: Stored, memory: Buffer, needs: BlockUses, batch: int | None = None
    ) -> None:
        """`batch` limits how many records one eviction makes room for."""
        self._graph, self._source, self._memory, self._needs = graph, source, memory, needs
        self._size = 0 if source.in_memory() else source.staging_bytes()
        places = min(len(memory) // self._size, needs.blocks) if self._size else needs.blocks
        assert places, "the arena holds at least one record"
        self._free, self.batch = [place * self._size for place in range(places)], min(batch or places, places)
        self._present = np.diff(source.subset.firsts) > 0
        self._held: dict[int, Entry] = {}  # by block, once the planned waves are over
        self._planned: dict[int, deque[Entry]] = {}  # by wave
        self._ready: dict[Entry, None] = {}  # those whose reads could start, in order
        self._reading: set[Entry] = set()

    def visit(self, wave: int, blocks: np.ndarray, halves: bool) -> Iterator[tuple[list[Entry], bool]]:
        """Yield a wave's blocks, in groups that are in memory together, and whether a group is the last.

        With `halves`, a group is at most half a batch, so that the caller can `read_ahead` into the other half.
        """
        queue = self._planned.pop(wave) if wave in self._planned else self._plan(wave, blocks)
        reads = self._size and any(each.records is None for each in queue)
        most = ceil_div(self.batch, 2) if halves and reads else len(queue)
        while True:
            group = list[Entry]()
            while queue and len(group) < most and (queue[0].records is not None or queue[0] in self._ready):
                group.append(queue.popleft())
            self._load([each for each in group if each.records is None])
            if not queue and self._needs.waves_per_row == 1 and wave + 1 < MOST_WAVES:  # its needs are known exactly
                self._planned[wave + 1] = self._plan(wave + 1, self._needs.of(wave + 1))
            self._wait(self._reading.intersection(group))
            yield group, not queue
            for each in group:
                each.uses -= 1
                if each.successor and not each.uses:
                    self._ready[each.successor] = None
            if not queue:
                return

    def read_ahead(self, most: int) -> None:
        """Start the next reads that need wait for nothing. Transfers go in order, so ask for a few at a time."""
        self._load(list(islice(self._ready, most)))

    def close(self) -> None:
        self._wait(set(self._reading))

    def _plan(self, wave: int, blocks: np.ndarray) -> deque[Entry]:
        """Give each block a place. Those that have one go first, and those needed soonest last, so that they stay."""
        wanted, held = [block for block in blocks.tolist() if self._present[block]], self._held
        distances, numbers = self._needs.distances(wave).tolist(), count()
        hits = [held[block] for block in wanted if block in held]
        missing = sorted((block for block in wanted if block not in held), key=distances.__getitem__)
        misses = len(missing) if self._size else 0
        self._graph.counts.update(cache_hits=len(wanted) - misses, cache_misses=misses)
        for each in hits:
            each.uses += 1

        def ranked(entry: Entry) -> tuple[int, bool, int, Entry]:
            return -distances[entry.block], entry.uses > 0, next(numbers), entry

        victims, found = sorted(map(ranked, held.values())), set(hits)
        queue = deque(each for *_, each in victims if each in found)
        while missing:
            size = min(len(missing), len(self._free) or self.batch)
            for victim in [None if self._free else held.pop(heappop(victims)[-1].block) for _ in range(size)]:
                entry = Entry(missing.pop(), victim.offset if victim else self._free.pop())
                held[entry.block] = entry
                queue.append(entry)
                heappush(victims, ranked(entry))
                if victim and victim.uses:
                    victim.successor = entry
                else:
                    self._ready[entry] = None
        return queue

    def _load(self, entries: list[Entry]) -> None:
        if entries:
            with self._graph.after_kernels():
                for each in entries:
                    del self._ready[each]
                    place = Staging(self._memory[each.offset : each.offset + self._size])
                    each.records, each.reads = self._source.fetch(each.block, place)
                    self._reading.add(each)

    def _wait(self, entries: set[Entry]) -> None:
        self._reading -= entries
        self._graph.before_kernels([read for each in entries for read in each.reads])

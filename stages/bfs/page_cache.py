"""The pages of the tiles that small frontiers need, which stay in memory from one level to the next.

Partition order keeps neighbours close. So the frontier of a path, a mesh or a road map lingers in a few places, and
each page is read about once. Pages go round a ring, where a read overwrites the oldest.
"""

import numpy as np

from outcrop.pipeline.base.sizes import KIB, PAGE, ceil_div, ranges, round_up
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.memory.transfers import Transfers, wait_all
from outcrop.stages.bfs.search_kernels import ABSENT, Pages, Side
from outcrop.stages.graph.tiles import Strip, Tiles

MOST_RUN = 256 * KIB // PAGE  # pages in one read: a disk moves about as many in the time that it takes to begin
LEAST_READS = 1024  # that a level may make, however small the tiles
RUNS_PER_PLACE = 4  # of starts and of columns, on both sides of a frontier
AT_ONCE = 64  # reads under way
MOST_SAMPLED = 2048  # nodes of a frontier that tell how far it is spread


class PageCache:
    """It takes all of `memory` but the start, where the queue has room for two small levels."""

    def __init__(self, tiles: Tiles, memory: np.ndarray, transfers: Transfers) -> None:
        self.room = max(PAGE, tiles.nodes // 8)
        self._ring = memory[round_up(4 * min(self.room, tiles.nodes)) :]
        self._arrays, self._transfers = tiles.arrays, transfers
        starts, columns = (ceil_div(array.nbytes, PAGE) for array in tiles.arrays)
        self._owners = np.zeros(len(self._ring) // PAGE, np.int32)  # the page that was last read into each place
        self._most_reads = max(LEAST_READS, (starts + columns) // MOST_RUN)  # which take as long as a whole pass
        self._most_pages = len(self._owners) * 3 // 4  # so that reads under way never overlap
        wanted = np.empty(min(self._most_pages, 2 * self._most_reads), np.int32)
        self.pages = Pages(np.full(starts + columns, ABSENT, np.int32), starts, wanted)
        self.side = Side.of(tiles.index).holding(Strip(tiles.index, 0, 0, 0, self._ring, self._ring, self._ring[:0]))
        self._run_rows = ceil_div(tiles.nodes * MOST_RUN, max(1, starts + columns))
        self.bytes_read = 0  # other than through `transfers`
        self._head = self._level = self._reads = self._read_pages = 0

    def clear(self) -> None:
        self.pages.table[:], self._head = ABSENT, 0

    def begin(self) -> None:
        """Forget what the last level read, which may have had the same number in another search."""
        self._level = -1

    def load(self, count: int, frontier: np.ndarray, level: int) -> bool:
        """Read the first `count` of the pages wanted, unless this level would then cost more than it does by blocks."""
        if level != self._level:
            self._level, self._reads, self._read_pages = level, 0, 0
        if count == len(self.pages.wanted):
            return False
        runs = self._runs(wanted := self.pages.wanted[:count], frontier)
        self._reads += len(runs)
        self._read_pages += sum(high - low for low, high in runs)
        to_come = np.count_nonzero(wanted < self.pages.first_of_columns)  # a page of starts leads to one of columns
        if self._reads + to_come > self._most_reads or self._read_pages + to_come > self._most_pages:
            return False
        for low, high in ranges(0, len(runs), AT_ONCE):
            (array, start, stop, buffer), *others = (self._admit(*run) for run in runs[low:high])
            reads = [self._transfers.read_rows(*each) for each in others]
            array.read_into(start, stop, buffer)  # most often the only one, and handing it over takes as long again
            self.bytes_read += array.buffer_bytes(start, stop)
            wait_all(reads)
        return True

    def _runs(self, wanted: np.ndarray, frontier: np.ndarray) -> list[tuple[int, int]]:
        """Return ranges of pages around the wanted ones: as long as the ring has room for, wherever the frontier is."""
        places = np.count_nonzero(np.bincount(frontier[:: ceil_div(len(frontier), MOST_SAMPLED)] // self._run_rows))
        length = (
            1
            << min(
                MOST_RUN, max(1, len(self._owners) // max(RUNS_PER_PLACE * int(places), 3 * len(wanted)))
            ).bit_length()
            - 1
        )
        border, end = self.pages.first_of_columns, len(self.pages.table)
        lows = {page - (page - border * (page >= border)) % length for page in wanted.tolist()}
        return [(low, min(low + length, border if low < border else end)) for low in sorted(lows)]

    def _admit(self, low: int, high: int) -> tuple[DiskArray, int, int, np.ndarray]:
        """Give some pages the ring's next places. Return the rows to read, and where to."""
        table, border = self.pages.table, self.pages.first_of_columns
        first = self._head if self._head + high - low <= len(self._owners) else 0
        self._head = first + high - low
        places, owners = np.arange(first, self._head), self._owners[first : self._head]
        table[owners[table[owners] == places]] = ABSENT
        table[low:high], owners[:] = places, np.arange(low, high)
        array, skipped = (self._arrays[0], 0) if low < border else (self._arrays[1], border)
        start, stop = ((page - skipped) * PAGE // array.row_bytes for page in (low, high))
        return array, start, min(stop, len(array)), self._ring[first * PAGE :]

"""Hold some ranges of a stored array's rows in memory, such as those that one rank reads."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any, Self

from outcrop.pipeline.base.sizes import MIB, PAGE, ranges, round_up
from outcrop.pipeline.memory.disk import DiskArray

PIECE_BYTES = 32 * MIB

Span = tuple[int, int]


class Window:
    """By default it has all rows. Ranges lie end to end as whole pages, and those that share a page are joined."""

    def __init__(self, array: DiskArray, spans: Iterable[Span] | None = None) -> None:
        self.array, self._spans = array, list[Span]()
        for low, high in sorted([(0, len(array))] if spans is None else (each for each in spans if each[1] > each[0])):
            if self._spans and array.first_page(low) <= self._spans[-1][1] * array.row_bytes:
                low, high = self._spans[-1][0], max(high, self._spans.pop()[1])
            self._spans.append((low, high))
        self._lows = [low for low, _ in self._spans]
        *self._offsets, self.nbytes = accumulate((array.buffer_bytes(*span) for span in self._spans), initial=0)
        self.memory: Any = None

    def load(self, allocate: Callable[[int], Any], read: Callable[..., Any]) -> Self:
        """Fill it by a function like `Transfers.read_rows`, several pieces at a time. No two pieces share a page."""
        self.memory, step, reads = allocate(self.nbytes), round_up(PIECE_BYTES // self.array.row_bytes), []
        for first, last in self._spans:
            for low, high in ranges(first // PAGE * PAGE, last, step):
                reads.append(read(self.array, low := max(low, first), high, self.memory[self._place(low, high) :]))
        for each in reads:
            each.result()
        return self

    def _place(self, low: int, high: int) -> int:
        """Return where the page of row `low` lies."""
        at = bisect_right(self._lows, low) - 1
        assert at >= 0 and high <= self._spans[at][1], "a rank reads only its own rows"
        return self._offsets[at] + self.array.first_page(low) - self.array.first_page(self._lows[at])

    def pages(self, low: int, high: int) -> Any:
        """Return the bytes of rows [low, high) from the start of their first page, as a read would give them."""
        if high <= low:
            return self.memory[:0]
        start = self._place(low, high)
        return self.memory[start : start + self.array.place(low, high).stop]

    def rows(self, low: int, high: int) -> Any:
        return self.pages(low, high)[low * self.array.row_bytes % PAGE :]

"""First-fit allocation of page-aligned ranges, in a buffer or a file."""

import bisect

from outcrop.pipeline.base.sizes import round_up

UNBOUNDED = 1 << 62


class Extents:
    def __init__(self, size: int = UNBOUNDED) -> None:
        self._gaps = [(0, size)]  # sorted, and no two adjacent
        self.high_water = 0

    def take(self, count: int) -> int | None:
        """Return the offset of `count` free bytes, or None if no gap is that large."""
        count = round_up(count)
        for index, (start, stop) in enumerate(self._gaps):
            if stop - start >= count:
                self._gaps[index : index + 1] = [(start + count, stop)] if start + count < stop else []
                self.high_water = max(self.high_water, start + count)
                return start
        return None

    def grow(self, count: int) -> int:
        """Like `take`, for a file that may grow, where there is always room."""
        offset = self.take(count)
        assert offset is not None
        return offset

    def give(self, offset: int, count: int) -> None:
        if count == 0:
            return
        start, stop = offset, offset + round_up(count)
        first = last = bisect.bisect(self._gaps, (start, stop))
        if first and self._gaps[first - 1][1] == start:
            first -= 1
            start = self._gaps[first][0]
        if last < len(self._gaps) and self._gaps[last][0] == stop:
            stop = self._gaps[last][1]
            last += 1
        self._gaps[first:last] = [(start, stop)]

"""Read the groups of `pair_groups` in batches that fit, and the rows and lists that a batch needs."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from outcrop.pipeline.base.sizes import PAGE
from outcrop.pipeline.memory.direct import aligned_bytes
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.stages.graph.pair_groups import FIRST, KEY, KNOWN_HIGH, KNOWN_LOW, PairGroups
from outcrop.stages.nn.retrieval.cpu_kernels import copy_lists


class Spans(NamedTuple):
    """A range of a file for each query. They ascend, and do not overlap."""

    lows: np.ndarray
    counts: np.ndarray

    def read(self, array: DiskArray, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return where each range starts once they are laid end to end, and their values. Read `size` at a time."""
        starts, highs = np.append(0, self.counts.cumsum()), self.lows + self.counts
        values, done, end = np.empty(starts[-1], np.int32), 0, int(highs[-1])
        while len(values) and done < end:
            first = int(highs.searchsorted(done, "right"))
            low = max(done, int(self.lows[first]))
            copy_lists(array.read(low, done := min(low + size, end)), low, self.lows, starts, first, values)
        return starts, values


class Batch(NamedTuple):
    """Some groups whose anchors are at the same end of their pairs."""

    side: int  # 1 if that is `dst`
    anchors: np.ndarray
    relations: np.ndarray
    others: Spans
    known: Spans


def batches(groups: PairGroups, share: range, most: int, most_others: int, most_known: int) -> Iterator[Batch]:
    """Cut a `share` of the groups. A batch has at most `most`. Only a single group may pass the other two limits."""
    low, count = share.start, share.stop
    while low < count:
        table = groups.groups.read(low, min(low + most, count) + 1)
        table, others = table[:-1], np.diff(table[:, FIRST])
        known = table[:, KNOWN_HIGH] - table[:, KNOWN_LOW]
        size = max(1, int(((others.cumsum() <= most_others) & (known.cumsum() <= most_known)).sum()))
        anchors, tags = np.divmod(table[:size, KEY], groups.tags)
        for side in (0, 1):
            if len(own := np.flatnonzero(tags & 1 == side)):
                spans = Spans(table[own, FIRST], others[own]), Spans(table[own, KNOWN_LOW], known[own])
                yield Batch(side, anchors[own], tags[own] >> 1, *spans)
        low += size


class Chunks:
    """Reads arrays in chunks of `size` rows, and holds the last two. A small graph's ends are so read only once."""

    def __init__(self, size: int, row_bytes: int) -> None:
        self.size, self._buffer_bytes = size, size * row_bytes + PAGE
        self._held: dict[tuple[DiskArray, int], tuple[np.ndarray, np.ndarray]] = {}  # the latest last

    def read(self, array: DiskArray, low: int) -> np.ndarray:
        if (held := self._held.pop((array, low), None)) is None:
            buffer = (
                self._held.pop(next(iter(self._held)))[0] if len(self._held) == 2 else aligned_bytes(self._buffer_bytes)
            )
            held = buffer, array.read_into(low, min(low + self.size, len(array)), buffer)
        self._held[array, low] = held
        return held[1]

    def gather(self, array: DiskArray, places: np.ndarray) -> np.ndarray:
        rows, order = np.empty((len(places), *array.shape[1:]), array.dtype), np.argsort(places)
        chunks = places[order] // self.size
        for start, stop in pairwise([*np.flatnonzero(np.diff(chunks, prepend=-1)), len(places)]):
            low, own = int(chunks[start]) * self.size, order[start:stop]
            rows[own] = self.read(array, low)[places[own] - low]
        return rows

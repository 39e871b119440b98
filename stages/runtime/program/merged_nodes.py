"""Map the original nodes of a compressed graph to the groups that they were merged into.

A model computes one row for each group. Each original node then gets its loss term, score and prediction from that row.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.stage import Result
from outcrop.stages.graph.permutation import inverse


@dataclass(frozen=True)
class MergedNodes:
    """Some original nodes, in the order of their groups' positions. Their program has a row for each such group."""

    groups: np.ndarray  # (merged,) int32, ascending: the row of each one's group
    values: np.ndarray  # (merged, ...): each one's ingest row, or its TARGETS

    @classmethod
    def of(cls, graph: Result, wanted: np.ndarray) -> "MergedNodes":
        """`wanted` is not 0 at their ingest rows."""
        keys, filled, positions = np.empty(np.count_nonzero(wanted), np.int64), 0, inverse(graph.cold("order").load())
        for first, groups in graph.cold("groups").batches():
            rows = np.flatnonzero(wanted[first : first + len(groups)])
            keys[filled : (filled := filled + len(rows))] = (
                positions[groups[rows]].astype(np.int64) << 32 | rows + first
            )
        keys.sort()
        rows, groups = keys.astype(np.int32), np.zeros(len(keys), np.int32)
        keys >>= 32
        np.not_equal(keys[1:], keys[:-1], out=groups[1:])
        return cls(np.cumsum(groups, out=groups), rows)

    def having(self, values: np.ndarray) -> "MergedNodes":
        return replace(self, values=values)

    def spans(self, first: int, count: int, most: int) -> list[slice]:
        """Cut the original nodes of `count` groups from row `first` on into runs of at most `most`."""
        low, high = np.searchsorted(self.groups, np.array([first, first + count], np.int32)).tolist()
        return [slice(*span) for span in ranges(low, high, most)]

    def receiver(self, receive: Callable[[np.ndarray, slice], None], room: int) -> Callable[[np.ndarray], None]:
        """Return a receiver of the groups' rows. It calls `receive` with a copy for each original node, `room` bytes at
        a time.
        """
        first = 0

        def expand(rows: np.ndarray) -> None:
            nonlocal first
            for span in self.spans(first, len(rows), max(1, room // (rows[0].nbytes + 16))):
                receive(rows[self.groups[span] - first], span)
            first += len(rows)

        return expand


def mark_groups(graph: Result, marks: np.ndarray) -> np.ndarray:
    """Return, for each group, the bitwise or of its nodes' `marks`."""
    joined = np.zeros(graph.facts["nodes"], np.uint8)
    for first, groups in graph.cold("groups").batches():
        np.bitwise_or.at(joined, groups, marks[first : first + len(groups)])
    return joined

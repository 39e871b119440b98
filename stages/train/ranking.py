"""The exact area under the ROC curve of many columns at once, by sorting their scores, on disk if need be.

A key is the column, then the score's bits in an order that sorts as the numbers do, then 1 for a positive.
"""

from pathlib import Path

import numpy as np
from numba import float64, int64

from outcrop.pipeline.sizes import KIB
from outcrop.stages.graph.compiled import given, kernel
from outcrop.stages.graph.runs import END, NO_VALUES, Run, combine, merge, write_run

ROOM_PER_RUN = 16 * KIB


class Ranking:
    def __init__(self, columns: int, folder: Path, room: int) -> None:
        self._columns, self._folder, self._room = columns, folder, room // 2
        self._keys, self._filled = np.empty(self._room // 8, np.int64), 0
        self._runs: list[Run] = []

    def add(self, scores: np.ndarray, positive: np.ndarray) -> None:
        bits = (scores + np.float32(0)).view(np.int32).astype(np.int64)  # adding 0 turns -0 into 0
        ordered = np.where(bits < 0, ~bits, bits + (1 << 31))
        keys = (np.arange(self._columns) << 33 | ordered << 1 | positive).reshape(-1)
        while len(keys):
            if self._filled == len(self._keys):
                self._spill()
            count = min(len(keys), len(self._keys) - self._filled)
            self._keys[self._filled : self._filled + count] = keys[:count]
            keys, self._filled = keys[count:], self._filled + count

    def _spill(self) -> None:
        self._runs.append(write_run(self._folder, self._keys[: self._filled], NO_VALUES, self._room))
        self._filled = 0
        if len(self._runs) > self._room // ROOM_PER_RUN:
            merged = combine(self._runs, self._folder, self._room)
            self._delete()
            self._runs = [merged]

    def _delete(self) -> None:
        for run in self._runs:
            run.delete()

    def mean_area(self) -> float | None:
        """Leave out the columns that have only positives or only negatives, as OGB does."""
        state, totals = np.array([-1, 0, 0]), np.zeros((3, self._columns))
        if self._runs:
            self._spill()
            for keys, _ in merge(self._runs, 0, END, self._room // 32):
                _count_wins(keys, state, totals)
            self._delete()
        else:
            self._keys[: self._filled].sort()
            _count_wins(self._keys[: self._filled], state, totals)
        pairs = totals[0] * totals[1]
        return float(np.mean(totals[2, pairs > 0] / pairs[pairs > 0])) if pairs.any() else None


@kernel(given(int64), int64[::1], float64[:, ::1])
def _count_wins(keys: np.ndarray, state: np.ndarray, totals: np.ndarray) -> None:
    """Total each column's negatives, positives, and pairs that a positive wins, a tie counting half.

    Between calls, `state` holds the last key, the negatives below its score, and those at it.
    """
    last, below, tied = state
    for key in keys:
        if key >> 1 != last >> 1:
            below, tied = below + tied if key >> 33 == last >> 33 else 0, 0
        totals[key & 1, key >> 33] += 1
        if key & 1:
            totals[2, key >> 33] += below + tied / 2
        else:
            tied += 1
        last = key
    state[0], state[1], state[2] = last, below, tied

"""The exact ROC AUC or average precision of many columns, holding a few columns of all rows at a time.

A key is a score's bits, in an order that sorts as the numbers do, and then 1 for a positive.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numba import int64

from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.memory.disk import Spool
from outcrop.stages.graph.jit.decorators import given, kernel


class Ranking:
    """Holds `room` bytes, and one column of keys. Blocks of rows that do not fit spill, column by column."""

    def __init__(self, columns: int, folder: Path, room: int) -> None:
        self._room, self._filled, self._spills = room, 0, 0
        self._block = np.empty((columns, max(1, room // 4 // (8 * columns))), np.int64)
        self._spool = Spool(folder, np.int64, room // 8, self._block.shape[1:])

    def add(self, scores: np.ndarray, positive: np.ndarray) -> None:
        bits = (scores + np.float32(0)).view(np.int32).astype(np.int64)  # adding 0 turns -0 into 0
        keys = np.where(bits < 0, ~bits, bits + (1 << 31)) << 1 | positive
        while len(keys):
            if self._filled == self._block.shape[1]:
                self._spool.append(self._block)
                self._filled, self._spills = 0, self._spills + 1
            count = min(len(keys), self._block.shape[1] - self._filled)
            self._block[:, self._filled : self._filled + count] = keys[:count].T
            keys, self._filled = keys[count:], self._filled + count

    def _columns(self) -> Iterator[np.ndarray]:
        if not self._spills:
            yield from self._block[:, : self._filled]
            return
        (columns, size), spilled = self._block.shape, self._spool.close()
        rows = self._spills * size + self._filled
        group = np.empty((min(columns, 1 + self._room // 2 // (8 * rows)), rows), np.int64)
        for low, high in ranges(0, columns, len(group)):
            for spill in range(self._spills):
                group[: high - low, spill * size : (spill + 1) * size] = spilled.read(
                    spill * columns + low, spill * columns + high
                )
            group[: high - low, self._spills * size :] = self._block[low:high, : self._filled]
            yield from group[: high - low]
        spilled.delete()

    def mean(self, metric: str) -> float | None:
        """Leave out the columns that have only positives or only negatives, as OGB does."""
        score, scores = {"roc_auc": _roc_auc, "average_precision": _average_precision}[metric], []
        for keys in self._columns():
            keys.sort()
            scores.append(score(keys))
        defined = [each for each in scores if not math.isnan(each)]
        return float(np.mean(defined)) if defined else None


@kernel(given(int64))
def _roc_auc(keys: np.ndarray) -> float:
    """Return the share of pairs in which the positive scores higher, a tie counting half; NaN if there is no pair."""
    wins, last, below, tied = 0.0, -1, 0, 0  # the negatives below the last score, and at it
    for key in keys:
        if key >> 1 != last:
            last, below, tied = key >> 1, below + tied, 0
        if key & 1:
            wins += below + tied / 2
        else:
            tied += 1
    pairs = (below + tied) * (len(keys) - below - tied)
    return wins / pairs if pairs else math.nan


@kernel(given(int64))
def _average_precision(keys: np.ndarray) -> float:
    """Return the mean, over the positives, of the precision among the rows that score at least as high.

    It is NaN unless there are both positives and negatives.
    """
    total, positives, tied = 0.0, 0, 0  # the positives from the top down to this row, and those with its score
    for row in range(len(keys) - 1, -1, -1):
        tied += keys[row] & 1
        if row == 0 or keys[row - 1] >> 1 != keys[row] >> 1:
            positives += tied
            total += tied * (positives / (len(keys) - row))
            tied = 0
    return total / positives if 0 < positives < len(keys) else math.nan

"""Rank edges by how much they matter, so that the light ones can be left out."""

import numpy as np
from numba import float32, float64, int32

from outcrop.stages.graph.jit.decorators import given, kernel

RANKS = 1 << 14


def rank_edges(rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    """Rank each edge by its weight over the lower of its ends' total weights. 0 is best; both directions rank alike.

    A hash of the pair spreads equal shares over many ranks. A float's leading bits serve as its logarithm.
    """
    ranks = np.empty(len(rows), np.int32)
    _rank_edges(rows, columns, weights, strengths, ranks)
    return ranks


@kernel(given(int32), given(int32), given(float32), given(float64), int32[::1])
def _rank_edges(
    rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, strengths: np.ndarray, ranks: np.ndarray
) -> None:
    for edge in range(len(rows)):
        row, column = np.int64(rows[edge]), np.int64(columns[edge])
        jitter = ((row + 1) * (column + 1) * 0x9E3779B9 & 0xFFFFFFFF) / 2.0**33
        lower = min(strengths[np.uintp(row)], strengths[np.uintp(column)])
        rarity = np.float32(abs(lower / weights[edge] * (1 + jitter)))  # a weight of zero is worst
        ranks[edge] = min(max((rarity.view(np.int32) >> 14) - (127 << 9), 0), RANKS - 1)


def last_rank_kept(counts: np.ndarray, most: int) -> tuple[int, int]:
    """Given the edges of each rank, return the last rank up to which there are at most `most`, or -1; and how many."""
    totals = counts.cumsum()
    worst = int(np.searchsorted(totals, most, "right")) - 1
    return worst, int(totals[worst]) if worst >= 0 else 0

"""Rank edges by how much they matter, so that the light ones can be left out."""

import numpy as np

RANKS = 1 << 14


def rank_edges(rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    """Rank each edge by its weight over the lower of its ends' total weights. 0 is best; both directions rank alike.

    A hash of the pair spreads equal shares over many ranks. A float's leading bits serve as its logarithm.
    """
    jitter = (rows.astype(np.uint32) + 1) * (columns.astype(np.uint32) + 1) * np.uint32(0x9E3779B9) / 2.0**33
    with np.errstate(all="ignore"):  # a weight of zero is worst
        rarity = np.abs(np.minimum(strengths[rows], strengths[columns]) / weights * (1 + jitter)).astype(np.float32)
    return ((rarity.view(np.int32) >> 14) - (127 << 9)).clip(0, RANKS - 1)


def last_rank_kept(counts: np.ndarray, most: int) -> tuple[int, int]:
    """Given the edges of each rank, return the last rank up to which there are at most `most`, or -1; and how many."""
    totals = counts.cumsum()
    worst = int(np.searchsorted(totals, most, "right")) - 1
    return worst, int(totals[worst]) if worst >= 0 else 0

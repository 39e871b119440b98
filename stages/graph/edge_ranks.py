"""Rank edges by how much they matter, so that the light ones can be left out."""

import numpy as np

GRADES = 1 << 14


def grades(rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    """Grade each entry, alike in both directions, by its share of its weaker end's edges; 0 is best.

    A hash of the pair spreads equal shares over many grades. A float's leading bits serve as its logarithm.
    """
    jitter = (rows.astype(np.uint32) + 1) * (columns.astype(np.uint32) + 1) * np.uint32(0x9E3779B9) / 2.0**33
    with np.errstate(all="ignore"):  # a weight of zero is worst
        rarity = np.abs(np.minimum(strengths[rows], strengths[columns]) / weights * (1 + jitter)).astype(np.float32)
    return ((rarity.view(np.int32) >> 14) - (127 << 9)).clip(0, GRADES - 1)


def worst_kept(counts: np.ndarray, most: int) -> tuple[int, int]:
    """Given the entries of each grade, return the worst that keeps at most `most`, or -1; and how many it keeps."""
    totals = counts.cumsum()
    worst = int(np.searchsorted(totals, most, "right")) - 1
    return worst, int(totals[worst]) if worst >= 0 else 0

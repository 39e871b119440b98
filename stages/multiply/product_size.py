"""How large a product will be, before it is made: an estimate for a chain, and a bound on each row of a pair."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numba import float32, int32, int64

from outcrop.pipeline.memory.disk import DiskArray, spill
from outcrop.stages.graph.adjacency import Adjacency, longest_row
from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.graph.jit.rng import stream, uniform

DRAWS, MOST_TRIES = 4, 8  # for each node, in a try
SURE = 30  # one try is never this many times too low
MOST_PER_TASK = 1 << 29  # multiplications, so that a crash loses a minute


def estimate_entries(factors: Sequence[Adjacency], most_in_row: int, ample: int, room: int) -> int:
    """Give each node an Exp(1) draw. The least draw that reaches a row is then Exp(its entries) (Cohen 1997).

    All tries together err by about a fifth. One is enough where the outcome is far under `ample` entries, and none
    where the longest rows already show that.
    """
    if (most := math.prod([factors[0].edges, *(longest_row(each.offsets, room) for each in factors[1:])])) < ample:
        return most
    nodes = factors[0].nodes
    totals, estimate = np.zeros(nodes, np.float32), 0
    for tries in range(1, MOST_TRIES + 1):
        least = np.empty((nodes, DRAWS), np.float32)
        _draw_exponentials(stream(tries), least.reshape(-1))
        for factor in reversed(factors):
            before, least = least, np.full((nodes, DRAWS), np.inf, np.float32)
            for entries in factor.entries(room):
                _lower(*entries, before, least)
            del before
        totals += least.sum(1)
        del least
        estimate = int(((tries * DRAWS - 1) / totals.clip(1e-30)).clip(max=most_in_row).sum(dtype=np.float64))
        if SURE * estimate < ample:
            break
    return estimate


@kernel(int64, float32[::1])
def _draw_exponentials(key: int, out: np.ndarray) -> None:
    for index in range(len(out)):
        out[index] = -np.log1p(-uniform(key, index))


@kernel(given(int32), given(int32), given(float32), given(float32, 2), float32[:, ::1], slices=True)
def _lower(rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, before: np.ndarray, least: np.ndarray) -> None:
    for edge in range(len(rows)):
        if not len(weights) or weights[edge]:
            for draw in range(DRAWS):
                least[rows[edge], draw] = min(least[rows[edge], draw], before[columns[edge], draw])


def bound_rows(
    left: Adjacency, right: Adjacency, processes: int, folder: Path, room: int
) -> tuple[DiskArray, list[int]]:
    """Return each row's multiplications, which bound its entries; and the rows at which even tasks begin and end."""
    offsets, bounds = right.offsets.read(), np.zeros(left.nodes, np.int64)
    for rows, columns, _ in left.unweighted().entries(room):
        _add_lengths(rows, columns, offsets, bounds)
    spilled, work = spill(folder, bounds, room // 2), np.cumsum(bounds, out=bounds)
    count = processes * (int(work[-1]) // (processes * MOST_PER_TASK) + 1)
    return spilled, sorted({0, *np.searchsorted(work, work[-1] // count * np.arange(1, count)).tolist(), left.nodes})


@kernel(given(int32), given(int32), given(int64), int64[::1], slices=True)
def _add_lengths(rows: np.ndarray, columns: np.ndarray, offsets: np.ndarray, bounds: np.ndarray) -> None:
    for edge in range(len(rows)):
        bounds[rows[edge]] += offsets[columns[edge] + 1] - offsets[columns[edge]]

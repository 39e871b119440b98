"""The right factor of a product: whole in memory, or the rows that a wave of the left one needs."""

from collections.abc import Iterator

import numpy as np
from numba import boolean, float32, int32, int64
from numpy.typing import DTypeLike

from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.memory.direct import aligned_bytes
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.multiply.row_kernels import HELD, Held

Piece = tuple[int, int, np.ndarray, np.ndarray]  # its first row and first entry, and the columns and weights


def paged(count: int, dtype: DTypeLike) -> np.ndarray:
    """Return a vector that shares no page with another, so that a GPU can pin it."""
    size = count * np.dtype(dtype).itemsize
    return aligned_bytes(size)[:size].view(dtype)


class Right:
    """Holds at most `cache` entries of a matrix, or all if that is 0. It reads `piece` entries at a time."""

    def __init__(self, matrix: Adjacency, cache: int, piece: int) -> None:
        self._matrix, self._cache, self._piece, offsets = matrix, cache, piece, matrix.offsets.read()
        if cache:
            entries = paged(cache, np.int32), paged(cache * bool(matrix.weights), np.float32)
            self.held = Held(offsets, paged(matrix.nodes, np.int64), *entries)
            self.held.starts[:] = 0
        else:
            self.held = Held(offsets, offsets, *matrix.read_entries(0, matrix.edges))

    def pieces(self, wanted: np.ndarray) -> Iterator[Piece]:
        """Yield, in order, the pieces that have an entry of a wanted row."""
        if not self._cache:
            yield 0, 0, self.held.columns, self.held.weights
            return
        for low, high in ranges(0, self._matrix.edges, self._piece):
            first, last = np.searchsorted(self.held.offsets, [low, high - 1], "right").tolist()
            if wanted[first - 1 : last].any():
                yield first - 1, low, *self._matrix.read_entries(low, high)

    def hold_for(self, left: Adjacency, low: int, high: int) -> int:
        """Load the rows that left rows from `low` on need. Return the first left row that did not fit, or `high`."""
        if not self._cache:
            return high
        wanted, used = np.zeros(left.nodes, bool), 0
        for rows, columns, _ in left.unweighted().entries(16 * self._piece, left.offset(low), left.offset(high)):
            used, stop = _want(rows, columns, self.held, wanted, used)
            if stop >= 0:
                high = stop
                break
        for piece in self.pieces(wanted) if high > low else ():
            _copy_wanted(wanted, *piece, self.held)
        return high


@kernel(given(int32), given(int32), HELD, boolean[::1], int64, slices=True)
def _want(rows: np.ndarray, columns: np.ndarray, held: Held, wanted: np.ndarray, used: int) -> tuple[int, int]:
    """Give each newly wanted row a place. Return the room used, and the left row at which it ran out, or -1."""
    offsets, starts, room = held.offsets, held.starts, len(held.columns)
    for edge, other in enumerate(columns):
        if not wanted[other]:
            if used + offsets[other + 1] - offsets[other] > room:
                return used, int(rows[edge])
            wanted[other], starts[other], used = True, used, used + offsets[other + 1] - offsets[other]
    return used, -1


@kernel(given(boolean), int64, int64, given(int32), given(float32), HELD, slices=True)
def _copy_wanted(wanted: np.ndarray, row: int, low: int, columns: np.ndarray, weights: np.ndarray, held: Held) -> None:
    while held.offsets[row] < low + len(columns):
        if wanted[row]:
            shift = held.starts[row] - held.offsets[row] + low
            for entry in range(max(0, held.offsets[row] - low), min(len(columns), held.offsets[row + 1] - low)):
                held.columns[shift + entry] = columns[entry]
                if len(weights):
                    held.weights[shift + entry] = weights[entry]
        row += 1

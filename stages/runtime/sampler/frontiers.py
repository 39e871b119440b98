"""The kernels that turn a hop's chosen edges into output, and into the next frontier."""

import numpy as np
from numba import int32, int64, uint64

from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.runtime.sampler.hop_kernels import DRAWS, NONE, Draws


@kernel(given(int32, 2), given(int32), DRAWS, int64, uint64[::1], int32[:, ::1])
def add_unseen(seen: np.ndarray, owners: np.ndarray, draws: Draws, hop: int, marks: np.ndarray, out: np.ndarray) -> int:
    """Write `seen`, rows of (instance, node, hop) by instance, with the new nodes among them; return how many rows.

    `marks` is a bit for each node, clear before and after.
    """
    entries, sources, joins = draws
    row = draw = count = 0
    while row < len(seen):
        owner, first = seen[row, 0], count
        while row < len(seen) and seen[row, 0] == owner:
            out[count, 0], out[count, 1], out[count, 2] = owner, seen[row, 1], seen[row, 2]
            marks[seen[row, 1] >> 6] |= np.uint64(1) << np.uint64(seen[row, 1] & 63)
            row, count = row + 1, count + 1
        while draw < len(sources) and owners[entries[draw]] <= owner:
            node = sources[draw]
            if node != NONE and joins[draw] and not marks[node >> 6] >> np.uint64(node & 63) & np.uint64(1):
                out[count, 0], out[count, 1], out[count, 2] = owner, node, hop
                marks[node >> 6] |= np.uint64(1) << np.uint64(node & 63)
                count += 1
            draw += 1
        for each in range(first, count):
            marks[out[each, 1] >> 6] = 0
    return count


@kernel(given(int32), int32[::1], int32[::1])
def drop_and_count(entries: np.ndarray, sources: np.ndarray, counts: np.ndarray) -> int:
    """Close the gaps of dropped edges, count the rest by entry from the first on, and return how many they are."""
    kept = 0
    for index, source in enumerate(sources):
        sources[kept] = source
        kept += source != NONE
        counts[np.uintp(entries[index] - entries[0])] += source != NONE
    return kept


@kernel(given(int32), given(int64), given(int32), int32[::1])
def gather_runs(values: np.ndarray, firsts: np.ndarray, counts: np.ndarray, out: np.ndarray) -> None:
    at = 0
    for run, first in enumerate(firsts):
        for index in range(counts[run]):
            out[np.uintp(at + index)] = values[np.uintp(first + index)]
        at += counts[run]

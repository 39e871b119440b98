"""Look many nodes up in a vector that is larger than the cache."""

import numpy as np
from numba import int32

from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.graph.jit.intrinsics import FAR_AHEAD, prefetch


def gather(values: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Return `values[nodes]`, for int32 values. It is several times as fast, since the cache's misses overlap."""
    found = np.empty(len(nodes), np.int32)
    _gather(values, np.ascontiguousarray(nodes, np.int32), found)
    return found


@kernel(given(int32), given(int32), int32[::1])
def _gather(values: np.ndarray, nodes: np.ndarray, found: np.ndarray) -> None:
    last = len(nodes) - 1
    for index in range(len(nodes)):
        prefetch(values, np.int64(nodes[np.uintp(min(index + FAR_AHEAD, last))]))
        found[index] = values[np.uintp(nodes[index])]

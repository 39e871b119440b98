"""A seeded shuffle. NumPy's may change between its versions, and a result must depend on its key alone."""

import numpy as np
from numba import int32, int64

from outcrop.stages.graph.jit.decorators import kernel
from outcrop.stages.graph.jit.rng import draw64


@kernel(int32[::1], int64)
def shuffle(values: np.ndarray, key: int) -> None:
    for last in range(len(values) - 1, 0, -1):
        other = draw64(key, last) % np.uint64(last + 1)
        values[last], values[other] = values[other], values[last]

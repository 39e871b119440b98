"""The random numbers that decide which pairs and rows are held out."""

import numpy as np
from numba import boolean, int32, int64

from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.graph.jit.rng import draw64, draws

HOLDING, SCORING, COMPARING = 201, 202, 203  # set the streams of one seed apart


def pair_draws(
    key: int, sources: np.ndarray, targets: np.ndarray, relations: np.ndarray | None = None, ordered: bool = False
) -> np.ndarray:
    """Return an int64 from 0 for each pair. Unless they are `ordered`, a pair and its reverse draw the same."""
    columns = sources, targets, np.empty(0) if relations is None else relations
    _draw(key, *(np.ascontiguousarray(each, np.int32) for each in columns), ordered, out := np.empty(len(sources), int))
    return out


def row_draws(key: int, low: int, high: int) -> np.ndarray:
    return (draws(key, np.arange(low, high)) >> np.uint64(2)).view(np.int64)


@kernel(int64, given(int32), given(int32), given(int32), boolean, int64[::1])
def _draw(
    key: int, sources: np.ndarray, targets: np.ndarray, relations: np.ndarray, ordered: bool, out: np.ndarray
) -> None:
    for at in range(len(out)):
        one, other = int(sources[at]), int(targets[at])
        if not ordered:
            one, other = min(one, other), max(one, other)
        own = np.int64(draw64(key, relations[at] if len(relations) else 0))
        out[at] = draw64(own, (np.int64(one) << 31) | other) >> np.uint64(2)

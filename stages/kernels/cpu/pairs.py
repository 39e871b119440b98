"""Score pairs of nodes, go back through that, and draw negatives. `Device` has the equations.

A matrix is given as its values from its first column on, and its stride. All are bound by memory latency, so each loop
asks for a row several pairs before it is needed. Backward has no atomics: threads share out the nodes, and each goes
through all pairs for those that it owns, so every row is summed in the order of the pairs.
"""

import numpy as np
from numba import boolean, float32, int32, int64, types

from outcrop.stages.graph.jit.decorators import given, inline, kernel
from outcrop.stages.graph.jit.intrinsics import AHEAD, LINE, prefetch
from outcrop.stages.graph.jit.rng import draw64, uniform
from outcrop.stages.graph.pair_groups import FIRST, KEY, KNOWN_HIGH, KNOWN_LOW
from outcrop.stages.kernels.cpu.records import run_end
from outcrop.stages.kernels.cpu.simd import add_dense

Matrix = tuple[np.ndarray, int]
READ, WRITTEN = types.Tuple((given(float32), int64)), types.Tuple((float32[::1], int64))
TERMS = READ, READ, READ, int64, boolean, boolean  # both ends, the weight, their width, rectified, relational
QUEUE = 2048


def queues() -> list[np.ndarray]:
    """Return the last three arguments of `back`."""
    return [np.zeros(QUEUE + AHEAD, dtype) for dtype in (np.int32, np.int64, np.float32)]


@inline
def _row(matrix: Matrix, row: int, width: int) -> np.ndarray:
    first = np.uintp(row * matrix[1])
    return matrix[0][first : first + np.uintp(width)]


@inline
def _ask(matrix: Matrix, row: int, width: int) -> None:
    for column in range(0, width, LINE):
        prefetch(matrix[0], row * matrix[1] + column)


@kernel(given(int32, 2), *TERMS, boolean, float32[:, ::1], reorder=True, slices=True)
def score(
    pairs: np.ndarray,
    left: Matrix,
    right: Matrix,
    weight: Matrix,
    width: int,
    rectified: bool,
    relational: bool,
    add: bool,
    scores: np.ndarray,
) -> None:
    zero = np.float32(0)
    for at in range(len(pairs)):
        soon = min(at + AHEAD, len(pairs) - 1)
        _ask(left, pairs[soon, 0], width)
        _ask(right, pairs[soon, 1], width)
        if pairs[at, 0] < 0:
            scores[at] = -np.inf
            continue
        a, b = _row(left, pairs[at, 0], width), _row(right, pairs[at, 1], width)
        for output in range(scores.shape[1]):
            total = zero
            if not len(weight[0]):
                for column in range(width):
                    total += a[column] * b[column]
            else:
                w = _row(weight, pairs[at, 2] if relational else output, width)
                for column in range(width):
                    both = a[column] + b[column]
                    total += w[column] * ((zero if both < 0 else both) if rectified else a[column] * b[column])
            scores[at, output] = scores[at, output] + total if add else total


@inline
def _add_far_rows(
    pairs: np.ndarray,
    side: int,
    far: Matrix,
    width: int,
    gradient: np.ndarray,
    change: Matrix,
    queue: np.ndarray,
    places: np.ndarray,
    scales: np.ndarray,
) -> None:
    """With no weight, going back is an aggregation along the queued pairs."""
    for place in range(len(queue)):
        at = np.uintp(queue[place])
        places[place], scales[place], queue[place] = (
            pairs[at, 1 - side] * far[1] << 16,
            gradient[at, 0],
            pairs[at, side],
        )
    low = 0
    while low < len(queue):
        high = run_end(queue, low, len(queue))
        _ask(change, queue[min(high + AHEAD, len(queue)) - 1], width)
        add_dense(change[0], queue[low] * change[1], far[0], 0, width, places, scales, low, high)
        low = high


@kernel(
    given(int32, 2),
    int64,
    *TERMS,
    given(float32, 2),
    WRITTEN,
    WRITTEN,
    int64,
    int64,
    *(int32[::1], int64[::1], float32[::1]),
    fast=True,
    slices=True,
)
def back(
    pairs: np.ndarray,
    side: int,
    own: Matrix,
    far: Matrix,
    weight: Matrix,
    width: int,
    rectified: bool,
    relational: bool,
    gradient: np.ndarray,
    change: Matrix,
    weight_change: Matrix,
    share: int,
    shares: int,
    queue: np.ndarray,
    places: np.ndarray,
    scales: np.ndarray,
) -> None:
    """Add to the gradient of the ends in column `side`, and to the weight's. Either may be empty."""
    zero = np.float32(0)
    for low in range(0, len(pairs), QUEUE):
        count = 0
        for at in range(low, min(low + QUEUE, len(pairs))):
            node, queue[count] = pairs[at, side], at
            count += (node >= 0) & (((node >> 3) * 0x9E3779B1 & 0xFFFFFFFF) * shares >> 32 == share)
        if not len(weight[0]):
            _add_far_rows(pairs, side, far, width, gradient, change, queue[:count], places, scales)
            continue
        for place in range(count):
            at, soon = queue[place], queue[min(place + AHEAD, count - 1)]
            _ask(change, pairs[soon, side], width)
            _ask(far, pairs[soon, 1 - side], width)
            if rectified or len(weight_change[0]):
                _ask(own, pairs[soon, side], width)
            out, b = _row(change, pairs[at, side], width), _row(far, pairs[at, 1 - side], width)
            a = _row(own, pairs[at, side], width)
            for output in range(gradient.shape[1]):
                g, row = gradient[at, output], pairs[at, 2] if relational else output
                w = _row(weight, row, width)
                for column in range(len(out)):
                    out[column] += g * w[column] * (np.float32(a[column] + b[column] > 0) if rectified else b[column])
                if len(weight_change[0]):
                    sums = _row(weight_change, row, width)
                    for column in range(width):
                        sums[column] += g * (max(a[column] + b[column], zero) if rectified else a[column] * b[column])


@kernel(given(int32, 2), given(int32), given(int32), int32[:, ::1])
def place(pairs: np.ndarray, sources: np.ndarray, targets: np.ndarray, out: np.ndarray) -> None:
    for at in range(len(pairs)):
        missing = pairs[at, 0] < 0
        out[at, 0] = -1 if missing else sources[pairs[at, 0]]
        out[at, 1] = -1 if missing else targets[pairs[at, 1]]
        out[at, 2] = pairs[at, 2]


@inline
def _free_before(known: np.ndarray, free: int) -> int:
    """Return how many of the ascending `known` come before the node that has `free` unknown ones before it."""
    low, size = 0, len(known)
    while size > 32:
        half = size >> 1
        low, size = low + half * (known[np.uintp(low + half)] - (low + half) <= free), size - half
    passed = low
    for at in range(low, low + size):
        passed += known[np.uintp(at)] - at <= free
    return passed


@kernel(
    *(given(int64, 2), given(int32), given(int32), int64, int64),
    *(int64, int64, boolean, int64, given(int32), given(int32), int32[:, :, ::1]),
    slices=True,
)
def draw(
    groups: np.ndarray,
    others: np.ndarray,
    known: np.ndarray,
    first: int,
    first_known: int,
    tags: int,
    nodes: int,
    one_type: bool,
    key: int,
    names: np.ndarray,
    places: np.ndarray,
    out: np.ndarray,
) -> None:
    """`out` is (pairs, 1 + negatives, 3). With no `names` and `places`, it takes and gives ingest rows."""
    count = out.shape[1] - 1
    for group in range(len(groups) - 1):
        low, high = max(groups[group, FIRST] - first, 0), min(groups[group + 1, FIRST] - first, len(out))
        if low >= high:
            continue
        anchor, tag = divmod(groups[group, KEY], tags)
        name, side = names[anchor] if len(names) else anchor, tag & 1
        own = known[groups[group, KNOWN_LOW] - first_known : groups[group, KNOWN_HIGH] - first_known]
        before = np.searchsorted(own, name)
        hidden = one_type and not (before < len(own) and own[before] == name)  # the anchor is left out too
        free, stream = nodes - len(own) - hidden, draw64(draw64(key, name), tag)
        for at in range(low, high):
            counter = (first + at - groups[group, FIRST]) * (count + 1)
            turn, stop = int(uniform(stream, counter) * free), 0
            out[at, 0, 1 - side] = others[at]
            for slot in range(1, count + 1):
                start, stop = stop, (slot * free // count if slot < count else free)
                pick = turn + start + int(uniform(stream, counter + slot) * (stop - start))
                pick -= free * (pick >= free)
                pick += hidden and pick >= name - before
                out[at, slot, 1 - side] = pick + _free_before(own, pick) if stop > start else -1
            for slot in range(count + 1):
                out[at, slot, side], out[at, slot, 2] = anchor if out[at, slot, 1 - side] >= 0 else -1, tag >> 1
                prefetch(places, out[at, slot, 1 - side])
        for at in range(low, high if len(places) else low):
            for slot in range(count + 1):
                if out[at, slot, 1 - side] >= 0:
                    out[at, slot, 1 - side] = places[out[at, slot, 1 - side]]

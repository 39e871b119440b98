"""Score strips of queries against a tile of candidates, and scan each strip while it is in the first cache."""

import numpy as np
from numba import float32, int32, int64, uint64

from outcrop.stages.graph.jit.decorators import given, helper, kernel
from outcrop.stages.graph.jit.intrinsics import lowest_bit, popcount
from outcrop.stages.nn.retrieval.cpu_vectors import (
    GROUP,
    RECTIFIED_STRIP,
    WORD,
    above,
    at_least,
    below,
    multiply_add,
    score_rectified_strip,
    score_strip,
)
from outcrop.stages.nn.retrieval.memory import STRIP
from outcrop.stages.nn.retrieval.scan import LAST_ROW

ROWS = given(float32, 2)


@kernel(ROWS, ROWS, given(int64), ROWS, float32[::1])
def score_pairs(
    vectors: np.ndarray, weights: np.ndarray, bounds: np.ndarray, rows: np.ndarray, out: np.ndarray
) -> None:
    """out[p] = the score of query q for rows[p], where bounds[q] <= p < bounds[q + 1]."""
    for query in range(len(vectors)):
        for pair in range(bounds[query], bounds[query + 1]):
            total = zero = np.float32(0)
            for column in range(rows.shape[1]):
                own, other = vectors[query, column], rows[pair, column]
                if len(weights):
                    own, other = weights[query, column], max(own + other, zero)
                total = multiply_add(own, other, total)
            out[pair] = total


@helper
def _pack(rows: np.ndarray, low: int, count: int, panel: np.ndarray) -> None:
    width = rows.shape[1]
    for each in range(count):
        start = each // GROUP * GROUP * width + each % GROUP
        for column in range(width):
            panel[np.uintp(start + GROUP * column)] = rows[np.uintp(low + each), np.uintp(column)]


@helper
def _replace_least(heap: np.ndarray, key: int) -> None:
    place = 0
    while 2 * place + 1 < len(heap):
        child = 2 * place + 1
        if child + 1 < len(heap) and heap[child + 1] < heap[child]:
            child += 1
        if heap[child] >= key:
            break
        heap[place], place = heap[child], child
    heap[place] = key


@helper
def _keep_best(scores: np.ndarray, names: np.ndarray, heap: np.ndarray, floor: float) -> float:
    """Return the new floor, which is the heap's least score."""
    for at in range(0, len(scores), WORD):
        found = at_least(scores, at, floor)
        if not found:
            continue
        found &= above(scores, at, floor) | below(names, at, LAST_ROW - (heap[0] & LAST_ROW))
        while found:
            each = at + lowest_bit(found)
            found &= found - uint64(1)
            bits = np.int64(np.float32(scores[each] + np.float32(0)).view(np.int32))  # adding 0 turns -0 into 0
            key = (bits ^ (bits >> 31 & LAST_ROW)) << 32 | LAST_ROW - names[each]
            if key > heap[0]:
                _replace_least(heap, key)
        bits = heap[0] >> 32
        floor = np.int32(bits ^ (bits >> 31 & LAST_ROW)).view(np.float32)  # type: ignore[assignment]
    return floor


@helper
def _count_higher(scores: np.ndarray, mark: float) -> int:
    count = 0
    for at in range(0, len(scores), WORD):
        found = at_least(scores, at, mark)
        if found:
            count += popcount(found) + popcount(above(scores, at, mark))
    return count


@kernel(
    *(int64, int64, ROWS, ROWS, given(int32), given(int64), given(int32), int64[::1]),
    *(int64[:, ::1], given(int64), float32[::1], int64[::1]),
    *(int64, ROWS, given(int32), float32[::1], float32[:, ::1], int32[::1]),
    slices=True,
)
def scan_candidates(
    low: int,
    high: int,
    vectors: np.ndarray,
    weights: np.ndarray,
    own: np.ndarray,
    starts: np.ndarray,
    known: np.ndarray,
    cursors: np.ndarray,
    heaps: np.ndarray,
    bounds: np.ndarray,
    marks: np.ndarray,
    counts: np.ndarray,
    first: int,
    rows: np.ndarray,
    names: np.ndarray,
    panel: np.ndarray,
    scores: np.ndarray,
    tile_names: np.ndarray,
) -> None:
    """Take queries [low, high) past some candidates. `cursors` has each query's next entry of `known`.

    With `heaps`, marks[q] is the least score of q's heap. Without, marks[p] is the score of pair p.
    """
    width, tile, strip = rows.shape[1], scores.shape[1], RECTIFIED_STRIP if len(weights) else STRIP
    for start in range(0, len(rows), tile):
        count, position = min(tile, len(rows) - start), first + start
        padded = (count + WORD - 1) // WORD * WORD
        _pack(rows, start, count, panel)
        for each in range(count if len(heaps) else 0):
            tile_names[each] = names[start + each]
        for top in range(low, high, strip):
            if len(weights):
                score_rectified_strip(scores, tile, vectors, weights, top, high, width, panel, padded)
            else:
                score_strip(scores, tile, vectors, weights, top, high, width, panel, padded)
            for query in range(top, min(top + strip, high)):
                line, cursor = scores[query - top, :padded], cursors[query]
                for each in range(count, padded):
                    line[each] = np.nan
                if 0 <= own[query] - position < count:
                    line[own[query] - position] = np.nan
                while cursor < starts[query + 1] and known[cursor] < position + count:
                    line[known[cursor] - position] = np.nan
                    cursor += 1
                cursors[query] = cursor
                if len(heaps):
                    marks[query] = _keep_best(line, tile_names, heaps[query], marks[query])
                else:
                    for pair in range(bounds[query], bounds[query + 1]):
                        counts[pair] += _count_higher(line, marks[pair])


@kernel(given(int32), int64, given(int64), given(int64), int64, int32[::1])
def copy_lists(
    window: np.ndarray, first: int, lows: np.ndarray, starts: np.ndarray, list_: int, out: np.ndarray
) -> None:
    """List i is at lows[i] of a file, and goes to starts[i]. From `list_` on, copy what a window at `first` has."""
    while list_ < len(lows) and lows[list_] < first + len(window):
        low = lows[list_]
        for entry in range(max(low, first), min(low + starts[list_ + 1] - starts[list_], first + len(window))):
            out[starts[list_] + entry - low] = window[entry - first]
        list_ += 1


@kernel(given(int32, 2), given(int64), given(int32), int64[:, ::1])
def find_members(rows: np.ndarray, starts: np.ndarray, lists: np.ndarray, out: np.ndarray) -> None:
    """out[q, i] = whether rows[q, i] is in lists[starts[q] : starts[q + 1]], which ascends."""
    for query in range(len(rows)):
        own = lists[starts[query] : starts[query + 1]]
        for rank in range(rows.shape[1]):
            place = np.searchsorted(own, rows[query, rank])
            out[query, rank] = place < len(own) and own[place] == rows[query, rank]

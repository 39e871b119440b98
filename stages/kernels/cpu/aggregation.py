"""Aggregation: add up neighbours' rows, straight from a strip of BCSR tiles.

The sum is bound by memory latency, so it has two phases. The first resolves edges to addresses and weights in a short
queue, dropping those whose source is absent. The second walks the queue and asks for each row several edges before it
is needed, across the ends of output rows. Each output row is summed in edge order by one thread, with no atomics.
`whole_slabs` does without the queue where it can.
"""

import numpy as np
from numba import boolean, float32, int64, types, uint8

from outcrop.stages.graph.jit.decorators import given, helper, inline, kernel
from outcrop.stages.graph.jit.intrinsics import AHEAD, FAR_AHEAD, column_at, prefetch
from outcrop.stages.kernels.cpu.bcsr import EDGES, Edges
from outcrop.stages.kernels.cpu.records import add_decoded, add_packed_rows
from outcrop.stages.kernels.cpu.simd import adding_dense, clear

QUEUE, QUEUED_ROWS = 1024, 256  # edges, and the output rows that they go to
MOST_AHEAD = 4 * AHEAD

# The rows' nodes; a `Scaling`'s three vectors; whether to add the loops; and `Slab.where`.
Terms = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, bool, np.ndarray]
TERMS = types.Tuple((given(int64), given(float32), given(float32), given(float32), boolean, given(int64)))
# A block, the first and the number of its columns to fill, and whether to add to them.
Output = tuple[np.ndarray, int, int, bool]
OUTPUT = types.Tuple((float32[:, ::1], int64, int64, boolean))
# Each edge's place and weight; where each row's edges end; and the next row, with its next edge plus one or else 0.
Queue = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]

_add_float32, _add_half = adding_dense(False, MOST_AHEAD), adding_dense(True, MOST_AHEAD)


@inline
def _new_queue() -> Queue:
    places, weights = np.zeros(QUEUE + 1 + MOST_AHEAD, np.int64), np.empty(QUEUE + 1, np.float32)
    return places, weights, np.zeros(QUEUED_ROWS + 1, np.int64), np.zeros(2, np.int64)


@helper
def _enqueue(edges: Edges, terms: Terms, output: Output, queue: Queue) -> tuple[int, int]:
    """Queue the next edges, and clear their rows unless those are added to. Return where they begin, and how many."""
    spans, narrow, wide, counts, values, first_column = edges
    nodes, source_scale, target_scale, loops, with_loops, where = terms
    (block, low, columns, add), (places, weights, ends, state) = output, queue
    index, edge, count, rows, one = state[0], state[1] - 1, 0, 0, np.float32(1)
    where_from, scale_from = where[first_column:], source_scale[first_column:]
    first, last_edge = index * block.shape[1] + low, len(narrow) + len(wide) - 1
    while index < len(nodes) and count < QUEUE and rows < QUEUED_ROWS:
        node = nodes[index]
        scale = target_scale[node] if len(target_scale) else one
        skipped = node - first_column if len(loops) else -1
        if edge < 0:
            edge = spans[index, 0]
            if not add:
                clear(block, index * block.shape[1] + low, columns)
            if with_loops and len(loops) and where[node] >= 0:
                places[count], weights[count] = where[node], source_scale[node] * loops[node] * scale
                count += 1
        stop = min(spans[index, 1], edge + QUEUE - count)
        for each in range(edge, stop):
            soon = column_at(narrow, wide, 0, min(each + FAR_AHEAD, last_edge))
            prefetch(where_from, soon)
            prefetch(scale_from, soon)
            column = column_at(narrow, wide, 0, each)
            weight = scale_from[np.uintp(column)] if len(source_scale) else one
            if len(values):
                weight *= values[np.uintp(each)]
            elif len(counts):
                weight *= np.float32(counts[np.uintp(each)])
            place, slot = where_from[np.uintp(column)], np.uintp(count)
            places[slot], weights[slot] = place, weight * scale
            count += (place >= 0) & (column != skipped)
        rows += 1
        ends[rows] = count
        if stop < spans[index, 1]:
            edge = stop
            break
        index, edge = index + 1, -1
    state[0], state[1] = index, edge + 1
    return first, rows


@kernel(EDGES, TERMS, OUTPUT, given(float32), boolean)
def aggregate_dense(edges: Edges, terms: Terms, output: Output, memory: np.ndarray, half: bool) -> None:
    places, weights, ends, state = queue = _new_queue()
    block, _, columns, _ = output
    while state[0] < len(terms[0]):
        first, rows = _enqueue(edges, terms, output, queue)
        for row in range(rows):
            at, low, high = first + row * block.shape[1], ends[row], ends[row + 1]
            if low < high and half:
                _add_half(block, at, memory, 0, columns, places, weights, low, high)
            elif low < high:
                _add_float32(block, at, memory, 0, columns, places, weights, low, high)


@kernel(EDGES, TERMS, OUTPUT, given(float32), boolean)
def aggregate_packed(edges: Edges, terms: Terms, output: Output, memory: np.ndarray, half: bool) -> None:
    places, weights, ends, state = queue = _new_queue()
    block, _, columns, _ = output
    while state[0] < len(terms[0]):
        first, rows = _enqueue(edges, terms, output, queue)
        add_packed_rows(places, weights, ends, rows, memory, columns, half, block, first)


@kernel(EDGES, TERMS, OUTPUT, given(uint8), given(float32, 2), int64, fast=True)
def aggregate_codes(
    edges: Edges, terms: Terms, output: Output, codes: np.ndarray, entries: np.ndarray, span: int
) -> None:
    places, weights, ends, state = queue = _new_queue()
    block, _, columns, _ = output
    out = block.reshape(block.size)
    while state[0] < len(terms[0]):
        first, rows = _enqueue(edges, terms, output, queue)
        for row in range(rows):
            for edge in range(ends[row], ends[row + 1]):
                prefetch(codes, 4 * (places[edge + AHEAD] >> 16))
                at, start = first + row * block.shape[1], 4 * (places[edge] >> 16)
                add_decoded(out, at, codes, start, entries, span, columns, weights[edge])

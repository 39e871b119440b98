"""Aggregation: add up neighbours' rows, straight from a strip of BCSR tiles.

The sum is bound by memory latency, so it has two phases. The first resolves edges to addresses and weights in a short
queue, dropping those whose source is absent. The second walks the queue and asks for each row several edges before it
is needed, across the ends of output rows. Each output row is summed in edge order by one thread, with no atomics.
"""

import numpy as np
from numba import boolean, float32, int64, uint8

from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.graph.jit.intrinsics import AHEAD, column_at, prefetch
from outcrop.stages.kernels.cpu.bcsr import EDGES, Edges
from outcrop.stages.kernels.cpu.records import add_decoded, add_packed_rows, run_end
from outcrop.stages.kernels.cpu.simd import add_dense, add_dense_half

QUEUE = 1024
QUEUES = (given(int64), given(float32), given(int64), int64)  # places, weights, targets, and how many


@kernel(*QUEUES, given(float32), int64, boolean, float32[::1])
def _drain_dense(
    places: np.ndarray,
    weights: np.ndarray,
    targets: np.ndarray,
    count: int,
    memory: np.ndarray,
    columns: int,
    half: bool,
    out: np.ndarray,
) -> None:
    low = 0
    while low < count:
        high = run_end(targets, low, count)
        if half:
            add_dense_half(out, targets[low], memory, 0, columns, places, weights, low, high)
        else:
            add_dense(out, targets[low], memory, 0, columns, places, weights, low, high)
        low = high


@kernel(*QUEUES, given(uint8), given(float32, 2), int64, int64, float32[::1], fast=True)
def _drain_codes(
    places: np.ndarray,
    weights: np.ndarray,
    targets: np.ndarray,
    count: int,
    codes: np.ndarray,
    entries: np.ndarray,
    span: int,
    columns: int,
    out: np.ndarray,
) -> None:
    for edge in range(count):
        prefetch(codes, 4 * (places[edge + AHEAD] >> 16))
        add_decoded(out, targets[edge], codes, 4 * (places[edge] >> 16), entries, span, columns, weights[edge])


@kernel(
    EDGES,
    *(given(int64), given(float32), given(float32), given(float32), boolean),
    *(given(int64), given(float32), given(uint8), int64, boolean, boolean),
    *(given(float32, 2), int64),
    *(float32[:, ::1], int64),
)
def aggregate(
    edges: Edges,
    nodes: np.ndarray,
    source_scale: np.ndarray,
    target_scale: np.ndarray,
    loops: np.ndarray,
    with_loops: bool,
    where: np.ndarray,
    memory: np.ndarray,
    masks: np.ndarray,
    columns: int,
    packed: bool,
    half: bool,
    entries: np.ndarray,
    span: int,
    block: np.ndarray,
    low: int,
) -> None:
    spans, narrow, wide, counts, values, first_column = edges
    places = np.zeros(QUEUE + 1 + AHEAD, np.int64)
    weights, targets = np.zeros(QUEUE + 1, np.float32), np.zeros(QUEUE + 1, np.int64)
    out, one = block.reshape(block.size), np.float32(1)
    index, edge, begun, last_edge = 0, 0, False, len(narrow) + len(wide) - 1
    while index < len(nodes):
        count = 0
        while index < len(nodes) and count < QUEUE:
            node, at = nodes[index], index * block.shape[1] + low
            scale = target_scale[node] if len(target_scale) else one
            skipped = node if len(loops) else -1
            if not begun:
                edge, begun = spans[index, 0], True
                if with_loops and len(loops) and where[node] >= 0:
                    places[count], targets[count] = where[node], at
                    weights[count] = source_scale[node] * loops[node] * scale
                    count += 1
            stop = min(spans[index, 1], edge + QUEUE - count)
            for each in range(edge, stop):
                soon = column_at(narrow, wide, first_column, min(each + 2 * AHEAD, last_edge))
                prefetch(where, soon)
                prefetch(source_scale, soon)
                column = column_at(narrow, wide, first_column, each)
                weight = source_scale[np.uintp(column)] if len(source_scale) else one
                if len(values):
                    weight *= values[np.uintp(each)]
                elif len(counts):
                    weight *= np.float32(counts[np.uintp(each)])
                place, slot = where[np.uintp(column)], np.uintp(count)
                places[slot], weights[slot], targets[slot] = place, weight * scale, at
                count += (place >= 0) & (column != skipped)
            edge = stop
            if edge == spans[index, 1]:
                index, begun = index + 1, False
        if span:
            _drain_codes(places, weights, targets, count, masks, entries, span, columns, out)
        elif packed:
            add_packed_rows(places, weights, targets, count, memory, masks, columns, half, out)
        else:
            _drain_dense(places, weights, targets, count, memory, columns, half, out)

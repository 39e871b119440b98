"""Attention and the maximum over neighbours, straight from a strip of BCSR tiles.

As in `aggregation`, edges are first resolved into a short queue. Both keep running results, so a row's edges may come
in any number of pieces, and nothing is ever held for each edge and column.
"""

import numpy as np
from numba import boolean, float32, float64, int32, int64, uint64

from outcrop.stages.graph.jit.decorators import given, inline, kernel
from outcrop.stages.graph.jit.intrinsics import AHEAD, LINE, column_at, prefetch
from outcrop.stages.graph.jit.rng import draw32, draw64, edge_name
from outcrop.stages.kernels.cpu.aggregation import QUEUE
from outcrop.stages.kernels.cpu.bcsr import EDGES, Edges
from outcrop.stages.kernels.cpu.records import run_end
from outcrop.stages.kernels.cpu.simd import add_dense

LEAK = 0.2
SEGMENT = 64  # edges of one row at a time, whose rows are still in cache when the second sum reads them
MOST_WEIGHTS = 4096  # of each kind in the queue, over all heads
PLACES, ROWS, SOURCES = range(3)  # the rows of a queue


@kernel(EDGES, given(int64), given(int64), boolean, boolean, int64[::1], int64[:, ::1])
def enqueue(
    edges: Edges,
    nodes: np.ndarray,
    where: np.ndarray,
    drop_loops: bool,
    add_loops: bool,
    state: np.ndarray,
    queue: np.ndarray,
) -> int:
    """Queue the next edges whose source is present. `state` is the row to go on from, and its next edge or -1."""
    spans, narrow, wide, _, _, first_column = edges
    index, edge, count, last_edge = state[0], state[1], 0, len(narrow) + len(wide) - 1
    size = queue.shape[1] - 1 - AHEAD
    while index < len(nodes) and count < size:
        node = nodes[index]
        if edge < 0:
            edge = spans[index, 0]
            if add_loops and where[node] >= 0:
                queue[PLACES, count], queue[ROWS, count], queue[SOURCES, count] = where[node], index, node
                count += 1
        stop = min(spans[index, 1], edge + size - count)
        for each in range(edge, stop):
            prefetch(where, column_at(narrow, wide, first_column, min(each + 2 * AHEAD, last_edge)))
            column = column_at(narrow, wide, first_column, each)
            place, slot = where[np.uintp(column)], np.uintp(count)
            queue[PLACES, slot], queue[ROWS, slot], queue[SOURCES, slot] = place, index, column
            count += (place >= 0) & ((column != node) | (not drop_loops))
        edge = stop
        if edge == spans[index, 1]:
            index, edge = index + 1, -1
    state[0], state[1] = index, edge
    return count


@inline
def exp(x: np.float32) -> np.float32:
    """e^x for x up to about 80, to float32's precision. Unlike the library's, it lets a loop vectorise."""
    x = np.float32(-87) if x < np.float32(-87) else x
    twos = np.floor(x * np.float32(1.442695041) + np.float32(0.5))
    rest = x - twos * np.float32(0.693359375) + twos * np.float32(2.12194440e-4)  # ln 2, in two parts
    series = np.float32(1 / 5040)
    for term in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * rest + np.float32(term)
    return series * np.int32((np.int32(twos) + 127) << 23).view(np.float32)


@kernel(float32[::1], float32[::1], float32[::1], float32[::1], given(uint64), int64, int64, float64, fast=True)
def _weigh(
    dropped: np.ndarray,
    sloped: np.ndarray,
    counted: np.ndarray,
    tilted: np.ndarray,
    luck: np.ndarray,
    head: int,
    count: int,
    dropout: float,
) -> None:
    """Turn one head's a + b, top and d, in the first three, into the four weights of each queued edge."""
    scale, threshold = np.float32(1 / (1 - dropout)), np.uint32(dropout * 2.0**32)
    for edge in range(count):
        slope = np.float32(1) if dropped[edge] > 0 else np.float32(LEAK)
        weight = exp(dropped[edge] * slope - sloped[edge])
        kept = weight * (scale if draw32(luck[edge], head) >= threshold else np.float32(0))
        weight *= counted[edge]
        dropped[edge], sloped[edge], counted[edge], tilted[edge] = kept, kept * slope, weight, weight * slope


@kernel(given(int64, 2), int64, int64, float32[:, :, ::1], float32[:, ::1])
def _raise_tops(queue: np.ndarray, count: int, width: int, weights: np.ndarray, sums: np.ndarray) -> None:
    """Bring each queued row's top up to its new edges' scores, shrink its sums to match, and tell the edges."""
    heads, low = len(weights), 0
    columns, scalars = width // heads, sums.shape[1] - 3 * heads
    while low < count:
        row, high = queue[ROWS, low], run_end(queue[ROWS], low, count)
        for head in range(heads):
            most, top = np.float32(-np.inf), sums[row, scalars + 2 * heads + head]
            for edge in range(low, high):
                most = max(most, weights[head, 0, np.uintp(edge)])
            most = max(top, most, most * np.float32(LEAK))
            if most > top and sums[row, scalars + head]:
                shrink = exp(top - most)
                sums[row, scalars + head] *= shrink
                sums[row, scalars + heads + head] *= shrink
                for first in range(head * columns, scalars, width):
                    for column in range(first, first + columns):
                        sums[row, np.uintp(column)] *= shrink
            sums[row, scalars + 2 * heads + head] = most
            for edge in range(low, high):
                weights[head, 1, np.uintp(edge)] = most
        low = high


@kernel(
    *(EDGES, given(int64), given(int64), given(float32), boolean, boolean),
    *(int64, boolean, boolean, given(float32, 2), float64, int64, given(int32), given(int32), float32[:, ::1]),
)
def attend(
    edges: Edges,
    nodes: np.ndarray,
    where: np.ndarray,
    memory: np.ndarray,
    loops: bool,
    first_strip: bool,
    width: int,
    slopes: bool,
    transposed: bool,
    own: np.ndarray,
    dropout: float,
    key: int,
    names: np.ndarray,
    far_names: np.ndarray,
    sums: np.ndarray,
) -> None:
    """See `outcrop.stages.kernels.device.Attention`."""
    heads, out = own.shape[1], sums.reshape(sums.size)
    columns, scalars, size = width // heads, sums.shape[1] - 3 * heads, max(16, min(QUEUE, MOST_WEIGHTS // heads))
    state, queue = np.array([0, -1]), np.zeros((3, size + 1 + AHEAD), np.int64)
    places, luck, weights = queue[PLACES], np.zeros(size, np.uint64), np.zeros((heads, 4, size + LINE), np.float32)
    flat = weights.reshape(weights.size)
    while state[0] < len(nodes):
        count = enqueue(edges, nodes, where, loops, loops and first_strip, state, queue)
        for edge in range(count):
            row, far = np.uintp(queue[ROWS, edge]), (places[edge] >> 16) + width
            prefetch(memory, (places[edge + AHEAD] >> 16) + width)
            for head in range(heads):
                weights[head, 0, edge] = memory[np.uintp(far + head)] + own[row, head]
                if transposed:
                    weights[head, 1, edge] = memory[np.uintp(far + heads + head)]
                weights[head, 2, edge] = memory[np.uintp(far + 2 * heads + head)] if transposed else 1
            if dropout:
                prefetch(far_names, queue[SOURCES, edge + AHEAD])
                other, mine = far_names[np.uintp(queue[SOURCES, edge])], names[np.uintp(nodes[row])]
                luck[edge] = draw64(key, edge_name(mine, other) if transposed else edge_name(other, mine))
        if not transposed:
            _raise_tops(queue, count, width, weights, sums)
        for head in range(heads):
            _weigh(weights[head, 0], weights[head, 1], weights[head, 2], weights[head, 3], luck, head, count, dropout)
        low = 0
        while low < count:
            at, high = queue[ROWS, low] * sums.shape[1], run_end(queue[ROWS], low, min(count, low + SEGMENT))
            for head in range(heads):
                total = tilted = np.float32(0)
                for edge in range(low, high):
                    total, tilted = total + weights[head, 2, np.uintp(edge)], tilted + weights[head, 3, np.uintp(edge)]
                out[at + scalars + head] += total
                out[at + scalars + heads + head] += tilted
                for side in range(1 + slopes):
                    first, chosen = head * columns, flat[(4 * head + side) * (size + LINE) :]
                    add_dense(out, at + side * width + first, memory, first, columns, places, chosen, low, high)
            low = high


@kernel(EDGES, given(int64), given(int64), given(float32), int64, given(float32, 2), float32[:, ::1])
def maximize(
    edges: Edges,
    nodes: np.ndarray,
    where: np.ndarray,
    memory: np.ndarray,
    columns: int,
    own: np.ndarray,
    out: np.ndarray,
) -> None:
    """`own` is empty in the forward pass."""
    state, queue, zero = np.array([0, -1]), np.zeros((3, QUEUE + 1 + AHEAD), np.int64), np.float32(0)
    while state[0] < len(nodes):
        for edge in range(enqueue(edges, nodes, where, False, False, state, queue)):
            for word in range(0, columns + LINE - 1, LINE):
                prefetch(memory, (queue[PLACES, edge + 4] >> 16) + word)
            row, source = queue[ROWS, edge], memory[queue[PLACES, edge] >> 16 :]
            if len(own):
                greatest, mine, total = source[columns // 2 :], own[row], out[row]
                for column in range(columns // 2):
                    share = source[column]
                    total[column] += share if greatest[column] == mine[column] else zero
            else:
                greatest, ties = out[row], out[row, columns:]
                for column in range(columns):
                    value, most = source[column], greatest[column]
                    tied = ties[column] + np.float32((value == most) & (value != 0))
                    higher = (value > most) | (value != value)
                    greatest[column], ties[column] = value if higher else most, zero if higher else tied

"""Attention and the maximum over neighbours, straight from a strip of BCSR tiles.

As in `gathering`, edges are first resolved into a short queue. Both keep running results, so a row's edges may come in
any number of pieces, and nothing is ever held for each edge and column.
"""

import numpy as np
from numba import boolean, float32, float64, int32, int64

from outcrop.stages.graph.compiled import given, kernel
from outcrop.stages.graph.cpu.bcsr import EDGES, column_at
from outcrop.stages.graph.cpu.gathering import QUEUE, add_rows
from outcrop.stages.graph.intrinsics import AHEAD, LINE, prefetch
from outcrop.stages.graph.randomness import draw32, draw64, edge_name

LEAK = 0.2
SEGMENT = 64  # edges of one row at a time, whose rows are still in cache when the second sum reads them
PLACES, ROWS, SOURCES = range(3)  # the rows of a queue


@kernel(*EDGES, given(int64), given(int64), boolean, boolean, int64[::1], int64[:, ::1])
def _enqueue(
    spans: np.ndarray,
    narrow: np.ndarray,
    wide: np.ndarray,
    values: np.ndarray,
    first_column: int,
    nodes: np.ndarray,
    where: np.ndarray,
    drop_loops: bool,
    add_loops: bool,
    state: np.ndarray,
    queue: np.ndarray,
) -> int:
    """Queue the next edges whose source is present. `state` is the row to go on from, and its next edge or -1."""
    index, edge, count, last_edge = state[0], state[1], 0, len(narrow) + len(wide) - 1
    while index < len(nodes) and count < QUEUE:
        node = nodes[index]
        if edge < 0:
            edge = spans[index, 0]
            if add_loops and where[node] >= 0:
                queue[PLACES, count], queue[ROWS, count], queue[SOURCES, count] = where[node], index, node
                count += 1
        stop = min(spans[index, 1], edge + QUEUE - count)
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


@kernel(
    *(*EDGES, given(int64), given(int64), given(float32), boolean),
    *(int64, boolean, boolean, given(float32, 2), float64, int64, given(int32), float32[:, ::1]),
)
def attend(
    spans: np.ndarray,
    narrow: np.ndarray,
    wide: np.ndarray,
    values: np.ndarray,
    first_column: int,
    nodes: np.ndarray,
    where: np.ndarray,
    memory: np.ndarray,
    loops: bool,
    width: int,
    slopes: bool,
    transposed: bool,
    own: np.ndarray,
    dropout: float,
    key: int,
    names: np.ndarray,
    sums: np.ndarray,
) -> None:
    """See `outcrop.stages.graph.device.Attention`."""
    heads, out, one, leak = own.shape[1], sums.reshape(sums.size), np.float32(1), np.float32(LEAK)
    columns, scalars = width // heads, sums.shape[1] - 3 * heads
    scale, threshold = np.float32(1 / (1 - dropout)), np.uint32(dropout * 2.0**32)
    state, queue = np.array([0, -1]), np.zeros((3, QUEUE + 1 + AHEAD), np.int64)
    places, luck, weights = queue[PLACES], np.zeros(QUEUE + 1, np.uint64), np.zeros((2, QUEUE + 1), np.float32)
    plain, sloped = weights[0], weights[1]
    while state[0] < len(nodes):
        low, count = 0, _enqueue(spans, narrow, wide, values, first_column, nodes, where, True, loops, state, queue)
        while low < count:
            row, high = queue[ROWS, low], low
            while high < min(count, low + SEGMENT) and queue[ROWS, high] == row:
                prefetch(memory, (places[high + AHEAD] >> 16) + width)
                if threshold:
                    prefetch(names, queue[SOURCES, high + AHEAD])
                    far, near = names[queue[SOURCES, high]], names[nodes[row]]
                    luck[high] = draw64(key, edge_name(near, far) if transposed else edge_name(far, near))
                high += 1
            for head in range(heads):
                at, mine = row * sums.shape[1] + head * columns, own[row, head]
                total, tilted = sums[row, scalars + head], sums[row, scalars + heads + head]
                top = sums[row, scalars + 2 * heads + head]
                if not transposed:
                    most = np.float32(-np.inf)
                    for edge in range(low, high):
                        most = max(most, memory[np.uintp((places[np.uintp(edge)] >> 16) + width + head)])
                    most = max(most + mine, (most + mine) * leak)
                    if most > top and total:
                        shrink = np.exp(top - most)
                        total, tilted = total * shrink, tilted * shrink
                        for first in range(at, at + scalars, width):
                            for column in range(first, first + columns):
                                out[np.uintp(column)] *= shrink
                    top = sums[row, scalars + 2 * heads + head] = max(top, most)
                for edge in range(low, high):
                    slot = np.uintp(edge)
                    far_at, factor = (places[slot] >> 16) + width + head, one
                    if transposed:
                        top, factor = memory[np.uintp(far_at + heads)], memory[np.uintp(far_at + 2 * heads)]
                    score = memory[np.uintp(far_at)] + mine
                    slope = leak + (one - leak) * np.float32(score > 0)
                    weight = np.exp(np.float32(score * slope - top))
                    total, tilted = total + weight * factor, tilted + weight * factor * slope
                    weight *= scale * np.float32(draw32(luck[slot], head) >= threshold)
                    plain[slot], sloped[slot] = weight, weight * slope
                sums[row, scalars + head], sums[row, scalars + heads + head] = total, tilted
                for side in range(1 + slopes):
                    chosen = sloped if side else plain
                    add_rows(out, at + side * width, memory, head * columns, columns, places, chosen, low, high)
            low = high


@kernel(*EDGES, given(int64), given(int64), given(float32), int64, given(float32, 2), float32[:, ::1])
def maximize(
    spans: np.ndarray,
    narrow: np.ndarray,
    wide: np.ndarray,
    values: np.ndarray,
    first_column: int,
    nodes: np.ndarray,
    where: np.ndarray,
    memory: np.ndarray,
    columns: int,
    own: np.ndarray,
    out: np.ndarray,
) -> None:
    """`own` is empty on the way forward."""
    state, queue, zero = np.array([0, -1]), np.zeros((3, QUEUE + 1 + AHEAD), np.int64), np.float32(0)
    while state[0] < len(nodes):
        for edge in range(
            _enqueue(spans, narrow, wide, values, first_column, nodes, where, False, False, state, queue)
        ):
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

"""Attention between queries and keys, straight from a strip of BCSR tiles. See `QueryAttention`.

Edges are resolved into a queue, as in `reductions`. Some edges of one row are then scored, weighed and summed while
their sources' rows are in cache.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import boolean, float32, float64, int32, int64, types
from numba.core import cgutils
from numba.extending import intrinsic

from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.graph.jit.intrinsics import AHEAD, LINE, emit_prefetch, prefetch
from outcrop.stages.graph.jit.rng import draw32, draw64, edge_name
from outcrop.stages.kernels.cpu.aggregation import QUEUE
from outcrop.stages.kernels.cpu.bcsr import EDGES, Edges
from outcrop.stages.kernels.cpu.records import run_end
from outcrop.stages.kernels.cpu.reductions import PLACES, ROWS, SEGMENT, SOURCES, enqueue, exp
from outcrop.stages.kernels.cpu.simd import Code, add_dense, defined
from outcrop.stages.kernels.device import FORWARD, TO_SOURCES

WHOLE_VECTORS = 32  # a loop over a multiple of this many values needs no scalar end
_I64, _FLOAT = ir.IntType(64), ir.FloatType()


def _row(code: Code, memory: Any, places: Any, edge: Any, ahead: int = 0) -> Any:
    return code.at(memory, code.builder.ashr(code.item(places, edge, ahead), _I64(16)))


def _vectors(code: Code, pointer: Any, size: int) -> dict[int, Any]:
    """Load some values, by their first column."""
    lanes = min(size, code.lanes)
    return {low: code.load(code.at(pointer, low), lanes) for low in range(0, size, lanes)}


def _if_positive(code: Code, x: Any, chosen: Any, other: Any) -> Any:
    return code.builder.select(code.builder.fcmp_ordered(">", x, x.type(None)), chosen, other)


def _dots(rectified: bool) -> Any:
    @intrinsic
    def add(
        _: Any, out: Any, own: Any, memory: Any, columns: Any, places: Any, count: Any, vector: Any, slope: Any
    ) -> Any:
        """out[e] += Σ own × row over the columns, or Σ vector × leaky(own + row), for the row at each of `places`.

        As `add_dense` does, it prefetches for `places[e + AHEAD]`.
        """
        return defined(types.void, (out, own, memory, columns, places, count, vector, slope), emit)

    def emit(code: Code, out: Any, own: Any, memory: Any, columns: Any, *rest: Any) -> None:
        builder, (places, count, vector, slope) = code.builder, rest

        def run(column: Any, size: int) -> None:
            lanes, mine, start = (
                min(size, code.lanes),
                _vectors(code, code.at(own, column), size),
                code.at(memory, column),
            )
            factors = _vectors(code, code.at(vector, column), size) if rectified else mine
            with code.loop(_I64(0), count) as edge:
                for offset in sorted({*range(0, size, LINE), size - 1}):
                    emit_prefetch(builder, code.at(_row(code, start, places, edge, AHEAD), offset))
                dot = cgutils.alloca_once_value(builder, mine[0].type(None))
                for low, term in _vectors(code, _row(code, start, places, edge), size).items():
                    if rectified:
                        term = builder.fadd(term, mine[low])
                        term = _if_positive(code, term, term, builder.fmul(term, code.spread(slope, lanes)))
                    code.add_product(dot, factors[low], term)
                name, parts = f"llvm.vector.reduce.fadd.v{lanes}f32", builder.load(dot)
                builder.store(
                    code.call(name, _FLOAT, code.item(out, edge), parts, fastmath=("reassoc",)), code.at(out, edge)
                )

        code.runs(columns, 4 * code.lanes, 1, run)

    return add


_add_dots, _add_rectified_dots = map(_dots, (False, True))


@intrinsic
def _add_slopes(
    _: Any, out: Any, own: Any, memory: Any, columns: Any, places: Any, count: Any, weights: Any, slope: Any
) -> Any:
    """out[:columns] += Σ weights[e] × the slope of leaky at own + the row at places[e]."""

    def emit(code: Code, out: Any, own: Any, memory: Any, columns: Any, *rest: Any) -> None:
        builder, (places, count, weights, slope) = code.builder, rest

        def run(column: Any, size: int) -> None:
            lanes, mine, start = (
                min(size, code.lanes),
                _vectors(code, code.at(own, column), size),
                code.at(memory, column),
            )
            with code.sums(code.at(out, column), size, lanes) as sums, code.loop(_I64(0), count) as edge:
                weight = code.item(weights, edge)
                sides = code.spread(weight, lanes), code.spread(builder.fmul(weight, slope), lanes)
                for low, theirs in _vectors(code, _row(code, start, places, edge), size).items():
                    term = _if_positive(code, builder.fadd(theirs, mine[low]), *sides)
                    builder.store(builder.fadd(builder.load(sums[low]), term), sums[low])

        code.runs(columns, 4 * code.lanes, 1, run)

    return defined(types.void, (out, own, memory, columns, places, count, weights, slope), emit)


def workspace(heads: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the state of a queue, the queue, and room for five numbers for each head and edge of a segment."""
    return np.array([0, -1]), np.zeros((3, QUEUE + 1 + AHEAD), np.int64), np.ones((5, heads * SEGMENT), np.float32)


@kernel(given(float32), int64, int64, float32[::1], float32[::1], slices=True)
def _raise_tops(scores: np.ndarray, count: int, heads: int, tops: np.ndarray, sums: np.ndarray) -> None:
    """Bring a row's tops up to its new edges' scores, shrink its sums to match, and tell the edges."""
    values = len(sums) - 2 * heads
    for head in range(heads):
        most = top = sums[values + heads + head]
        for score in scores[head * count : (head + 1) * count]:
            most = max(most, score)
        if most > top and sums[values + head]:
            shrink, channels = exp(top - most), values // heads
            sums[values + head] *= shrink
            for column in range(head * channels, (head + 1) * channels):
                sums[np.uintp(column)] *= shrink
        sums[values + heads + head] = most
        tops[head * count : (head + 1) * count] = most


@kernel(
    *(EDGES, given(int64), given(int64), given(float32), boolean, boolean, int64, int64, int64, int64, int64),
    *(float64, float32, given(float32), given(float32, 2), float64, int64, given(int32), given(int32)),
    *(float32[:, ::1], int64[::1], int64[:, ::1], float32[:, ::1]),
    fast=True,
    slices=True,
)
def attend_queries(
    edges: Edges,
    nodes: np.ndarray,
    where: np.ndarray,
    memory: np.ndarray,
    drop_loops: bool,
    add_loops: bool,
    way: int,
    heads: int,
    keys: int,
    values: int,
    first_value: int,
    scale: float,
    slope: np.float32,
    vector: np.ndarray,
    own: np.ndarray,
    dropout: float,
    key: int,
    names: np.ndarray,
    far_names: np.ndarray,
    sums: np.ndarray,
    state: np.ndarray,
    queue: np.ndarray,
    numbers: np.ndarray,
) -> None:
    """`vector` is empty for a dot product. The last three are a `workspace`."""
    key_size, value_size, scalars, transposed = keys // heads, values // heads, keys + values, way == TO_SOURCES
    own_value, far_value = (first_value, keys) if transposed else (keys, first_value)
    factor, survivor, threshold = np.float32(scale), np.float32(1 / (1 - dropout)), np.uint32(dropout * 2.0**32)
    # Each has a head's edges side by side. Scores become w, `kept` is top and then w·m, and g·value becomes e.
    scores, kept, masks, changes, means = numbers[0], numbers[1], numbers[2], numbers[3], numbers[4]
    while state[0] < len(nodes):
        queued, low = enqueue(edges, nodes, where, drop_loops, add_loops, state, queue), 0
        while low < queued:
            row, count = queue[ROWS, low], run_end(queue[ROWS], low, min(queued, low + SEGMENT)) - low
            mine, out, places, sources = own[row], sums[row], queue[PLACES, low:], queue[SOURCES, low:]
            padded, low = -(-heads * count // WHOLE_VECTORS) * WHOLE_VECTORS, low + count
            scores[:padded] = changes[:padded] = 0

            for head in range(heads):
                first, at = head * key_size, head * count
                if len(vector):
                    _add_rectified_dots(
                        scores[at:], mine[first:], memory[first:], key_size, places, count, vector[first:], slope
                    )
                else:
                    _add_dots(scores[at:], mine[first:], memory[first:], key_size, places, count, vector, slope)
                if way != FORWARD:
                    near, far = mine[own_value + head * value_size :], memory[far_value + head * value_size :]
                    _add_dots(changes[at:], near, far, value_size, places, count, vector, slope)
            for each in range(padded):
                scores[each] *= factor

            if way == FORWARD:
                _raise_tops(scores, count, heads, kept, out)
            for edge in range(count * (way != FORWARD)):
                target = memory[(places[edge] >> 16) + scalars :] if transposed else mine[scalars:]
                prefetch(memory, (places[edge + AHEAD] >> 16) + scalars * transposed)
                for head in range(heads):
                    slot = np.uintp(head * count + edge)
                    kept[slot], means[slot] = target[head], target[np.uintp(heads + head)]
            for edge in range(count * (threshold > 0)):
                prefetch(far_names, sources[edge + AHEAD])
                other, name = far_names[np.uintp(sources[edge])], names[np.uintp(nodes[row])]
                luck = draw64(key, edge_name(name, other) if transposed else edge_name(other, name))
                for head in range(heads):
                    masks[np.uintp(head * count + edge)] = survivor * np.float32(draw32(luck, head) >= threshold)
            for each in range(padded):
                weight = exp(scores[each] - kept[each])
                scores[each], kept[each] = weight, weight * masks[each]
                changes[each] = factor * weight * (masks[each] * changes[each] - means[each])

            for head in range(heads):
                first, at = head * key_size, head * count
                if way == FORWARD:
                    total = np.float32(0)
                    for weight in scores[at : at + count]:
                        total += weight
                    out[values + head] += total
                elif len(vector):
                    _add_slopes(out[first:], mine[first:], memory[first:], key_size, places, count, changes[at:], slope)
                else:
                    add_dense(out, first, memory, first, key_size, places, changes[at:], 0, count)
                if way == FORWARD or transposed:
                    first = head * value_size
                    add_dense(
                        out,
                        keys * transposed + first,
                        memory,
                        far_value + first,
                        value_size,
                        places,
                        kept[at:],
                        0,
                        count,
                    )

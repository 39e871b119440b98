"""Products with an activation that ReLU and dropout have left mostly zero.

In backward, only its non-zeros count in the weight's gradient, and only they pass a gradient on. So both products
can skip the rest. A tile of rows is taken a column at a time, with that column's sums and weights in registers.
"""

from functools import reduce
from itertools import cycle
from typing import Any

import numpy as np
from llvmlite import ir
from numba import boolean, float32, int64, types
from numba.core import cgutils
from numba.extending import intrinsic

from outcrop.stages.graph.jit.decorators import given, inline, kernel
from outcrop.stages.graph.jit.intrinsics import LINE
from outcrop.stages.kernels.cpu.simd import Code, clear, defined

TILE = 128  # rows, which stay in the second-level cache
SAMPLED_ROWS = 16

_I32, _I64 = ir.IntType(32), ir.IntType(64)


def _pick(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(lanes))(lanes))


def _swap(builder: Any, first: Any, second: Any, step: int) -> tuple[Any, Any]:
    """Exchange the odd groups of `step` lanes of the first vector with the even ones of the second."""
    lanes = [lane + 8 - step if lane & step else lane for lane in range(8)]
    return _pick(builder, first, second, lanes), _pick(builder, first, second, [lane + step for lane in lanes])


@intrinsic
def _transpose_8(_: Any, source: Any, first: Any, stride: Any, out: Any, at: Any, out_stride: Any, add: Any) -> Any:
    def emit(code: Code, source: Any, first: Any, stride: Any, out: Any, at: Any, out_stride: Any, add: Any) -> None:
        builder = code.builder
        rows = [code.load(code.at(source, first, builder.mul(stride, _I64(row))), 8) for row in range(8)]
        for step, row in ((step, row) for step in (4, 2, 1) for row in range(8) if not row & step):
            rows[row], rows[row + step] = _swap(builder, rows[row], rows[row + step], step)
        targets = [code.at(out, at, builder.mul(out_stride, _I64(row))) for row in range(8)]
        with builder.if_else(add) as branches:
            for adds, branch in zip((True, False), branches, strict=True):
                with branch:
                    for vector, target in zip(rows, targets, strict=True):
                        code.store(builder.fadd(vector, code.load(target, 8)) if adds else vector, target)

    return defined(types.void, (source, first, stride, out, at, out_stride, add), emit)


@kernel(given(float32), int64, int64, int64, int64, float32[::1], int64, int64, boolean, slices=True)
def _transpose(
    source: np.ndarray, first: int, stride: int, rows: int, columns: int, out: np.ndarray, at: int, step: int, add: bool
) -> None:
    """out[at + c × step + r] = source[first + r × stride + c], or with `add`, += that."""
    for row in range(0, rows & ~7, 8):
        for column in range(0, columns & ~7, 8):
            _transpose_8(source, first + row * stride + column, stride, out, at + column * step + row, step, add)
    for row in range(0 if columns & 7 else rows & ~7, rows):
        for column in range(columns & ~7 if row < rows & ~7 else 0, columns):
            place = np.uintp(at + column * step + row)
            out[place] = source[np.uintp(first + row * stride + column)] + (out[place] if add else np.float32(0))


@intrinsic
def _list_nonzeros(_: Any, values: Any, first: Any, length: Any, places: Any) -> Any:
    """Write where values[first:][:length] is not zero, and up to eight numbers of junk. Return how many there are."""

    def emit(code: Code, values: Any, first: Any, length: Any, places: Any) -> Any:
        builder, count = code.builder, cgutils.alloca_once_value(code.builder, _I64(0))
        with code.loop(_I64(0), whole := builder.and_(length, _I64(-8)), 8) as low:
            mask, lanes = code.nonzeros(code.load(code.at(values, first, low), 8))
            start = builder.insert_element(lanes.type(None), builder.trunc(low, _I32), _I32(0))
            code.store(builder.add(lanes, _pick(builder, start, start, [0] * 8)), code.at(places, builder.load(count)))
            builder.store(builder.add(builder.load(count), builder.ctpop(mask)), count)
        with code.loop(whole, length) as place:
            builder.store(builder.trunc(place, _I32), code.at(places, builder.load(count)))
            present = builder.fcmp_unordered("!=", value := code.item(values, first, place), value.type(0))
            builder.store(builder.add(builder.load(count), builder.zext(present, _I64)), count)
        return builder.load(count)

    return defined(types.int64, (values, first, length, places), emit)


def _crossing(dots: bool) -> Any:
    @intrinsic
    def cross(
        _: Any, out: Any, own: Any, at: Any, rows: Any, columns: Any, scales: Any, places: Any, count: Any, parts: Any
    ) -> Any:
        """out[at:][:columns] += Σ scales[p] × row p of `rows`, over the first `count` places.

        With `dots`, parts[e] becomes the row of place e · own[at:][:columns]. Each row is loaded once for both.
        """
        return defined(types.void, (out, own, at, rows, columns, scales, places, count, parts), emit)

    def emit(code: Code, out: Any, own: Any, at: Any, rows: Any, columns: Any, *entries: Any) -> None:
        builder, (scales, places, count, parts) = code.builder, entries

        def part(entry: Any) -> Any:
            return code.at(parts, builder.mul(entry, _I64(code.lanes)))

        def run(column: Any, size: int) -> None:
            lanes = min(size, code.lanes)
            others = {low: code.load(code.at(own, at, column, low), lanes) for low in range(0, size * dots, lanes)}
            with code.sums(code.at(out, at, column), size, lanes) as sums, code.loop(_I64(0), count) as entry:
                place = builder.zext(code.item(places, entry), _I64)
                row = code.at(rows, column, builder.mul(place, columns))
                scale = code.spread(code.item(scales, place), lanes)
                values = {low: code.load(code.at(row, low), lanes) for low in sums}
                for low, total in sums.items():
                    code.add_product(total, scale, values[low])
                if dots:  # in two chains, as each step waits for the one before
                    chains = [
                        cgutils.alloca_once_value(builder, each)
                        for each in (code.load(part(entry), lanes), scale.type([-0.0] * lanes))
                    ]
                    for chain, low in zip(cycle(chains), sums):
                        code.add_product(chain, others[low], values[low])
                    code.store(builder.fadd(*map(builder.load, chains)), part(entry))

        if not dots:
            code.runs(columns, 8 * code.lanes, 1, run)
            return
        with code.loop(_I64(0), count) as entry:
            code.store(ir.VectorType(ir.FloatType(), code.lanes)(None), part(entry))
        code.runs(columns, code.lanes**2 // 2, 1, run)
        with code.loop(_I64(0), count, 8) as entry:  # eight at a time, each to a lane
            pieces = (
                [code.at(part(entry), code.lanes * each + low) for low in range(0, code.lanes, 8)] for each in range(8)
            )
            vectors = [reduce(builder.fadd, (code.load(piece, 8) for piece in each)) for each in pieces]
            for step in (4, 2, 1):
                vectors = [
                    builder.fadd(*_swap(builder, vectors[each], vectors[each + step], step)) for each in range(step)
                ]
            code.store(vectors[0], code.at(parts, entry))

    return cross


_add_scaled, _add_scaled_and_dot = map(_crossing, (False, True))


@inline
def _aligned_zeros(count: int) -> np.ndarray:
    """They start on a cache line, so that no vector straddles two."""
    values = np.zeros(count + LINE, np.float32)
    return values[-np.int64(values.ctypes.data) // 4 % LINE :][:count]


@kernel(given(float32, 2))
def density(block: np.ndarray) -> float:
    """Return the share of non-zeros in a few of its rows."""
    found = seen = 0
    for row in range(0, len(block), len(block) // SAMPLED_ROWS + 1):
        seen += block.shape[1]
        for column in range(block.shape[1]):
            found += block[row, column] != 0
    return found / max(1, seen)


@kernel(given(float32), int64, given(float32), int64, float32[::1], given(float32), float32[::1], boolean)
def _cross(
    sparse: np.ndarray,
    width: int,
    dense: np.ndarray,
    columns: int,
    total: np.ndarray,
    weight: np.ndarray,
    passed: np.ndarray,
    add: bool,
) -> None:
    """total += sparseᵀ · dense. Unless `passed` is empty, it gets dense · weightᵀ wherever `sparse` is not zero.

    A line of each of a tile's rows is transposed at a time, so that a column's values lie side by side.
    """
    strip, places = np.empty(LINE * TILE, np.float32), np.empty(TILE + 8, np.int32)
    parts, count = _aligned_zeros(LINE * TILE), len(sparse) // width
    for low in range(0, count, TILE):
        rows, tile = min(TILE, count - low), dense[low * columns :]
        for left in range(0, width, LINE):
            first, lines = low * width + left, min(LINE, width - left)
            _transpose(sparse, first, width, rows, lines, strip, 0, TILE, False)
            for line in range(lines):
                scales, at = strip[line * TILE :], (left + line) * columns
                found = _list_nonzeros(scales, 0, rows, places)
                if not len(passed):
                    _add_scaled(total, weight, at, tile, columns, scales, places, found, parts)
                    continue
                _add_scaled_and_dot(total, weight, at, tile, columns, scales, places, found, parts)
                for entry in range(found):
                    scales[np.uintp(places[entry])] = parts[entry]
            if len(passed):
                _transpose(strip, 0, TILE, lines, rows, passed, first, width, add)


@kernel(given(float32, 2), given(float32, 2), float32[:, ::1])
def weight_gradient(sparse: np.ndarray, dense: np.ndarray, total: np.ndarray) -> None:
    """total += sparseᵀ · dense."""
    sums = total.reshape(total.size)
    _cross(
        sparse.reshape(sparse.size), len(total), dense.reshape(dense.size), dense.shape[1], sums, sums, sums[:0], False
    )


@kernel(given(float32, 2), given(float32, 2), given(float32, 2), float32[:, ::1], float32[:, ::1], boolean)
def linear_back(
    gradient: np.ndarray, sparse: np.ndarray, weight: np.ndarray, change: np.ndarray, out: np.ndarray, add: bool
) -> None:
    """change += gradientᵀ · sparse, and out = gradient · weight wherever `sparse` is not zero."""
    columns, width = weight.shape
    own, total = _aligned_zeros(weight.size), _aligned_zeros(weight.size)
    _transpose(weight.reshape(weight.size), 0, width, columns, width, own, 0, columns, False)
    rows = sparse.reshape(sparse.size), width, gradient.reshape(gradient.size), columns
    _cross(*rows, total, own, out.reshape(out.size), add)
    _transpose(total, 0, columns, width, columns, change.reshape(change.size), 0, width, True)


@kernel(given(float32, 2), given(float32, 2), float32[:, :], boolean)
def multiply(sparse: np.ndarray, weight: np.ndarray, out: np.ndarray, add: bool) -> None:
    """out = sparse · weight, where out may be some columns of a wider block."""
    (width, columns), places = weight.shape, np.empty(len(weight) + 8, np.int32)
    for row in range(len(sparse)):
        at, found = row * out.strides[0] // 4, _list_nonzeros(sparse, row * width, width, places)
        clear(out, at, 0 if add else columns)
        _add_scaled(out, weight, at, weight, columns, sparse[row], places, found, weight)

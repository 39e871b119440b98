"""Dense products on one thread. torch's BLAS leaves AVX-512 unused on AMD's processors, which halves its speed there.

A piece of the right factor is copied into panels, which stay in the second-level cache. Each strip of the left factor's
rows then passes every panel, with its sums in registers.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import boolean, float32, types
from numba.core import cgutils
from numba.extending import intrinsic

from outcrop.stages.graph.jit.decorators import kernel
from outcrop.stages.graph.jit.intrinsics import emit_prefetch
from outcrop.stages.kernels.cpu.simd import Code, defined

DEPTH, BREADTH = 256, 256  # the rows and columns of a piece, which lies on the stack
STRIP = 6

_I32, _I64, _FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()
_STRIDED = types.Array(float32, 2, "A", readonly=True)


@intrinsic
def _multiply_piece(_: Any, left: Any, right: Any, out: Any, strides: Any, shape: Any, add: Any) -> Any:
    """`strides` has two for `left`, two for `right` and one for `out`, and `shape` is (rows, depth, columns)."""

    def emit(code: Code, left: Any, right: Any, out: Any, strides: Any, shape: Any, add: Any) -> None:
        builder, lanes = code.builder, code.lanes
        left_row, left_step, right_row, right_step, out_row = cgutils.unpack_tuple(builder, strides)
        rows, depth, columns = cgutils.unpack_tuple(builder, shape)
        vector, counting = ir.VectorType(_FLOAT, lanes), ir.VectorType(_I32, lanes)(list(range(lanes)))
        across = lanes * lanes // 4  # the columns of a panel: as many vectors as the registers allow
        (panels := cgutils.alloca_once(builder, _FLOAT, DEPTH * BREADTH)).align = 64

        def least(first: Any, second: Any) -> Any:
            return builder.select(builder.icmp_signed("<", first, second), first, second)

        def within(column: Any) -> Any:
            return builder.icmp_signed(
                "<", counting, code.spread(builder.trunc(builder.sub(columns, column), _I32), lanes)
            )

        def load(pointer: Any, mask: Any) -> Any:
            return code.call(f"llvm.masked.load.v{lanes}f32.p0", vector, pointer, _I32(4), mask, vector(None))

        def panel(first: Any, step: Any) -> Any:
            return code.at(panels, builder.mul(first, depth), builder.mul(step, _I64(across)))

        with code.loop(_I64(0), columns, lanes) as column, code.loop(_I64(0), depth) as step:
            source = code.at(right, builder.mul(step, right_row), builder.mul(column, right_step))
            target = code.at(panel(builder.and_(column, _I64(-across)), step), builder.and_(column, _I64(across - 1)))
            with builder.if_else(builder.icmp_signed("==", right_step, _I64(1))) as (adjacent, apart):
                with adjacent:
                    code.store(load(source, within(column)), target)
                with apart:
                    code.store(vector(None), target)
                    with code.loop(_I64(0), least(_I64(lanes), builder.sub(columns, column))) as lane:
                        builder.store(code.item(source, builder.mul(lane, right_step)), code.at(target, lane))

        def tile(first: Any, offsets: range) -> None:
            sums = {
                (row, at): cgutils.alloca_once_value(builder, vector(None)) for row in range(STRIP) for at in offsets
            }
            targets = {(row, at): code.at(out, builder.mul(strip[row], out_row), first, at) for row, at in sums}
            for target in targets.values():
                emit_prefetch(builder, target)
            with code.loop(_I64(0), depth) as step:
                others = {at: code.load(code.at(panel(first, step), at), lanes) for at in offsets}
                for row, start in enumerate(starts):
                    own = code.spread(code.item(start, builder.mul(step, left_step)), lanes)
                    for at, other in others.items():
                        code.add_product(sums[row, at], own, other)
            last = within(builder.add(first, _I64(offsets[-1])))
            with builder.if_then(add):
                for (row, at), total in sums.items():
                    before = load(targets[row, at], last) if at == offsets[-1] else code.load(targets[row, at], lanes)
                    builder.store(builder.fadd(builder.load(total), before), total)
            for (row, at), total in sums.items():
                if at == offsets[-1]:
                    stored = builder.load(total), targets[row, at], _I32(4), last
                    code.call(f"llvm.masked.store.v{lanes}f32.p0", ir.VoidType(), *stored)
                else:
                    code.store(builder.load(total), targets[row, at])

        with code.loop(_I64(0), rows, STRIP) as low:  # a short strip repeats its last row
            strip = [least(builder.add(low, _I64(row)), builder.sub(rows, _I64(1))) for row in range(STRIP)]
            starts = [code.at(left, builder.mul(row, left_row)) for row in strip]
            with code.loop(_I64(0), columns, across) as first:
                last_lane = builder.sub(least(_I64(across), builder.sub(columns, first)), _I64(1))
                for size in range(0, across, lanes):
                    with builder.if_then(builder.icmp_signed("==", builder.and_(last_lane, _I64(-lanes)), _I64(size))):
                        tile(first, range(0, size + 1, lanes))

    return defined(types.void, (left, right, out, strides, shape, add), emit)


@kernel(_STRIDED, _STRIDED, float32[:, :], boolean, slices=True)
def multiply_dense(left: np.ndarray, right: np.ndarray, out: np.ndarray, add: bool) -> None:
    """out = left · right, or with `add`, += that. The values of a row of `out` are adjacent, and `right` has rows."""
    strides = (
        left.strides[0] // 4,
        left.strides[1] // 4,
        right.strides[0] // 4,
        right.strides[1] // 4,
        out.strides[0] // 4,
    )
    for low in range(0, len(right), DEPTH):
        for first in range(0, out.shape[1], BREADTH):
            shape = len(out), min(DEPTH, len(right) - low), min(BREADTH, out.shape[1] - first)
            _multiply_piece(left[:, low:], right[low:, first:], out[:, first:], strides, shape, add or low > 0)

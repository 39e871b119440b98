"""The inner loops of ranking on a CPU, as LLVM vectors.

A panel holds a tile of candidates in groups of GROUP, each column by column: panel[group, column, candidate].
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from outcrop.stages.kernels.cpu.simd import Code, defined
from outcrop.stages.nn.retrieval.memory import STRIP

GROUP, RECTIFIED_STRIP = 16, 4  # a rectified term needs more registers, which leaves fewer for sums
WORD = 64  # values that are compared at once

_I32, _I64, _FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()


def _add_term(code: Code, total: Any, own: Any, weight: Any, other: Any) -> Any:
    """Return the sums with one more column."""
    builder, kind = code.builder, total.type
    if weight is not None:
        both = builder.fadd(own, other)
        own, other = weight, builder.select(builder.fcmp_ordered(">", both, kind(None)), both, kind(None))
    return code.call(f"llvm.fmuladd.v{kind.count}f32", kind, own, other, total)


def _scoring(rectified: bool, strip: int) -> Any:
    @intrinsic
    def score(
        _: Any,
        out: Any,
        stride: Any,
        vectors: Any,
        weights: Any,
        low: Any,
        high: Any,
        width: Any,
        panel: Any,
        count: Any,
    ) -> Any:
        """out[i × stride + j] = the score of query low + i for candidate j < count, which is a multiple of WORD.

        It fills a whole strip of rows, repeating query high - 1 if they run out.
        """
        return defined(types.void, (out, stride, vectors, weights, low, high, width, panel, count), emit)

    def emit(code: Code, out: Any, stride: Any, vectors: Any, weights: Any, low: Any, high: Any, *tile: Any) -> None:
        builder, lanes, (width, panel, count) = code.builder, code.lanes, tile
        across, zeros = WORD if lanes == GROUP else GROUP, ir.VectorType(_FLOAT, lanes)(None)
        last, queries = builder.sub(high, _I64(1)), [builder.add(low, _I64(row)) for row in range(strip)]
        starts = [builder.mul(builder.select(builder.icmp_signed("<", q, last), q, last), width) for q in queries]
        with code.loop(_I64(0), count, across) as first:
            offsets = range(0, across, lanes)
            sums = {(row, at): cgutils.alloca_once_value(builder, zeros) for row in range(strip) for at in offsets}
            groups = {at: builder.mul(builder.add(first, _I64(at - at % GROUP)), width) for at in offsets}
            with code.loop(_I64(0), width) as column:
                line = builder.mul(column, _I64(GROUP))
                others = {at: code.load(code.at(panel, groups[at], line, at % GROUP), lanes) for at in offsets}
                for row, start in enumerate(starts):
                    own = code.spread(code.item(vectors, start, column), lanes)
                    weight = code.spread(code.item(weights, start, column), lanes) if rectified else None
                    for at, other in others.items():
                        builder.store(_add_term(code, builder.load(sums[row, at]), own, weight, other), sums[row, at])
            for (row, at), total in sums.items():
                code.store(builder.load(total), code.at(out, builder.mul(stride, _I64(row)), first, at))

    return score


score_strip, score_rectified_strip = _scoring(False, STRIP), _scoring(True, RECTIFIED_STRIP)


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, total: Any) -> Any:
    """Return left × right + total, rounded as in a strip."""

    def emit(code: Code, *values: Any) -> Any:
        return code.call("llvm.fmuladd.f32", _FLOAT, *values)

    return defined(types.float32, (types.float32,) * 3, emit)


def _comparing(sign: str) -> Any:
    @intrinsic
    def compare(_: Any, values: Any, at: Any, bound: Any) -> Any:
        """Return a bit for each of values[at : at + WORD], which are float32 or int32. That of a NaN is never set."""
        return defined(types.uint64, (values, at, bound), emit)

    def emit(code: Code, values: Any, at: Any, bound: Any) -> Any:
        builder, kind = code.builder, ir.VectorType(values.type.pointee, WORD)
        found, floats = (
            builder.load(builder.bitcast(code.at(values, at), kind.as_pointer()), align=4),
            kind.element == _FLOAT,
        )
        first = builder.insert_element(kind(None), bound if floats else builder.trunc(bound, _I32), _I32(0))
        bounds = builder.shuffle_vector(first, first, ir.VectorType(_I32, WORD)(None))
        return builder.bitcast((builder.fcmp_ordered if floats else builder.icmp_signed)(sign, found, bounds), _I64)

    return compare


at_least, above, below = map(_comparing, (">=", ">", "<"))

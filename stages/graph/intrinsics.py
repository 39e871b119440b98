"""The few instructions that numba cannot spell, written as LLVM vectors, which it lowers for the CPU at hand."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from outcrop.stages.graph.compiled import inline

AHEAD = 16  # edges between asking for a row and using it
LINE = 16  # floats in a cache line

_I32, _I64, _FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()
_EIGHT, _LANES = ir.VectorType(_FLOAT, 8), ir.VectorType(_I32, 8)


def _prefetch(builder: Any, pointer: Any, locality: int = 3) -> None:
    pointer = builder.bitcast(pointer, cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [pointer, _I32(0), _I32(locality), _I32(1)])  # data to read; 3 is into every level


def _data(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    return context.make_array(kind)(context, builder, array).data


def _multiply_add(builder: Any, weight: Any, values: Any, total: Any) -> Any:
    first = builder.insert_element(values.type(None), weight, _I32(0))
    weights = builder.shuffle_vector(first, first, ir.VectorType(_I32, values.type.count)(None))
    return builder.fadd(total, builder.fmul(weights, values, flags=["contract"]), flags=["contract"])


@intrinsic
def popcount(_: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])


@inline
def column_at(narrow: np.ndarray, wide: np.ndarray, first_column: int, edge: int) -> int:
    """Return the source of an edge of a strip, whose columns have one of two widths."""
    return first_column + (np.int64(wide[np.uintp(edge)]) if len(wide) else np.int64(narrow[np.uintp(edge)]))  # type: ignore[return-value]


def _prefetching(locality: int) -> Any:
    @intrinsic
    def ask(_: Any, array: Any, index: Any) -> Any:
        """Ask for the cache line of array[index]. An index out of bounds does no harm."""

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            _prefetch(builder, builder.gep(_data(context, builder, array, arguments[0]), [arguments[1]]), locality)
            return context.get_dummy_value()

        return types.void(array, types.int64), generate

    return ask


# The second stops short of the first level, which has room for fewer lines under way.
prefetch, prefetch_many = _prefetching(3), _prefetching(2)


@intrinsic
def word_at(_: Any, data: Any, index: Any) -> Any:
    """Load the eight bytes from data[index] on, at any alignment."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.gep(_data(context, builder, data, arguments[0]), [arguments[1]])
        return builder.load(builder.bitcast(pointer, _I64.as_pointer()), align=1)

    return types.int64(data, types.int64), generate


def _summing(lanes: int) -> Any:
    """Build `sum_rows(out, at, memory, shift, places, weights, low, high)`, with the sum held in registers:

    out[at : at + lanes] += Σ weights[e] × memory[(places[e] >> 16) + shift :][:lanes], for e in [low, high)

    It prefetches for `places[e + AHEAD]`, so `places` must be that much longer than its entries.
    """
    vector = ir.VectorType(_FLOAT, lanes)

    @intrinsic
    def sum_rows(
        _: Any, out: Any, at: Any, memory: Any, shift: Any, places: Any, weights: Any, low: Any, high: Any
    ) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            target, source, where, scale = (
                _data(context, builder, signature.args[index], arguments[index]) for index in (0, 2, 4, 5)
            )
            target = builder.bitcast(builder.gep(target, [arguments[1]]), vector.as_pointer())
            source = builder.gep(source, [arguments[3]])

            def row(edge: Any) -> Any:
                return builder.gep(source, [builder.ashr(builder.load(builder.gep(where, [edge])), _I64(16))])

            total = cgutils.alloca_once_value(builder, builder.load(target, align=4))
            with cgutils.for_range_slice(builder, arguments[6], arguments[7], _I64(1)) as (edge, _):
                ahead = row(builder.add(edge, _I64(AHEAD)))
                for offset in sorted({*range(0, lanes, LINE), lanes - 1}):
                    _prefetch(builder, builder.gep(ahead, [_I64(offset)]))
                weight = builder.load(builder.gep(scale, [edge]))
                values = builder.load(builder.bitcast(row(edge), vector.as_pointer()), align=4)
                builder.store(_multiply_add(builder, weight, values, builder.load(total)), total)
            builder.store(builder.load(total), target, align=4)
            return context.get_dummy_value()

        whole = types.int64
        return types.void(out, whole, memory, whole, places, weights, whole, whole), generate

    return sum_rows


sum_64, sum_32, sum_16, sum_8, sum_4, sum_2, sum_1 = (_summing(lanes) for lanes in (64, 32, 16, 8, 4, 2, 1))


def _lookup(builder: Any, name: str, row_of: Callable[[list[int]], list[int]], mask: Any) -> Any:
    """Load row `mask` of a constant table, which has eight numbers for each set of eight lanes."""
    table = builder.module.globals.get(name)
    if table is None:
        rows = [_LANES(row_of([lane for lane in range(8) if bits >> lane & 1])) for bits in range(256)]
        table = cgutils.global_constant(builder.module, name, ir.ArrayType(_LANES, 256)(rows))
    return builder.load(builder.gep(table, [_I32(0), mask]))


def _permute(context: Any, builder: Any, values: Any, lanes: Any) -> Any:
    """Return values[lanes]. LLVM has no portable variable shuffle, so without AVX2 this goes lane by lane."""
    if "+avx2" in context.codegen().magic_tuple()[2].split(","):
        kind = ir.FunctionType(_EIGHT, [_EIGHT, _LANES])
        return builder.call(
            cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx2.permps"), [values, lanes]
        )
    permuted = _EIGHT(None)
    for lane in map(_I32, range(8)):
        value = builder.extract_element(values, builder.extract_element(lanes, lane))
        permuted = builder.insert_element(permuted, value, lane)
    return permuted


def _eight_at(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(_data(context, builder, kind, array), [index]), _EIGHT.as_pointer())


@intrinsic
def compress_8(_: Any, out: Any, at: Any, values: Any, index: Any) -> Any:
    """Write the non-zeros of values[index : index + 8] to out[at : at + 8], junk after them; return their mask."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        eight = builder.load(_eight_at(context, builder, values, *arguments[2:]), align=4)
        mask = builder.zext(builder.bitcast(builder.fcmp_unordered("!=", eight, _EIGHT(None)), ir.IntType(8)), _I64)
        lanes = _lookup(builder, "outcrop_compress", lambda present: (present + [0] * 8)[:8], mask)
        builder.store(
            _permute(context, builder, eight, lanes), _eight_at(context, builder, out, *arguments[:2]), align=4
        )
        return mask

    return types.int64(out, types.int64, values, types.int64), generate


@intrinsic
def add_expanded_8(_: Any, out: Any, at: Any, values: Any, index: Any, mask: Any, weight: Any) -> Any:
    """To the lanes of out[at : at + 8] that `mask` sets, add weight × the values from `index` on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def sources(present: list[int]) -> list[int]:
            return [present.index(lane) if lane in present else 0 for lane in range(8)]

        eight = builder.load(_eight_at(context, builder, values, *arguments[2:4]), align=4)
        spread = _permute(context, builder, eight, _lookup(builder, "outcrop_expand", sources, arguments[4]))
        keep = _lookup(builder, "outcrop_keep", lambda present: [-(lane in present) for lane in range(8)], arguments[4])
        spread = builder.bitcast(builder.and_(builder.bitcast(spread, _LANES), keep), _EIGHT)
        target = _eight_at(context, builder, out, *arguments[:2])
        builder.store(_multiply_add(builder, arguments[5], spread, builder.load(target, align=4)), target, align=4)
        return context.get_dummy_value()

    return types.void(out, types.int64, values, types.int64, types.int64, types.float32), generate

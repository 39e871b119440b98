"""The few instructions that numba cannot spell, in LLVM's portable forms, which it lowers for the CPU at hand."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

AHEAD = 8  # edges between asking for a row and using it
LINE = 16  # floats in a cache line

_I32, _I64, _FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()


def _prefetch(builder: Any, pointer: Any) -> None:
    pointer = builder.bitcast(pointer, cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [pointer, _I32(0), _I32(3), _I32(1)])  # to read, into every level, data


def _data(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    return context.make_array(kind)(context, builder, array).data


@intrinsic
def popcount(_: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Ask for the cache line of array[index]. An index out of bounds does no harm."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _prefetch(builder, builder.gep(_data(context, builder, array, arguments[0]), [arguments[1]]))
        return context.get_dummy_value()

    return types.void(array, types.int64), generate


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
                weight = builder.insert_element(vector(None), builder.load(builder.gep(scale, [edge])), _I32(0))
                weight = builder.shuffle_vector(weight, weight, ir.VectorType(_I32, lanes)(None))
                values = builder.load(builder.bitcast(row(edge), vector.as_pointer()), align=4)
                product = builder.fmul(weight, values, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
            builder.store(builder.load(total), target, align=4)
            return context.get_dummy_value()

        whole = types.int64
        return types.void(out, whole, memory, whole, places, weights, whole, whole), generate

    return sum_rows


sum_64, sum_32, sum_16, sum_8, sum_4, sum_2, sum_1 = (_summing(lanes) for lanes in (64, 32, 16, 8, 4, 2, 1))

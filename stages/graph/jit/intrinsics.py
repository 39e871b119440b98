"""The few instructions that numba cannot spell."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from outcrop.stages.graph.jit.decorators import inline

AHEAD = 16  # edges between asking for a row and using it
FAR_AHEAD = 160  # likewise for a single value, which takes far less time to use
LINE = 16  # floats in a cache line

_I32, _I64 = ir.IntType(32), ir.IntType(64)


def emit_prefetch(builder: Any, pointer: Any, locality: int = 3) -> None:
    pointer = builder.bitcast(pointer, cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [pointer, _I32(0), _I32(locality), _I32(1)])  # data to read; 3 is into every level


def _data(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    return context.make_array(kind)(context, builder, array).data


@intrinsic
def popcount(_: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])


@intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    """Return its place, or 64 if there is none."""
    return types.int64(types.uint64), lambda _, builder, __, arguments: builder.cttz(arguments[0], ir.IntType(1)(0))


@intrinsic(prefer_literal=True)
def on_stack(_: Any, count: Any) -> Any:
    """Return room for a constant number of int64, which lasts until the kernel returns."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.alloca_once(builder, _I64, count.literal_value)

    return types.CPointer(types.int64)(count), generate


@inline
def column_at(narrow: np.ndarray, wide: np.ndarray, first_column: int, edge: int) -> int:
    """Return the source of an edge of a strip, whose columns have one of two widths."""
    return first_column + (np.int64(wide[np.uintp(edge)]) if len(wide) else np.int64(narrow[np.uintp(edge)]))  # type: ignore[return-value]


def _prefetching(locality: int) -> Any:
    @intrinsic
    def ask(_: Any, array: Any, index: Any) -> Any:
        """Ask for the cache line of array[index]. An index out of bounds does no harm."""

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            emit_prefetch(builder, builder.gep(_data(context, builder, array, arguments[0]), [arguments[1]]), locality)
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

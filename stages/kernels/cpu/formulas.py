"""Evaluate a formula for many rows, a tile of them at a time, so that no intermediate result leaves the cache.

A formula is a list of instructions. Each goes through whole registers, which hold one tile's rows of one value. A value
that is narrower than the rows has each of its entries repeated, as broadcasting would.
"""

from typing import Any

import numpy as np
from numba import float32, int64, types
from numba.extending import intrinsic

from outcrop.stages.graph.jit.decorators import given, helper, inline, kernel
from outcrop.stages.graph.jit.intrinsics import LINE
from outcrop.stages.kernels.cpu.simd import adding_dense

# An instruction is (operation, register of the result, registers a, b and c, number, second number).
CONSTANT = 0  # constants[number]; these come first, and their registers are never used again
READ = 1  # the rows of operands[number]
WRITE, ADD_TO = 2, 3  # set those rows to a, or add a to them; for a narrow operand, the sums of a's runs
PRODUCT = 4  # the rows of operands[second] times the matrix operands[number], whose rows lie together
ADD_PRODUCT = 5  # add to such a matrix those rows, transposed, times a
RUN_SUMS = 6  # each run of `number` columns of a becomes its sum, repeated
ADD, SUBTRACT, MULTIPLY, DIVIDE = 7, 8, 9, 10
PICK = 11  # c where a ≤ 0, and b elsewhere
EXP, SIGMOID, TANH = 12, 13, 14

TILE = 512  # values in a register, unless one row has more
MOST_FACTORS = 32  # rows of a matrix; with more it leaves the first cache, and BLAS is quicker
F = np.float32


def _pointer_to(kind: Any) -> Any:
    @intrinsic
    def at(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return types.CPointer(kind)(int64), generate

    return at


_floats_at, _numbers_at = _pointer_to(float32), _pointer_to(int64)
_add_scaled = adding_dense(False, most_ahead=0)


@inline
def _exponential(x: Any) -> tuple[Any, Any]:
    """Return n and q with exp(x) = 2ⁿ (1 + q). Unlike a call to libm, this is vectorised."""
    shifted = x * F(1.4426950408889634) + F(3 << 22)  # whose last bits are then the nearest whole number
    n = shifted - F(3 << 22)
    r = x - n * F(355 / 512) - n * F(0.6931471805599453 - 355 / 512)  # the first product is exact
    square = r * r
    rest = F(1 / 24) + r * F(1 / 120) + square * (F(1 / 720) + r * F(1 / 5040))
    return F(shifted).view(np.int32) - 0x4B400000, r + square * (F(1 / 2) + r * F(1 / 6) + square * rest)


@inline
def _power_of_two(n: Any) -> Any:
    return np.int32((n + 127) << 23).view(np.float32)


@inline
def _clamped(x: Any, low: Any, high: Any) -> Any:
    """NaN goes through."""
    x = low if x < low else x
    return high if x > high else x


@helper
def _apply(operation: int, out: Any, a: Any, b: Any, c: Any, size: int) -> None:
    if operation == ADD:
        for at in range(size):
            out[at] = a[at] + b[at]
    elif operation == SUBTRACT:
        for at in range(size):
            out[at] = a[at] - b[at]
    elif operation == MULTIPLY:
        for at in range(size):
            out[at] = a[at] * b[at]
    elif operation == DIVIDE:
        for at in range(size):
            out[at] = a[at] / b[at]
    elif operation == PICK:
        for at in range(size):
            above, below = b[at], c[at]
            out[at] = below if a[at] <= 0 else above
    elif operation == TANH:
        for at in range(size):
            n, q = _exponential(_clamped(a[at] + a[at], F(-20), F(20)))
            less_one = _power_of_two(n) * q + (_power_of_two(n) - F(1))
            out[at] = less_one / (less_one + F(2))
    else:
        sign = F(1 if operation == EXP else -1)
        for at in range(size):
            n, q = _exponential(_clamped(sign * a[at], F(-105), F(90)))
            out[at] = (F(1) + q) * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1))  # 2ⁿ itself may be no float
        for at in range(size * (operation == SIGMOID)):
            out[at] = F(1) / (F(1) + out[at])


@kernel(int64, int64, reorder=True, slices=True)
def _sum(address: int, count: int) -> Any:
    values, total = _floats_at(address), F(0)
    for at in range(count):
        total += values[at]
    return total


@helper
def _move(operation: int, register: int, operand: np.ndarray, first: int, rows: int, width: int) -> None:
    columns, run = operand[2], width // operand[2]
    for row in range(rows):
        place = _numbers_at(operand[3])[first + row] if operand[3] else first + row
        outside, address = _floats_at(operand[0] + 4 * place * operand[1]), register + 4 * row * width
        inside = _floats_at(address)
        if run > 1:
            for column in range(columns):
                if operation == READ:
                    value = outside[column]
                    for at in range(run):
                        inside[column * run + at] = value
                else:
                    before = outside[column] if operation == ADD_TO else F(0)
                    outside[column] = before + _sum(address + 4 * column * run, run)
        elif operation == READ:
            for at in range(width):
                inside[at] = outside[at]
        elif operation == WRITE:
            for at in range(width):
                outside[at] = inside[at]
        else:
            for at in range(width):
                outside[at] += inside[at]


@helper
def _multiply(
    operation: int, register: Any, matrix: Any, left: np.ndarray, first: int, rows: int, starts: np.ndarray, column: Any
) -> None:
    """`starts[n]` is where row n begins, in the register and the matrix alike, as the places of `adding_dense` are."""
    width, address = starts[1] >> 16, left[0] + 4 * first * left[1]
    if operation == PRODUCT:
        for at in range(rows * width):
            register[at] = 0
        for row in range(rows):
            scales = _floats_at(address + 4 * row * left[1])
            _add_scaled(register, row * width, matrix, 0, width, starts, scales, 0, left[2])
    else:
        for factor in range(left[2]):
            for row in range(rows):
                column[row] = _floats_at(address)[row * left[1] + factor]
            _add_scaled(matrix, factor * width, register, 0, width, starts, column, 0, rows)


@kernel(given(int64, 2), given(float32), given(int64, 2), int64, int64, fast=True)
def evaluate(code: np.ndarray, constants: np.ndarray, operands: np.ndarray, count: int, width: int) -> None:
    """Run the instructions for `count` rows, in order. No result may have the register of one of its arguments.

    An operand is (address, values from one row to the next, columns, address of each row's place or 0 for its own).
    """
    tile, most = max(1, TILE // width), 0
    for step in range(len(code)):
        most = max(most, code[step, 1])
    registers = np.empty((most + 1, (tile * width // LINE + 2) * LINE), np.float32)  # apart in the cache's sets too
    base, stride = np.int64(registers.ctypes.data), registers.strides[0]
    starts, column = np.empty(max(tile, MOST_FACTORS), np.int64), np.empty(tile, np.float32)
    for row in range(len(starts)):
        starts[row] = row * width << 16
    for first in range(0, count, tile):
        rows = min(tile, count - first)
        for step in range(len(code)):
            operation, out, a, number = code[step, 0], code[step, 1], base + stride * code[step, 2], code[step, 5]
            if operation == CONSTANT:
                for at in range(0 if first else rows * width):
                    registers[out, at] = constants[number]
            elif operation <= ADD_TO:
                _move(operation, base + stride * out if operation == READ else a, operands[number], first, rows, width)
            elif operation <= ADD_PRODUCT:
                register, matrix = base + stride * out if operation == PRODUCT else a, _floats_at(operands[number, 0])
                _multiply(operation, _floats_at(register), matrix, operands[code[step, 6]], first, rows, starts, column)
            elif operation == RUN_SUMS:
                for start in range(0, rows * width, number):
                    total, run = _sum(a + 4 * start, number), _floats_at(base + stride * out + 4 * start)
                    for at in range(number):
                        run[at] = total
            else:
                b, c = _floats_at(base + stride * code[step, 3]), _floats_at(base + stride * code[step, 4])
                _apply(operation, _floats_at(base + stride * out), _floats_at(a), b, c, rows * width)

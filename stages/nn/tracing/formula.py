"""A formula is arithmetic on the entries of some operands' rows, which a CPU's kernel runs without torch.

Its derivative is another formula, which computes again only what that needs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outcrop.stages.kernels.cpu import formulas as kernel
from outcrop.stages.nn.lowering.step import in_order


@dataclass(frozen=True, eq=False)
class Term:
    """One of the kernel's instructions, with those that give its arguments."""

    operation: int
    arguments: tuple[Term, ...] = ()
    number: float = 0  # a constant, the place of an operand, or the length of a run
    second: int = 0  # the place of a product's other operand

    def __add__(self, other: Term | float) -> Term:
        return term(kernel.ADD, self, other)

    def __sub__(self, other: Term | float) -> Term:
        return term(kernel.SUBTRACT, self, other)

    def __mul__(self, other: Term | float) -> Term:
        return self if other == 1 else term(kernel.MULTIPLY, self, other)

    def __truediv__(self, other: Term | float) -> Term:
        return term(kernel.DIVIDE, self, other)

    def pick(self, above: Term | float, otherwise: Term | float) -> Term:
        """Return the first where this is above 0."""
        return term(kernel.PICK, self, above, otherwise)

    def passed_back(self, gradient: Term) -> Sequence[Term | None]:
        """Return each argument's share of its gradient."""
        a, b = self.arguments[0], self.arguments[-1]
        match self.operation:
            case kernel.ADD:
                return gradient, gradient
            case kernel.SUBTRACT:
                return gradient, gradient * -1
            case kernel.MULTIPLY:
                return gradient * b, gradient * a
            case kernel.DIVIDE:
                return (share := gradient / b), share * self * -1
            case kernel.PICK:
                return None, a.pick(gradient, 0), a.pick(0, gradient)
            case kernel.EXP:
                return [gradient * self]
            case kernel.SIGMOID:
                return [gradient * (constant(1) - self) * self]
            case kernel.TANH:
                return [gradient * (constant(1) - self * self)]
        assert self.operation == kernel.RUN_SUMS
        return [Term(kernel.RUN_SUMS, (gradient,), self.number)]


def constant(number: float) -> Term:
    return Term(kernel.CONSTANT, (), float(number))


def read(operand: int) -> Term:
    return Term(kernel.READ, (), operand)


def term(operation: int, *arguments: Term | float) -> Term:
    return Term(operation, tuple(each if isinstance(each, Term) else constant(each) for each in arguments))


def _in_order(terms: Sequence[Term]) -> list[Term]:
    return in_order(terms, lambda each: each.arguments)


def gradients(result: Term, gradient: Term) -> dict[Term, Term]:
    """Return that of each term that reads an operand."""
    found = {result: gradient}
    for each in reversed(_in_order([result])):
        if each.arguments and each in found:
            for argument, share in zip(each.arguments, each.passed_back(found[each]), strict=True):
                if share:
                    found[argument] = found[argument] + share if argument in found else share
    return {each: share for each, share in found.items() if each.operation in (kernel.READ, kernel.PRODUCT)}


class Operand(NamedTuple):
    """A formula's row i is `rows[places[i]]`; or with no places, `rows[i]`."""

    rows: Tensor  # (rows, columns) float32, with each row's entries together
    places: Tensor | None = None  # int64, contiguous


class Formula:
    """Its `ends` are the terms that change operands."""

    def __init__(self, ends: Sequence[Term]) -> None:
        terms = _in_order(ends)
        last = {argument: each for each in terms for argument in each.arguments}
        constants = [each for each in terms if each.operation == kernel.CONSTANT]
        registers, free, count = {each: at for at, each in enumerate(constants)}, list[int](), len(constants)
        code = [(kernel.CONSTANT, at, 0, 0, 0, at, 0) for at in range(count)]
        for each in (each for each in terms if each.operation != kernel.CONSTANT):
            if each not in ends:
                registers[each], count = (free.pop(), count) if free else (count, count + 1)
            a, b, c, *_ = *map(registers.__getitem__, each.arguments), 0, 0, 0
            code.append((each.operation, registers.get(each, 0), a, b, c, int(each.number), each.second))
            spent = (argument for argument in dict.fromkeys(each.arguments) if last[argument] is each)
            free += [registers[argument] for argument in spent if argument.operation != kernel.CONSTANT]
        self._code = np.array(code, np.int64).reshape(-1, 7)
        with np.errstate(over="ignore"):
            self._constants = np.array([each.number for each in constants], np.float32)

    def run(self, operands: Sequence[Operand], count: int, width: int) -> None:
        assert all(each is None or (each.is_contiguous() and each.dtype == torch.int64) for _, each in operands)
        table = [
            (rows.data_ptr(), rows.stride(0), rows.shape[1], 0 if places is None else places.data_ptr())
            for rows, places in operands
        ]
        kernel.evaluate(self._code, self._constants, np.array(table, np.int64), count, width)

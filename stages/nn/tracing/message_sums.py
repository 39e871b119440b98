"""Sum messages on a CPU without making them. The arithmetic that ends a message becomes a formula.

The formula reads the rows of the nodes at each edge's ends, and adds to their sums or gradients. Torch computes
whatever else it reads, such as the output of a wide linear layer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import starmap

import torch
from torch import Tensor

from outcrop.stages.kernels.cpu.formulas import (
    ADD_PRODUCT,
    ADD_TO,
    EXP,
    MOST_FACTORS,
    PRODUCT,
    RUN_SUMS,
    SIGMOID,
    TANH,
    WRITE,
)
from outcrop.stages.nn.tracing.applied import Applied, Reshaped, is_applied
from outcrop.stages.nn.tracing.edge_values import Gathered, Scattered
from outcrop.stages.nn.tracing.formula import Formula, Operand, Term, constant, gradients, read, term
from outcrop.stages.nn.tracing.sources import Filled
from outcrop.stages.nn.tracing.value import Form, Lookup, Rows, Side, Value

# By the name of torch's operation, with torch's gradient where there is a corner. Tensors come as terms.
ARITHMETIC: dict[str, Callable[..., Term]] = {
    "add": lambda a, b, *, alpha=1: a + b * alpha,
    "sub": lambda a, b, *, alpha=1: a - b * alpha,
    "rsub": lambda a, b, *, alpha=1: a * -alpha + b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "neg": lambda a: a * -1,
    "square": lambda a: a * a,
    "abs": lambda a: a.pick(a, (negated := a * -1).pick(negated, 0)),
    "relu": lambda a: a.pick(a, 0),
    "leaky_relu": lambda a, slope=0.01: a.pick(a, a * slope),
    "exp": lambda a: term(EXP, a),
    "sigmoid": lambda a: term(SIGMOID, a),
    "silu": lambda a: a * term(SIGMOID, a),
    "tanh": lambda a: term(TANH, a),
}


def _has_plain_rows(form: Form) -> bool:
    return form.dtype == torch.float32 and not form.axis and form.shape[0] == 1 and form.width > 0


def _repeats(narrow: Form, wide: Form) -> bool:
    """Tell whether broadcasting the first only repeats each of its entries, next to itself."""
    shape = (1,) * (len(wide.shape) - len(narrow.shape)) + narrow.shape
    kept = max((at + 1 for at, size in enumerate(shape) if size != 1), default=0)
    return shape[:kept] == wide.shape[:kept] and (not narrow.domain or len(narrow.shape) == len(wide.shape))


def _as_term(value: Value, width: int, inputs: Callable[[Value], Term]) -> Term | None:
    """Return a value from the terms of its inputs, if a formula with rows this wide can compute it."""
    forms = [each.form for each in (value, *value.inputs)]
    if not all(_has_plain_rows(each) if each.domain else each.dtype == torch.float32 for each in forms):
        return None
    if not value.form.domain or any(not each.width or width % each.width for each in forms):
        return None
    if isinstance(value, Filled | Reshaped):
        return constant(value.fill) if isinstance(value, Filled) else inputs(value.inputs[0])
    if not isinstance(value, Applied) or not str(value.template.function).startswith("aten."):
        return None
    name, (first, *rest), keywords = value.name, value.arguments, value.template.keywords
    if name in ("sum", "mean") and rest and isinstance(rest[0], list | tuple) and isinstance(first, Value):
        shape, dims = first.form.shape, sorted(at % len(first.form.shape) for at in rest[0])
        if not dims or not dims[0] or dims != list(range(dims[0], len(shape))):
            return None
        sums = Term(RUN_SUMS, (inputs(first),), width // value.form.width)  # in which the entries are repeated too
        return sums * ((first if name == "sum" else value).form.width / width)
    if name == "pow" and rest == [2]:
        name, rest = "square", []
    numbers = [each for each in (first, *rest) if not isinstance(each, Value)]
    if name not in ARITHMETIC or not all(isinstance(each, int | float) for each in (*numbers, *keywords.values())):
        return None
    if not all(_repeats(each.form, value.form) for each in value.inputs):
        return None
    given = [inputs(each) if isinstance(each, Value) else constant(each) for each in (first, *rest)]
    try:
        return ARITHMETIC[name](*given, **keywords)
    except TypeError:  # a form of it that the table does not have
        return None


def _is_narrow_product(value: Value, width: int) -> bool:
    """Tell whether it is a linear layer on a few columns that get no gradient, as an edge's features are."""
    if not (isinstance(value, Applied) and is_applied(value, "linear") and not value.template.keywords):
        return False
    x, matrix, *bias = (each.form for each in value.arguments if each is not None)
    fits = x == Form(value.form.domain, (1, x.width)) and matrix == Form(None, (width, x.width))
    small = 0 < x.width <= MOST_FACTORS and not value.inputs[0].learns
    return fits and small and bias in ([], [Form(None, (width,))]) and not isinstance(value.inputs[0], Gathered)


def _inside(message: Value, members: Sequence[Value]) -> list[Value]:
    """List the values that a message's formula computes, each after its inputs: none that torch has to anyway."""
    readers, width, inside = defaultdict[Value, set[Value]](set), message.form.width, dict[Value, None]()
    for each in members:
        for need in each.needs:
            readers[need].add(each)
    arithmetic: set[Value] = set()  # a product's inputs are operands
    for each in reversed(members):
        wanted = each == message or (isinstance(each, Filled) and readers[each] & arithmetic)
        if wanted or (readers[each] and readers[each] <= arithmetic):
            if _as_term(each, width, lambda _: constant(0)):
                arithmetic.add(each)
            if each in arithmetic or _is_narrow_product(each, width):
                inside[each] = None
    return list(reversed(inside))


class Message:
    """One piece of the messages, as a term that reads `operands`."""

    def __init__(self, value: Value, members: Sequence[Value]) -> None:
        """`members` are the values that may be computed with it, each after its inputs."""
        self.domain, self._width = value.domain, value.form.width
        self.operands: list[Value] = []
        self._matrices: set[int] = set()  # the places of the operands that are a product's
        self._terms: dict[Value, Term] = {}
        for each in _inside(value, members):
            self._terms[each] = _as_term(each, self._width, self._term) or self._product(each)
        result = self._term(value)
        self._forward = Formula([Term(ADD_TO, (result,), len(self.operands))])
        self._gradients = gradients(result, read(len(self.operands)))
        self._backward: dict[tuple[Term, ...], Formula] = {}  # by the reads that want a gradient

    def _term(self, value: Value) -> Term:
        if value not in self._terms:
            self._terms[value] = read(len(self.operands))
            self.operands.append(value)
        return self._terms[value]

    def _product(self, value: Value) -> Term:
        (x, matrix, *bias), place = value.inputs, len(self.operands)
        self.operands += matrix, x
        self._matrices.add(place)
        return sum(map(self._term, bias), Term(PRODUCT, (), place, place + 1))

    def _look_up(self, rows: Rows, at: int) -> Lookup:
        if isinstance(value := self.operands[at], Gathered):
            return rows.look_up(value.inputs[0], self.domain, value.side)
        tensor = rows[value].T if at in self._matrices else rows[value]
        return Lookup(tensor, None, tensor, None)

    def _operand(self, at: int, tensor: Tensor, places: Tensor | None) -> Operand:
        if not (form := self.operands[at].form).domain:  # every row is all of it
            return Operand(tensor.contiguous().view(1, -1).expand(2, -1))
        matrix = tensor if tensor.dim() == 2 else form.as_rows(tensor)
        return Operand(matrix if matrix.stride(1) == 1 else matrix.contiguous(), places)

    def add_to(self, rows: Rows, sums: Tensor, side: Side) -> None:
        operands = [self._operand(at, *self._look_up(rows, at)[:2]) for at in range(len(self.operands))]
        self._forward.run(
            [*operands, Operand(sums, rows.numbers(self.domain, side))], rows.count(self.domain), self._width
        )

    def _is_fresh(self, at: int) -> bool:
        """Tell whether each row of its gradient is that of one message."""
        return bool(self.operands[at].form.domain) and not isinstance(self.operands[at], Gathered)

    def _derivative(self, wanted: tuple[Term, ...]) -> Formula:
        """Its operands are the message's, the gradient of the sums, and then the gradients that are wanted."""

        def end(place: int, leaf: Term) -> Term:
            operation = (
                ADD_PRODUCT if leaf.operation == PRODUCT else WRITE if self._is_fresh(int(leaf.number)) else ADD_TO
            )
            return Term(operation, (self._gradients[leaf],), place, leaf.second)

        if wanted not in self._backward:
            self._backward[wanted] = Formula(list(starmap(end, enumerate(wanted, len(self.operands) + 1))))
        return self._backward[wanted]

    def backward(self, rows: Rows, gradient: Tensor, side: Side) -> list[tuple[Tensor, Tensor]]:
        """Return the operands' tensors that want a gradient, each with its own."""
        given, found = [self._look_up(rows, at) for at in range(len(self.operands))], []
        operands = [self._operand(at, each.rows, each.places) for at, each in enumerate(given)]
        operands.append(Operand(gradient, rows.numbers(self.domain, side)))
        wanted = tuple(leaf for leaf in self._gradients if given[int(leaf.number)].tensor.requires_grad)
        for at in (int(leaf.number) for leaf in wanted):
            tensor = given[at].tensor
            found.append(
                (tensor, share := (tensor.new_empty if self._is_fresh(at) else tensor.new_zeros)(tensor.shape))
            )
            operands.append(self._operand(at, share, given[at].numbers))
        self._derivative(wanted).run(operands, rows.count(self.domain), self._width)
        return found


@dataclass(frozen=True, eq=False, repr=False)
class MessageSum(Value):
    """Stands for a `Scattered` that ends a segment. Its inputs are what its messages' formulas read."""

    side: Side
    messages: tuple[Message, ...] = field(compare=False)

    @classmethod
    def of(cls, value: Value, members: Sequence[Value]) -> MessageSum | None:
        """Return None if the value is no sum of rows that a formula can have."""
        if type(value) is not Scattered or not all(_has_plain_rows(each.form) for each in (value, *value.inputs)):
            return None
        messages = tuple(Message(each, members) for each in value.inputs)
        operands = (each for message in messages for each in message.operands)
        inputs = dict.fromkeys(each.inputs[0] if isinstance(each, Gathered) else each for each in operands)
        return cls(tuple(inputs), value.form, value.side, messages, origin=value.origin)

    @property
    def needs(self) -> tuple[Value, ...]:
        return super().needs + tuple(mask for each in self.messages for mask in each.domain.masks)

    def far_inputs(self, own: Side | None) -> tuple[Value, ...]:
        return tuple(far for message in self.messages for each in message.operands for far in each.far_inputs(own))

    def compute(self, rows: Rows) -> Tensor:
        sums = torch.zeros(rows.count(self.domain), self.form.width, dtype=torch.float32, device="cpu")
        for message in self.messages:
            message.add_to(rows, sums, self.side)
        return self.form.from_rows(sums)

    def backward_from(self, rows: Rows, gradient: Tensor) -> list[tuple[Tensor, Tensor]]:
        matrix = self.form.as_rows(gradient).contiguous()
        return [pair for message in self.messages for pair in message.backward(rows, matrix, self.side)]

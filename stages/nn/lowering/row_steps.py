"""The steps that compute each row from that node's rows alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from outcrop.stages.nn.lowering.step import Back, Scope, Step
from outcrop.stages.runtime.program.op import Memory, Op, Widths
from outcrop.stages.runtime.program.row_ops import Activate, Add, Apply, Linear, MaskGradient, WeightGradient

if TYPE_CHECKING:
    from torch import Tensor

    from outcrop.stages.runtime.program.block import Block


@dataclass(frozen=True, eq=False)
class Features(Step):
    """The graph's own. The builder asks their `FeatureSource` for them."""


@dataclass(frozen=True, eq=False)
class Reordered(Step):
    """The input's columns, in the order that the weight `order` lists."""

    order: str

    def _pick(self, block: Block, source: Tensor, out: Tensor) -> None:
        out.copy_(source.index_select(1, block.weights[self.order]))

    def forward(self, scope: Scope) -> Back:
        scope.add(Apply((scope.rows(),), scope.output, self._pick, self.width), self.width)
        scope.program.precise.add(scope.output)
        return lambda gradient: None


@dataclass(frozen=True)
class TableGradient(Op):
    """A block touches only its own rows of the table, so it adds straight to the total."""

    weight: str

    def memory(self, width: Widths) -> Memory:
        return Memory(deferred=self.inputs)

    def run(self, block: Block) -> None:
        rows = block.own_ingest_rows()

        def add(gradient: Tensor, whole: Tensor) -> None:
            whole.view(len(whole), -1).index_add_(0, rows, gradient)

        block.add_in_turn(self.weight, block[self.inputs[0]], add)


@dataclass(frozen=True, eq=False)
class Table(Step):
    """A weight that has a row for each node, in ingest order."""

    weight: str

    @property
    def weights(self) -> tuple[str, ...]:
        return (self.weight,)

    def _look_up(self, block: Block, out: Tensor) -> None:
        out.copy_(block.weights[self.weight].index_select(0, block.own_ingest_rows()).view(out.shape))

    def forward(self, scope: Scope) -> Back:
        scope.add(Apply((), scope.output, self._look_up, self.width + 2), self.width)
        return lambda gradient: scope.add(TableGradient((gradient,), None, self.weight))


@dataclass(frozen=True, eq=False)
class Product(Step):
    """Σ inputs[k] · matrices[k]ᵀ."""

    matrices: tuple[str, ...]

    @property
    def weights(self) -> tuple[str, ...]:
        return self.matrices

    def forward(self, scope: Scope) -> Back:
        inputs = tuple(map(scope.rows, range(len(self.inputs))))
        scope.add(Linear(inputs, scope.output, self.matrices), self.width)

        def back(gradient: str) -> None:
            for index, weight in enumerate(self.matrices):
                scope.pass_product(index, gradient, weight)

        return back


@dataclass(frozen=True, eq=False)
class Sum(Step):
    """Σ scales[k] · inputs[k]."""

    scales: tuple[float, ...]

    def forward(self, scope: Scope) -> Back:
        scope.add(Add(tuple(map(scope.rows, range(len(self.inputs)))), scope.output, self.scales), self.width)

        def back(gradient: str) -> None:
            for index, scale in enumerate(self.scales):
                scope.pass_back(index, gradient, scale)

        return back


def _scale(block: Block, rows: Tensor, factors: Tensor, out: Tensor) -> None:
    out.copy_(rows).mul_(factors)


@dataclass(frozen=True, eq=False)
class Scaled(Step):
    """Each row of the first input times the node's one value in the second, which gets no gradient."""

    temporaries: ClassVar[int] = 0

    def passes_gradient(self, index: int) -> bool:
        return not index

    def scale(self, block: Block, rows: Tensor, factors: Tensor, out: Tensor) -> None:
        _scale(block, rows, factors, out)

    def forward(self, scope: Scope) -> Back:
        def scaled(rows: str, output: str) -> str:
            density = scope.program.activations[rows].density
            op = Apply((rows, scope.rows(1)), output, self.scale, self.temporaries)
            return scope.add(op, self.width, density=density)

        scaled(scope.rows(), scope.output)
        return lambda gradient: scope.pass_back(0, scaled(gradient, scope.name("back")))


@dataclass(frozen=True, eq=False)
class Magnified(Step):
    """(1 + eps) · input."""

    eps: str  # a weight that never changes

    def _magnify(self, block: Block, rows: Tensor, out: Tensor) -> None:
        _scale(block, rows, block.weights[self.eps] + 1, out)

    def forward(self, scope: Scope) -> Back:
        def magnified(rows: str, output: str) -> str:
            return scope.add(Apply((rows,), output, self._magnify), self.width)

        magnified(scope.rows(), scope.output)
        return lambda gradient: scope.pass_back(0, magnified(gradient, scope.name("back")))


@dataclass(frozen=True, eq=False)
class Pointwise(Step):
    """dropout(relu(input + bias)), or any of the three."""

    bias: str | None = None
    relu: bool = False
    dropout: float = 0.0
    stream: int = 0  # of its masks

    @property
    def weights(self) -> tuple[str, ...]:
        return (self.bias,) if self.bias else ()

    @property
    def varies(self) -> bool:
        return bool(self.bias or self.dropout)

    @property
    def only_shifts(self) -> bool:
        return not (self.relu or self.dropout)

    def forward(self, scope: Scope) -> Back:
        density = (1 - self.dropout) / (1 + self.relu)
        op = Activate((scope.rows(),), scope.output, self.bias, self.relu, self.dropout, self.stream)
        scope.add(op, self.width, density=density)

        def back(gradient: str) -> None:
            passed = scope.name("back")
            if self.relu:
                mask: Op = MaskGradient((gradient, scope.output), passed, 1 / (1 - self.dropout))
            else:
                mask = Activate((gradient,), passed, None, False, self.dropout, self.stream)
            gradient = gradient if self.only_shifts else scope.add(mask, self.width, density=density)
            for bias in scope.trained(self.bias):
                scope.add(WeightGradient((gradient,), None, bias))
            scope.pass_back(0, gradient)

        return back


def product(source: Step, weight: str, width: int, bias: str | None = None) -> Step:
    """Return a linear layer."""
    plain = Product((source,), width, (weight,))
    return Pointwise((plain,), width, bias) if bias else plain


def added(*terms: Step) -> Step:
    return Sum(terms, terms[0].width, (1.0,) * len(terms))


def rectified(source: Step) -> Step:
    return Pointwise((source,), source.width, relu=True)


def dropped(source: Step, rate: float, stream: int) -> Step:
    return Pointwise((source,), source.width, dropout=rate, stream=stream) if rate else source

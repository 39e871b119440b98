"""The hops that are a weighted sum over in-neighbours, or their maximum, and then a product.

gcn     Â·H·Wᵀ                 Â = D^-½ (A + missing loops) D^-½, by weighted in-degree
sage    Â·H·Wᵀ + H·Rᵀ          Â takes the mean, the sum or the maximum
gin     (A + 1 + ε)·H·Wᵀ
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from outcrop.stages.nn.named.parts import AGGREGATED_FEATURES, Back, Scope
from outcrop.stages.runtime.program.op import Aggregate, Norm, Reduce
from outcrop.stages.runtime.program.row_ops import Add, Apply, Linear

if TYPE_CHECKING:
    from torch import Tensor

    from outcrop.stages.graph.tiles import Strip
    from outcrop.stages.kernels.device import Slab
    from outcrop.stages.runtime.program.block import Block


@dataclass(frozen=True)
class SumHop:
    """Aggregation commutes with the weights, so each direction aggregates on whichever side of them is narrower.

    Between equal widths, forward aggregates the input and backward the gradient: ReLU and dropout make both sparse.
    """

    inward: int
    outward: int
    norm: Norm
    weight: str
    root: str | None
    eps: str | None
    aggregated_once: bool  # its input is constant, and so is Â·H
    compact: bool  # its input is compact features, which are never whole as dense rows

    @property
    def reads_source_in_slabs(self) -> bool:
        return self.inward <= self.outward and not self.aggregated_once and not self.compact

    def _terms(self, neighbours: str, own: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return ((neighbours, own), (self.weight, self.root)) if self.root else ((neighbours,), (self.weight,))

    def _aggregate(self, scope: Scope, inputs: tuple[str, ...], output: str, transposed: bool = False) -> Aggregate:
        output, layer = f"{output}.others" if self.eps else output, str(scope.number)
        return Aggregate(inputs, output, self.norm, layer=layer, transposed=transposed, weighted=self.norm == "gcn")

    def across(self, scope: Scope, source: str, output: str, transposed: bool = False) -> str:
        width = scope.program.width(source)
        others = scope.add(self._aggregate(scope, (source,), output, transposed), width, transposed)
        return scope.add(Apply((others, source), output, self._add_own), width, transposed) if self.eps else others

    def across_features(self, scope: Scope) -> None:
        """Make the constant AGGREGATED_FEATURES."""
        others = scope.features.aggregate(scope.program, self._aggregate(scope, (), AGGREGATED_FEATURES), not self.eps)
        if self.eps:
            own = scope.features.rows(scope.program, scope.hops)
            scope.add(Apply((others, own), AGGREGATED_FEATURES, self._add_own), self.inward, constant=True)

    def _add_own(self, block: Block, others: Tensor, own: Tensor, out: Tensor) -> None:
        out.copy_(others).addcmul_(own, block.weights[self.eps or ""] + 1)

    def _weights_then_aggregate(self, scope: Scope, source: str, output: str, backward: bool) -> str:
        width = self.inward if backward else self.outward
        parts = [
            scope.add(Linear((source,), scope.name(f"{output}.{what}"), (weight,), backward), width, not backward)
            for what, weight in (("message", self.weight), ("root", self.root))
            if weight
        ]
        parts[0] = self.across(scope, parts[0], scope.name(f"{output}.sum" if self.root else output), backward)
        return scope.add(Add(tuple(parts), scope.name(output)), width, backward) if self.root else parts[0]

    def _aggregate_then_weights(self, scope: Scope, source: str) -> tuple[str, str]:
        if self.aggregated_once:
            neighbours = scope.program.constant(AGGREGATED_FEATURES, self.inward)
        else:
            neighbours = self.across(scope, source, scope.name("neighbours"))
        inputs, weights = self._terms(neighbours, source)
        return neighbours, scope.add(Linear(inputs, scope.name("z"), weights), self.outward)

    def forward(self, scope: Scope, source: str) -> tuple[str, Back]:
        first = scope.number == 1
        if not (self.aggregated_once or self.reads_source_in_slabs):
            neighbours, total = "", self._weights_then_aggregate(scope, source, "z", backward=False)
        else:
            neighbours, total = self._aggregate_then_weights(scope, source)

        def back(gradient: str) -> str:
            if neighbours and (first or self.inward < self.outward):
                scope.weight_gradient(self.weight, gradient, neighbours)
                scope.weight_gradient(self.root, gradient, source)
                return "" if first else self._weights_then_aggregate(scope, gradient, "dinput", backward=True)
            spread = self.across(scope, gradient, scope.name("spread"), transposed=True)
            return scope.linear_back(*self._terms(spread, gradient), source, beyond=1)

        return total, back


@dataclass(frozen=True)
class NoHop:
    """A layer of `mlp`: H·Wᵀ."""

    inward: int
    outward: int
    weight: str

    reads_source_in_slabs = False

    def forward(self, scope: Scope, source: str) -> tuple[str, Back]:
        total = scope.add(Linear((source,), scope.name("z"), (self.weight,)), self.outward)
        return total, lambda gradient: scope.linear_back([gradient], (self.weight,), source)


@dataclass(frozen=True)
class Maximize(Reduce):
    """See `Device.maximize`."""

    def begin(self, out: Tensor) -> None:
        out.zero_()
        if not self.transposed:
            out[:, : out.shape[1] // 2].fill_(-float("inf"))

    def add(self, block: Block, strip: Strip, slab: Slab, first: bool) -> None:
        own = block[self.inputs[1]] if self.transposed else None
        block.device.maximize(strip, block.nodes, slab, own, block[self.output])


def _greatest(block: Block, results: Tensor, out: Tensor) -> None:
    """As in PyG, a node with no in-edge gets zeros."""
    out.copy_(results[:, : out.shape[1]]).nan_to_num_(float("nan"), float("inf"), 0)


def _ties(block: Block, results: Tensor, out: Tensor) -> None:
    out.copy_(results[:, out.shape[1] :])


def _shares(block: Block, gradient: Tensor, ties: Tensor, greatest: Tensor, out: Tensor) -> None:
    shares, rest = out.chunk(2, 1)
    shares.copy_(gradient).div_(rest.copy_(ties).add_(1))
    rest.copy_(greatest)


@dataclass(frozen=True)
class MaxHop(SumHop):
    """Ties share a gradient evenly, as in torch. Those at zero are not counted, since ReLU stops their gradient."""

    @property
    def reads_source_in_slabs(self) -> bool:
        return False

    def across(self, scope: Scope, source: str, output: str, transposed: bool = False) -> str:
        scope.program.barrier()
        dense = scope.add(Add((source,), scope.name("dense")), self.inward, 1)
        results = scope.add(Maximize((dense,), scope.name("maxima"), layer=str(scope.number)), 2 * self.inward)
        if scope.program.training and scope.number > 1:
            scope.add(Apply((results,), scope.name("ties"), _ties), self.inward, density=0.01)
        return scope.add(Apply((results,), output, _greatest), self.inward, constant=output == AGGREGATED_FEATURES)

    def across_features(self, scope: Scope) -> None:
        self.across(scope, scope.features.rows(scope.program, scope.hops), AGGREGATED_FEATURES)

    def forward(self, scope: Scope, source: str) -> tuple[str, Back]:
        greatest, total = self._aggregate_then_weights(scope, source)
        name, width = scope.name, self.inward

        def back(gradient: str) -> str:
            scope.weight_gradient(self.weight, gradient, greatest)
            scope.weight_gradient(self.root, gradient, source)
            if scope.number == 1:
                return ""
            scope.program.barrier()
            inner = scope.add(Linear((gradient,), name("dgreatest"), (self.weight,), True), width)
            shares = scope.add(Apply((inner, name("ties"), greatest), name("shares"), _shares), 2 * width)
            op = Maximize((shares, source), name("spread"), layer=str(scope.number), transposed=True)
            spread = scope.add(op, width, 1)
            own = scope.add(Linear((gradient,), name("down"), (self.root or "",), True), width, 1)
            return scope.add(Add((spread, own), name("dinput")), width, 1)

        return total, back

"""Layer norm over a node's columns, and batch norm over all nodes: y = x̂·weight + bias."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from outcrop.stages.nn.lowering import batch_norm
from outcrop.stages.nn.lowering.step import Back, Scope, Statistics, Step
from outcrop.stages.runtime.program.program import ALL
from outcrop.stages.runtime.program.row_ops import Apply

if TYPE_CHECKING:
    from torch import Tensor

    from outcrop.stages.runtime.program.block import Block


@dataclass(frozen=True, eq=False)
class LayerNorm(Step):
    prefix: str  # of the names of its weights
    eps: float = 1e-5

    @property
    def weights(self) -> tuple[str, ...]:
        return f"{self.prefix}weight", f"{self.prefix}bias"

    def _standardize(self, block: Block, x: Tensor, out: Tensor) -> Tensor:
        """Write x̂, and return one over the deviation."""
        scale = out.copy_(x).sub_(x.mean(1, keepdim=True)).square().mean(1, keepdim=True).add_(self.eps).rsqrt_()
        out.mul_(scale)
        return scale

    def _forward(self, block: Block, x: Tensor, out: Tensor) -> None:
        self._standardize(block, x, out)
        out.mul_(block.weights[self.weights[0]]).add_(block.weights[self.weights[1]])

    def _slopes(self, trained: tuple[str, ...], block: Block, gradient: Tensor, standardized: Tensor) -> Tensor:
        slopes = batch_norm.slopes_of(gradient, standardized)
        for name in trained:
            block.add(name, slopes[1 - self.weights.index(name)])
        return slopes

    def _backward(self, trained: tuple[str, ...], block: Block, gradient: Tensor, x: Tensor, out: Tensor) -> None:
        scale = self._standardize(block, x, out)
        self._slopes(trained, block, gradient, out)
        gradient = gradient * block.weights[self.weights[0]]
        out.mul_((gradient * out).mean(1, keepdim=True).neg_())
        out.add_(gradient).sub_(gradient.mean(1, keepdim=True)).mul_(scale)

    def _add_backward(self, scope: Scope, gradient: str) -> None:
        trained, width = scope.trained(*self.weights), self.width
        op = Apply(
            (gradient, scope.rows()), scope.name("back"), partial(self._backward, trained), 2 * width + 4, trained
        )
        scope.pass_back(0, scope.add(op, width))

    def forward(self, scope: Scope) -> Back:
        scope.add(Apply((scope.rows(),), scope.output, self._forward, self.width + 2), self.width)
        return partial(self._add_backward, scope)


@dataclass(frozen=True, eq=False)
class BatchNorm(LayerNorm):
    """In training it needs its input for every node, and gives every node a gradient."""

    training: bool = True
    momentum: float | None = 0.1
    moves: bool = True  # the running statistics, in training

    @property
    def reach(self) -> int:
        return ALL * self.training

    @property
    def statistics(self) -> Statistics | None:
        return Statistics(self._moments, self.prefix, self.momentum) if self.training and self.moves else None

    @property
    def _moments(self) -> str:
        return f"moments {self.key}"

    def _standardize(self, block: Block, x: Tensor, out: Tensor) -> Tensor:
        if self.training:
            mean, variance = batch_norm.statistics(block.sums[self._moments])
        else:
            mean, variance = (block.weights[f"{self.prefix}running_{name}"] for name in ("mean", "var"))
        out.copy_(x).sub_(mean).mul_(scale := (variance + self.eps).rsqrt_())
        return scale

    def _measure(self, block: Block, x: Tensor) -> None:
        block.add(self._moments, batch_norm.moments_of(x))

    def _measure_back(self, trained: tuple[str, ...], block: Block, gradient: Tensor, x: Tensor) -> None:
        self._standardize(block, x, standardized := x.new_empty(x.shape))
        block.add(f"slopes {self.key}", self._slopes(trained, block, gradient, standardized))

    def _input_gradient(self, block: Block, gradient: Tensor, x: Tensor, out: Tensor) -> None:
        scale = self._standardize(block, x, out) * block.weights[self.weights[0]]
        if self.training:
            sums = block.sums[self._moments], block.sums[f"slopes {self.key}"]
            out.copy_(batch_norm.through_statistics(*sums, out)).add_(gradient).mul_(scale)
        else:
            out.copy_(gradient).mul_(scale)

    def _add_backward(self, scope: Scope, gradient: str) -> None:
        inputs, trained, width = (gradient, scope.rows()), scope.trained(*self.weights), self.width
        sums = ((f"slopes {self.key}", (2, width)),)
        scope.add(Apply(inputs, None, partial(self._measure_back, trained), 2 * width, trained, sums))
        if scope.needs_gradient():
            op = Apply(inputs, scope.name("back"), self._input_gradient, width)
            scope.pass_back(0, scope.add(op, width, beyond=True))

    def forward(self, scope: Scope) -> Back:
        if self.training:
            sums = ((self._moments, (3, self.width)),)
            scope.add(Apply((scope.rows(),), None, self._measure, self.width, totals=sums), beyond=True)
        return super().forward(scope)

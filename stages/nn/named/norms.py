"""Layer norm over a node's columns, and batch norm over all nodes: y = x̂·weight + bias."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from outcrop.stages.nn.core import batch_norm
from outcrop.stages.nn.named.parts import Back, Scope, Weight
from outcrop.stages.runtime.program.program import ALL
from outcrop.stages.runtime.program.row_ops import Apply

if TYPE_CHECKING:
    from torch import Tensor

    from outcrop.stages.runtime.program.block import Block

EPS, MOMENTUM = 1e-5, 0.1


@dataclass(frozen=True)
class LayerNorm:
    width: int
    prefix: str

    def weights(self) -> dict[str, Weight]:
        return {f"{self.prefix}weight": Weight((self.width,), centre=1), f"{self.prefix}bias": Weight((self.width,))}

    def _standardize(self, block: Block, x: Tensor, out: Tensor) -> Tensor:
        """Write x̂, and return one over the deviation."""
        scale = out.copy_(x).sub_(x.mean(1, keepdim=True)).square().mean(1, keepdim=True).add_(EPS).rsqrt_()
        out.mul_(scale)
        return scale

    def _forward(self, block: Block, x: Tensor, out: Tensor) -> None:
        self._standardize(block, x, out)
        out.mul_(block.weights[f"{self.prefix}weight"]).add_(block.weights[f"{self.prefix}bias"])

    def _slopes(self, block: Block, gradient: Tensor, standardized: Tensor) -> Tensor:
        slopes = batch_norm.slopes_of(gradient, standardized)
        block.add(f"{self.prefix}bias", slopes[0])
        block.add(f"{self.prefix}weight", slopes[1])
        return slopes

    def _backward(self, block: Block, gradient: Tensor, x: Tensor, out: Tensor) -> None:
        scale = self._standardize(block, x, out)
        self._slopes(block, gradient, out)
        gradient = gradient * block.weights[f"{self.prefix}weight"]
        out.mul_((gradient * out).mean(1, keepdim=True).neg_())
        out.add_(gradient).sub_(gradient.mean(1, keepdim=True)).mul_(scale)

    @property
    def _trained(self) -> tuple[str, str]:
        return f"{self.prefix}weight", f"{self.prefix}bias"

    def _add_backward(self, scope: Scope, gradient: str, source: str) -> str:
        op = Apply((gradient, source), f"d{source}", self._backward, 2 * self.width + 4, self._trained)
        return scope.add(op, self.width)

    def forward(self, scope: Scope, source: str) -> tuple[str, Back]:
        output = scope.add(Apply((source,), f"{source}.normed", self._forward, self.width + 2), self.width)
        return output, lambda gradient: self._add_backward(scope, gradient, source)


@dataclass(frozen=True)
class BatchNorm(LayerNorm):
    def weights(self) -> dict[str, Weight]:
        return super().weights() | {
            f"{self.prefix}running_mean": Weight((self.width,), trained=False),
            f"{self.prefix}running_var": Weight((self.width,), centre=1, trained=False),
            f"{self.prefix}num_batches_tracked": Weight((), trained=False, whole=True),
        }

    def update(self, weights: dict[str, Tensor], sums: dict[str, Tensor]) -> None:
        batch_norm.update_running(weights, self.prefix, sums[f"{self.prefix}moments"], MOMENTUM)

    def _standardize(self, block: Block, x: Tensor, out: Tensor) -> Tensor:
        if (moments := block.sums.get(f"{self.prefix}moments")) is not None:
            mean, variance = batch_norm.statistics(moments)
        else:
            mean, variance = (block.weights[f"{self.prefix}running_{name}"] for name in ("mean", "var"))
        out.copy_(x).sub_(mean).mul_(scale := (variance + EPS).rsqrt_())
        return scale

    def _measure(self, block: Block, x: Tensor) -> None:
        block.add(f"{self.prefix}moments", batch_norm.moments_of(x))

    def _measure_back(self, block: Block, gradient: Tensor, x: Tensor) -> None:
        self._standardize(block, x, standardized := x.new_empty(x.shape))
        block.add(f"{self.prefix}slopes", self._slopes(block, gradient, standardized))

    def _backward(self, block: Block, gradient: Tensor, x: Tensor, out: Tensor) -> None:
        scale = self._standardize(block, x, out) * block.weights[f"{self.prefix}weight"]
        sums = block.sums[f"{self.prefix}moments"], block.sums[f"{self.prefix}slopes"]
        out.copy_(batch_norm.through_statistics(*sums, out)).add_(gradient).mul_(scale)

    def _add_backward(self, scope: Scope, gradient: str, source: str) -> str:
        sums = ((f"{self.prefix}slopes", (2, self.width)),)
        scope.add(Apply((gradient, source), None, self._measure_back, 2 * self.width, self._trained, sums))
        return scope.program.add(Apply((gradient, source), f"d{source}", self._backward, self.width), ALL, self.width)

    def forward(self, scope: Scope, source: str) -> tuple[str, Back]:
        if scope.program.training:
            sums = ((f"{self.prefix}moments", (3, self.width)),)
            scope.program.add(Apply((source,), None, self._measure, self.width, totals=sums), ALL)
        return super().forward(scope, source)

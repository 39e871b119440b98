"""The row-wise ops that models are made of."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from outcrop.stages.runtime.program.op import Memory, Op, Widths

if TYPE_CHECKING:
    from outcrop.stages.runtime.program.block import Block


@dataclass(frozen=True)
class Apply(Op):
    """Call function(block, *inputs, output), or without the last if there is none."""

    function: Callable[..., object]
    values: int = 0  # its temporaries
    weights: tuple[str, ...] = ()  # whose gradients it adds to
    totals: tuple[tuple[str, tuple[int, ...]], ...] = ()  # its sums

    def memory(self, width: Widths) -> Memory:
        return Memory(self.values)

    def sums(self) -> dict[str, tuple[int, ...]]:
        return dict(self.totals)

    def gradients(self) -> tuple[str, ...]:
        return self.weights

    def run(self, block: Block) -> None:
        self.function(block, *(block[name] for name in (*self.inputs, self.output) if name))


@dataclass(frozen=True)
class Columns(Op):
    """output = the input's columns from `low` on."""

    low: int

    def run(self, block: Block) -> None:
        out = block[self.output]
        out.copy_(block[self.inputs[0]][:, self.low : self.low + out.shape[1]])


@dataclass(frozen=True)
class Join(Op):
    """output = the inputs side by side, and then any padding."""

    def run(self, block: Block) -> None:
        widths = [block[name].shape[1] for name in self.inputs]
        parts = block[self.output][:, : sum(widths)].split(widths, 1)
        for part, name in zip(parts, self.inputs, strict=True):
            part.copy_(block[name])


@dataclass(frozen=True)
class Output(Join):
    """Copy out a program's result."""

    exact = True


@dataclass(frozen=True)
class Linear(Op):
    """output = Σ inputs[k] · weights[k]ᵀ, or if `transposed`, Σ inputs[k] · weights[k]."""

    weights: tuple[str, ...]
    transposed: bool = False

    def run(self, block: Block) -> None:
        for index, (name, key) in enumerate(zip(self.inputs, self.weights, strict=True)):
            weight = block.weights[key]
            block.device.product(block[name], weight if self.transposed else weight.T, block[self.output], index > 0)


@dataclass(frozen=True)
class Add(Op):
    """output = Σ scales[k] · inputs[k]. With no scales, each is 1."""

    scales: tuple[float, ...] = ()

    def run(self, block: Block) -> None:
        first, *others = self.scales or [1] * len(self.inputs)
        total = block[self.output].copy_(block[self.inputs[0]])
        if first != 1:
            total.mul_(first)
        for name, scale in zip(self.inputs[1:], others, strict=True):
            total.add_(block[name], alpha=scale)


@dataclass(frozen=True)
class Activate(Op):
    """output = dropout(relu(input + bias)). The mask depends on the seed, epoch, layer, ingest row and column alone."""

    bias: str | None
    relu: bool
    dropout: float
    layer: int

    cheap = True

    def run(self, block: Block) -> None:
        bias = block.weights[self.bias] if self.bias else None
        dropout = block.dropout(self.dropout, self.layer)
        block.device.activate(block[self.inputs[0]], bias, self.relu, dropout, block.nodes, block[self.output])


@dataclass(frozen=True)
class MaskGradient(Op):
    """Back through dropout and ReLU, from (gradient, their output). Only non-zero outputs pass, so no mask is kept."""

    scale: float

    def run(self, block: Block) -> None:
        block.device.mask_gradient(block[self.inputs[0]], block[self.inputs[1]], self.scale, block[self.output])


@dataclass(frozen=True)
class WeightGradient(Op):
    """dW = gradientᵀ · input, from (gradient, input); for a bias, the sum of the rows of (gradient,)."""

    weight: str

    def gradients(self) -> tuple[str, ...]:
        return (self.weight,)

    def run(self, block: Block) -> None:
        gradient, out = block[self.inputs[0]], block.gradient(self.weight)
        if len(self.inputs) == 1:
            block.device.sum_rows(gradient, out)
        else:
            block.device.weight_gradient(gradient, block[self.inputs[1]], out)


@dataclass(frozen=True)
class LinearBack(Op):
    """From (gradients..., input): each dW = gradientᵀ · input, and output = Σ gradient · W.

    The output is right only where the input is not zero. The input came out of a ReLU, whose backward masks the rest.
    """

    weights: tuple[str, ...]

    def gradients(self) -> tuple[str, ...]:
        return self.weights

    def run(self, block: Block) -> None:
        source, out = block[self.inputs[-1]], block[self.output]
        for index, (name, key) in enumerate(zip(self.inputs, self.weights, strict=False)):
            block.device.linear_back(block[name], source, block.weights[key], block.gradient(key), out, index > 0)

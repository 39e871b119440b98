"""The steps that models are made of. Each reads named activations and writes at most one.

An `Aggregate` needs other nodes' rows, so how it runs is a schedule's business. Every other step is row-wise: it is
handed one block of rows and knows nothing of where they came from.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

if TYPE_CHECKING:
    from outcrop.stages.train.block import Block

Norm = Literal["gcn", "mean", "sum"]


@dataclass(frozen=True)
class Step:
    inputs: tuple[str, ...]
    output: str | None

    cheap: ClassVar[bool] = False  # quicker to repeat than to store

    def gradients(self) -> tuple[str, ...]:
        """Name the weights whose gradient over a block this step writes."""
        return ()

    def run(self, block: Block) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Aggregate(Step):
    """output = Â · input, or Âᵀ · input, where Â is the adjacency indexed [dst, src] and normalised as `norm` says."""

    norm: Norm
    transposed: bool = False


@dataclass(frozen=True)
class Linear(Step):
    """output = Σ inputs[k] · weights[k]ᵀ, or Σ inputs[k] · weights[k] on the way back."""

    weights: tuple[str, ...]
    backward: bool = False

    def run(self, block: Block) -> None:
        for index, (name, key) in enumerate(zip(self.inputs, self.weights, strict=True)):
            weight = block.weights[key]
            block[self.output].addmm_(block[name], weight if self.backward else weight.T, beta=min(index, 1))


@dataclass(frozen=True)
class Add(Step):
    """output = Σ inputs."""

    def run(self, block: Block) -> None:
        total = block[self.output].copy_(block[self.inputs[0]])
        for name in self.inputs[1:]:
            total.add_(block[name])


@dataclass(frozen=True)
class Activate(Step):
    """output = dropout(relu(input + bias)). The mask depends on the seed, epoch, layer, ingest row and column alone."""

    bias: str | None
    relu: bool
    dropout: float
    layer: int

    cheap = True

    def run(self, block: Block) -> None:
        bias = block.weights[self.bias] if self.bias else None
        source, key = block[self.inputs[0]], block.random_key(self.layer)
        block.device.activate(
            source, bias, self.relu, self.dropout, key, block.ingest_rows, block.nodes, block[self.output]
        )


@dataclass(frozen=True)
class MaskGradient(Step):
    """Back through dropout and ReLU, from (gradient, their output). Only non-zero outputs pass, so no mask is kept."""

    scale: float

    def run(self, block: Block) -> None:
        block.device.mask_gradient(block[self.inputs[0]], block[self.inputs[1]], self.scale, block[self.output])


@dataclass(frozen=True)
class WeightGradient(Step):
    """dW = gradientᵀ · input, from (gradient, input); for a bias, the sum of the rows of (gradient,)."""

    weight: str

    def gradients(self) -> tuple[str, ...]:
        return (self.weight,)

    def run(self, block: Block) -> None:
        gradient, out = block[self.inputs[0]], block.gradients[self.weight]
        if len(self.inputs) == 1:
            block.device.sum_rows(gradient, out)
        else:
            out.addmm_(gradient.T, block[self.inputs[1]], beta=0)


@dataclass(frozen=True)
class CrossEntropy(Step):
    """Total the mean loss over the target nodes; the output is its gradient."""

    def run(self, block: Block) -> None:
        logits, gradient = block[self.inputs[0]], block[self.output]
        block.total += block.device.cross_entropy(logits, block.labels, block.nodes, 1 / block.target_count, gradient)


@dataclass(frozen=True)
class CountCorrect(Step):
    """Total the target nodes whose largest logit is their label's."""

    def run(self, block: Block) -> None:
        block.total += block.device.count_correct(block[self.inputs[0]], block.labels, block.nodes)

"""What the parts of a named model have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from outcrop.stages.runtime.program.ops import (
    Activate,
    Decode,
    Linear,
    LinearBack,
    MaskGradient,
    SparseGradient,
    SparseLinear,
    Step,
    WeightGradient,
)
from outcrop.stages.runtime.program.program import FEATURES, Program

AGGREGATED_FEATURES = "aggregated features"
DECODED = "decoded features"

Back = Callable[[str], str]  # adds the way back: from the gradient of a part's output to that of its input


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    bound: float = 0.0  # drawn uniformly within this of `centre`
    centre: float = 0.0
    trained: bool = True
    whole: bool = False  # a counter


@dataclass(frozen=True)
class Scope:
    """Where a layer adds its steps."""

    program: Program
    number: int  # the layer's, from 1
    hops: int  # from the target nodes to the rows of its output that matter
    lean: bool
    input_dropout: float = 0.0  # which sparse features take inside their products

    def name(self, what: str) -> str:
        return f"{what}{self.number}"

    def is_sparse(self, source: str) -> bool:
        return source == FEATURES and not self.program.width(source)

    def add(self, step: Step, width: int = 0, beyond: int = 0, density: float = 1.0, constant: bool = False) -> str:
        """Add a step for the layer's own rows, or with `beyond` for their in-neighbours too."""
        if isinstance(step, Linear) and self.is_sparse(step.inputs[0]):
            step = SparseLinear(step.inputs, step.output, step.weights[0], self.input_dropout)
        return self.program.add(step, self.hops + beyond, width, density, constant)

    def weight_gradient(self, weight: str | None, *inputs: str, beyond: int = 0) -> None:
        if weight and self.is_sparse(inputs[-1]):
            self.add(SparseGradient(inputs, None, weight, self.input_dropout), beyond=beyond)
        elif weight:
            self.add(WeightGradient(inputs, None, weight), beyond=beyond)

    def linear_back(self, gradients: Sequence[str], weights: tuple[str, ...], source: str, beyond: int = 0) -> str:
        """Add the way back through products with the layer's input. The first layer's needs no gradient."""
        if self.number > 1:
            return self.add(
                LinearBack((*gradients, source), self.name("dinput"), weights), self.program.width(source), beyond
            )
        for gradient, weight in zip(gradients, weights, strict=True):
            self.weight_gradient(weight, gradient, source, beyond=beyond)
        return ""


def activate(
    scope: Scope, source: str, output: str, bias: str | None, relu: bool, dropout: float = 0
) -> tuple[str, Back]:
    width, density = scope.program.width(source), (1 - dropout) / 2 if relu else 1.0
    output = scope.add(Activate((source,), scope.name(output), bias, relu, dropout, scope.number), width, 0, density)

    def back(gradient: str) -> str:
        if relu:
            gradient = scope.add(MaskGradient((gradient, output), f"d{source}", 1 / (1 - dropout)), width, 0, density)
        scope.weight_gradient(bias, gradient)
        return gradient

    return output, back


def decode_features(program: Program, hops: int, width: int) -> str:
    return program.add(Decode((FEATURES,), DECODED), hops, width)


def stage_features(program: Program, source: str, hops: int, dropout: float = 0.0) -> str:
    """The store holds features by rows. To be aggregated they pass through a step, which lays them out in slabs."""
    step = Activate((source,), "h0", None, False, dropout, 0)
    return program.add(step, hops, program.width(source), 1 - dropout)

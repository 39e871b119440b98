"""What the layers of the named models are built with. A layer's hop is its part that reads along edges."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from outcrop.stages.runtime.program.features import FeatureSource
from outcrop.stages.runtime.program.op import Op
from outcrop.stages.runtime.program.program import Program
from outcrop.stages.runtime.program.row_ops import Activate, LinearBack, WeightGradient

AGGREGATED_FEATURES = "aggregated features"

Back = Callable[[str], str]  # adds a part's backward ops: from the gradient of its output to that of its input


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    bound: float = 0.0  # drawn uniformly within this of `centre`
    centre: float = 0.0
    trained: bool = True
    whole: bool = False  # a counter


@dataclass(frozen=True)
class Scope:
    """Where a layer adds its ops."""

    program: Program
    features: FeatureSource
    number: int  # the layer's, from 1
    hops: int  # from the target nodes to the rows of its output that matter
    recompute: bool
    input_dropout: float = 0.0  # which sparse features take inside their products

    def name(self, what: str) -> str:
        return f"{what}{self.number}"

    def add(self, op: Op, width: int = 0, beyond: int = 0, density: float = 1.0, constant: bool = False) -> str:
        """Add an op for the layer's own rows, or with `beyond` for their in-neighbours too."""
        return self.program.add(
            self.features.adapt(op, self.input_dropout), self.hops + beyond, width, density, constant
        )

    def weight_gradient(self, weight: str | None, *inputs: str, beyond: int = 0) -> None:
        if weight:
            self.add(WeightGradient(inputs, None, weight), beyond=beyond)

    def linear_back(self, gradients: Sequence[str], weights: tuple[str, ...], source: str, beyond: int = 0) -> str:
        """Add the backward ops of products with the layer's input. The first layer's needs no gradient."""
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
    op = Activate((source,), scope.name(output), bias, relu, dropout, scope.number)

    def back(gradient: str) -> str:
        if relu:
            gradient = scope.add(op.backward(gradient, f"d{source}"), width, 0, density)
        scope.weight_gradient(bias, gradient)
        return gradient

    return scope.add(op, width, 0, density), back

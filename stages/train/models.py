"""The named models, as layers that add their forward and backward steps to a program.

    gcn     H' = Â·H·Wᵀ + b              Â = D^-½ (A + missing loops) D^-½, by weighted in-degree
    sage    H' = Â·H·Wᵀ + b + H·Rᵀ       Â = the mean or sum over in-neighbours

ReLU and dropout follow every layer but the last. Weights have the names and shapes of PyG's `GCN` and `GraphSAGE`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field, model_validator

from outcrop.pipeline.parameters import Count, Number, Parameters
from outcrop.pipeline.stage import Facts
from outcrop.stages.train.graph import FEATURES, Program
from outcrop.stages.train.steps import Activate, Add, Aggregate, Linear, MaskGradient, Norm, WeightGradient

AGGREGATED_FEATURES = "aggregated features"

Dropout = Annotated[Number, Field(ge=0, lt=1)]


class ModelKeys(Parameters):
    name: Literal["gcn", "sage"]
    layers: Annotated[Count, Field(le=128)] = 2
    hidden: Annotated[Count, Field(le=16384)] = 64
    dropout: Dropout = 0.0
    input_dropout: Dropout = 0.0
    aggr: Literal["mean", "sum"] | None = None

    @model_validator(mode="after")
    def _aggr_is_for_sage(self) -> "ModelKeys":
        if self.aggr and self.name != "sage":
            raise ValueError(f"`aggr` is for sage only. Remove it from this {self.name}")
        return self


@dataclass(frozen=True)
class Layer:
    """One hop. Aggregation commutes with the weights, so each direction aggregates on whichever side is narrower.

    Between equal widths, forward aggregates the input and backward the gradient: ReLU and dropout make both sparse.
    """

    number: int  # from 1
    hops: int  # from the target nodes to the rows of its output that matter
    inward: int
    outward: int
    norm: Norm
    weight: str
    bias: str
    root: str | None
    dropout: float
    aggregated_once: bool  # its input is constant, and so is Â·H

    def _name(self, what: str) -> str:
        return f"{what}{self.number}"

    def _terms(self, neighbours: str, own: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return ((neighbours, own), (self.weight, self.root)) if self.root else ((neighbours,), (self.weight,))

    def _across(self, program: Program, source: str, output: str, transposed: bool) -> str:
        step = Aggregate((source,), self._name(output), self.norm, transposed)
        return program.add(step, self.hops + transposed, program.activations[source].width)

    def _weights_then_aggregate(self, program: Program, source: str, output: str, backward: bool) -> str:
        hops, width = (self.hops, self.inward) if backward else (self.hops + 1, self.outward)
        parts = [
            program.add(Linear((source,), self._name(f"{output}.{what}"), (weight,), backward), hops, width)
            for what, weight in (("message", self.weight), ("root", self.root))
            if weight
        ]
        parts[0] = self._across(program, parts[0], f"{output}.sum" if self.root else output, backward)
        return (
            program.add(Add(tuple(parts), self._name(output)), self.hops + backward, width) if self.root else parts[0]
        )

    def forward(self, program: Program, source: str, training: bool) -> str:
        if self.outward < self.inward and not self.aggregated_once:
            total = self._weights_then_aggregate(program, source, "z", backward=False)
        else:
            if self.aggregated_once:
                neighbours = program.constant(AGGREGATED_FEATURES, self.inward)
            else:
                neighbours = self._across(program, source, "neighbours", transposed=False)
            inputs, weights = self._terms(neighbours, source)
            total = program.add(Linear(inputs, self._name("z"), weights), self.hops, self.outward)
        hidden = self.hops > 0
        dropout = self.dropout if training and hidden else 0.0
        step = Activate((total,), self._name("h") if hidden else "logits", self.bias, hidden, dropout, self.number)
        return program.add(step, self.hops, self.outward, (1 - dropout) / 2 if hidden else 1.0)

    def backward(self, program: Program, source: str, gradient: str) -> str:
        """Take the gradient of this layer's output, and return that of `source` unless this is the first layer."""
        first = self.number == 1

        def weight_gradient(weight: str | None, hops: int, *inputs: str) -> None:
            if weight:
                program.add(WeightGradient(inputs, None, weight), hops)

        if self.hops > 0:
            step = MaskGradient((gradient, self._name("h")), self._name("dz"), 1 / (1 - self.dropout))
            gradient = program.add(step, self.hops, self.outward, (1 - self.dropout) / 2)
        weight_gradient(self.bias, self.hops, gradient)
        if self.aggregated_once or self.inward < self.outward or (first and self.inward == self.outward):
            neighbours = AGGREGATED_FEATURES if self.aggregated_once else self._name("neighbours")
            weight_gradient(self.weight, self.hops, gradient, neighbours)
            weight_gradient(self.root, self.hops, gradient, source)
            return "" if first else self._weights_then_aggregate(program, gradient, "dinput", backward=True)
        spread = self._across(program, gradient, "spread", transposed=True)
        weight_gradient(self.weight, self.hops + 1, spread, source)
        weight_gradient(self.root, self.hops + 1, gradient, source)
        if first:
            return ""
        inputs, weights = self._terms(spread, gradient)
        return program.add(Linear(inputs, self._name("dinput"), weights, backward=True), self.hops + 1, self.inward)


@dataclass(frozen=True)
class Model:
    keys: ModelKeys
    features: int
    classes: int
    repeated: bool  # it runs many times, so that work on the features alone is worth keeping

    @classmethod
    def from_facts(cls, facts: Facts) -> "Model":
        return cls(ModelKeys(**facts["model"]), facts["features"], facts["classes"], repeated=False)

    def facts(self) -> Facts:
        return {
            "model": self.keys.model_dump(exclude_defaults=True),
            "features": self.features,
            "classes": self.classes,
        }

    @property
    def norm(self) -> Norm:
        return "gcn" if self.keys.name == "gcn" else self.keys.aggr or "mean"

    @cached_property
    def layers(self) -> list[Layer]:
        keys, gcn = self.keys, self.keys.name == "gcn"
        widths = [self.features, *[keys.hidden] * (keys.layers - 1), self.classes]
        # Far wider features cost more to aggregate and store once than their narrow products do every epoch.
        once = self.repeated and not keys.input_dropout and widths[0] <= 2 * widths[1]
        return [
            Layer(
                number=index + 1,
                hops=keys.layers - 1 - index,
                inward=widths[index],
                outward=widths[index + 1],
                norm=self.norm,
                weight=f"convs.{index}.{'lin' if gcn else 'lin_l'}.weight",
                bias=f"convs.{index}.{'bias' if gcn else 'lin_l.bias'}",
                root=None if gcn else f"convs.{index}.lin_r.weight",
                dropout=keys.dropout,
                aggregated_once=once and index == 0,
            )
            for index in range(keys.layers)
        ]

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            name: (layer.outward,) if name == layer.bias else (layer.outward, layer.inward)
            for layer in self.layers
            for name in (layer.weight, layer.bias, layer.root)
            if name
        }

    def forward(self, program: Program, training: bool) -> list[str]:
        """Add the forward pass, and return the input of each layer followed by the logits."""
        source, first = program.constant(FEATURES, self.features), self.layers[0]
        dropout = self.keys.input_dropout if training else 0.0
        if dropout or (first.inward <= first.outward and not first.aggregated_once):
            source = stage_features(program, len(self.layers), dropout)
        names = [source]
        for layer in self.layers:
            names.append(layer.forward(program, names[-1], training))
        return names

    def backward(self, program: Program, inputs: list[str], gradient: str) -> None:
        for layer in reversed(self.layers):
            gradient = layer.backward(program, inputs[layer.number - 1], gradient)


def stage_features(program: Program, hops: int, dropout: float = 0.0) -> str:
    """The store holds features by rows. To be aggregated they pass through a step, which lays them out in slabs."""
    step = Activate((FEATURES,), "h0", None, False, dropout, 0)
    return program.add(step, hops, program.activations[FEATURES].width, 1 - dropout)

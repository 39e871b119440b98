"""What a recording holds. Tensors are numbered, and one that is changed in place gets a new number."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.nn.core.refusal import Origin

# The operations that draw random numbers by themselves.
DRAWING = {
    *("bernoulli", "dropout", "exponential", "multinomial", "normal", "poisson", "rand", "rand_like"),
    *("randint", "randint_like", "randn", "randn_like", "random", "randperm", "uniform"),
}


class Counts(NamedTuple):
    """How many nodes each node type has, and how many edges each edge type."""

    nodes: tuple[int, ...]
    edges: tuple[int, ...]

    @classmethod
    def of(cls, graph: GraphFacts) -> "Counts":
        return cls(tuple(each.nodes for each in graph.types), tuple(each.edges for each in graph.links))


@dataclass(frozen=True)
class Use:
    """A tensor as an argument."""

    number: int
    span: tuple[int, int] | None = field(default=None, repr=False)  # its least and greatest, if it holds whole numbers


class Made(NamedTuple):
    """A tensor as a result."""

    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Call:
    """One of torch's operations, or a user's autograd function. These names stand for other events:

    array, weight    a tensor that the model is given or has; the arguments name it
    constant         any other tensor, which is the argument
    escape           Python reads the values of the arguments
    layer            a message-passing layer or an aggregation has returned the first argument
    opaque           one has run unrecorded
    hidden           a write that autograd does not see
    """

    name: str  # without the underscore that says it works in place
    function: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    results: tuple[Made, ...]
    origin: Origin = field(repr=False)
    schema: Any = field(default=None, repr=False)
    writes: bool = False  # to its first argument
    several: bool = False  # its results come as a sequence
    differentiated: bool = True  # it did not run under `no_grad`


@dataclass(frozen=True)
class Layer:
    """The function of a call that is named `layer` or `opaque`."""

    name: str
    modes: tuple[bool, ...]  # `training`, of each module in it
    module: nn.Module = field(repr=False)


@dataclass(frozen=True)
class Recording:
    counts: Counts  # of the probe
    calls: list[Call]
    output: Any  # as the model returned it, with a `Use` for each tensor
    written: dict[str, Use]  # the model's own tensors that it changed
    assigned: dict[str, Use]  # the attributes that it set to a single number
    kept: list[int]  # the rows that each mask kept
    in_place: bool  # outside the layers, or by dropout


def plain_name(operation: Any) -> str:
    name: str = operation.overloadpacket.__name__
    return name.replace("__i", "__", 1) if name.startswith("__i") else name if name.endswith("__") else name.rstrip("_")

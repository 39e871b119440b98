"""Sampling algorithms as three small functions, after C-SAW (Pandey et al. 2020). Users' own take the same form."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple


class View(NamedTuple):
    """The argument of an algorithm's functions: a node and one of its neighbours. Fields that do not apply are 0."""

    step: float  # or hop, from 1
    own_degree: float
    degree: float  # the neighbour's
    weight: float  # the edge's
    back: float  # 1 if the neighbour is the node that the walk came from
    linked: float  # 1 if the neighbour has an edge to that node
    luck: float  # uniform in [0, 1)
    p: float  # this and the next two are the `Keys`
    q: float
    probability: float


class Keys(NamedTuple):
    """The numbers from the recipe that every function can read."""

    p: float = 1.0
    q: float = 1.0
    probability: float = 0.15


class Action(IntEnum):
    MOVE = 0
    STAY = 1
    STOP = 2
    JUMP = 3
    RESTART = 4


@dataclass(frozen=True)
class Algorithm:
    """docs/sampling.md says what each function decides, and which fields of a `View` it is given."""

    kind: Literal["walk", "subgraph"]
    vertex_bias: Callable[[View], float] | None = None
    edge_bias: Callable[[View], float] | None = None
    update: Callable[[View], Action] | None = None
    most: float | Callable[[View], float] | None = None  # of `edge_bias`, for a walk to draw by rejection
    count: Callable[[View], int] | None = None  # of a node's edges to draw, in place of the fan-out
    pooled: bool = False  # a hop draws from all of its frontier's edges together


def _second_order(x: View) -> float:
    return 1 / x.p if x.back else 1.0 if x.linked else 1 / x.q


def _evenly(x: View) -> Action:
    return Action.MOVE if x.luck * x.degree < x.own_degree else Action.STAY


def _jumping(x: View) -> Action:
    return Action.JUMP if x.luck < x.probability else Action.MOVE


def _restarting(x: View) -> Action:
    return Action.RESTART if x.luck < x.probability else Action.MOVE


def _by_degree(x: View) -> float:
    return x.own_degree


def _burning(x: View) -> int:
    """Geometric: each further edge burns with `probability`."""
    return int(math.log(1 - x.luck) / math.log(x.probability)) if x.probability else 0


WALK, SUBGRAPH = {"length", "weighted"}, {"fanout", "replace", "weighted"}

# Each algorithm, with the keys of a recipe that it reads.
BUILT_IN: dict[str, tuple[Algorithm, set[str]]] = {
    "walk": (Algorithm("walk"), WALK),
    "node2vec": (
        Algorithm("walk", edge_bias=_second_order, most=lambda x: max(1 / x.p, 1, 1 / x.q)),
        {*WALK, "p", "q"},
    ),
    "metropolis_hastings": (Algorithm("walk", update=_evenly), {"length"}),
    "jump": (Algorithm("walk", update=_jumping), {*WALK, "probability"}),
    "restart": (Algorithm("walk", update=_restarting), {*WALK, "probability"}),
    "multidimensional": (Algorithm("walk", vertex_bias=_by_degree), {*WALK, "pool"}),
    "metapath": (Algorithm("walk"), {*WALK, "metapath"}),
    "neighbor": (Algorithm("subgraph"), {*SUBGRAPH, "start_type"}),
    "layer": (Algorithm("subgraph", pooled=True), SUBGRAPH),
    "forest_fire": (Algorithm("subgraph", count=_burning), {"hops", "probability", "weighted"}),
    "snowball": (Algorithm("subgraph"), {"hops", "weighted", "start_type"}),
}

"""Numbers that a model takes from the size of the graph. They show by differing between two probes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product

from outcrop.stages.nn.core.refusal import refusal
from outcrop.stages.nn.tracing.value import EDGES, NODES, Domain

Pair = tuple[int, int]  # on the first probe and on the second

_MEASURES: dict[str, Callable[[int, int], float]] = {
    "nodes": lambda nodes, edges: nodes,
    "edges": lambda nodes, edges: edges,
    "both": lambda nodes, edges: nodes + edges,
    "degree": lambda nodes, edges: edges / nodes,
    "others": lambda nodes, edges: nodes - 1,
    "log": lambda nodes, edges: math.log(nodes),
}


@dataclass(frozen=True)
class Count:
    """In a shape: so many times the rows at hand."""

    times: int
    domains: tuple[Domain, ...] = field(repr=False)


@dataclass(frozen=True)
class Number:
    """In arithmetic: scale · measure^power, of the whole graph."""

    measure: str
    power: float = 1
    scale: float = 1

    def __call__(self, nodes: int, edges: int) -> float:
        size = _MEASURES[self.measure](nodes, edges)
        return float(self.scale * size**self.power) if size else 0.0


class Sizes:
    """Which rows there are so many of."""

    def __init__(self, nodes: Pair, edges: Pair) -> None:
        self._nodes, self._edges = nodes, edges
        self._known: dict[Pair, tuple[Domain, ...]] = {nodes: (NODES,), edges: (EDGES,)}
        self._counts: dict[tuple[Domain, ...], Pair] = {(NODES,): nodes, (EDGES,): edges}

    def note(self, domains: tuple[Domain, ...], counts: Pair | None = None) -> None:
        """Where two domains have the same counts, a size means the one that was noted last."""
        counts = counts or self._counts[domains]
        self._counts.setdefault(domains, counts)
        self._known.pop(counts, None)
        self._known[counts] = domains

    def count(self, size: Pair) -> Count:
        fitting = [
            Count(size[1] // counts[1], domains)
            for counts, domains in reversed(self._known.items())
            if counts[1] and size[1] % counts[1] == 0 and size[0] * counts[1] == size[1] * counts[0]
        ]
        if not fitting or size[1] < 0:
            raise refusal("takes a size or a position that depends on the graph, and is no number of nodes or edges")
        return min(fitting, key=lambda each: each.times)

    def number(self, first: float, second: float, tolerance: float = 1e-12) -> Number:
        for measure, power in product(_MEASURES, (1, -1, 0.5, -0.5, 2, -2)):
            plain = [Number(measure, power)(*size) for size in zip(self._nodes, self._edges, strict=True)]
            if math.isclose(scale := first / plain[0], second / plain[1], rel_tol=tolerance):
                return Number(measure, power, 1 if math.isclose(scale, 1, rel_tol=tolerance) else scale)
        raise refusal(
            "takes a number that Python computed from the graph",
            "Compute it with tensors, where `torch.ones(x.size(0)).sum()` counts the nodes, or make it an argument of "
            "the model.",
        )

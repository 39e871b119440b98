"""Numbers that a model takes from the size of the graph. They show by differing between two probes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product

from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.nn.core.refusal import refusal
from outcrop.stages.nn.recording.calls import Counts
from outcrop.stages.nn.tracing.value import Domain, edges_of, nodes_of

Pair = tuple[int, int]  # on the first probe and on the second


def count_of(domain: Domain, counts: Counts) -> int:
    """Return how many nodes or edges its type has."""
    return counts.nodes[domain.target] if domain.link is None else counts.edges[domain.link]


_MEASURES: dict[str, Callable[[Domain, Counts], float]] = {
    "rows": count_of,
    "both": lambda domain, counts: count_of(domain, counts) + counts.nodes[domain.target],
    "degree": lambda domain, counts: count_of(domain, counts) / max(1, counts.nodes[domain.target]),
    "others": lambda domain, counts: counts.nodes[domain.target] - 1,
    "log": lambda domain, counts: math.log(max(1, counts.nodes[domain.target])),
    "all types": lambda domain, counts: sum(counts.edges if domain.on_edges else counts.nodes),
}


@dataclass(frozen=True)
class Count:
    """In a shape: so many times the rows at hand."""

    times: int
    domains: tuple[Domain, ...] = field(repr=False)


@dataclass(frozen=True)
class Number:
    """In arithmetic: scale · measure^power, of all the nodes or edges of a type."""

    of: Domain
    measure: str = "rows"
    power: float = 1
    scale: float = 1

    def __call__(self, counts: Counts) -> float:
        size = _MEASURES[self.measure](self.of, counts)
        return float(self.scale * size**self.power) if size else 0.0


class Sizes:
    """Which rows there are so many of."""

    def __init__(self, graph: GraphFacts, first: Counts, second: Counts) -> None:
        self.nodes, self._probes = [nodes_of(at) for at in range(len(graph.types))], (first, second)
        self._domains = [*self.nodes, *edges_of(graph)]
        self._counts: dict[tuple[Domain, ...], Pair] = {
            (each,): (count_of(each, first), count_of(each, second)) for each in self._domains
        }
        self._known = {counts: domains for domains, counts in self._counts.items()}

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

    @cached_property
    def _numbers(self) -> list[tuple[Number, list[float]]]:
        """List the numbers that a model may compute, each with its values on the probes."""
        ways = product(_MEASURES, self._domains, (1, -1, 0.5, -0.5, 2, -2))
        numbers = (Number(domain, measure, power) for measure, domain, power in ways)
        return [(each, list(map(each, self._probes))) for each in numbers]

    def number(self, first: float, second: float, tolerance: float = 1e-12) -> Number:
        for number, plain in self._numbers:
            if all(plain) and math.isclose(scale := first / plain[0], second / plain[1], rel_tol=tolerance):
                return replace(number, scale=1 if math.isclose(scale, 1, rel_tol=tolerance) else scale)
        raise refusal(
            "takes a number that Python computed from the graph",
            "Compute it with tensors, where `torch.ones(x.size(0)).sum()` counts the nodes, or make it an argument of "
            "the model.",
        )

"""How many rows and edges a rank has. The planner is told the most of any rank, so all ranks make one plan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Protocol

from outcrop.pipeline.base.sizes import ceil_div
from outcrop.stages.graph.edge_sets import Sheet, sheets_of
from outcrop.stages.graph.facts import SPLITS, GraphFacts
from outcrop.stages.runtime.program.halos import Halo
from outcrop.stages.runtime.program.program import ALL
from outcrop.stages.runtime.program.scans import Compiled

OUTSIDE = 0.2  # the share of some rows' edges that is supposed to leave them
EVEN_SHAPE = 1e9
UNEVEN = 1.1  # the largest rank over the mean, as supposed


@dataclass(frozen=True)
class Locality:
    """Some edges end at a node of any rank. The number that end at one node has a gamma distribution."""

    outside: float = OUTSIDE  # their share
    shape: float = EVEN_SHAPE  # the lower, the more of them end at a few hubs

    def needed(self, edges: float) -> float:
        """Return the share of nodes that are reached by so many edges for each node."""
        return -math.expm1(-self.shape * math.log1p(edges / self.shape))

    @classmethod
    def of(cls, graph: GraphFacts, ranks: int, cut: float | None = None, expansion: float | None = None) -> "Locality":
        """Fit a partition's figures, if they are known. Ranks that divide a partition do so at random."""
        parts = graph.parts
        cut = OUTSIDE * (1 - 1 / parts) if cut is None else cut
        shares = max(parts, ranks)
        outside = min(1, (1 - (1 - cut) * parts / shares) / (1 - 1 / shares))
        if expansion is None or parts == 1:
            return cls(outside)
        edges = cut * graph.edges / max(1, graph.nodes) / (parts - 1)
        fits = (cls(outside, 2 ** (step / 8)) for step in range(-40, 80))
        return min(fits, key=lambda each: abs(each.needed(edges) * (parts - 1) + 1 - expansion))


SUPPOSED = Locality()


class RowCounts(Protocol):
    def own(self, split: str | None, hops: int, domain: int) -> int:
        """Return the most nodes of a type within some hops of a split that any rank owns."""

    def held(self, halo: Halo) -> int:
        """Return the most rows that any rank has, with this halo beside its own."""

    def sent(self, halo: Halo) -> int:
        """Return the rows in this halo of all ranks together."""

    def edges(self, sheet: Sheet) -> int:
        """Return the most that any rank's rows have."""

    def entries(self) -> int:
        """Return the most that any rank's rows have in sparse features."""


class Guessed:
    """Suppose that no two neighbourhoods overlap, which counts too many, and that edges leave a rank at random."""

    def __init__(
        self, programs: Sequence[Compiled], graph: GraphFacts, ranks: int, locality: Locality = SUPPOSED
    ) -> None:
        self._programs, self._graph, self._ranks = [each.program for each in programs], graph, ranks
        self.whole, self._locality = cache(self._guess), locality

    def _guess(self, split: str | None, hops: int, domain: int) -> int:
        graph, own = self._graph, [each for each in self._programs if each.target == split]
        if hops == ALL:
            return graph.types[domain].nodes
        nodes, counts, target = [each.nodes for each in graph.types], [0.0] * len(graph.types), own[0].domain
        known = max(each.target_count for each in own)
        counts[target] = known or (getattr(graph.types[target], split) if split in SPLITS else nodes[target])
        for _ in range(hops):
            shares = [count / max(1, most) for count, most in zip(counts, nodes, strict=True)]
            for link in graph.links:
                counts[link.source] = min(nodes[link.source], counts[link.source] + shares[link.target] * link.edges)
        return int(counts[domain])

    def _largest(self, count: int) -> int:
        return min(count, math.ceil(count * UNEVEN / self._ranks))

    def own(self, split: str | None, hops: int, domain: int) -> int:
        return self._largest(self.whole(split, hops, domain))

    def held(self, halo: Halo) -> int:
        whole = self.whole(halo.split, halo.hops, halo.domain)
        return min(whole, self._largest(whole) + ceil_div(self.sent(halo), self._ranks))

    def sent(self, halo: Halo) -> int:
        leaving, nodes = 0.0, max(1, self._graph.types[halo.domain].nodes)
        for edges, transposed, hops in halo.reaches:
            sheet = sheets_of(self._graph).along(edges, transposed)
            leaving += (
                self._locality.outside * sheet.edges * self.whole(halo.split, hops, sheet.domain) / max(1, sheet.rows)
            )
        needed = self._locality.needed(leaving / self._ranks / nodes) if halo.reaches else 1
        return int(needed * (self._ranks - 1) * self.whole(halo.split, halo.hops, halo.domain))

    def edges(self, sheet: Sheet) -> int:
        return self._largest(sheet.edges)

    def entries(self) -> int:
        return self._largest(self._graph.fullest[-1])


@dataclass(frozen=True)
class Shapes:
    """Those counts, for one program and one size of block."""

    compiled: Compiled
    graph: GraphFacts
    counts: RowCounts
    block_rows: int

    def rows(self, hops: int, domain: int) -> int:
        return self.counts.own(self.compiled.program.target, hops, domain)

    def blocks(self, domain: int) -> int:
        return ceil_div(self.rows(ALL, domain), self.block_rows)

    def own_rows(self, name: str) -> int:
        return self.rows(self.compiled.hops(name), self.compiled.program.activations[name].domain)

    def stored(self, name: str) -> tuple[int, int]:
        """Return the rows and the blocks of a stored activation, with any halo."""
        if halo := self.compiled.halos.get(name):
            return self.counts.held(halo), ceil_div(self.graph.types[halo.domain].nodes, self.block_rows)
        return self.own_rows(name), self.blocks(self.compiled.program.activations[name].domain)

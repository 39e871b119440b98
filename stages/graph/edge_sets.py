"""The sets of edges that an aggregation can run along, and the sheets of tiles that hold them.

Each edge type is a set. Where several rare types join the same two node types, their edges are also in one more set, a
pool, so that one pass serves them all. A sheet is one set in one direction. These rules are part of the store's format.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from outcrop.pipeline.base.sizes import ceil_div
from outcrop.stages.graph.facts import EdgeType, GraphFacts

ROWS_PER_RARE_EDGE = 4
LEAST_POOLED = 4


@dataclass(frozen=True, order=True)
class EdgeSet:
    """By default, all the edges of a graph that has no node types."""

    number: int = 0  # that of its edge type; the pools come after them
    source: int = 0  # node types
    target: int = 0
    pool: int = -1  # the number of the pool that also has its edges

    def ends(self, transposed: bool) -> tuple[int, int]:
        """Return the node type whose rows an aggregation computes, and the one whose rows it reads."""
        return (self.source, self.target) if transposed else (self.target, self.source)


@dataclass(frozen=True)
class Sheet:
    side: str  # in or out
    number: int  # of its set
    links: tuple[int, ...]  # the edge types that it holds
    edges: int
    domain: int  # the node type of its rows
    rows: int
    columns: int
    bands: int
    parts: int
    listed: bool  # it is one tile, whose few rows with edges are stored as a list in place of bits
    first_tile: int
    first_row: int  # in a tall matrix that has all bands of all the side's sheets one above the other

    @property
    def band_width(self) -> int:
        return ceil_div(self.columns, self.bands)

    @property
    def tiles(self) -> int:
        return self.bands * self.parts

    @property
    def most_starts(self) -> int:
        return min(self.edges, self.rows * self.bands) + min(self.rows, self.parts) * self.bands


class Sheets:
    def __init__(self, nodes: Sequence[int], links: Sequence[EdgeType], parts: int, bands: int, typed: bool) -> None:
        self._nodes, self._links, self._parts, self._bands, self._typed = nodes, links, parts, bands, typed
        rare = defaultdict(list)
        for number, each in enumerate(links):
            if self._is_rare(each.edges, each.target) and not (each.weighted or each.features):
                rare[each.source, each.target].append(number)
        self._members: list[tuple[int, ...]] = [(number,) for number in range(len(links))]
        self._members += [tuple(members) for members in rare.values() if len(members) >= LEAST_POOLED]
        pool_of = {link: number for number, members in enumerate(self._members) if members[1:] for link in members}
        self.sets = [
            EdgeSet(number, links[first].source, links[first].target, pool_of.get(number, -1))
            for number, (first, *_) in enumerate(self._members)
        ]
        one_way = [each for each, link in zip(self.sets, links, strict=False) if link.reverse < 0]
        self.sides = {"in": self._lay_out("in", self.sets)} | (
            {"out": self._lay_out("out", one_way)} if one_way else {}
        )

    def _is_rare(self, edges: int, domain: int) -> bool:
        return self._typed and edges * ROWS_PER_RARE_EDGE < self._nodes[domain]

    def _lay_out(self, side: str, sets: Sequence[EdgeSet]) -> dict[int, Sheet]:
        """Return the sheets by number, in the order in which they are stored. The listed ones come last."""
        edges = {each: sum(self._links[link].edges for link in self._members[each.number]) for each in sets}
        listed = {each: self._is_rare(edges[each], each.ends(side == "out")[0]) for each in sets}
        sheets, tile, row = {}, 0, 0
        for each in sorted(sets, key=listed.__getitem__):
            own, far = each.ends(side == "out")
            bands = max(1, ceil_div(self._bands * self._nodes[far], max(1, sum(self._nodes))))
            shape = self._nodes[own], self._nodes[far], *((1, 1) if listed[each] else (bands, self._parts))
            held = each.number, self._members[each.number], edges[each], own
            sheets[each.number] = sheet = Sheet(side, *held, *shape, listed[each], tile, row)
            tile, row = tile + sheet.tiles, row + sheet.bands * sheet.rows
        return sheets

    def along(self, edges: EdgeSet, transposed: bool) -> Sheet:
        """Return the sheet that an aggregation reads. A set's out-edges are the in-edges of any reverse."""
        if transposed and (reverse := self._links[edges.number].reverse) >= 0:
            return self.sides["in"][reverse]
        return self.sides["out" if transposed else "in"][edges.number]


_sheets = lru_cache(8)(Sheets)


def sheets_of(graph: GraphFacts) -> Sheets:
    nodes = tuple(each.nodes for each in graph.types)
    return _sheets(nodes, tuple(graph.links), graph.parts, graph.bands, bool(graph.node_types))


def edge_sets(graph: GraphFacts) -> Sequence[EdgeSet]:
    return sheets_of(graph).sets


def goes_both_ways(graph: GraphFacts) -> bool:
    """Tell whether each edge's reverse is an edge too, of whatever type."""
    return all(link.reverse >= 0 for link in graph.links)

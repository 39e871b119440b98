"""How the samplers see types: as one tall matrix that has a sheet of rows for each edge type that is followed.

A node's edges of one type are then one row, so a draw costs what it does without types, on a hub too.

For a metapath, sheet i has the out-edges of step i, and its columns are rows of the next sheet. A plain walk on that
matrix follows the metapath. For neighbours, a sheet has the in-edges of one type, and its columns are ingest rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from outcrop.pipeline.stage import InputError, suggest
from outcrop.stages.graph.facts import GraphFacts

MOST_ROWS = (1 << 31) - 1
NO_EDGES = -1


@dataclass(frozen=True)
class Sheet:
    link: int  # the number of its edge type or relation, or NO_EDGES
    nodes: range  # the ingest rows that it has a row for
    row_shift: int  # from such an ingest row to its row of the matrix
    column_shift: int = 0  # from the ingest row at an edge's other end to its column
    fanouts: tuple[int, ...] = ()


@dataclass(frozen=True)
class Stack:
    sheets: tuple[Sheet, ...]
    outward: bool  # rows list out-edges
    rows: int  # no fewer than the graph's nodes, so that the matrix is square
    edges: int  # a guess on a graph with relations, until they have been counted

    @property
    def fanouts(self) -> tuple[int, ...]:
        """Return the most edges that a node draws at each hop, over all its edge types."""
        totals: dict[range, list[int]] = {}
        for sheet in self.sheets:
            pairs = zip(totals.get(sheet.nodes, [0] * len(sheet.fanouts)), sheet.fanouts, strict=True)
            totals[sheet.nodes] = [-1 if min(pair) < 0 else sum(pair) for pair in pairs]
        return tuple(-1 if min(hop) < 0 else max(hop) for hop in zip(*totals.values(), strict=True))


class Links:
    """The edge types of a graph, or its relations. `names` are those of the relations, which a plan does not know."""

    def __init__(self, graph: GraphFacts, names: Sequence[str] | None) -> None:
        self.graph, self._names, self._seen = graph, names, dict[str, int]()
        self._nodes = [range(low, low + each.nodes) for low, each in zip(graph.firsts, graph.types, strict=False)]

    def find(self, name: str, key: str) -> int:
        """Take an edge type's name, or `source__name__target`, which tells apart those that share a name."""
        if not self.graph.node_types:
            return self._find_relation(name, key)
        triples = [self.graph.triple(link) for link in range(len(self.graph.links))]
        found = [link for link, triple in enumerate(triples) if name in (triple[1], "__".join(triple))]
        if not found:
            raise InputError(f"`{key}` has {name!r}, which is no edge type. {suggest(name, self.names)}")
        if found[1:]:
            spelled = " or ".join("__".join(triples[link]) for link in found)
            raise InputError(f"`{key}` has {name!r}, which is the name of several edge types. Write {spelled}.")
        return found[0]

    def _find_relation(self, name: str, key: str) -> int:
        if not (self.graph.relations or (self._names is None and self.graph.guessed)):
            raise InputError(
                f"`{key}` names the edge type {name!r}, and the graph has none. Ingest it with `edge_types` or "
                "`edges.relation`."
            )
        if self._names is None:
            return self._seen.setdefault(name, len(self._seen))
        if name not in self._names:
            raise InputError(f"`{key}` has {name!r}, which is no relation. {suggest(name, self._names)}")
        return self._names.index(name)

    @property
    def names(self) -> list[str]:
        return [each.name for each in self.graph.edge_types] or list(self._names or ())

    def _ends(self, link: int) -> tuple[int, int]:
        each = self.graph.links[link if self.graph.node_types else 0]
        return each.source, each.target

    def _stack(self, sheets: list[Sheet], outward: bool, key: str) -> Stack:
        graph, rows = self.graph, sum(len(sheet.nodes) for sheet in sheets)
        if rows > MOST_ROWS and not graph.guessed:
            raise InputError(
                f"`{key}` needs {rows:,} rows, one for each node and edge type, and the limit is {MOST_ROWS:,}. "
                "Name fewer edge types."
            )
        links = [sheet.link for sheet in sheets if sheet.link != NO_EDGES]
        usual = graph.edges // max(1, graph.relations)
        edges = sum(graph.links[link].edges if graph.node_types else usual for link in links)
        return Stack(tuple(sheets), outward, max(rows, graph.nodes), edges)

    def metapath(self, names: Sequence[str], length: int) -> Stack:
        links, types = [self.find(name, "metapath") for name in names], self.graph.types
        sources, targets = zip(*map(self._ends, links), strict=True)
        for step in range(1, len(links)):
            if targets[step - 1] != sources[step]:
                raise InputError(
                    f"in `metapath`, {names[step - 1]} leads to {types[targets[step - 1]].name}, and {names[step]} "
                    f"begins at {types[sources[step]].name}. Each edge type must begin where the last one ends; "
                    "`undirected: true` adds the reverse of each as rev_NAME."
                )
        if targets[-1] != sources[0]:
            if length > len(links):
                raise InputError(
                    f"`metapath` leads from {types[sources[0]].name} to {types[targets[-1]].name}, so it cannot be "
                    f"repeated for {length:,} steps. Let it end where it begins, or set `length: {len(links)}`."
                )
            links, sources = [*links, NO_EDGES], (*sources, targets[-1])
        nodes = [self._nodes[each] for each in sources]
        shifts = [row - each.start for row, each in zip(accumulate(map(len, nodes), initial=0), nodes, strict=False)]
        return self._stack(list(map(Sheet, links, nodes, shifts, shifts[1:] + shifts[:1])), True, "metapath")

    def neighbours(self, fanouts: Mapping[str, tuple[int, ...]] | tuple[int, ...], key: str = "fanout") -> Stack:
        """One list of fan-outs is for every edge type. An edge type that a mapping leaves out is not followed."""
        if isinstance(fanouts, Mapping):
            chosen = {self.find(name, key): each for name, each in fanouts.items()}
            if len(chosen) < len(fanouts):
                raise InputError(f"`{key}` names an edge type twice. Give each once.")
        else:
            chosen = dict.fromkeys(range(len(self.graph.links)), fanouts)
        sheets, row = [], 0
        for link in sorted(chosen):
            nodes = self._nodes[self._ends(link)[1]]
            sheets.append(Sheet(link, nodes, row - nodes.start, 0, chosen[link]))
            row += len(nodes)
        return self._stack(sheets, False, key)

"""How far to merge, how coarse the codes are, and how many edges stay, for a graph to shrink by a given ratio."""

import math
from bisect import bisect_left
from dataclasses import dataclass

from outcrop.pipeline.stage import InputError
from outcrop.pipeline.store.chunks import stored_bytes
from outcrop.stages.graph.facts import GraphFacts, code_bytes, codebook_bytes

SPANS = (1, 2, 3, 4, 6, 8)  # columns to a code, finest first
USUAL_SPAN, WIDEST_BEFORE_MERGING = 2, 3
USUAL_SHARE, LEAST_SHARE = 1 / 4, 1 / 64  # of the nodes; below the first, pruning costs less than merging
USUAL_DEGREE, LEAST_DEGREE = 8, 2  # edges that a group keeps on average, the one to itself included
BYTES_PER_GROUP = 8  # its size and its loops, before they are compressed
VECTOR_HEADERS = 64
UNPADDED = 0.999  # of a vector's chunks, at least


def map_bytes(groups: int) -> int:
    """Return the bytes of a group's number."""
    return 1 if groups <= 1 << 8 else 2 if groups <= 1 << 16 else 4


@dataclass(frozen=True)
class SizePlan:
    graph: GraphFacts
    ratio: float
    merge: float | None

    @property
    def feature_bytes(self) -> int:
        return 4 * self.graph.nodes * self.graph.features

    @property
    def original(self) -> int:
        """Return the bytes of dense float32 features and an int32 CSR."""
        return self.feature_bytes + self.graph.edge_bytes + 4 * (self.graph.nodes + 1)

    def _edge_bytes(self, groups: int) -> int:
        return 8 if self.graph.weighted else 6 if groups < self.graph.nodes else 4

    def _without_edges(self, groups: int, span: int) -> int:
        width = self.graph.features
        codes = stored_bytes(groups, code_bytes(width, span), 4 * width) + codebook_bytes(width)
        # The most that the node map and the groups' vectors take, with any compressor.
        vectors = self.graph.nodes * map_bytes(groups) + groups * BYTES_PER_GROUP + VECTOR_HEADERS
        return codes + 8 * (groups + 1) + (vectors if groups < self.graph.nodes else 0)

    def _room_for_edges(self, groups: int, span: int) -> int:
        """Return how many edges fit, which is negative if the rest does not."""
        left = int(UNPADDED * self.original / self.ratio) - self._without_edges(groups, span)
        return left // self._edge_bytes(groups)

    def _most_groups(self, degree: float) -> int:
        def too_many(groups: int) -> bool:
            return self._room_for_edges(groups, USUAL_SPAN) < groups * degree

        return bisect_left(range(1, self.graph.nodes), True, key=too_many)

    def groups(self) -> int:
        """Return how many groups to merge into, if each has as many edges as a node had. Pruning ensures that."""
        nodes, edges = self.graph.nodes, self.graph.edges
        if self.merge is not None:
            return max(1, round(self.merge * nodes))
        if self._room_for_edges(nodes, WIDEST_BEFORE_MERGING) >= edges:
            return nodes
        pruned = min(self._most_groups(min(USUAL_DEGREE, edges / nodes + 1)), int(USUAL_SHARE * nodes))
        return max(self._most_groups(edges / nodes + 1), pruned, math.ceil(LEAST_SHARE * nodes))

    def _least_edges(self, groups: int, edges: int, degree: int) -> int:
        return min(edges, degree * groups) if groups < self.graph.nodes else edges

    def fit(self, groups: int, edges: int) -> tuple[int, int] | None:
        """Return the finest span that fits beside enough of the edges, and how many of those fit; or None."""
        floors = [edges, *[self._least_edges(groups, edges, USUAL_DEGREE)] * (len(SPANS) - 1)]
        choices = [*zip(SPANS, floors, strict=True), (SPANS[-1], self._least_edges(groups, edges, LEAST_DEGREE))]
        for span, least in choices:
            if (room := self._room_for_edges(groups, span)) >= least:
                return span, min(room, edges)
        return None

    def check_edge_data(self) -> None:
        """Merging nodes merges their edges, whose features and types cannot be added up as weights are."""
        if self.graph.edge_words and self.groups() < self.graph.nodes:
            what = "features" if self.graph.edge_features else "types"
            raise InputError(
                f"the graph's edges have {what}, which merging its nodes would lose. Set `merge: 1`, which only "
                f"quantises the nodes' features, or ingest the graph without the edges' {what}."
            )

    def check(self) -> None:
        """Refuse a ratio that is not sure to be reached, whichever nodes come together."""
        nodes, edges, groups = self.graph.nodes, self.graph.edges, self.groups()
        if self.fit(groups, edges):
            return
        groups = groups if self.merge else math.ceil(LEAST_SHARE * nodes)
        least = self._without_edges(groups, SPANS[-1])
        least += self._least_edges(groups, edges, LEAST_DEGREE) * self._edge_bytes(groups)
        best = math.floor(100 * UNPADDED * self.original / (least + 1)) / 100
        given, other = (f" with `merge: {self.merge:g}`", ", or lower or remove `merge`") if self.merge else ("", "")
        fix = f"Lower `ratio`{other}" if best >= 1 else "The graph is too small to compress: remove the stage"
        raise InputError(f"`ratio: {self.ratio:g}` cannot be reached{given}. The best is {best:g}. {fix}.")

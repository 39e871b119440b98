"""Find the reverses that the user listed as another edge type or relation, so that they are held out too.

Two sets of edges are compared by the sums of their edges' hashes, which takes one pass and no sort.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from outcrop.pipeline.stage import Context, InputError
from outcrop.stages.graph.edge_data import EdgeBatch, EdgeData
from outcrop.stages.graph.edge_types import is_added, is_named_as_reverse
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.jit.rng import stream
from outcrop.stages.graph.pairs import USEFUL_ROOM
from outcrop.stages.graph.sort.external_sort import task_ranges
from outcrop.stages.split_edges.draws import COMPARING, pair_draws, row_draws

PAIRS, EDGES, WEIGHTS, FEATURES = range(4)  # what is summed: distinct pairs, all edges, and edges with their values


@dataclass(frozen=True)
class _Comparison:
    """Sums the edges of each of some groups. Those of group 0 are taken as they are, and the others turned round."""

    data: EdgeData
    groups: np.ndarray | None  # of each edge type, or -1; without them, each half of the relations is a group

    def sums(self, low: int, high: int, room: int) -> np.ndarray:
        sums = np.zeros((4, 2 if self.groups is None else self.groups.max() + 1), np.int64)
        last = np.full(1, -1)
        for batch in self.data.batches(*self.data.edges.whole_rows(low, high), room // 2):
            batch, groups, relations = self._grouped(batch)
            ends = np.where(groups > 0, [batch.targets, batch.sources], [batch.sources, batch.targets])
            draws = pair_draws(stream(COMPARING), ends[0], ends[1], relations, ordered=True)
            marks = np.append(last, draws + groups)  # a typed graph's repeats lie side by side
            terms, last = {PAIRS: draws * (np.diff(marks) != 0), EDGES: draws}, marks[-1:]
            if len(batch.weights):
                terms[WEIGHTS] = draws * batch.weights.view(np.int32)
            if batch.features is not None:
                terms[FEATURES] = draws * (batch.features.view(np.int32) @ row_draws(0, 0, batch.features.shape[1]))
            for what, values in terms.items():
                np.add.at(sums[what], groups, values)
        return sums

    def _grouped(self, batch: EdgeBatch) -> tuple[EdgeBatch, np.ndarray, np.ndarray | None]:
        assert batch.types is not None
        if self.groups is None:
            groups, relations = np.divmod(batch.types, self.data.payload.relations // 2)
            return batch, groups, relations
        groups = self.groups[batch.types]
        return batch.where(groups >= 0), groups[groups >= 0], None

    def agreements(self, context: Context) -> np.ndarray:
        """Return in shape (groups - 1, 4) whether each sum of each later group is that of group 0."""
        edges = self.data.edges.edges
        adders = [partial(self.sums, *span) for span in task_ranges(context.tasks, edges, edges)]
        least = 512 * self.data.payload.words
        sums = np.sum(context.tasks.run("comparing reverses", adders, least=least, useful=USEFUL_ROOM), axis=0)
        return (sums[:, 1:] == sums[:, :1]).T


def has_listed_inverses(graph: GraphFacts, context: Context) -> bool:
    """Tell whether the user gave each triple's inverse the relation R + r, as PyG's data sets do."""
    if graph.node_types or graph.inverses or not graph.relations or graph.relations % 2:
        return False
    found = bool(_Comparison(EdgeData.stored(context.inputs["input"]).bare(), None).agreements(context)[0, EDGES])
    if found:
        context.say("the upper half of the relations are the inverses of the lower, so each follows its triple")
    return found


def listed_reverses(graph: GraphFacts, link: int, by_rows: bool, context: Context) -> Sequence[int]:
    """Return the edge types that have the pairs of `link` turned round, but for those that `undirected` added."""
    own = graph.links[link]
    turned = (at for at, each in enumerate(graph.links) if (each.source, each.target) == (own.target, own.source))
    if not (others := [at for at in turned if at not in (link, own.reverse) and not is_added(graph, at)]):
        return []
    data, groups = EdgeData.stored(context.inputs["input"]), np.full(len(graph.links), -1)
    groups[[link, *others]] = np.arange(1 + len(others))
    found = []
    for at, agrees in zip(
        others, _Comparison(data if by_rows else data.bare(), groups).agreements(context), strict=True
    ):
        other, names = graph.links[at], f"{graph.link_names[at]!r} and {graph.link_names[link]!r}"
        advice = "Ingest one of them alone, with `undirected: true`."
        if not agrees[PAIRS]:
            if is_named_as_reverse(graph, at, link) or is_named_as_reverse(graph, link, at):
                raise InputError(f"{names} are named as each other's reverse, but have different edges. {advice}")
            continue
        weights = not other.weighted or (own.weighted and agrees[WEIGHTS])
        features = not other.features or (other.features == own.features and agrees[FEATURES])
        if by_rows and not (agrees[EDGES] and weights and features):
            raise InputError(
                f"{names} are each other's reverse, but differ in their repeats, weights or features, so a held-out "
                f"row of one cannot be found in the other. {advice}"
            )
        context.say(f"{graph.link_names[at]!r} is the reverse of {graph.link_names[link]!r}, and loses the same edges")
        found.append(at)
    return found

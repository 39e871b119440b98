"""Hold out pairs at random. A pair's key is a hash of its two nodes and its relation, which its reverses share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from outcrop.pipeline.stage import Context, Facts
from outcrop.stages.graph.edge_data import EdgeBatch
from outcrop.stages.graph.edge_types import all_pairs
from outcrop.stages.graph.facts import GraphFacts, PairFacts
from outcrop.stages.graph.jit.rng import stream
from outcrop.stages.graph.pairs import USEFUL_ROOM, DistinctPairs
from outcrop.stages.graph.sort.external_sort import task_ranges
from outcrop.stages.split_edges import SplitEdges
from outcrop.stages.split_edges.bounds import Bounds, find_bounds, spill_keys
from outcrop.stages.split_edges.draws import HOLDING, pair_draws
from outcrop.stages.split_edges.lists import write_lists
from outcrop.stages.split_edges.messages import stored_edges, write_in_order
from outcrop.stages.split_edges.reverses import has_listed_inverses, listed_reverses


@dataclass(frozen=True)
class _Draw:
    key: int
    relations: int  # those that draw apart: R + r draws as r

    def of(self, sources: np.ndarray, targets: np.ndarray, types: np.ndarray | None) -> np.ndarray:
        """The nodes are numbered through all types."""
        relations = types % self.relations if self.relations and types is not None else None
        return pair_draws(self.key, sources, targets, relations)


class PairSplit:
    def __init__(self, stage: SplitEdges, graph: GraphFacts, link: int, context: Context) -> None:
        self._graph, self._context, self._pairs = graph, context, all_pairs(graph, link)
        tasks, halved = context.tasks, has_listed_inverses(graph, context)
        self._draw = _Draw(stream(stage.seed, HOLDING), self._pairs.relations // (1 + halved))
        self._losing = np.zeros(len(graph.links), bool)
        for at in (link, *listed_reverses(graph, link, False, context)):
            self._losing[[at, at if graph.links[at].reverse < 0 else graph.links[at].reverse]] = True

        self._distinct = DistinctPairs.of(context.inputs["input"], self._pairs)
        self._spans = task_ranges(tasks, graph.edges, graph.edges)
        sources = [partial(_keys, self._distinct, self._draw, *span) for span in self._spans]
        drawers = [partial(spill_keys, source, tasks.scratch) for source in sources]
        keys = tasks.run("drawing pairs", drawers, useful=USEFUL_ROOM)
        find = partial(find_bounds, keys, *stage.shares)
        self._bounds = tasks.run_one("finding the bounds", find, useful=USEFUL_ROOM, frees=keys)

    def write_pairs(self) -> PairFacts:
        sources = [partial(_listed, self._distinct, self._draw, self._bounds, *span) for span in self._spans]
        counts = write_lists("pairs", {"pairs": (np.int32, 3)}, sources, self._context)
        return replace(self._pairs, train=counts["train"], val=counts["val"], test=counts["test"])

    def write_messages(self) -> Facts:
        keep = partial(_is_message, self._draw, self._bounds, self._losing if self._graph.node_types else None)
        return write_in_order(self._graph, stored_edges(self._context, keep), self._context)


def _keyed(distinct: DistinctPairs, draw: _Draw, low: int, high: int, room: int) -> Iterator[tuple[np.ndarray, ...]]:
    for pairs in distinct.batches(low, high, room):
        yield pairs, draw.of(pairs[:, 0] + distinct.firsts[0], pairs[:, 1] + distinct.firsts[1], pairs[:, 2])


def _keys(distinct: DistinctPairs, draw: _Draw, low: int, high: int, room: int) -> Iterator[np.ndarray]:
    return (keys for _, keys in _keyed(distinct, draw, low, high, room))


def _listed(
    distinct: DistinctPairs, draw: _Draw, bounds: Bounds, low: int, high: int, room: int
) -> Iterator[tuple[np.ndarray, Sequence[np.ndarray]]]:
    return ((bounds.splits(keys), [pairs]) for pairs, keys in _keyed(distinct, draw, low, high, room))


def _is_message(draw: _Draw, bounds: Bounds, losing: np.ndarray | None, batch: EdgeBatch) -> np.ndarray:
    trains = draw.of(batch.sources, batch.targets, batch.types) < bounds.val
    return trains if losing is None else trains | ~losing[batch.types]

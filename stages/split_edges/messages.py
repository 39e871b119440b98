"""Store the edges that are left to carry messages."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from outcrop.pipeline.stage import Context, Facts
from outcrop.stages.graph.edge_data import EdgeBatch, EdgeData
from outcrop.stages.graph.edge_writer import write_edges
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.pairs import USEFUL_ROOM
from outcrop.stages.graph.sort.external_sort import Entries, Kind, Rules, task_ranges
from outcrop.stages.graph.sort.payload import Payload

EdgeSource = Callable[[int], Iterator[EdgeBatch]]  # takes the bytes that it may hold


def as_they_are(graph: GraphFacts) -> list[Kind]:
    """Return the rules for each edge type by which its stored edges are stored again."""
    return [Kind(each.weighted, merge=False, mirror=-1, drop_loops=False) for each in graph.links]


def stored_edges(context: Context, keep: Callable[[EdgeBatch], np.ndarray]) -> list[EdgeSource]:
    """Share out the input's edges that `keep` marks."""
    data = EdgeData.stored(context.inputs["input"])
    return [partial(_kept, data, keep, *span) for span in task_ranges(context.tasks, *[data.edges.edges] * 2)]


def _kept(
    data: EdgeData, keep: Callable[[EdgeBatch], np.ndarray], low: int, high: int, room: int
) -> Iterator[EdgeBatch]:
    return (batch.where(keep(batch)) for batch in data.batches(low, high, room // 2))


def write_messages(graph: GraphFacts, sources: Sequence[EdgeSource], kinds: Sequence[Kind], context: Context) -> Facts:
    """Return the edges of each type, under `sizes`."""
    mirror = kinds[0].mirror >= 0
    relations = 0 if graph.node_types else graph.relations // (1 + mirror)
    payload = Payload(graph.edge_features, relations, graph.weighted) if graph.edge_features or relations else None
    if graph.node_types:
        rules = Rules(graph.nodes, graph.weighted, payload=payload, kinds=tuple(kinds))
    else:
        rules = Rules(graph.nodes, graph.weighted, kinds[0].merge, mirror, payload=payload)
    entries = [partial(_entries, source, rules) for source in sources]
    found = write_edges(context, entries, rules, graph.edges, 96 * rules.words)
    return {"sizes": found.get("sizes", [found["edges"]]), "isolated": found["isolated"]}


def _entries(source: EdgeSource, rules: Rules, room: int) -> Iterator[Entries]:
    for batch in source(min(room, USEFUL_ROOM)):
        targets, sources, values = batch.entries(rules)
        if rules.kinds and batch.types is not None:
            sources = sources.astype(np.int64) * len(rules.kinds) + batch.types
        yield targets, sources, values

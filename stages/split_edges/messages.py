"""Store the edges that are left to carry messages."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from outcrop.pipeline.memory.disk import Spool
from outcrop.pipeline.stage import Context, Facts
from outcrop.stages.graph.edge_data import EdgeBatch, EdgeData
from outcrop.stages.graph.edge_writer import write_edges, write_sorted
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.pairs import USEFUL_ROOM
from outcrop.stages.graph.sort.external_sort import Entries, Kind, Rules, Segment, SortedEntries, task_ranges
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


def write_in_order(graph: GraphFacts, sources: Sequence[EdgeSource], context: Context) -> Facts:
    """Store edges that come in the input's order, and so need no sort. Return the edges of each type, under `sizes`."""
    tasks, rules = context.tasks, _rules(graph, as_they_are(graph))
    writers = [partial(_write_segment, source, rules, tasks.scratch) for source in sources]
    segments = tasks.run("choosing edges", writers, least=512 * graph.edge_words, useful=USEFUL_ROOM)
    return _counts(write_sorted(context, SortedEntries(segments), rules))


def _write_segment(source: EdgeSource, rules: Rules, folder: Path, room: int) -> Segment:
    width, sizes = rules.payload.features if rules.payload else 0, np.zeros(len(rules.table), np.int64)
    spools = [Spool(folder, dtype, room // 16) for dtype in (np.int64, np.int64, np.int32, np.float32)]
    spools += [Spool(folder, np.float32, room // 16, (width,)), Spool(folder, np.int32, room // 16)]
    for targets, *values, types in source(room // 2):
        starts = np.flatnonzero(np.diff(targets, prepend=np.int32(-1)))
        parts = targets[starts], np.diff(starts, append=len(targets)), *values, types
        for spool, part in zip(spools, parts, strict=True):
            if part is not None:
                spool.append(part)
        sizes += np.bincount(types, minlength=len(sizes)) if rules.kinds and types is not None else len(targets)
    return Segment(0, 0, sizes.tolist(), *(spool.close() for spool in spools))


def sort_and_write(graph: GraphFacts, sources: Sequence[EdgeSource], kinds: Sequence[Kind], context: Context) -> Facts:
    """Do as `write_in_order` does for edges in any order, which are merged and mirrored as `kinds` say."""
    rules = _rules(graph, kinds)
    entries = [partial(_entries, source, rules) for source in sources]
    return _counts(write_edges(context, entries, rules, graph.edges, 96 * rules.words))


def _counts(found: Facts) -> Facts:
    return {"sizes": found.get("sizes", [found["edges"]]), "isolated": found["isolated"]}


def _rules(graph: GraphFacts, kinds: Sequence[Kind]) -> Rules:
    mirror = kinds[0].mirror >= 0
    relations = 0 if graph.node_types else graph.relations // (1 + mirror)
    payload = Payload(graph.edge_features, relations, graph.weighted) if graph.edge_features or relations else None
    if graph.node_types:
        return Rules(graph.nodes, graph.weighted, payload=payload, kinds=tuple(kinds))
    return Rules(graph.nodes, graph.weighted, kinds[0].merge, mirror, payload=payload)


def _entries(source: EdgeSource, rules: Rules, room: int) -> Iterator[Entries]:
    for batch in source(min(room, USEFUL_ROOM)):
        targets, sources, values = batch.entries(rules)
        if rules.kinds and batch.types is not None:
            sources = sources.astype(np.int64) * len(rules.kinds) + batch.types
        yield targets, sources, values

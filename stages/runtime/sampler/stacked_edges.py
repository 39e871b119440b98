"""Move a stored graph's edges to their places in a `Stack`, and say what the rows of a stack stand for."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory.disk import DiskArray, Spool, joined_batches
from outcrop.pipeline.stage import Result
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.edge_types import relation_names
from outcrop.stages.graph.sort.external_sort import Entries, EntrySource, Rules, sort_entries, task_ranges
from outcrop.stages.runtime.sampler.stack import NO_EDGES, Stack
from outcrop.stages.runtime.sampler.subgraph_sampler import COUNT, NODE


def all_relation_names(graph: Result) -> list[str]:
    """Name each relation, by its number if it has no name. An inverse that `undirected` added is `rev_NAME`."""
    count = graph.facts.get("relations", 0)
    names = relation_names(graph) or range(count)
    return [*map(str, names), *(f"rev_{name}" for name in names)][:count]


def _typed_entries(
    edges: Adjacency, types: DiskArray, low: int, high: int, room: int
) -> Iterator[tuple[np.ndarray, ...]]:
    for rows, columns, weights in edges.entries(room // 2, low, high):
        yield rows, columns, weights, types.read(low, low := low + len(rows))


def _followed(stack: Stack, edges: Adjacency, types: DiskArray, room: int) -> Iterator[Entries]:
    for *entries, links in _typed_entries(edges, types, 0, edges.edges, room):
        kept = np.isin(links, [sheet.link for sheet in stack.sheets])
        yield entries[0][kept], entries[1][kept], entries[2][kept]


def followed_edges(graph: Result, stack: Stack | None) -> EntrySource:
    """Return the weighted edges that may be drawn, by ingest row."""
    edges = Adjacency.stored(graph)
    return partial(_followed, stack, edges, graph.raw("edge_types")) if stack else edges.entries


def _stacked(stack: Stack, edges: Adjacency, types: DiskArray, low: int, high: int, room: int) -> Iterator[Entries]:
    """A metapath may take an edge type several times, so each turn looks up one more sheet for each type."""
    last, turns = max(sheet.link for sheet in stack.sheets) + 1, list[np.ndarray]()
    for number, sheet in enumerate(stack.sheets):
        if sheet.link != NO_EDGES:
            turns += [np.full(last + 1, -1, np.int32)] * all(turn[sheet.link] >= 0 for turn in turns)
            next(turn for turn in turns if turn[sheet.link] < 0)[sheet.link] = number
    shifts = np.array([(sheet.row_shift, sheet.column_shift) for sheet in stack.sheets], np.int32)
    for targets, sources, weights, links in _typed_entries(edges, types, low, high, room):
        rows, columns = (sources, targets) if stack.outward else (targets, sources)
        for turn in turns:
            kept = (sheets := turn.take(links, mode="clip")) >= 0
            moved = shifts[sheets[kept]]
            yield rows[kept] + moved[:, 0], columns[kept] + moved[:, 1], weights[kept] if len(weights) else weights


def stacked_sources(tasks: Tasks, graph: Result, stack: Stack, weighted: bool) -> list[EntrySource]:
    """Return the entries of the stack, in no order, as one source for each task."""
    edges = Adjacency.stored(graph) if weighted else Adjacency.stored(graph).unweighted()
    spans = task_ranges(tasks, edges.edges, edges.edges)
    return [partial(_stacked, stack, edges, graph.raw("edge_types"), *span) for span in spans]


def spill_stack(tasks: Tasks, graph: Result, stack: Stack, weighted: bool) -> Adjacency:
    """Sort the stack into scratch, with each array in one file, which is how pages are read."""
    sources = stacked_sources(tasks, graph, stack, weighted)
    entries = sort_entries(tasks, "edges", sources, Rules(stack.rows, weighted), expected=stack.edges)
    offsets = Adjacency.spilled(tasks, entries, stack.rows).offsets
    arrays = [(entries.columns, np.int32), *[(entries.weights, np.float32)] * weighted]
    joined = tasks.run("joining edges", [partial(_join, *each, tasks.scratch) for each in arrays], useful=32 * MIB)
    entries.delete()
    return Adjacency(offsets, joined[:1], joined[1:])


def _join(parts: list[DiskArray], dtype: type, folder: Path, room: int) -> DiskArray:
    spool = Spool(folder, dtype, room // 2)
    for batch in joined_batches(parts, room // 16):
        spool.append(batch)
    return spool.close()


def walk_numbering(stack: Stack) -> tuple[np.ndarray, np.ndarray]:
    """Return the ingest row that each row stands for, and the row at which a walk from each ingest row begins."""
    order, first = np.zeros(stack.rows, np.int32), stack.sheets[0]
    for sheet in stack.sheets:
        rows = order[sheet.nodes.start + sheet.row_shift : sheet.nodes.stop + sheet.row_shift]
        rows[:] = np.arange(sheet.nodes.start, sheet.nodes.stop, dtype=np.int32)
    return order, np.arange(first.row_shift, first.nodes.stop + first.row_shift, dtype=np.int32)


def with_links(stack: Stack, runs: np.ndarray) -> np.ndarray:
    """Turn runs of (instance, hop, row of the stack, count) into (instance, hop, ingest row, edge type, count)."""
    table = np.array(
        [(each.nodes.start + each.row_shift, each.row_shift, each.link) for each in stack.sheets], np.int32
    )
    found = table[np.searchsorted(table[:, 0], runs[:, NODE], "right") - 1]
    runs = np.insert(runs, COUNT, found[:, 2], axis=1)
    runs[:, NODE] -= found[:, 1]
    return runs

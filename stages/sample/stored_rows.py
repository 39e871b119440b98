"""Store the CSR that edges are drawn from, where the ingested one will not do. Later samples reuse it.

Walks follow each node's out-edges in one row, in partition order. With types, the CSR is a `Stack`.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numba import float32, float64, int32

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.stage import Context, Facts, InputError
from outcrop.pipeline.store.arrays import ColdArray, RawArray
from outcrop.stages.graph.adjacency import Adjacency, longest_row
from outcrop.stages.graph.edge_writer import write_edges
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.graph.jit.gather import gather
from outcrop.stages.graph.permutation import inverse
from outcrop.stages.graph.sort.external_sort import Entries, EntrySource, Rules
from outcrop.stages.runtime.sampler.settings import Settings
from outcrop.stages.runtime.sampler.stacked_edges import stacked_sources

MOST_DEGREE = (1 << 31) - 1
OUT = "out_offsets", "out_targets", "out_weights"
IN = "in_offsets", "in_sources", "in_weights"


def _check_degrees(offsets: DiskArray, room: int) -> None:
    if longest_row(offsets, room) > MOST_DEGREE:
        raise InputError(
            f"a node has over {MOST_DEGREE:,} out-edges, the limit for walks. Ingest with `duplicates: merge`."
        )


def _turned_round(source: EntrySource, order: ColdArray, room: int) -> Iterator[Entries]:
    """Yield edges with a row for each `src`, by position."""
    position = inverse(order.load())
    for rows, columns, weights in source(room):
        yield gather(position, columns), gather(position, rows), weights


def store_rows(context: Context, graph: GraphFacts, settings: Settings) -> tuple[Adjacency, list[RawArray]]:
    """Return the CSR. For a weighted walk, also return the running sums of each row's weights, and the rows' totals."""
    source, draft, stack = context.inputs["input"], context.draft, settings.stack
    if not (walks := settings.algorithm().kind == "walk") and not stack:
        return Adjacency.stored(source), []
    names, summed = OUT if walks else IN, walks and settings.weighted
    weighted = settings.weighted if stack else graph.weighted

    def rows() -> Facts:
        if stack:
            sources = stacked_sources(context.tasks, source, stack, weighted)
            return write_edges(context, sources, Rules(stack.rows, weighted), stack.edges, names=names)
        shares = Adjacency.stored(source).shares(context.tasks)
        sources = [partial(_turned_round, share, source.cold("order")) for share in shares]
        return write_edges(context, sources, Rules(graph.nodes, graph.weighted), graph.edges, 8 * graph.nodes, OUT)

    def sums() -> Facts:
        targets = draft.raw("sums", (edges.edges,), np.float64), draft.raw("totals", (edges.nodes,), np.float64)
        context.tasks.run_one(
            "adding weights", partial(_write_sums, edges, *targets), fixed=8 * edges.nodes, useful=32 * MIB
        )
        return {}

    layout = stack and [stack.outward, stack.rows, weighted, [repr(replace(each, fanouts=())) for each in stack.sheets]]
    depends_on = [layout or source.contents("order"), source.contents("edges")]
    draft.piece("rows", depends_on, rows)
    edges = Adjacency(draft.made(names[0]), [draft.made(names[1])], [draft.made(names[2])] if weighted else [])
    if walks and edges.edges > MOST_DEGREE:
        context.tasks.run_one("counting rows", partial(_check_degrees, edges.offsets), useful=0)
    if summed:
        draft.piece("sums", depends_on, sums)
    return edges, [draft.made(name) for name in ("sums", "totals") if summed]


def _write_sums(edges: Adjacency, sums: RawArray, target: RawArray, room: int) -> None:
    totals = np.zeros(edges.nodes)
    sums.write(0, len(sums), (_running_sums(rows, weights, totals) for rows, _, weights in edges.entries(room)))
    target.write(0, len(target), [totals])


@kernel(given(int32), given(float32), float64[::1])
def _running_sums(rows: np.ndarray, weights: np.ndarray, totals: np.ndarray) -> np.ndarray:
    sums = np.empty(len(rows))
    for edge, row in enumerate(rows):
        totals[row] += weights[edge]
        sums[edge] = totals[row]
    return sums

"""Refuse edge weights that cannot be probabilities."""

from bisect import bisect_right
from collections.abc import Callable
from functools import partial

from outcrop.pipeline.stage import InputError, Result
from outcrop.pipeline.store.arrays import ColdArray
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.node_types import node_types
from outcrop.stages.graph.sort.external_sort import EntrySource
from outcrop.stages.runtime.sampler.stack import Stack
from outcrop.stages.runtime.sampler.stacked_edges import followed_edges


def weight_check(graph: Result, stack: Stack | None) -> Callable[[int], None]:
    """Return the task that checks the edges which may be drawn. It takes its room."""
    ids = [each.cold("ids") for each in node_types(graph)]
    return partial(_check, followed_edges(graph, stack), GraphFacts(**graph.facts), ids)


def _check(edges: EntrySource, graph: GraphFacts, ids: list[ColdArray], room: int) -> None:
    def named(row: int) -> str:
        number = bisect_right(graph.firsts, row) - 1
        return f"{graph.types[number].name} {ids[number].item(row - graph.firsts[number])!r}".lstrip()

    for rows, columns, weights in edges(room):
        if weights.min(initial=0) < 0:
            at = int(weights.argmin())
            raise InputError(
                f"the edge from {named(int(columns[at]))} to {named(int(rows[at]))} has the weight {weights[at]:g}, "
                "which cannot be a chance. Make the weights positive or zero, or remove `weighted`."
            )

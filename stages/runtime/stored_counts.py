"""What a stored result tells the plan of several ranks."""

from functools import partial
from typing import TYPE_CHECKING

from outcrop.pipeline.stage import Result
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.node_types import node_types
from outcrop.stages.runtime.planner.estimate import Known
from outcrop.stages.runtime.planner.placement import Planner
from outcrop.stages.runtime.program.program import LISTED

if TYPE_CHECKING:
    from outcrop.stages.runtime.scan.counted_routes import CountedRoutes


def known_from(stored: Result | None, graph: GraphFacts, labelled: bool = False) -> Known:
    """`stored` is the graph's tiles, or a result that they will be made from. Splits may have only `labelled` nodes."""
    if not stored or (stored.facts.get("nodes"), stored.facts.get("parts")) != (graph.nodes, graph.parts):
        return Known()
    if "tiles" in stored.kinds and GraphFacts(**stored.facts) == graph:
        return Known(count=partial(_count, stored, labelled))
    return Known(cut=stored.metrics.get("cut"), expansion=stored.metrics.get("expansion"))


def _count(tiles: Result, labelled: bool, planner: Planner) -> "CountedRoutes | None":
    """A graph that lacks its split or its labels is refused when the stage runs, with advice."""
    from outcrop.stages.runtime.scan.counted_routes import CountedRoutes  # which loads numba

    needed = "split", *["labels"] * labelled
    for program in (each.program for each in planner.programs if each.program.target):
        if program.target == LISTED or not all(map(node_types(tiles)[program.domain].has, needed)):
            return None
    return CountedRoutes(tiles, planner, labelled)

"""Plan for several ranks before they run: from a count of their rows if the tiles are stored, and else from a guess."""

from dataclasses import dataclass, replace

import numpy as np

from outcrop.pipeline.base.sizes import format_bytes, round_up
from outcrop.pipeline.memory.budget import Budget
from outcrop.pipeline.memory.transfers import GROWTH
from outcrop.pipeline.stage import Estimate, Result
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.node_types import node_types
from outcrop.stages.runtime.planner.block_sizes import uneven_route_bytes
from outcrop.stages.runtime.planner.exchange import GuessedRoutes, Routes, Sending
from outcrop.stages.runtime.planner.placement import Plan, Planner
from outcrop.stages.runtime.planner.row_counts import OUTSIDE, Guessed, Locality
from outcrop.stages.runtime.program.program import LISTED
from outcrop.stages.runtime.program.workload import Workload

TO_COUNT = "Run the stages up to `bcsr`, and `plan` will count them"


@dataclass(frozen=True)
class SharedPlan:
    plan: Plan
    sent: list[int]  # by each rank: in an epoch, or else in the whole pass
    waiting: int  # the most that a rank holds in scratch for the leader
    counted: bool
    remark: str

    def added_to(self, estimate: Estimate) -> Estimate:
        scratch = round_up(estimate.scratch_bytes, GROWTH) + self.waiting
        schedule = f"{estimate.schedule}\n{self.remark}"
        return replace(estimate, schedule=schedule, scratch_bytes=scratch, sent=self.sent, counted=self.counted)


def share_plan(planner: Planner, workload: Workload, stored: Result | None, labelled: bool) -> SharedPlan:
    """`stored` is the graph's tiles, or a result that they will be made from."""
    graph = planner.graph
    if stored and (stored.facts.get("nodes"), stored.facts.get("parts")) != (graph.nodes, graph.parts):
        stored = None
    if any(each.program.target == LISTED for each in planner.programs):
        return guess_plan(planner, workload, None, "The rows are a guess, for all nodes in place of those listed")
    if (
        stored
        and "tiles" in stored.kinds
        and GraphFacts(**stored.facts) == graph
        and _has_splits(planner, stored, labelled)
    ):
        return _count(planner, workload, stored, labelled)
    if stored and {"cut", "expansion"} <= stored.metrics.keys():
        locality = Locality.of(graph, planner.hardware.ranks, stored.metrics["cut"], stored.metrics["expansion"])
        return guess_plan(planner, workload, locality, f"The rows are a guess from the partition's cut. {TO_COUNT}")
    basis = f"The rows are a guess, for a partition that {OUTSIDE:.0%} of the edges leave. {TO_COUNT}"
    return guess_plan(planner, workload, None, basis)


def _has_splits(planner: Planner, tiles: Result, labelled: bool) -> bool:
    """Without them the stage is refused when it runs, with advice."""
    targets = {each.program.domain for each in planner.programs if each.program.target}
    return all(node_types(tiles)[at].has(name) for at in targets for name in ("split", *["labels"] * labelled))


def guess_plan(planner: Planner, workload: Workload, locality: Locality | None, basis: str) -> SharedPlan:
    graph, ranks = planner.graph, planner.hardware.ranks
    counts = Guessed(planner.programs, graph, ranks, locality or Locality.of(graph, ranks))
    routes = GuessedRoutes(counts, graph, ranks, planner.blocking.rows)
    return _project(replace(planner, counts=counts), workload, routes, basis)


def _count(planner: Planner, workload: Workload, tiles: Result, labelled: bool) -> SharedPlan:
    from outcrop.stages.runtime.scan.counted_routes import CountedRoutes  # which loads numba

    routes = CountedRoutes(tiles, planner, labelled, Budget(planner.hardware.resources.whole, 0))
    blocking, more = (
        planner.blocking,
        uneven_route_bytes(planner.programs, planner.graph, routes.host, planner.hardware.ranks),
    )
    blocking = replace(blocking, resident=blocking.resident + more, host=blocking.host and blocking.host + more)
    planner = replace(planner, blocking=blocking, counts=routes.host)
    return replace(_project(planner, workload, routes, "The rows are counted in the stored tiles"), counted=True)


def _project(planner: Planner, workload: Workload, routes: Routes, basis: str) -> SharedPlan:
    sending = Sending(planner, plan := planner.place(), routes)
    if training := [each for each in planner.programs if each.program.training]:
        sent, when = sending.run(training[0], workload.weight_bytes), "an epoch"
    else:
        sent, when = np.sum([sending.run(each, 0) for each in planner.programs], 0), "in all"
        sent += routes.setup / len(sent)
    remark = f"the ranks exchange about {format_bytes(int(sent.sum()))} {when}. {basis}"
    if sending.packed:
        remark += f"\n{sending.packed / sent.sum():.0%} of that is packed rows, whose share of non-zeros is supposed"
    waiting = max(int(sending.results(each).max()) for each in planner.programs)
    return SharedPlan(plan, [round(each) for each in sent.tolist()], waiting, False, remark)

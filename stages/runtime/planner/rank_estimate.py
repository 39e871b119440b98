"""Plan for several ranks before they run: from a count of their rows if the tiles are stored, and else from a guess."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from outcrop.pipeline.base.sizes import format_bytes, round_up
from outcrop.pipeline.memory.transfers import GROWTH
from outcrop.pipeline.stage import Estimate
from outcrop.stages.runtime.planner.exchange import GuessedRoutes, Routes, Sending
from outcrop.stages.runtime.planner.placement import Plan, Planner
from outcrop.stages.runtime.planner.row_counts import OUTSIDE, Guessed, Locality
from outcrop.stages.runtime.program.program import ALL, LISTED
from outcrop.stages.runtime.program.workload import Workload

MOST_GROWTH = 2  # of a declared density, in which a ReLU passes half of its values
TO_COUNT = "Run the stages up to `bcsr`, and `plan` will count them"


@dataclass(frozen=True)
class SharedPlan:
    plan: Plan
    owned: list[int]
    sent: list[int]  # by each rank: in an epoch, or else in the whole pass
    bounds: tuple[int, int]  # of their sum, whatever the density of packed rows
    waiting: int  # the most that a rank holds in scratch for the leader
    remark: str
    counted: bool = False

    def added_to(self, estimate: Estimate) -> Estimate:
        return replace(
            estimate,
            schedule=f"{estimate.schedule}\n{self.remark}",
            scratch_bytes=round_up(estimate.scratch_bytes, GROWTH) + self.waiting,
            owned=self.owned,
            sent=self.sent,
            sent_bounds=self.bounds,
            counted=self.counted,
        )


def counted_plan(planner: Planner, workload: Workload, routes: Routes) -> SharedPlan:
    shared = _project(planner.counted(routes.counts), workload, routes, "The rows are counted in the stored tiles")
    return replace(shared, counted=True)


def guessed_plan(planner: Planner, workload: Workload, cut: float | None, expansion: float | None) -> SharedPlan:
    """The last two are the figures of the graph's partition, if they are known."""
    graph, ranks = planner.graph, planner.hardware.ranks
    counts = Guessed(planner.programs, graph, ranks, Locality.of(graph, ranks, cut, expansion))
    basis = f"for a partition that {OUTSIDE:.0%} of the edges leave" if cut is None else "from the partition's cut"
    advice = "It is for all nodes, not those listed" if planner.programs[-1].program.target == LISTED else TO_COUNT
    routes = GuessedRoutes(counts, graph, ranks, planner.blocking.rows)
    return _project(replace(planner, counts=counts), workload, routes, f"The rows are a guess {basis}. {advice}")


def _project(planner: Planner, workload: Workload, routes: Routes, basis: str) -> SharedPlan:
    plan = planner.place()
    training = [each for each in planner.programs if each.program.training]

    def project(growth: float) -> np.ndarray:
        runs = map(
            partial(Sending(planner, plan, routes, growth).run, workload.weight_bytes), training or planner.programs
        )
        return sum(runs, np.full(planner.hardware.ranks, routes.setup * (not training) / planner.hardware.ranks))

    sent, least, most = (
        project(1).round().astype(int).tolist(),
        round(project(0).sum()),
        round(project(MOST_GROWTH).sum()),
    )
    remark = f"the ranks exchange about {format_bytes(sum(sent))} {'an epoch' if training else 'in all'}. {basis}"
    if least < most:
        remark += (
            "\nthat is with the zeros of a new model in packed rows; a trained one may exchange "
            f"from {format_bytes(least)} to {format_bytes(most)}"
        )
    waiting = max(int(Sending(planner, plan, routes).results(each).max()) for each in planner.programs)
    owned = np.sum([routes.rows(None, ALL, at) for at in range(len(planner.graph.types))], 0).astype(int).tolist()
    return SharedPlan(plan, owned, sent, (least, most), waiting, remark)

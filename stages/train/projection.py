"""What running a model would take, for `outcrop plan`. It asks the planner that the run itself asks."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from outcrop.pipeline.sizes import format_bytes
from outcrop.pipeline.stage import Estimate, Facts
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.train.blocking import SLOTS_AHEAD, Blocking
from outcrop.stages.train.graph import Program
from outcrop.stages.train.models import Model
from outcrop.stages.train.placement import Layout, Planner, choose_blocking, guess_row_count
from outcrop.stages.train.sweeps import Schedule, schedule

WEIGHT_COPIES = 7  # weights, gradients, two moments, the best so far, and the optimiser's temporaries


def weight_bytes(model: Model) -> int:
    return 4 * sum(map(math.prod, model.shapes.values()))


def model_memory(model: Model, threads: int) -> int:
    """Return what a model takes beside the graph data. Each slot has gradients of its own."""
    return weight_bytes(model) * (WEIGHT_COPIES + threads + SLOTS_AHEAD)


def project(
    model: Model, programs: Sequence[Program], graph: GraphFacts, buffers: int, threads: int, facts: Facts
) -> Estimate:
    schedules = [schedule(program) for program in programs]
    blocking = choose_blocking(schedules, graph, buffers, threads)
    sure = replace(graph, nodes=max(1, graph.sure_nodes), edges=0 if graph.guessed else graph.edges)

    planner = Planner(schedules, graph, blocking, partial(guess_row_count, graph))
    placement = planner.place(max(buffers, blocking.least))
    main = max(schedules, key=lambda each: (each.program.name == "train", each.program.runs))
    return Estimate(
        facts,
        schedule=describe(main, blocking, placement.layouts[main.program.name]),
        least_buffers=choose_blocking(schedules, sure, 0, threads).least,
        buffers=blocking.resident + blocking.ring + placement.constant_bytes + placement.shared_bytes,
        store_bytes=weight_bytes(model),
        scratch_bytes=max(layout.scratch for layout in placement.layouts.values()),
        other_memory=model_memory(model, threads),
    )


def describe(schedule: Schedule, blocking: Blocking, layout: Layout) -> str:
    spilled, each = len(schedule.stored) - len(layout.kept), "an epoch" if schedule.program.name == "train" else "it"
    return (
        f"slab schedule: {len(layout.passes)} aggregation(s) in {sum(layout.passes.values())} pass(es) over the tiles, "
        f"blocks of {blocking.rows:,} rows, {blocking.lanes} thread(s)\n"
        f"{len(layout.kept)} activation(s) stay in memory and {spilled} may spill; "
        f"{each} reads about {format_bytes(layout.read)} and writes {format_bytes(layout.written)}"
    )

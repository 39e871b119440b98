"""Run `sample`: find the starts, share the instances out among processes, and store what they drew."""

from functools import partial

import numpy as np

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.sizes import GIB, MIB, ceil_div, ranges, round_up
from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.stage.context import Context
from outcrop.pipeline.stage.protocol import Facts, Outcome
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.edge_writer import copy_joined
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.io.ids.start_nodes import Starts, find_starts
from outcrop.stages.sample import GPU_LIBRARIES, MOST_INSTANCES, Sample
from outcrop.stages.sample.layout import check_weights, lay_out
from outcrop.stages.sample.needs import Needs, OnGpu, WalkShape, split_needs
from outcrop.stages.sample.subgraphs import Subgraphs
from outcrop.stages.sample.walking import Walk

MOST_WALK_BYTES, MOST_SUBGRAPHS = 16 * GIB, 1 << 24  # for one task, so that a crash loses minutes


def sample(stage: Sample, context: Context) -> Outcome:
    source, tasks = context.inputs["input"], context.tasks
    graph, kind = GraphFacts(**source.facts), stage.find_algorithm().kind
    starts = find_starts(tasks, source.cold("ids"), stage.starts, stage.repeats)
    if starts.count > MOST_INSTANCES:
        raise InputError(f"that is {starts.count:,} instances, and the limit is {MOST_INSTANCES:,}. Lower `repeats`.")
    if stage.weighted and graph.weighted:
        tasks.run_one(
            "checking weights", partial(check_weights, Adjacency.stored(source), source.cold("ids")), useful=32 * MIB
        )
    elif stage.weighted:
        context.say("warning: the graph has no weights, so `weighted` changes nothing. Name them in `edges.weight`")
    needs, on_gpu = split_needs(stage, graph, starts.count, context.resources)
    if on_gpu:
        tasks.budget.expect(*GPU_LIBRARIES)
    done = (_walks if kind == "walk" else _subgraphs)(stage, graph, starts, needs, on_gpu, context)
    context.draft.refer(source, "ids")
    steps, read, seconds = (sum(each[key] for each in done) for key in ("steps", "bytes_read", "seconds"))
    rate = steps / seconds * min(len(done), tasks.processes)
    metrics = {"instances": starts.count, "steps": steps, "steps_per_second": rate, "bytes_read": read}
    metrics["peak_device_bytes"] = max(each["peak_device_bytes"] for each in done)
    return Outcome({"kind": kind, "length": stage.length}, metrics)


def _size(tasks: Tasks, needs: Needs, spare: int) -> int:
    """Return the bytes of a task, which has a process's threads to itself."""
    tasks.budget.require(needs.least + LEAST_ROOM)
    return max(needs.least, min(tasks.budget.free - spare, needs.useful(tasks.threads_each)))


def _walks(
    stage: Sample, graph: GraphFacts, starts: Starts, needs: Needs, on_gpu: OnGpu | None, context: Context
) -> list[Facts]:
    tasks, weighted = context.tasks, stage.weighted and graph.weighted
    arrays, size = lay_out(context, graph, weighted), _size(tasks, needs, LEAST_ROOM)
    width = WalkShape(stage.find_algorithm(), weighted, stage.length, stage.pool).width
    target = context.draft.raw("walks", (starts.count, width), np.int32)
    walk = Walk(
        stage,
        arrays,
        context.inputs["input"].cold("order"),
        starts,
        target,
        needs.share(size, tasks.threads_each),
        tasks.scratch,
        on_gpu,
    )
    count = round_up(target.nbytes // MOST_WALK_BYTES + 1, tasks.processes)
    spans = target.chunk_ranges(ceil_div(len(target.chunk_ranges()), count))
    return tasks.run("walking", [partial(walk.run, *span) for span in spans], fixed=size, useful=0, alone=True)


def _subgraphs(
    stage: Sample, graph: GraphFacts, starts: Starts, needs: Needs, on_gpu: OnGpu | None, context: Context
) -> list[Facts]:
    tasks, edges = context.tasks, Adjacency.stored(context.inputs["input"])
    size = _size(tasks, needs, LEAST_ROOM)
    edges = edges if needs.edge_bytes > 4 else edges.unweighted()
    work = Subgraphs(stage, edges, starts, needs, needs.share(size, tasks.threads_each), tasks.scratch, on_gpu)
    spans = ranges(
        0, starts.count, ceil_div(starts.count, round_up(starts.count // MOST_SUBGRAPHS + 1, tasks.processes))
    )
    done = tasks.run("sampling", [partial(work.run, *span) for span in spans], fixed=size, useful=16 * MIB, alone=True)
    runs, sources = zip(*(pair for _, spills in done for pair in spills), strict=True)
    shapes = {"runs": (runs, (sum(map(len, runs)), 4)), "sources": (sources, (sum(map(len, sources)),))}
    copy_joined(
        tasks, "writing", [(parts, context.draft.raw(name, shape, np.int32)) for name, (parts, shape) in shapes.items()]
    )
    return [metrics for metrics, _ in done]

"""Run `sample`: find the starts, share the instances out among processes, and store what they drew."""

from functools import partial

import numpy as np

from outcrop.pipeline.base.sizes import GIB, MIB, ceil_div, ranges, round_up
from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.stage import Context, Facts, InputError, Outcome
from outcrop.pipeline.store.arrays import RawArray
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.edge_writer import copy_joined
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.io.ids.start_nodes import find_starts
from outcrop.stages.runtime.sampler.sampler_memory import WalkShape, split_needs
from outcrop.stages.runtime.sampler.weight_check import check_weights
from outcrop.stages.sample import GPU_LIBRARIES, MOST_INSTANCES, Sample
from outcrop.stages.sample.out_edges import store_out_edges
from outcrop.stages.sample.sample_task import SampleTask

MOST_WALK_BYTES, MOST_SUBGRAPHS = 16 * GIB, 1 << 24  # for one task, so that a crash loses minutes


def sample(stage: Sample, context: Context) -> Outcome:
    source, tasks = context.inputs["input"], context.tasks
    graph, edges = GraphFacts(**source.facts), Adjacency.stored(source)
    settings = stage.settings.for_graph(graph, stage.input)
    starts = find_starts(tasks, source.cold("ids"), stage.starts, stage.repeats)
    if starts.count > MOST_INSTANCES:
        raise InputError(f"that is {starts.count:,} instances, and the limit is {MOST_INSTANCES:,}. Lower `repeats`.")
    if settings.weighted:
        tasks.run_one("checking weights", partial(check_weights, edges, source.cold("ids")), useful=32 * MIB)
    elif stage.weighted:
        context.say("warning: the graph has no weights, so `weighted` changes nothing. Name them in `edges.weight`")
    needs, on_gpu = split_needs(settings, graph, starts.count, context.resources)
    if on_gpu:
        tasks.budget.expect(*GPU_LIBRARIES)
    kind = settings.algorithm().kind
    edges, sums = store_out_edges(context, graph, settings.weighted) if kind == "walk" else (edges, [])
    tasks.budget.require(needs.least + LEAST_ROOM)
    size = max(needs.least, min(tasks.budget.free - LEAST_ROOM, needs.useful(tasks.threads_each)))
    shares = needs.share(size, tasks.threads_each)
    task = SampleTask(settings, edges, starts, needs, on_gpu, shares, context.resources, tasks.scratch)
    done = _walks(task, sums, size, context) if kind == "walk" else _subgraphs(task, size, context)
    context.draft.refer(source, "ids")
    steps, read, seconds = (sum(each[key] for each in done) for key in ("steps", "bytes_read", "seconds"))
    rate = steps / seconds * min(len(done), tasks.processes)
    metrics = {"instances": starts.count, "steps": steps, "steps_per_second": rate, "bytes_read": read}
    metrics["peak_device_bytes"] = max(each["peak_device_bytes"] for each in done)
    return Outcome({"kind": kind, "length": stage.length}, metrics)


def _walks(task: SampleTask, sums: list[RawArray], size: int, context: Context) -> list[Facts]:
    tasks, order = context.tasks, context.inputs["input"].cold("order")
    target = context.draft.raw("walks", (task.starts.count, WalkShape(task.settings).width), np.int32)
    count = round_up(target.nbytes // MOST_WALK_BYTES + 1, tasks.processes)
    spans = target.chunk_ranges(ceil_div(len(target.chunk_ranges()), count))
    calls = [partial(task.walk, sums, order, target, *span) for span in spans]
    return tasks.run("walking", calls, fixed=size, useful=0, alone=True)


def _subgraphs(task: SampleTask, size: int, context: Context) -> list[Facts]:
    tasks, count = context.tasks, task.starts.count
    spans = ranges(0, count, ceil_div(count, round_up(count // MOST_SUBGRAPHS + 1, tasks.processes)))
    calls = [partial(task.subgraphs, *span) for span in spans]
    done = tasks.run("sampling", calls, fixed=size, useful=16 * MIB, alone=True)
    runs, sources = zip(*(pair for _, spills in done for pair in spills), strict=True)
    runs_array = context.draft.raw("runs", (sum(map(len, runs)), 4), np.int32)
    sources_array = context.draft.raw("sources", (sum(map(len, sources)),), np.int32)
    copy_joined(tasks, "writing", [(runs, runs_array), (sources, sources_array)])
    return [metrics for metrics, _ in done]

"""Run `sample`: find the starts, share the instances out among processes, and store what they drew."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from outcrop.pipeline.base.sizes import GIB, MIB, ceil_div, ranges, round_up
from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.stage import Context, Facts, InputError, Outcome
from outcrop.pipeline.store.arrays import RawArray
from outcrop.stages.graph.edge_writer import copy_joined
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.node_types import node_types
from outcrop.stages.io.ids.start_nodes import Starts, find_starts
from outcrop.stages.runtime.sampler.sampler_memory import WalkShape, split_needs
from outcrop.stages.runtime.sampler.stack import Links
from outcrop.stages.runtime.sampler.stacked_edges import all_relation_names
from outcrop.stages.runtime.sampler.weight_check import weight_check
from outcrop.stages.sample import GPU_LIBRARIES, MOST_INSTANCES, Sample
from outcrop.stages.sample.sample_task import SampleTask
from outcrop.stages.sample.stored_rows import store_rows

MOST_WALK_BYTES, MOST_SUBGRAPHS = 16 * GIB, 1 << 24  # for one task, so that a crash loses minutes


def sample(stage: Sample, context: Context) -> Outcome:
    source, tasks = context.inputs["input"], context.tasks
    graph, relations = GraphFacts(**source.facts), all_relation_names(source)
    settings = stage.settings.for_graph(graph, stage.input, relations)
    starts = _starts(stage, graph, context)
    if starts.count > MOST_INSTANCES:
        raise InputError(f"that is {starts.count:,} instances, and the limit is {MOST_INSTANCES:,}. Lower `repeats`.")
    if settings.weighted:
        tasks.run_one("checking weights", weight_check(source, settings.stack), useful=32 * MIB)
    elif stage.weighted:
        context.say("warning: the graph has no weights, so `weighted` changes nothing. Name them in `edges.weight`")
    if context.resources.names_gpu:
        tasks.budget.expect(*GPU_LIBRARIES)
    kind, (edges, sums) = settings.algorithm().kind, store_rows(context, graph, settings)
    facts: Facts = {"kind": kind, "length": stage.length}
    if (settings := settings.counted(edges.edges)).stack and kind != "walk":
        facts["links"] = Links(graph, relations).names
    if graph.node_types:
        facts |= {"types": [each.name for each in graph.types], "firsts": graph.firsts}
    needs, on_gpu = split_needs(settings, graph, starts.count, context.resources)
    tasks.budget.require(needs.least + LEAST_ROOM)
    size = max(needs.least, min(tasks.budget.free - LEAST_ROOM, needs.useful(tasks.threads_each)))
    shares = needs.share(size, tasks.threads_each)
    task = SampleTask(settings, edges, starts, needs, on_gpu, shares, context.resources, tasks.scratch)
    done = _walks(task, sums, size, context) if kind == "walk" else _subgraphs(task, size, context)
    for each in node_types(source):
        context.draft.refer(each, "ids")
    steps, read, seconds = (sum(each[key] for each in done) for key in ("steps", "bytes_read", "seconds"))
    rate = steps / seconds * min(len(done), tasks.processes)
    metrics = {"instances": starts.count, "steps": steps, "steps_per_second": rate, "bytes_read": read}
    metrics["peak_device_bytes"] = max(each["peak_device_bytes"] for each in done)
    return Outcome(facts, metrics)


@dataclass(frozen=True)
class _StartsOfType(Starts):
    first: int  # the ingest row at which the type begins

    def rows(self, low: int, high: int) -> np.ndarray:
        return super().rows(low, high) + self.first


def _starts(stage: Sample, graph: GraphFacts, context: Context) -> Starts:
    if (number := stage.start_number(graph)) is None:
        return Starts(None, graph.nodes * stage.repeats, stage.repeats)
    ids = node_types(context.inputs["input"])[number].cold("ids")
    found = find_starts(context.tasks, ids, stage.starts, stage.repeats)
    if not found.count:
        raise InputError(f"there is no node of the type {graph.types[number].name} to start from. Choose another.")
    return _StartsOfType(found.listed, found.count, found.repeats, graph.firsts[number])


def _walks(task: SampleTask, sums: list[RawArray], size: int, context: Context) -> list[Facts]:
    tasks, order = context.tasks, None if task.settings.stack else context.inputs["input"].cold("order")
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
    runs_array = context.draft.raw("runs", (sum(map(len, runs)), runs[0].shape[1]), np.int32)
    sources_array = context.draft.raw("sources", (sum(map(len, sources)),), np.int32)
    copy_joined(tasks, "writing", [(runs, runs_array), (sources, sources_array)])
    return [metrics for metrics, _ in done]

"""The memory and disk that `sample` is expected to take."""

from outcrop.pipeline.base.sizes import format_bytes
from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.memory.devices import choose_device
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.stage.protocol import Estimate
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.kernels.hardware import Hardware
from outcrop.stages.runtime.sampler.sampler_memory import WalkShape, gpu_shares, split_needs
from outcrop.stages.sample import Sample


def project(stage: Sample, graph: GraphFacts, instances: int, buffers: int, resources: Resources) -> Estimate:
    settings = stage.settings.for_graph(graph, stage.input)
    (needs, on_gpu), algorithm = split_needs(settings, graph, instances, resources), settings.algorithm()
    threads, where, device_bytes = resources.thread_count(), "each worker's GPU" if on_gpu else "the CPU", 0
    size = max(needs.least, min(buffers - LEAST_ROOM, needs.useful(threads)))
    shares = needs.share(size, threads)
    if on_gpu and not resources.cluster and (gpu := choose_device(resources).gpu) and not graph.guessed:
        hardware = Hardware(resources, 0, gpu, gpu.memory)
        shares, where = gpu_shares(on_gpu.needs, hardware), str(gpu)
        device_bytes = on_gpu.needs.fixed + shares.cache + shares.work
    held = "all edges in memory" if shares.resident else f"edges through {format_bytes(shares.cache)} of pages"
    if algorithm.kind == "walk":
        output = 4 * instances * WalkShape.of(settings).width
        stored = output + graph.edges * needs.edge_bytes + needs.fixed
        scratch = max(16 * graph.edges, 2 * output * (not shares.resident))
    else:
        degree, drawn, frontier = graph.edges / graph.nodes, 0.0, 1.0
        for fanout in settings.fanouts:
            each = degree if fanout < 0 else fanout if stage.replace or algorithm.pooled else min(fanout, degree)
            frontier = min(
                graph.edges,
                min(each, 2) * frontier if algorithm.count else each * (1 if algorithm.pooled else frontier),
            )
            drawn += frontier
        stored = scratch = int(6 * instances * drawn)
    return Estimate(
        {},
        schedule=f"{stage.algorithm} on {where}, {held}, {shares.threads} thread(s)",
        least_buffers=0 if graph.guessed else max(needs.least, graph.index_bytes * bool(stage.starts)) + LEAST_ROOM,
        buffers=size + LEAST_ROOM,
        store_bytes=stored,
        scratch_bytes=scratch,
        device_bytes=device_bytes,
        rough=algorithm.kind != "walk" or not isinstance(stage.starts, tuple | None),
    )

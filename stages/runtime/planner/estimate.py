"""What running a model would take, for `outcrop plan`. It asks the planner that the run itself asks."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from outcrop.pipeline.base.sizes import format_bytes
from outcrop.pipeline.memory.devices import choose_device
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.stage.protocol import Estimate, Facts
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.jit.libraries import kernel_libraries
from outcrop.stages.kernels.hardware import CPU_SLOTS_AHEAD, Hardware, blas_workspace
from outcrop.stages.nn.core.model import Model
from outcrop.stages.runtime.planner.block_sizes import Blocking, leanest_blocking
from outcrop.stages.runtime.planner.placement import (
    SPILLS,
    Placement,
    Planner,
    choose_blocking,
    choose_schedules,
    guess_row_count,
)
from outcrop.stages.runtime.planner.traffic import Cost
from outcrop.stages.runtime.program.program import Program
from outcrop.stages.runtime.program.scans import Schedule, schedule

WEIGHT_COPIES = 7  # weights, gradients, two moments, the best so far, and the optimiser's temporaries
STORED_COPIES = 5  # the kept weights, and the state to go on from


def weight_bytes(model: Model) -> int:
    return 4 * sum(map(math.prod, model.shapes.values()))


def model_memory(model: Model, hardware: Hardware) -> int:
    """Return what a model takes beside the graph data. A CPU's slots have gradients, but for sparse features'."""
    copies = WEIGHT_COPIES + (slots := 0 if hardware.gpu else hardware.lanes + CPU_SLOTS_AHEAD)
    if not model.autograd:  # a lane also transposes one weight and its gradient
        shared = 4 * sum(math.prod(model.shapes[name]) for name in model.by_column)
        dense = (shape for name, shape in model.shapes.items() if name not in model.by_column)
        turned = 8 * hardware.lanes * max(map(math.prod, dense), default=0)
        return (weight_bytes(model) + 512 * len(model.shapes)) * copies - shared * slots + turned
    # Each lane makes gradients before it adds them, and on a GPU autograd's own thread multiplies too.
    blas = blas_workspace(hardware.gpu_limit) if hardware.gpu else 0
    return (weight_bytes(model) + 512 * len(model.shapes)) * (copies + 2 * hardware.lanes) + blas


def model_libraries(resources: Resources) -> set[str]:
    return kernel_libraries("kernels/cpu") | ({"torch", "cupy"} if choose_device(resources).gpu else {"torch"})


def project(
    model: Model,
    choices: Sequence[Sequence[Program]],
    graph: GraphFacts,
    buffers: int,
    resources: Resources,
    facts: Facts,
) -> Estimate:
    choice = choose_device(resources)
    hardware = Hardware(resources, buffers, choice.gpu, choice.gpu.memory if choice.gpu else 0)
    model_bytes = model_memory(model, hardware)
    if buffers != resources.buffers:  # it is what `memory` leaves, which the model shares
        buffers = max(0, buffers - model_bytes)
    hardware = replace(hardware, buffers=buffers, model_bytes=model_bytes)
    sure = replace(graph, nodes=max(1, graph.sure_nodes), edges=0 if graph.guessed else graph.edges)
    schedules = choose_schedules(choices, graph, hardware)
    lean = leanest_blocking(list(map(schedule, choices[-1])), sure, hardware)
    least_buffers = hardware.least_buffers(lean.least, lean.least_host)

    blocking = choose_blocking(schedules, graph, hardware)
    placement = Planner(schedules, graph, hardware, blocking, partial(guess_row_count, graph)).place()
    main = max(schedules, key=lambda each: (each.program.name == "train", each.program.runs))
    memory = blocking.resident + blocking.ring + placement.constant_bytes + placement.shared_bytes
    memory += placement.loose + placement.row_lists
    on_host = max(blocking.least_host, blocking.host + placement.loose_on_host + sum(placement.cached.values()))
    return Estimate(
        facts,
        schedule=f"{choice}\n{describe(main, blocking, placement)}",
        least_buffers=least_buffers,
        buffers=on_host if choice.gpu else memory,
        store_bytes=STORED_COPIES * weight_bytes(model),
        scratch_bytes=max(0, max(layout.scratch for layout in placement.layouts.values()) - placement.cached[SPILLS]),
        other_memory=hardware.model_bytes,
        device_bytes=memory + hardware.gpu_overhead(min(hardware.gpu_limit, 2 * memory)) if choice.gpu else 0,
    )


def describe(schedule: Schedule, blocking: Blocking, placement: Placement) -> str:
    layout = placement.layouts[schedule.program.name]
    spilled, each = len(schedule.stored) - len(layout.kept), "an epoch" if schedule.program.name == "train" else "it"
    cached = ", ".join(f"{name} {format_bytes(size)}" for name, size in placement.cached.items() if size)
    layers: dict[str, list[Cost]] = {}
    # A sweep with no step across the edges is put down to the layer that follows it.
    step = schedule.crossings[-1] if schedule.crossings else None
    for sweep, cost in reversed(list(zip(schedule.sweeps, layout.costs, strict=True))):
        step = sweep.aggregate or step
        layers.setdefault(f"{step.layer}: {step.schedule}" if step else "rows alone", []).append(cost)
    order = [f"{step.layer}: {step.schedule}" for step in schedule.crossings]
    passes = sum(cost.passes for sweep, cost in zip(schedule.sweeps, layout.costs, strict=True) if sweep.aggregate)
    lines = [
        f"{len(order)} aggregation(s) in {passes} pass(es) over the tiles, "
        f"blocks of {blocking.rows:,} rows, {blocking.lanes} thread(s)",
        *(f"layer {name} schedule; {_moved(layers[name])}" for name in dict.fromkeys(order)),
        f"{len(layout.kept)} activation(s) stay in {'the GPU' if blocking.on_gpu else 'memory'} "
        f"and {spilled} may spill; {each} {_moved(layout.costs)}",
    ]
    return "\n".join(lines + [f"pinned host memory stands in for the disk: {cached}"] * bool(cached))


def _moved(costs: list[Cost]) -> str:
    read, written = sum(cost.read for cost in costs), max(0, sum(cost.written for cost in costs))
    return (
        f"reads about {format_bytes(read)} and writes {format_bytes(written)}" if read or written else "needs no disk"
    )

"""What a workload would take, for `outcrop plan`. A session asks the same planner."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from outcrop.pipeline.base.sizes import format_bytes
from outcrop.pipeline.memory.devices import choose_device
from outcrop.pipeline.stage import Estimate, Resources
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.jit.libraries import kernel_libraries
from outcrop.stages.kernels.hardware import Hardware
from outcrop.stages.runtime.planner.block_sizes import leanest_blocking
from outcrop.stages.runtime.planner.placement import SPILLS, Plan, Planner
from outcrop.stages.runtime.planner.search import choose_planner, set_aside
from outcrop.stages.runtime.planner.traffic import Cost
from outcrop.stages.runtime.program.workload import Workload

if TYPE_CHECKING:
    from outcrop.stages.runtime.planner.exchange import Routes


@dataclass(frozen=True)
class Known:
    """What the plan of several ranks may use beside the graph's facts."""

    count: "Callable[[Planner], Routes | None] | None" = None  # goes through the stored tiles
    cut: float | None = None  # these two are a stored partition's metrics
    expansion: float | None = None
    reserved: int = 0  # of `buffers`, before the session is prepared


UNKNOWN = Known()


def session_libraries(resources: Resources) -> set[str]:
    return kernel_libraries("kernels/cpu") | ({"torch", "cupy"} if choose_device(resources).gpu else {"torch"})


def estimate_session(
    workload: Workload,
    graph: GraphFacts,
    buffers: int,
    resources: Resources,
    ranks: int = 1,
    known: Known = UNKNOWN,
) -> Estimate:
    """`buffers` and `resources` are one rank's, and so is this. The stage adds its facts, and what it stores."""
    choice = choose_device(resources)
    hardware = Hardware(resources, buffers, choice.gpu, choice.gpu.memory if choice.gpu else 0, ranks=ranks)
    model_bytes = workload.model_bytes(hardware)
    if buffers != resources.buffers:  # it is what `memory` leaves, which the model shares
        buffers = max(0, buffers - model_bytes)
    hardware = replace(hardware, buffers=max(0, buffers - known.reserved), model_bytes=model_bytes)
    least_aside = workload.aside(hardware)[0].host if workload.aside else 0
    aside, hardware = set_aside(workload, graph, hardware)
    sure = replace(graph, nodes=max(1, graph.sure_nodes), edges=0 if graph.guessed else graph.edges)
    least = leanest_blocking(workload.compiled(ranks)[-1], sure, hardware)
    least_buffers = hardware.least_buffers(least.least, least.least_host)
    planner, shared = choose_planner(workload, graph, hardware), None
    if ranks > 1:
        from outcrop.stages.runtime.planner.rank_estimate import counted_plan, guessed_plan  # which load NumPy

        if routes := known.count and known.count(planner):
            shared = counted_plan(planner, workload, routes)
        else:
            shared = guessed_plan(planner, workload, known.cut, known.expansion)
    plan = shared.plan if shared else planner.place()
    memory, blocking = plan.device_bytes, plan.blocking
    on_host = max(blocking.least_host, blocking.host + plan.heap_on_host + sum(plan.cached.values()))
    estimate = Estimate(
        {},
        schedule=f"{choice}\n{describe(plan)}",
        least_buffers=least_buffers + least_aside,
        buffers=aside.host + (on_host if choice.gpu else memory),
        store_bytes=0,
        scratch_bytes=max(0, max(layout.scratch for layout in plan.layouts.values()) - plan.cached[SPILLS]),
        other_memory=model_bytes,
        device_bytes=memory + hardware.gpu_overhead(min(hardware.gpu_limit, 2 * memory)) if choice.gpu else 0,
    )
    return shared.added_to(estimate) if shared else estimate


def describe(plan: Plan) -> str:
    """Say how the program that trains, or else the one that runs most often, will run."""
    compiled = max(plan.programs.values(), key=lambda each: (each.program.training, each.program.runs))
    program, blocking, layout = compiled.program, plan.blocking, plan.layouts[compiled.program.name]
    spilled, each = len(compiled.stored) - len(layout.kept), "an epoch" if program.training else "it"
    cached = ", ".join(f"{name} {format_bytes(size)}" for name, size in plan.cached.items() if size)
    layers, pairs = dict[str, list[Cost]](), list[str]()
    # A scan with no op that reads along edges is put down to the layer that follows it.
    op = program.edge_ops[-1] if program.edge_ops else None
    for scan, cost in reversed(list(zip(compiled.scans, layout.costs, strict=True))):
        op = scan.edge_op or op
        if scan.pair_op:
            pairs.append(f"{scan.pair_op.pairs.count:,} pairs in {cost.passes} pass(es); {_moved([cost])}")
            continue
        layers.setdefault(f"{op.layer}: {op.schedule}" if op else "rows alone", []).append(cost)
    order = [f"{op.layer}: {op.schedule}" for op in program.edge_ops]
    passes = sum(cost.passes for scan, cost in zip(compiled.scans, layout.costs, strict=True) if scan.edge_op)
    lines = [
        f"{len(order)} aggregation(s) in {passes} pass(es) over the tiles, "
        f"blocks of {blocking.rows:,} rows, {blocking.threads} thread(s)",
        *(f"layer {name} schedule; {_moved(layers[name])}" for name in dict.fromkeys(order)),
        *pairs,
        f"{len(layout.kept)} activation(s) stay in {'the GPU' if blocking.on_gpu else 'memory'} "
        f"and {spilled} may spill; {each} {_moved(layout.costs)}",
    ]
    if tables := {name for name, activation in program.activations.items() if activation.learned}:
        lines.append(f"{len(tables - plan.constants)} of the {len(tables)} part(s) of learned tables spill")
    return "\n".join(lines + [f"pinned host memory stands in for the disk: {cached}"] * bool(cached))


def _moved(costs: list[Cost]) -> str:
    read, written = sum(cost.read for cost in costs), max(0, sum(cost.written for cost in costs))
    return (
        f"reads about {format_bytes(read)} and writes {format_bytes(written)}" if read or written else "needs no disk"
    )

"""Run programs on a tiled graph, within the budget. Training and prediction both go through here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from outcrop.pipeline.base.sizes import PAGE, format_bytes, round_up
from outcrop.pipeline.memory.devices import choose_device
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.memory.transfers import Buffer
from outcrop.pipeline.stage.context import Context
from outcrop.pipeline.store.result import Result
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.features import ORDERED_SPARSE
from outcrop.stages.nn.core.model import Model
from outcrop.stages.nn.objectives.objective import TARGETS
from outcrop.stages.nn.weights import Weights
from outcrop.stages.runtime.devices import open_device
from outcrop.stages.runtime.planner.block_sizes import kept_packed
from outcrop.stages.runtime.planner.estimate import describe, model_memory
from outcrop.stages.runtime.planner.placement import SPILLS, TILES, Planner, choose_blocking, choose_schedules
from outcrop.stages.runtime.planner.traffic import cut_slabs, packed_density
from outcrop.stages.runtime.program.block import Run
from outcrop.stages.runtime.program.ops import Add, Aggregate, Reduce, Regather
from outcrop.stages.runtime.program.program import ALL, FEATURES, Activation, Program
from outcrop.stages.runtime.program.scans import Schedule
from outcrop.stages.runtime.scan.device_graph import Rig
from outcrop.stages.runtime.scan.nodes import Subset, Supervision, in_degrees
from outcrop.stages.runtime.scan.passes import Pass
from outcrop.stages.runtime.scan.spills import Spilled, SpillSpace
from outcrop.stages.runtime.scan.storage import Handed, Kept, KeptRecords, Sparse, Stored, Streamed
from outcrop.stages.runtime.schedules import slab
from outcrop.stages.runtime.schedules.fused import Reducer
from outcrop.stages.runtime.schedules.regather import Regatherer, hub_bytes

Receiver = Callable[[np.ndarray], None]


def _room_for_hub(graph: Result, programs: Sequence[Program]) -> tuple[int, str]:
    """A user's layer sees all of a node's in-edges at once. That may pass `buffers`, so it counts against `memory`.

    Return the bytes, and what a refusal adds about them.
    """
    steps = [(step, each) for each in programs for step, _ in each.steps if isinstance(step, Regather)]
    if not steps:
        return 0, ""
    degree = int(in_degrees(graph).max())
    size, layer = max((hub_bytes(step, each.width(step.inputs[0]), degree), step.layer) for step, each in steps)
    return size, f" Layer {layer} takes {format_bytes(size)} of that for one node with {degree:,} in-edges."


class Executor:
    """`choices` are lists of programs that compute the same, as `choose_schedules` takes them.

    All that it allocates or starts belongs to `pool`, and ends with it.
    """

    def __init__(
        self, pool: Pool, context: Context, model: Model, choices: Sequence[Sequence[Program]], given: Supervision
    ) -> None:
        graph, budget, choice = context.inputs["input"], context.budget, choose_device(context.resources)
        context.progress.say(str(choice))
        self.device, hardware = open_device(pool, budget, context.resources, choice.gpu, context.tasks.scratch)
        hub, about_hub = _room_for_hub(graph, choices[-1])
        budget.set_aside(model_bytes := model_memory(model, hardware) + hub)
        hardware = replace(hardware, buffers=budget.free, model_bytes=model_bytes)

        facts = GraphFacts(**graph.facts)
        if given.features is not None:
            facts = facts.with_dense(given.features.shape[1], given.features.dtype.itemsize)
        schedules = choose_schedules(choices, facts, hardware)
        self._model, self.schedules = model, {each.program.name: each for each in schedules}
        blocking = choose_blocking(schedules, facts, hardware)
        if blocking.least > hardware.memory or blocking.least_host > hardware.buffers:
            budget.require(hardware.least_buffers(blocking.least, blocking.least_host), about_hub)
        pool.reserve((blocking.host or blocking.resident) - blocking.host_strip)
        self.rig = rig = Rig(pool, context, self.device, model, schedules, blocking, given)
        self._placement = Planner(schedules, facts, hardware, blocking, rig.nodes.row_count).place()
        pool.reserve(self._placement.loose_on_host)
        self._shared = self.device.allocate(self._placement.shared_bytes)
        self._reducer, self._regatherer = Reducer(rig), Regatherer(rig, self._placement.loose)
        self._open_constants(pool, graph, given, [each.program for each in schedules])
        self._densities: dict[tuple[str, str], float] = {}  # as last measured, by program and activation
        self._workspaces = {
            each.program.name: [each.workspace(sweep, blocking.rows) for sweep in each.sweeps] for each in schedules
        }
        self._row_lists = self._placement.row_lists  # handed to the device when a program is going to be repeated

    def place_weights(self, weights: Weights) -> Weights:
        """Move them to the device. Those that meet sparse features lie by columns, since an entry needs one."""
        place, turned = self.device.place, self._model.by_column
        return {
            name: place(each.T.contiguous()).T if name in turned else place(each.contiguous())
            for name, each in weights.items()
        }

    def describe(self, program: str) -> str:
        return describe(self.schedules[program], self.rig.blocking, self._placement)

    def _open_features(self, graph: Result, given: Supervision) -> Streamed | Sparse:
        facts, everyone = GraphFacts(**graph.facts), self.rig.subsets[None, ALL]
        if given.features is not None:
            return Streamed(given.features, everyone, self.device.transfers)
        if facts.sparse:
            return Sparse(Adjacency.stored(graph, ORDERED_SPARSE), facts.features, everyone, self.device)
        rows = graph.raw("ordered_features")
        if facts.span:  # codes are only ever copied, so they can pass for float32
            rows = replace(rows, dtype=np.dtype(np.float32), shape=(len(rows), rows.row_bytes // 4))
        return Streamed(rows, everyone, self.device.transfers)

    def _open_constants(self, pool: Pool, graph: Result, given: Supervision, programs: Sequence[Program]) -> None:
        device, placement, everyone = self.device, self._placement, self.rig.subsets[None, ALL]
        transfers, sides, features = device.transfers, set(self.rig.tiles.values()), self._open_features(graph, given)
        for tiles in sides if TILES in placement.constants else ():
            tiles.keep(device.allocate, transfers)
        arrays = {TILES: [array for tiles in sides for array in tiles.arrays], FEATURES: features.arrays}
        cached = [array for name in arrays if name in placement.cached for array in arrays[name]]
        transfers.use_host(pool, cached, placement.cached[SPILLS])

        self._constants: dict[str, Stored] = {FEATURES: features}
        if given.targets is not None:
            self._constants[TARGETS] = Streamed(given.targets, everyone, transfers)
        activations = {name: each for program in programs for name, each in program.activations.items()}
        for name, each in ((name, each) for name, each in activations.items() if each.constant):
            if name in placement.constants and isinstance(features, Sparse) and not each.width:
                features.keep()
            elif name in placement.constants:
                kept = self._kept(each, everyone, device.allocate(len(everyone) * each.row_bytes))
                if name in self._constants:
                    self._copy(self._constants[name], kept)
                self._constants[name] = kept
            elif name not in self._constants:
                space = SpillSpace(transfers, self._shared[:0])
                self._constants[name] = Spilled(everyone, [(0, each.width)], space, half=each.half)

    def _kept(self, activation: Activation, subset: Subset, memory: Buffer, packed: bool = False) -> Stored:
        if packed or activation.half:
            return KeptRecords(activation.width, subset, memory, self.device.transfers, packed, activation.half)
        return Kept(activation.width, subset, memory)

    def _copy(self, source: Stored, target: Stored) -> None:
        program, rig = Program("copy", None), self.rig
        program.add(step := Add((program.constant("source", source.width),), "target"), ALL, source.width)
        loads, stores = {"source": source}, {"target": target}
        workspace = {"source": 0}, round_up(4 * source.subset.most_rows * source.width)
        rig.sweep(Pass(rig.machine, program, Run({}), source.subset, 0, workspace, None, [step], loads, stores))

    def run(self, name: str, run: Run, receivers: Mapping[str, Receiver] | None = None) -> Run:
        """Run a program once. Its results go to `receivers`, and its sums into `run`."""
        rig, plan, layout = self.rig, self.schedules[name], self._placement.layouts[name]
        space = SpillSpace(self.device.transfers, self._shared[layout.kept_bytes :][: layout.arena])
        program, stored = plan.program, dict(self._constants)
        targets = rig.nodes.row_count(program.target, 0)
        self._model.bind(run.weights, program.training, self.device)
        if program.runs > 1 and self._row_lists:
            self.device.keep_row_lists(self._row_lists)
            self._row_lists = 0
        for step, _ in program.steps:
            for total, shape in step.sums().items():
                run.sums[total] = next(iter(run.weights.values())).new_zeros(shape, dtype=torch.float64)
        for sweep, workspace in zip(plan.sweeps, self._workspaces[name], strict=True):
            for output in sweep.stores:
                if output not in stored:
                    stored[output] = self._new_storage(plan, output, space, receivers or {})
            loads, stores = ({each: stored[each] for each in names} for names in (sweep.loads, sweep.stores))
            subset = rig.subsets[program.target, sweep.hops]
            work = Pass(rig.machine, program, run, subset, targets, workspace, None, sweep.steps, loads, stores)
            match across := sweep.aggregate:
                case Aggregate():
                    slab.aggregate(rig, work, across, stored[across.inputs[0]], space)
                case Reduce():
                    self._reducer.run(work, across, stored[across.inputs[0]], space.arena)
                case Regather():
                    self._regatherer.run(work, across, stored[across.inputs[0]], space.arena)
                case _:
                    rig.sweep(work)
            for output in sweep.dead:
                dead = stored.pop(output)
                if isinstance(dead, Spilled) and dead.packed:
                    self._densities[name, output] = dead.density()
                dead.release()
        return run

    def _new_storage(self, plan: Schedule, name: str, space: SpillSpace, receivers: Mapping[str, Receiver]) -> Stored:
        program, kept, blocks = plan.program, self._placement.layouts[plan.program.name].kept, self.rig.nodes.blocks
        activation, subset = program.activations[name], self.rig.subsets[program.target, plan.hops(name)]
        if name in program.results:
            return Handed(activation.width, subset, self.device, receivers[name])
        if name in kept:
            return self._kept(
                activation, subset, self._shared[kept[name] :], kept_packed(plan, name, self.rig.blocking)
            )
        measured = self._densities.get((program.name, name), activation.density)
        rows, arena, columns = len(subset), len(space.arena), [(0, activation.width)]
        density = packed_density(plan, name, rows, measured, self.rig.blocking, blocks, arena)
        hold = plan.passes_straight_on(name)
        if name in plan.sources:
            columns = cut_slabs(rows, activation, density, self.rig.blocking, blocks, arena)
        elif hold:  # the cache needs the arena, unless all of its source is there
            hold = rows * activation.row_bytes + blocks * PAGE <= arena
        return Spilled(
            subset,
            columns,
            space,
            packed=density is not None,
            half=activation.half,
            hold=hold,
            write_through=plan.needed_again(name),
        )

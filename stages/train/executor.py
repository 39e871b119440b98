"""Run programs on a tiled graph, within the budget. Training and prediction both go through here."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch

from outcrop.pipeline.context import Context
from outcrop.pipeline.devices import choose_device
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.memory.prefetch import Ring
from outcrop.pipeline.memory.scratch import ScratchFile
from outcrop.pipeline.memory.transfers import Transfers
from outcrop.stages.graph.device import Slab
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.tiles import Tiles
from outcrop.stages.train.block import Machine, Run
from outcrop.stages.train.blocking import MOST_PACKED_DENSITY, packable
from outcrop.stages.train.graph import ALL, FEATURES, Program
from outcrop.stages.train.models import Model
from outcrop.stages.train.nodes import Nodes, ScanSlot, TileScan, Visit
from outcrop.stages.train.opening import open_device
from outcrop.stages.train.passes import Aggregation, Pass, Slot
from outcrop.stages.train.placement import SPILLS, TILES, Planner, choose_blocking, cut_slabs
from outcrop.stages.train.projection import describe, model_memory
from outcrop.stages.train.steps import Add, Aggregate
from outcrop.stages.train.storage import Handed, Kept, Residence, Spilled, SpillSpace, Stored, Streamed
from outcrop.stages.train.sweeps import Schedule, schedule

Receiver = Callable[[np.ndarray], None]


class Executor:
    """All that it allocates or starts belongs to `pool`, and ends with it."""

    def __init__(self, pool: Pool, context: Context, model: Model, programs: Sequence[Program], labelled: bool) -> None:
        graph, budget, choice = context.inputs["input"], context.budget, choose_device(context.resources)
        context.progress.say(str(choice))
        self.device, hardware = open_device(pool, budget, context.resources, choice.gpu, context.tasks.scratch)
        budget.set_aside(model_bytes := model_memory(model, hardware))
        hardware = replace(hardware, buffers=budget.free, model_bytes=model_bytes)

        self._schedules = {program.name: schedule(program) for program in programs}
        facts, schedules = GraphFacts(**graph.facts), list(self._schedules.values())
        self._blocking = blocking = choose_blocking(schedules, facts, hardware)
        if blocking.least > hardware.memory or blocking.least_host > hardware.buffers:
            budget.require(hardware.least_buffers(blocking.least, blocking.least_host))
        pool.reserve(blocking.host or blocking.resident)

        self.nodes = Nodes(graph, sorted({each.target for each in programs if each.target}), blocking.rows, labelled)
        weighted = facts.weighted and model.norm == "gcn"
        incoming = Tiles(graph, "in", weighted, blocking.rows)
        backward = any(isinstance(step, Aggregate) and step.transposed for each in programs for step, _ in each.steps)
        outgoing = Tiles(graph, "out", weighted, blocking.rows) if backward and not facts.symmetric else incoming
        self._tiles = {False: incoming, True: outgoing}
        self._measure(context, model, programs)
        self._placement = Planner(schedules, facts, hardware, blocking, self.nodes.row_count).place()
        self._move_in(pool, model, programs)
        self._open_constants(pool, graph.raw("ordered_features"), programs)
        self._densities: dict[tuple[str, str], float] = {}  # as last measured, by program and activation

    def describe(self, program: str) -> str:
        return describe(self._schedules[program], self._blocking, self._placement)

    def _measure(self, context: Context, model: Model, programs: Sequence[Program]) -> None:
        """Scan the edges for degrees and hops. This happens once, so the host does it for any device."""
        with Pool(context.budget) as pool:
            transfers = pool.enter_context(closing(Transfers(pool.enter_context(ScratchFile(context.tasks.scratch)))))
            ring = pool.enter_context(closing(Ring(self._blocking.lanes)))
            slots = [ScanSlot(pool.allocate(self._blocking.strip)) for _ in range(self._blocking.slots)]

            def scan(visit: Visit) -> None:
                ring.run(TileScan(self._tiles[False], transfers, visit), range(self.nodes.blocks), slots)

            reach = max((hops for program in programs for _, hops in program.steps if hops != ALL), default=0)
            self.nodes.measure(scan, model.norm, reach)

    def _move_in(self, pool: Pool, model: Model, programs: Sequence[Program]) -> None:
        """Give the device its vectors, indexes and buffers."""
        device, nodes, blocking = self.device, self.nodes, self._blocking
        wanted = {(each.program.target, sweep.hops) for each in self._schedules.values() for sweep in each.sweeps}
        self._subsets = {key: nodes.subset(device, *key) for key in wanted | {(None, ALL)}}
        self._scalings = nodes.scalings(device, model.norm)
        self._where = device.put(np.empty(nodes.count, np.int64))
        for tiles in set(self._tiles.values()):
            tiles.index = tiles.index.moved(device.put)
        workspaces = [device.allocate(blocking.workspace) for _ in range(blocking.lanes)]
        self._machine = Machine(device, device.put(nodes.ingest_rows), device.put(nodes.labels), workspaces)
        trained = {name for program in programs for step, _ in program.steps for name in step.gradients()}
        self._slots = [
            Slot(
                {name: device.place(torch.empty(model.shapes[name], dtype=torch.float32)) for name in trained},
                *map(device.allocate, (blocking.inbound, blocking.outbound, blocking.strip)),
            )
            for _ in range(blocking.slots)
        ]
        self._shared = device.allocate(self._placement.shared_bytes)
        self.ring = pool.enter_context(closing(Ring(blocking.lanes, device.start_lane, device.transfers.queued)))

    def _open_constants(self, pool: Pool, features: DiskArray, programs: Sequence[Program]) -> None:
        device, placement, everyone = self.device, self._placement, self._subsets[None, ALL]
        transfers, sides = device.transfers, set(self._tiles.values())
        for tiles in sides if TILES in placement.constants else ():
            tiles.keep(device.allocate, transfers)
        arrays = {TILES: [array for tiles in sides for array in tiles.arrays], FEATURES: [features]}
        cached = [array for name in arrays if name in placement.cached for array in arrays[name]]
        transfers.use_host(pool, cached, placement.cached[SPILLS])

        self._constants: dict[str, Stored] = {FEATURES: Streamed(features, everyone, transfers)}
        activations = {name: each for program in programs for name, each in program.activations.items()}
        for name, width in ((name, each.width) for name, each in activations.items() if each.constant):
            if name in placement.constants:
                kept = Kept(width, everyone, device.allocate(len(everyone) * width * 4))
                if name == FEATURES:
                    self._copy(self._constants[name], kept)
                self._constants[name] = kept
            elif name != FEATURES:
                self._constants[name] = Spilled(everyone, [(0, width)], SpillSpace(transfers, self._shared[:0]))

    def _copy(self, source: Stored, target: Stored) -> None:
        program = Program("copy", None)
        program.add(step := Add((program.constant("source", source.width),), "target"), ALL, source.width)
        loads, stores = {"source": source}, {"target": target}
        self._sweep(Pass(self._machine, program, Run({}), source.subset, 0, {"source": 0}, None, [step], loads, stores))

    def _sweep(self, work: Pass) -> None:
        self.ring.run(work, work.subset.blocks(), self._slots)

    def run(self, name: str, run: Run, receivers: Mapping[str, Receiver] | None = None) -> Run:
        """Run a program once. Its results go to `receivers`, and its sums into `run`."""
        plan, layout = self._schedules[name], self._placement.layouts[name]
        space = SpillSpace(self.device.transfers, self._shared[layout.kept_bytes :][: layout.arena])
        program, stored = plan.program, dict(self._constants)
        targets = self.nodes.row_count(program.target, 0)
        for sweep in plan.sweeps:
            for output in sweep.stores:
                if output not in stored:
                    stored[output] = self._new_storage(plan, output, space, receivers or {})
            loads, stores = ({each: stored[each] for each in names} for names in (sweep.loads, sweep.stores))
            offsets, _ = plan.workspace(sweep, self._blocking.rows)
            subset = self._subsets[program.target, sweep.hops]
            work = Pass(self._machine, program, run, subset, targets, offsets, None, sweep.steps, loads, stores)
            if sweep.aggregate:
                self._aggregate(work, sweep.aggregate, stored[sweep.aggregate.inputs[0]], space)
            else:
                self._sweep(work)
            for output in sweep.dead:
                dead = stored.pop(output)
                if isinstance(dead, Spilled) and dead.packed:
                    self._densities[name, output] = dead.density()
                dead.release()
        return run

    def _new_storage(self, plan: Schedule, name: str, space: SpillSpace, receivers: Mapping[str, Receiver]) -> Stored:
        program, kept = plan.program, self._placement.layouts[plan.program.name].kept
        activation, subset = program.activations[name], self._subsets[program.target, plan.hops(name)]
        if name in program.results:
            return Handed(activation.width, subset, self.device, receivers[name])
        if name in kept:
            return Kept(activation.width, subset, self._shared[kept[name] :])
        density = self._densities.get((program.name, name), activation.density)
        packed = packable(activation) and density <= MOST_PACKED_DENSITY
        slabs = [(0, activation.width)]
        if name in plan.sources:
            rows, arena = len(subset), len(space.arena)
            slabs = cut_slabs(
                rows, activation.width, density if packed else None, self._blocking, self.nodes.blocks, arena
            )
        hold, write_through = plan.passes_straight_on(name), plan.needed_again(name)
        return Spilled(subset, slabs, space, packed=packed, hold=hold, write_through=write_through)

    def _aggregate(self, work: Pass, step: Aggregate, source: Stored, space: SpillSpace) -> None:
        """Sweep the tiles past each part of the source. Only the last pass goes on to the row-wise steps."""
        sums: dict[tuple[int, int], Stored] = {}
        for part in source.residences():
            if part.last:
                self._sweep(replace(work, aggregation=self._aggregation(step, source, part, list(sums.values()))))
                continue
            earlier = [sums[part.columns]] if part.columns in sums else []
            sums[part.columns] = new = Spilled(work.subset, [part.columns], space)
            aggregation = self._aggregation(step, source, part, earlier)
            self._sweep(replace(work, aggregation=aggregation, steps=(), loads={}, stores={aggregation.output: new}))
            for stale in earlier:
                stale.release()
        for done in sums.values():
            done.release()

    def _aggregation(self, step: Aggregate, source: Stored, part: Residence, sums: list[Stored]) -> Aggregation:
        tiles, (low, high) = self._tiles[step.transposed], part.columns
        slab, width = Slab(part.memory, self._where, high - low, part.packed), tiles.index.band_width
        placed = [(offset, source.subset.rows(block)) for block, offset in part.offsets.items()]
        self.device.locate(slab, placed)
        bands = {band for _, rows in placed for band in range(rows.low // width, (rows.high - 1) // width + 1)}
        return Aggregation(step.output or "", tiles, sorted(bands), self._scalings[step.transposed], slab, low, sums)

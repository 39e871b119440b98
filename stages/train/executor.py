"""Run programs on a tiled graph, within the budget. Training and prediction both go through here."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch

from outcrop.pipeline.context import Context
from outcrop.pipeline.memory.extents import Extents
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.memory.prefetch import Ring, Transfers
from outcrop.pipeline.memory.scratch import ScratchFile
from outcrop.pipeline.sizes import ranges
from outcrop.stages.graph.cpu import Cpu
from outcrop.stages.graph.device import Slab
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.tiles import Tiles
from outcrop.stages.train.block import Run
from outcrop.stages.train.blocking import MOST_PACKED_DENSITY, Blocking, packable
from outcrop.stages.train.graph import ALL, FEATURES, Program
from outcrop.stages.train.models import Model
from outcrop.stages.train.nodes import Nodes, TileScan, Visit
from outcrop.stages.train.passes import Aggregation, Machine, Pass, Slot
from outcrop.stages.train.placement import TILES, Planner, choose_blocking, cut_slabs
from outcrop.stages.train.projection import describe, model_memory
from outcrop.stages.train.steps import Aggregate
from outcrop.stages.train.storage import Handed, Kept, Residence, Spilled, SpillSpace, Stored, Streamed
from outcrop.stages.train.sweeps import Schedule, schedule

Receiver = Callable[[np.ndarray], None]


def _new_slots(pool: Pool, blocking: Blocking, model: Model, programs: Sequence[Program]) -> list[Slot]:
    trained = {name for program in programs for step, _ in program.steps for name in step.gradients()}
    return [
        Slot(
            {name: torch.empty(model.shapes[name], dtype=torch.float32) for name in trained},
            inbound=pool.allocate(blocking.inbound),
            outbound=pool.allocate(blocking.outbound),
            strip=pool.allocate(blocking.strip),
        )
        for _ in range(blocking.slots)
    ]


class Executor:
    """All that it allocates or starts belongs to `pool`, and ends with it."""

    def __init__(self, pool: Pool, context: Context, model: Model, programs: Sequence[Program], labelled: bool) -> None:
        self._graph = graph = context.inputs["input"]
        facts, budget, threads = GraphFacts(**graph.facts), context.budget, context.tasks.threads
        self._schedules = {program.name: schedule(program) for program in programs}
        schedules = list(self._schedules.values())
        budget.set_aside(model_memory(model, threads))
        self._blocking = blocking = choose_blocking(schedules, facts, budget.free, threads)
        budget.require(blocking.least)
        held = budget.held
        pool.reserve(blocking.resident)

        device = Cpu()
        pool.enter_context(device.in_use())
        self._file = pool.enter_context(ScratchFile(context.tasks.scratch))
        self.transfers = pool.enter_context(closing(Transfers()))
        self.ring = pool.enter_context(closing(Ring(blocking.lanes, device.start_lane)))
        self._slots = _new_slots(pool, blocking, model, programs)
        splits = sorted({program.target for program in programs if program.target})
        self.nodes = nodes = Nodes(graph, splits, blocking.rows, labelled)
        self._machine = Machine(
            device, nodes, self.transfers, [pool.allocate(blocking.workspace) for _ in range(blocking.lanes)]
        )

        weighted = facts.weighted and model.norm == "gcn"
        incoming = Tiles(graph, "in", weighted, blocking.rows)
        backward = any(isinstance(step, Aggregate) and step.transposed for each in programs for step, _ in each.steps)
        outgoing = Tiles(graph, "out", weighted, blocking.rows) if backward and not facts.symmetric else incoming
        self._tiles = {False: incoming, True: outgoing}
        reach = max((hops for program in programs for _, hops in program.steps if hops != ALL), default=0)
        nodes.measure(self._scan, model.norm, reach)
        self._where = np.empty(nodes.count, np.int64)

        self._placement = Planner(schedules, facts, blocking, nodes.row_count).place(budget.limit - held)
        if TILES in self._placement.constants:
            for tiles in {incoming, outgoing}:
                tiles.keep(pool)
        self._constants = self._open_constants(pool, programs)
        self._shared = pool.allocate(self._placement.shared_bytes)
        self._densities: dict[tuple[str, str], float] = {}  # as last measured, by program and activation

    def describe(self, program: str) -> str:
        return describe(self._schedules[program], self._blocking, self._placement.layouts[program])

    def _scan(self, visit: Visit) -> None:
        self.ring.run(TileScan(self._tiles[False], self.transfers, visit), range(self.nodes.blocks), self._slots)

    def _open_constants(self, pool: Pool, programs: Sequence[Program]) -> dict[str, Stored]:
        firsts, array = self.nodes.firsts(None, ALL), self._graph.raw("ordered_features")
        widths = {
            name: each.width for program in programs for name, each in program.activations.items() if each.constant
        }
        constants: dict[str, Stored] = {}
        for name, width in widths.items():
            if name in self._placement.constants:
                constants[name] = kept = Kept(width, ALL, firsts, pool.allocate(self.nodes.count * width * 4))
                for low, high in ranges(0, len(array), self._blocking.rows) if name == FEATURES else ():
                    kept.matrix[low:high] = array.read_into(low, high, self._slots[0].inbound)
            elif name == FEATURES:
                constants[name] = Streamed(array, ALL, firsts, self.transfers)
            else:
                constants[name] = Spilled(ALL, firsts, [(0, width)], self._space(np.empty(0, np.uint8)))
        return constants

    def _space(self, arena: np.ndarray) -> SpillSpace:
        return SpillSpace(self._file, self.transfers, arena, Extents(len(arena)))

    def run(self, name: str, run: Run, receivers: Mapping[str, Receiver] | None = None) -> Run:
        """Run a program once. Its results go to `receivers`, and its sums into `run`."""
        plan, layout = self._schedules[name], self._placement.layouts[name]
        space = self._space(self._shared[layout.kept_bytes :][: layout.arena])
        stored = dict(self._constants)
        for sweep in plan.sweeps:
            for output in sweep.stores:
                if output not in stored:
                    stored[output] = self._new_storage(plan, output, space, receivers or {})
            loads, stores = ({each: stored[each] for each in names} for names in (sweep.loads, sweep.stores))
            offsets, _ = plan.workspace(sweep, self._blocking.rows)
            work = Pass(self._machine, plan.program, run, sweep.hops, offsets, None, sweep.steps, loads, stores)
            if sweep.aggregate:
                self._aggregate(work, sweep.aggregate, stored[sweep.aggregate.inputs[0]], space)
            else:
                self.ring.run(work, work.blocks(), self._slots)
            for output in sweep.dead:
                dead = stored.pop(output)
                if isinstance(dead, Spilled) and dead.packed:
                    self._densities[name, output] = dead.density()
                dead.release()
        return run

    def _new_storage(self, plan: Schedule, name: str, space: SpillSpace, receivers: Mapping[str, Receiver]) -> Stored:
        program, hops = plan.program, plan.hops(name)
        activation, firsts = program.activations[name], self.nodes.firsts(program.target, hops)
        kept = self._placement.layouts[program.name].kept
        if name in program.results:
            return Handed(activation.width, hops, firsts, receivers[name])
        if name in kept:
            return Kept(activation.width, hops, firsts, self._shared[kept[name] :])
        density = self._densities.get((program.name, name), activation.density)
        packed = packable(activation) and density <= MOST_PACKED_DENSITY
        slabs = [(0, activation.width)]
        if name in plan.sources:
            rows, arena = int(firsts[-1]), len(space.arena)
            slabs = cut_slabs(
                rows, activation.width, density if packed else None, self._blocking, self.nodes.blocks, arena
            )
        hold, write_through = plan.passes_straight_on(name), plan.needed_again(name)
        return Spilled(hops, firsts, slabs, space, packed=packed, hold=hold, write_through=write_through)

    def _aggregate(self, work: Pass, step: Aggregate, source: Stored, space: SpillSpace) -> None:
        """Sweep the tiles past each part of the source. Only the last pass goes on to the row-wise steps."""
        target = work.program.target
        sums: dict[tuple[int, int], Stored] = {}
        for part in source.residences():
            if part.last:
                aggregation = self._aggregation(step, source, part, target, list(sums.values()))
                self.ring.run(replace(work, aggregation=aggregation), work.blocks(), self._slots)
                continue
            earlier = [sums[part.columns]] if part.columns in sums else []
            sums[part.columns] = new = Spilled(work.hops, self.nodes.firsts(target, work.hops), [part.columns], space)
            aggregation = self._aggregation(step, source, part, target, earlier)
            partial = replace(work, aggregation=aggregation, steps=(), loads={}, stores={aggregation.output: new})
            self.ring.run(partial, work.blocks(), self._slots)
            for stale in earlier:
                stale.release()
        for done in sums.values():
            done.release()

    def _aggregation(
        self, step: Aggregate, source: Stored, part: Residence, target: str | None, sums: list[Stored]
    ) -> Aggregation:
        nodes, tiles, (low, high) = self.nodes, self._tiles[step.transposed], part.columns
        slab = Slab(part.memory, self._where, high - low, part.packed)
        slab.where.fill(-1)
        bands: set[int] = set()
        for block, offset in part.offsets.items():
            positions = nodes.within(target, source.hops, block)
            self._machine.device.locate(slab, offset, positions)
            bands.update(range(positions[0] // tiles.band_width, positions[-1] // tiles.band_width + 1))
        scaling = nodes.scaling(step.norm, step.transposed)
        return Aggregation(step.output or "", tiles, sorted(bands), scaling, slab, low, sums)

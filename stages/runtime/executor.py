"""Run the programs of a plan: give each activation its storage, and each scan to the schedule that its op names."""

from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack
from functools import partial

import torch

from outcrop.pipeline.base.signals import no_safe_point
from outcrop.pipeline.base.sizes import PAGE, round_up
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.memory.extents import UNBOUNDED
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.memory.transfers import Buffer
from outcrop.pipeline.stage import Result
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.node_types import node_types
from outcrop.stages.runtime.planner.forms import cut_slabs, stored_form
from outcrop.stages.runtime.planner.placement import SPILLS, Plan
from outcrop.stages.runtime.planner.row_counts import Shapes
from outcrop.stages.runtime.planner.traffic import TILES
from outcrop.stages.runtime.program.block import Run
from outcrop.stages.runtime.program.op import Aggregate, Reduce, Regather
from outcrop.stages.runtime.program.program import ALL, TARGETS, Activation, Program, are_features
from outcrop.stages.runtime.program.scans import Compiled, Scan, Workspace
from outcrop.stages.runtime.ranks.peers import Peers
from outcrop.stages.runtime.ranks.results import Receiver
from outcrop.stages.runtime.scan.device_graph import DeviceGraph
from outcrop.stages.runtime.scan.feature_reader import open_features
from outcrop.stages.runtime.scan.nodes import NodeInputs, Subset
from outcrop.stages.runtime.scan.passes import Pass
from outcrop.stages.runtime.scan.spills import SideBySide, Spilled, SpillSpace
from outcrop.stages.runtime.scan.storage import Columns, Kept, KeptRecords, Returned, Stored, Streamed
from outcrop.stages.runtime.schedules import slab
from outcrop.stages.runtime.schedules.fused import FusedSchedule
from outcrop.stages.runtime.schedules.pairs import score_pairs
from outcrop.stages.runtime.schedules.regather import RegatherSchedule


def _hand_on(program: Program, run: Run) -> None:
    """Move what the derived weights have gathered so far to the gradients of the model's own."""
    for each in program.derived if program.training else ():
        each.hand_on(run.sums[each], run.gradients)
        run.sums[each].zero_()


class Executor:
    """All that it allocates belongs to `pool`, and ends with it."""

    def __init__(
        self, pool: Pool, result: Result, graph: DeviceGraph, plan: Plan, inputs: NodeInputs, peers: Peers
    ) -> None:
        self.graph, self._device, self._plan, self._peers = graph, graph.device, plan, peers
        self._facts = GraphFacts(**result.facts)
        self._shared = graph.device.allocate(plan.shared_bytes)
        self._schedules: dict[str, Callable[..., None]] = {
            Aggregate.schedule: partial(slab.aggregate, graph),
            Reduce.schedule: FusedSchedule(graph).run,
            Regather.schedule: RegatherSchedule(graph, plan.heap).run,
        }
        self._open_constants(pool, result, inputs)
        self._densities: dict[tuple[str, str], float] = {}  # as last measured, by program and activation
        self._workspaces = {
            name: [each.workspace(scan, plan.blocking.rows) for scan in each.scans]
            for name, each in plan.programs.items()
        }
        self._row_lists = plan.row_lists  # handed to the device when a program is going to be repeated

    def _open_constants(self, pool: Pool, result: Result, inputs: NodeInputs) -> None:
        device, plan, transfers = self._device, self._plan, self._device.transfers
        activations = {name: each for own in plan.programs.values() for name, each in own.program.activations.items()}
        rows = {name: self.graph.subsets[None, ALL, each.domain] for name, each in activations.items() if each.constant}
        self._constants: dict[str, Stored] = {}
        windows = {TILES: [each for side in self.graph.tile_windows().values() for each in side]}
        for name in filter(are_features, activations):
            nodes = node_types(result)[activations[name].domain]
            self._constants[name] = features = open_features(nodes, inputs.features, rows[name], device)
            windows[name] = features.windows()
        if TILES in plan.constants:
            self.graph.keep_tiles()
        cached = [each for name in windows if name in plan.cached for each in windows[name]]
        transfers.use_host(pool, cached, plan.cached[SPILLS])
        if inputs.targets is not None and TARGETS in rows:
            self._constants[TARGETS] = Streamed(inputs.targets, rows[TARGETS], transfers)
        self._tables = {name: activations[name] for name in rows if activations[name].learned}
        for name, everyone in rows.items():
            each = activations[name]
            if name in plan.constants and not each.width:
                self._constants[name].keep()
            elif name in plan.constants:
                kept = self._kept(each, everyone, device.allocate(len(everyone) * each.row_bytes))
                if name in self._constants:
                    self.graph.copy(self._constants[name], kept, each.domain)
                self._constants[name] = kept
            elif name not in self._constants:
                space = SpillSpace(transfers, self._shared[:0])
                self._constants[name] = Spilled(everyone, self._constant_slabs(name, each), space, half=each.half)

    def _constant_slabs(self, name: str, activation: Activation) -> list[Columns]:
        """A table is aggregated as it lies, so it is cut for the arena of the program that does so most often."""
        plan, nodes = self._plan, self.graph.nodes[activation.domain]
        readers = sorted(
            (each.program.runs, plan.layouts[key].arena) for key, each in plan.programs.items() if name in each.sources
        )
        if not readers:
            return [(0, activation.width)]
        cut = partial(cut_slabs, nodes.count, activation, None, plan.blocking, nodes.blocks)
        (_, high), *_ = slabs = cut(readers[-1][1])
        least = min(arena for _, arena in readers)
        return slabs if round_up(4 * high * plan.blocking.rows) <= least else cut(least)

    def _kept(self, activation: Activation, subset: Subset, memory: Buffer, packed: bool = False) -> Stored:
        if packed or activation.half:
            return KeptRecords(activation.width, subset, memory, self._device.transfers, packed, activation.half)
        return Kept(activation.width, subset, memory)

    def _table(self, name: str) -> Stored:
        """Return a part of a table, for use outside a program. One that was stopped may have left it in an arena."""
        if isinstance(table := self._constants[name], Spilled):
            table.move_to(SpillSpace(self._device.transfers, self._shared[:0]))
        return table

    def fill_table(self, name: str, rows: DiskArray | str | None) -> None:
        table, source = self._table(name), None
        if rows is not None:
            source = (
                self._table(rows) if isinstance(rows, str) else Streamed(rows, table.subset, self._device.transfers)
            )
        self.graph.copy(source, table, self._tables[name].domain)

    def read_table(self, name: str, receive: Receiver) -> None:
        table = self._table(name)
        with no_safe_point():
            self.graph.copy(
                table, Returned(table.width, table.subset, self._device, receive), self._tables[name].domain
            )

    def run(self, name: str, run: Run, receivers: Mapping[str, Receiver]) -> Generator[None]:
        """Yield at the program's pause, if it has one. Closing the generator there frees what it has stored.

        From its first change to a table on, no signal stops it.
        """
        with ExitStack() as changing:
            yield from self._run(name, run, receivers, changing)

    def _begin(self, program: Program, run: Run) -> None:
        if program.runs > 1 and self._row_lists:
            self._device.keep_row_lists(self._row_lists)
            self._row_lists = 0
        for total, shape in {total: shape for op, *_ in program.ops for total, shape in op.sums().items()}.items():
            run.sums[total] = self._device.block(self._shared, 0, 1).new_zeros(shape, dtype=torch.float64)
        derived: dict[str, torch.Tensor] = {each: each.value(run.weights) for each in program.derived}
        run.weights = run.weights | derived
        run.sums |= {each: torch.zeros_like(value) for each, value in derived.items() if program.training}

    def _run(self, name: str, run: Run, receivers: Mapping[str, Receiver], changing: ExitStack) -> Generator[None]:
        compiled, layout, peers = self._plan.programs[name], self._plan.layouts[name], self._peers
        space = SpillSpace(self._device.transfers, self._shared[layout.kept_bytes :][: layout.arena])
        program, stored, densities, may_stop = (
            compiled.program,
            dict(self._constants),
            dict[str, tuple[float, int]](),
            True,
        )
        for table in (each for each in map(stored.get, self._tables) if isinstance(each, Spilled)):
            table.move_to(space)
        self._begin(program, run)
        for number, (scan, workspace) in enumerate(zip(compiled.scans, self._workspaces[name], strict=True)):
            if scan.after_pause:
                _hand_on(program, run)  # the caller may clip the gradients here
                if not compiled.learns_after_pause:
                    peers.join_gradients(run)
                try:
                    yield
                except GeneratorExit:
                    for output in stored.keys() - self._constants.keys():
                        stored[output].release()
                    raise
            if may_stop and (scan.edge_op or not number):
                self.graph.ranks.stop_if_asked()
            if scan.changes:
                may_stop = False
                changing.enter_context(no_safe_point())
            for output in scan.stores:
                if output not in stored:
                    stored[output] = self._new_storage(compiled, output, space, receivers)
            self._scan(compiled, scan, workspace, run, stored, space, receivers)
            for output in scan.dead:
                dead = stored.pop(output)
                if isinstance(dead, Spilled) and dead.packed:
                    densities[output] = dead.density(), len(dead.subset)
                dead.release()
        _hand_on(program, run)
        if program.pause is None or compiled.learns_after_pause:
            peers.join_gradients(run)
        peers.join_total(run)
        self._densities |= {(name, output): each for output, each in peers.mean_densities(densities).items()}

    def _scan(
        self,
        compiled: Compiled,
        scan: Scan,
        workspace: Workspace,
        run: Run,
        stored: Mapping[str, Stored],
        space: SpillSpace,
        receivers: Mapping[str, Receiver],
    ) -> None:
        graph, program = self.graph, compiled.program
        loads, stores = ({each: stored[each] for each in names} for names in (scan.loads, scan.stores))
        subset, vectors = (
            graph.subsets[program.target, scan.hops, scan.domain],
            graph.vectors_for(scan.domain, scan.edge_op),
        )
        targets = graph.nodes[program.domain].row_count(program.target, 0)
        with self._peers.sharing(compiled, scan, stores, run) as send:
            work = Pass(vectors, program, run, subset, targets, workspace, None, scan.ops, loads, stores, send=send)
            if edge_op := scan.edge_op:
                self._schedules[edge_op.schedule](work, edge_op, stored[edge_op.inputs[0]], space)
            elif op := scan.pair_op:
                if op.pairs.name in self._plan.constants:
                    run.pairs[op.pairs.name].keep(self._device)
                slabs = compiled.pair_slabs(self._facts, self._plan.layouts[program.name].kept, len(space.arena))
                score_pairs(graph, op, program, run, stored, space.arena, slabs, receivers.get(op.pairs.name))
            else:
                graph.scan(work)

    def _new_storage(
        self, compiled: Compiled, name: str, space: SpillSpace, receivers: Mapping[str, Receiver]
    ) -> Stored:
        program, blocking, activation = compiled.program, self._plan.blocking, compiled.program.activations[name]
        graph, kept, halo = self.graph, self._plan.layouts[program.name].kept, compiled.halos.get(name)
        subset = (
            graph.routes[halo].held if halo else graph.subsets[program.target, compiled.hops(name), activation.domain]
        )
        if name in program.results:
            return Returned(activation.width, subset, self._device, receivers[name])
        shapes, arena = Shapes(compiled, self._facts, graph.host, blocking.rows), len(space.arena)
        measured = self._densities.get((program.name, name), activation.density)
        columns, density = stored_form(shapes, name, measured, blocking, kept, arena)
        if name in kept:
            return self._kept(activation, subset, self._shared[kept[name] :], density is not None)
        if name in compiled.paired:
            return SideBySide(subset, columns, space)
        (rows, blocks), hold = shapes.stored(name), compiled.passes_straight_on(name)
        if hold and name not in compiled.sources:  # the cache needs the arena, unless all of its source is there
            hold = rows * activation.row_bytes + blocks * PAGE <= arena
        reread = graph.own[activation.domain] if compiled.needed_again(name) else range(0)
        return Spilled(
            subset,
            columns,
            space,
            packed=density is not None,
            half=activation.half,
            hold=hold,
            write_through=range(UNBOUNDED) if compiled.halo_needed_again(name) else reread,
        )

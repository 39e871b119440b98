"""A session plans programs for one tiled graph and runs them, within the budget.

with Session.of(context) as session:
    session.prepare(Workload([[program]]))
    session.run(program.name, Run(weights), receivers)
"""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np

from outcrop.pipeline.base.sizes import format_bytes
from outcrop.pipeline.memory.budget import Budget
from outcrop.pipeline.memory.devices import choose_device
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.ranks.group import ALONE, Ranks
from outcrop.pipeline.stage import Context, Resources, Result
from outcrop.stages.graph.edge_sets import sheets_of
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.tiles import Tiles
from outcrop.stages.runtime.device_setup import open_device
from outcrop.stages.runtime.executor import Executor
from outcrop.stages.runtime.planner.estimate import describe
from outcrop.stages.runtime.planner.search import choose_planner, set_aside
from outcrop.stages.runtime.program.block import Run
from outcrop.stages.runtime.program.workload import Weights, Workload
from outcrop.stages.runtime.ranks.agreement import check_alike, check_programs, least_hardware
from outcrop.stages.runtime.ranks.peers import Peers
from outcrop.stages.runtime.ranks.results import Receiver, Relay
from outcrop.stages.runtime.ranks.transports import open_transport
from outcrop.stages.runtime.scan.device_graph import DeviceGraph
from outcrop.stages.runtime.scan.nodes import NodeInputs


class Session(Pool):
    """All that it allocates or starts ends with it. A caller counts buffers of its own with `reserve`.

    With several `ranks`, each has a session, and all make the same calls. A run's gradients, sums and total are then
    those of the whole graph, and its results go to the leader.
    """

    def __init__(
        self,
        graph: Result,
        resources: Resources,
        budget: Budget,
        scratch: Path,
        say: Callable[[str], None],
        ranks: Ranks = ALONE,
    ) -> None:
        super().__init__(budget)
        self._graph, self._resources, self._scratch, self._say = graph, resources, scratch, say
        self.ranks = ranks

    @classmethod
    def of(cls, context: Context, key: str = "input") -> Self:
        """Return a session for a running stage, on the graph that its `key` names."""
        return cls(
            context.inputs[key], context.resources, context.budget, context.tasks.scratch, context.say, context.ranks
        )

    def prepare(self, workload: Workload, inputs: NodeInputs) -> None:
        """Open the device, and plan for all of the budget that is left. Call this once, before any `run`."""
        budget, choice, facts = self._budget, choose_device(self._resources), GraphFacts(**self._graph.facts)
        self._say(str(choice))
        self.device, hardware = open_device(self, budget, self._resources, choice.gpu, self._scratch)
        ranks = self.ranks
        check_alike(ranks, bool(choice.gpu), "whether they have a GPU", "Give each one, or set `device: cpu`")
        transport, hardware = open_transport(self, budget, ranks, self.device, hardware)
        hardware = least_hardware(ranks, hardware)
        hub, about_hub = self._room_for_hub(workload, facts)
        budget.set_aside(model_bytes := workload.model_bytes(hardware) + hub)
        hardware = replace(hardware, buffers=min(ranks.gather(budget.free)), model_bytes=model_bytes)
        if inputs.features is not None:
            facts = facts.with_dense(inputs.features.shape[1], inputs.features.dtype.itemsize)
        self.hardware = hardware
        self.aside, hardware = set_aside(workload, facts, hardware)
        planner = choose_planner(workload, facts, hardware)
        if not (blocking := planner.blocking).fits(hardware):
            budget.require(hardware.least_buffers(blocking.least, blocking.least_host) + self.aside.host, about_hub)
        check_programs(ranks, self._graph.key, planner)
        self.reserve(self.aside.host + (blocking.host or blocking.resident) - blocking.host_strip)
        graph = DeviceGraph(self, budget, self._scratch, self._graph, self.device, planner, workload, inputs, ranks)
        self._plan = planner.counted(graph.host).place()
        self.reserve(self._plan.heap_on_host + self._plan.blocking.resident - blocking.resident)
        layouts = [(sorted(each.kept), each.arena) for each in self._plan.layouts.values()]
        check_alike(ranks, layouts, "their plans", "Give them the same releases of Outcrop and Python")
        self._peers = Peers(self, graph, transport)
        self._workload, self._executor = workload, Executor(self, self._graph, graph, self._plan, inputs, self._peers)
        self._fixed = self.place_weights(workload.fixed)
        self.on_gpu = blocking.on_gpu
        if transport:
            self._say(f"{ranks.size} rank(s) exchange by {transport.name}")

    def keep_scratch(self) -> Callable[[], None]:
        """Keep the spills' space past the session's end. Return what frees it, which takes long on some disks."""
        return self.device.transfers.keep_scratch()

    def meters(self) -> dict[str, float]:
        """Return this rank's running totals, under the names of `train`'s metrics."""
        return {**self._executor.graph.meters(), **self._peers.meters()}

    def _room_for_hub(self, workload: Workload, facts: GraphFacts) -> tuple[int, str]:
        """A chunk has all of a node's edges at once. That may pass `buffers`, so it counts against `memory`.

        Return the bytes, and what a refusal adds about them.
        """
        ops = [(op, op.memory(each.width).chunk) for each in workload.choices[-1] for op in each.edge_ops]
        costs = [(sheets_of(facts).along(op.edges, op.transposed), op, chunk.hub_edge) for op, chunk in ops if chunk]
        most = {
            sheet: int(Tiles(self._graph, sheet.side, False, facts.nodes, sheet.number).degrees().max(initial=0))
            for sheet in {sheet for sheet, *_ in costs}
        }
        if not costs:
            return 0, ""
        size, count, side, layer = max(
            ((most[sheet] + 1) * each, most[sheet], op.transposed, op.layer) for sheet, op, each in costs
        )
        edges = f"{count:,} {'out' if side else 'in'}-edges"
        return size, f" Layer {layer} takes {format_bytes(size)} of that for one node with {edges}."

    def describe(self) -> str:
        return describe(self._plan)

    def device_metrics(self) -> dict[str, str | int]:
        return {"device": self.device.name, "peak_device_bytes": self.device.peak_bytes()}

    def place_weights(self, weights: Weights) -> Weights:
        """Move them to the device."""
        place, by_column = self.device.place, self._workload.by_column
        return {
            name: place(each.T.contiguous()).T if name in by_column else place(each.contiguous())
            for name, each in weights.items()
        }

    def fill_table(self, name: str, rows: DiskArray | str | None) -> None:
        """Set a part of a table to rows that are by position, to another part, or to zeros."""
        self._executor.fill_table(name, rows)

    def read_table(self, name: str, receive: Receiver) -> None:
        """Hand out a part of a table by position, a block at a time. No signal stops this."""
        self._executor.read_table(name, (relay := Relay(self.ranks, self._scratch, receive, False)).add)
        relay.deliver()

    def run(self, name: str, run: Run, receivers: Mapping[str, Receiver] | None = None) -> Run:
        """Run a program once. Each of its results goes to its receiver, block by block, and its sums into `run`."""
        for _ in self.start(name, run, receivers):
            pass
        return run

    def start(
        self, name: str, run: Run, receivers: Mapping[str, Receiver] | None = None, everywhere: bool = False
    ) -> Generator[None]:
        """Return a generator that runs a program, and yields at its pause. Finish or close it before another run.

        The gradients start at zero. With `everywhere`, every rank's receivers get all of the results.
        """
        run.weights = run.weights | self._fixed
        relays = {key: Relay(self.ranks, self._scratch, each, everywhere) for key, each in (receivers or {}).items()}
        with closing(self._executor.run(name, run, {key: each.add for key, each in relays.items()})) as running:
            for paused in chain((True for _ in running), [False]):
                for relay in relays.values():
                    relay.deliver()
                if paused:
                    yield

    def update(self, name: str, weights: Weights, run: Run) -> None:
        """Change the weights that follow a program's sums, such as a batch norm's running statistics."""
        for update in self._plan.programs[name].program.updates:
            update(weights, run.sums)

    def result_rows(self, name: str) -> Iterator[np.ndarray]:
        """Yield the ingest row, in its type, of each row of a program's results, in the order in which those come."""
        program = self._plan.programs[name].program
        nodes = self._executor.graph.nodes[program.domain]
        return (nodes.ingest_rows[nodes.within(program.target, 0, block)] for block in range(nodes.blocks))

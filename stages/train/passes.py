"""One pass over the blocks of rows, as work for the ring."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from outcrop.pipeline.memory.transfers import Buffer, Transfer, wait_all
from outcrop.stages.graph.device import Record, Scaling, Slab
from outcrop.stages.graph.tiles import Strip, Tiles
from outcrop.stages.train.block import Block, Machine, Run
from outcrop.stages.train.graph import Program
from outcrop.stages.train.nodes import Subset
from outcrop.stages.train.steps import Reduce, Step
from outcrop.stages.train.storage import Encoded, Staging, Stored


@dataclass
class Slot:
    """One block's buffers in the ring, and what is under way in them."""

    gradients: dict[str, Tensor]
    inbound: Buffer
    outbound: Buffer
    strip: Buffer
    strips: Iterable[Strip] = ()
    sums: list[Record] = field(default_factory=list)
    loaded: dict[str, list[Record]] = field(default_factory=dict)
    encoded: dict[str, Encoded] = field(default_factory=dict)
    in_turn: list[Callable[[Run], None]] = field(default_factory=list)
    total: float = 0.0


@dataclass(frozen=True)
class Crossing:
    """What one pass adds to the output of a step across the edges: those from the rows in `slab`."""

    output: str
    tiles: Tiles
    bands: Sequence[int]
    slab: Slab
    sums: Sequence[Stored]  # spilled by earlier passes

    def own_inputs(self) -> Sequence[str]:
        return ()

    def run(self, block: Block, slot: Slot) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Aggregation(Crossing):
    scaling: Scaling
    low: int  # the slab's first column

    def run(self, block: Block, slot: Slot) -> None:
        device, nodes, out = block.device, block.nodes, block[self.output]
        for record in slot.sums:
            device.decode(record, nodes, out)
        begun = any(record.columns[0] == self.low for record in slot.sums)
        for number, strip in enumerate(slot.strips):
            add = begun or number > 0
            device.aggregate(strip, nodes, self.slab, self.scaling, out, self.low, loops=not number, add=add)


@dataclass(frozen=True)
class Reduction(Crossing):
    step: Reduce
    begun: bool

    def own_inputs(self) -> Sequence[str]:
        return self.step.inputs[1:]

    def run(self, block: Block, slot: Slot) -> None:
        if not self.begun:
            self.step.begin(block[self.output])
        for number, strip in enumerate(slot.strips):
            self.step.add(block, strip, self.slab, first=not number)


@dataclass(frozen=True)
class Pass:
    machine: Machine
    program: Program
    run: Run
    subset: Subset  # the nodes that it computes
    targets: int  # how many nodes the loss is over
    offsets: dict[str, int]  # of each activation's block in a workspace
    aggregation: Crossing | None
    steps: Sequence[Step]
    loads: dict[str, Stored]
    stores: dict[str, Stored]

    def fetch(self, index: int, slot: Slot) -> list[Transfer]:
        staging, reads = Staging(slot.inbound), []

        def records(stored: Stored) -> list[Record]:
            found, pending = stored.fetch(index, staging)
            reads.extend(pending)
            return found

        if aggregation := self.aggregation:
            transfers = self.machine.device.transfers
            slot.strips, pending = aggregation.tiles.fetch(index, aggregation.bands, slot.strip, transfers)
            reads.extend(pending)
            slot.sums = [record for stored in aggregation.sums for record in records(stored)]
        slot.loaded = {name: records(stored) for name, stored in self.loads.items()}
        return reads

    def compute(self, index: int, slot: Slot, lane: int) -> None:
        device, rows = self.machine.device, self.subset.rows(index)
        block = Block(self.run, self.machine, device.list_nodes(rows), self.targets, slot.gradients)
        block.rows, staging, slot.encoded = rows, Staging(slot.outbound), {}
        block.take, slot.in_turn = staging.take, block.in_turn

        def place(name: str) -> Tensor:
            home = self.stores[name].home(index) if name in self.stores else None
            buffer = self.machine.workspaces[lane][self.offsets[name] :] if home is None else home
            block[name] = device.block(buffer, rows.count, self.program.activations[name].width)
            return block[name]

        def load(name: str) -> None:
            first, *others = records = slot.loaded[name]
            if first.sparse and not self.program.width(name):
                block.sparse[name] = first.sparse
            elif first.rows.count == rows.count and first.form == "float32" and not others:
                # Sets of rows are nested, so two of one size are the same, and the record is the block.
                block[name] = device.block(first.data, rows.count, self.loads[name].width)
            else:
                place(name)
                for record in records:
                    device.decode(record, block.nodes, block[name])

        def store(name: str | None) -> None:
            if name in self.stores:
                slot.encoded[name] = self.stores[name].encode(device, block[name], staging)

        if self.aggregation:
            for name in self.aggregation.own_inputs():
                load(name)
            place(self.aggregation.output)
            self.aggregation.run(block, slot)
            store(self.aggregation.output)
        for step in self.steps:
            for name in step.inputs:
                if name not in block:
                    load(name)
            if step.output:
                place(step.output)
            step.run(block)
            store(step.output)
        slot.total = block.total

    def commit(self, index: int, slot: Slot) -> list[Transfer]:
        self.run.total += slot.total
        for name in dict.fromkeys(name for step in self.steps for name in (*step.gradients(), *step.sums())):
            (self.run.sums if name in self.run.sums else self.run.gradients)[name] += slot.gradients[name]
        for call in slot.in_turn:
            call(self.run)
        if slot.in_turn:  # they read the slot, which is about to be filled again
            wait_all(self.machine.device.transfers.queued())
        return [write for name, stored in self.stores.items() for write in stored.commit(index, slot.encoded[name])]

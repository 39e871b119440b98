"""One pass over the blocks of rows, as work for the ring."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from outcrop.pipeline.memory.prefetch import Transfers
from outcrop.stages.graph.device import Device, Scaling, Slab
from outcrop.stages.graph.tiles import Strip, Tiles
from outcrop.stages.train.block import Block, Run
from outcrop.stages.train.graph import Program
from outcrop.stages.train.nodes import Nodes
from outcrop.stages.train.steps import Step
from outcrop.stages.train.storage import Encoded, Record, Staging, Stored


@dataclass
class Slot:
    """One block's buffers in the ring, and what is under way in them."""

    gradients: dict[str, Tensor]
    inbound: np.ndarray
    outbound: np.ndarray
    strip: np.ndarray
    strips: Iterator[Strip] = field(default_factory=lambda: iter(()))
    sums: list[Record] = field(default_factory=list)
    loaded: dict[str, list[Record]] = field(default_factory=dict)
    encoded: dict[str, Encoded] = field(default_factory=dict)
    total: float = 0.0


@dataclass(frozen=True)
class Aggregation:
    """What one pass adds to an aggregation's output: the edges from the rows in `slab`, into columns from `low`."""

    output: str
    tiles: Tiles
    bands: Sequence[int]
    scaling: Scaling
    slab: Slab
    low: int
    sums: Sequence[Stored]  # from earlier passes


@dataclass(frozen=True)
class Machine:
    """What every pass runs on."""

    device: Device
    nodes: Nodes
    transfers: Transfers
    workspaces: list[np.ndarray]  # one for each lane


@dataclass(frozen=True)
class Pass:
    machine: Machine
    program: Program
    run: Run
    hops: int
    offsets: dict[str, int]  # of each activation's block in a workspace
    aggregation: Aggregation | None
    steps: Sequence[Step]
    loads: dict[str, Stored]
    stores: dict[str, Stored]

    def blocks(self) -> list[int]:
        return np.flatnonzero(np.diff(self.machine.nodes.firsts(self.program.target, self.hops))).tolist()

    def fetch(self, index: int, slot: Slot) -> list[Future[Any]]:
        staging, reads = Staging(slot.inbound), []

        def records(stored: Stored) -> list[Record]:
            found, pending = stored.fetch(index, staging)
            reads.extend(pending)
            return found

        if aggregation := self.aggregation:
            slot.strips, pending = aggregation.tiles.fetch(index, aggregation.bands, slot.strip, self.machine.transfers)
            reads.extend(pending)
            slot.sums = [record for stored in aggregation.sums for record in records(stored)]
        slot.loaded = {name: records(stored) for name, stored in self.loads.items()}
        return reads

    def compute(self, index: int, slot: Slot, lane: int) -> None:
        device, nodes, target = self.machine.device, self.machine.nodes, self.program.target
        positions = nodes.within(target, self.hops, index)
        block = Block(self.run, device, nodes, positions, nodes.row_count(target, 0), slot.gradients)
        staging, slot.encoded = Staging(slot.outbound), {}

        def place(name: str) -> Tensor:
            home = self.stores[name].home(index) if name in self.stores else None
            buffer = self.machine.workspaces[lane][self.offsets[name] :] if home is None else home
            block[name] = device.block(buffer, len(positions), self.program.activations[name].width)
            return block[name]

        def load(name: str) -> None:
            stored, records = self.loads[name], slot.loaded[name]
            data = records[0].data
            if data.shape == (len(positions), stored.width) and data.dtype == np.float32:
                # Sets of rows are nested, so two of one size are the same, and the record is the block.
                block[name] = device.block(data.reshape(-1).view(np.uint8), *data.shape)
            else:
                pick, rows = nodes.pick(target, stored.hops, index, positions), place(name)
                for record in records:
                    device.decode(record.data, record.packed, pick, rows, *record.columns)

        def store(name: str | None) -> None:
            if name in self.stores:
                slot.encoded[name] = self.stores[name].encode(device, block[name], staging)

        if self.aggregation:
            self._aggregate(self.aggregation, slot, positions, place(self.aggregation.output))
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

    def _aggregate(self, aggregation: Aggregation, slot: Slot, positions: np.ndarray, out: Tensor) -> None:
        device, slab, low = self.machine.device, aggregation.slab, aggregation.low
        out[:, low : low + slab.columns].zero_()
        for record in slot.sums:
            device.decode(record.data, False, np.arange(len(positions)), out, *record.columns)
        for number, strip in enumerate(slot.strips):
            device.aggregate(strip, positions, slab, aggregation.scaling, number == 0, out, low)

    def commit(self, index: int, slot: Slot) -> list[Future[Any]]:
        self.run.total += slot.total
        for step in self.steps:
            for name in step.gradients():
                self.run.gradients[name] += slot.gradients[name]
        return [write for name, stored in self.stores.items() for write in stored.commit(index, slot.encoded[name])]

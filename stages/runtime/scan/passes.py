"""One pass over the blocks of rows: how each block is read, computed and written. The scan runner calls it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from outcrop.pipeline.base.sizes import round_up
from outcrop.pipeline.memory.transfers import Buffer, Transfer
from outcrop.stages.graph.tiles import Strip, Tiles
from outcrop.stages.kernels.device import Record, Scaling, Slab
from outcrop.stages.runtime.planner.ring_sizes import BlockBytes
from outcrop.stages.runtime.program.block import Block, NodeVectors, Run
from outcrop.stages.runtime.program.op import Op, Reduce
from outcrop.stages.runtime.program.program import Program
from outcrop.stages.runtime.program.scans import Workspace
from outcrop.stages.runtime.scan.nodes import Subset
from outcrop.stages.runtime.scan.storage import Encoded, LateStaging, Staging, Stored


@dataclass
class Slot:
    """The buffers that one block is read into, and what is under way in them."""

    inbound: Buffer
    strip: Buffer
    shares: dict[str, Tensor] | None  # see `Block`
    strips: Iterable[Strip] = ()
    sums: list[Record] = field(default_factory=list)
    loaded: dict[str, list[Record]] = field(default_factory=dict)


@dataclass
class Group:
    """Blocks that one launch aggregates, ahead of their row-wise ops. They are computed one after another."""

    size: int
    memory: Buffer  # for the aggregation's output
    subset: Subset
    block: Block | None = None  # all of the rows of the group at hand

    def first(self, index: int) -> int:
        return index - (index - self.subset.own.start) % self.size

    def span(self, index: int) -> tuple[int, int]:
        """Return the first block of a block's group, and how many it has."""
        return (first := self.first(index)), min(self.size, self.subset.own.stop - first)

    def begins_at(self, index: int) -> bool:
        """Tell whether no earlier block of its group has any rows."""
        return bool(self.subset.firsts[index] == self.subset.firsts[self.first(index)])


@dataclass(frozen=True)
class EdgePass:
    """The part of an edge op that one pass computes: the edges whose source rows are in `slab`."""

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
class Aggregation(EdgePass):
    scaling: Scaling
    low: int  # the slab's first column
    weighted: bool  # the tiles may carry weights for another op's sake

    def run(self, block: Block, slot: Slot) -> None:
        device, nodes, out = block.device, block.nodes, block[self.output]
        for record in slot.sums:
            device.decode(record, nodes, out)
        begun = any(record.columns[0] == self.low for record in slot.sums)
        for number, strip in enumerate(slot.strips if self.weighted else map(Strip.unweighted, slot.strips)):
            add = begun or number > 0
            device.aggregate(strip, nodes, self.slab, self.scaling, out, self.low, loops=not number, add=add)


@dataclass(frozen=True)
class Reduction(EdgePass):
    op: Reduce
    begun: bool

    def own_inputs(self) -> Sequence[str]:
        return self.op.inputs[1:]

    def run(self, block: Block, slot: Slot) -> None:
        if not self.begun:
            self.op.begin(block[self.output])
        for number, strip in enumerate(slot.strips):
            self.op.add(block, strip, self.slab, first=not number)


@dataclass(frozen=True)
class Pass:
    vectors: NodeVectors
    program: Program
    run: Run
    subset: Subset  # the nodes that it computes
    targets: int  # how many nodes the loss is over
    workspace: Workspace
    aggregation: EdgePass | None
    ops: Sequence[Op]
    loads: dict[str, Stored]
    stores: dict[str, Stored]
    group: Group | None = None
    send: Callable[[int, Mapping[str, Encoded]], None] | None = None  # to other ranks, as a block commits
    read_ahead: Callable[[], None] | None = None  # starts a few reads for a later pass, behind each block's own

    def block_bytes(self, strip: int) -> BlockBytes:
        """`strip` is the room for a block's edges, if they have to be read."""
        edge_pass, rows, width = self.aggregation, self.subset.most_rows, self.program.width
        read = [*self.loads.values(), *(edge_pass.sums if edge_pass else ())]
        kept = sum(round_up(4 * rows * width(name)) for op in self.ops for name in op.memory(width).deferred)
        groups = isinstance(edge_pass, Aggregation) and not edge_pass.sums and edge_pass.output not in self.stores
        return BlockBytes(
            self.workspace[1],
            sum(stored.staging_bytes() for stored in read if not stored.in_memory()),
            strip if edge_pass and not edge_pass.tiles.is_kept else 0,
            sum(stored.outbound_bytes() for stored in self.stores.values()) + kept,
            round_up(4 * rows * width(edge_pass.output)) if edge_pass and groups else 0,
        )

    def fetch(self, index: int, slot: Slot) -> list[Transfer]:
        staging, reads, edge_pass, group = Staging(slot.inbound), [], self.aggregation, self.group

        def records(stored: Stored) -> list[Record]:
            found, pending = stored.fetch(index, staging)
            reads.extend(pending)
            return found

        if edge_pass and (not group or group.begins_at(index)):
            first, count = group.span(index) if group else (index, 1)
            transfers = self.vectors.device.transfers
            slot.strips, pending = edge_pass.tiles.fetch(first, edge_pass.bands, slot.strip, transfers, count)
            reads.extend(pending)
            slot.sums = [record for stored in edge_pass.sums for record in records(stored)]
        slot.loaded = {name: records(stored) for name, stored in self.loads.items()}
        if self.read_ahead:
            self.read_ahead()
        return reads

    def _from_group(self, group: Group, edge_pass: EdgePass, index: int, slot: Slot) -> Block:
        """Return a block that has its rows of the aggregation's output."""
        device, name, rows = self.vectors.device, edge_pass.output, self.subset.rows(index)
        if group.begins_at(index):
            nodes = device.list_nodes(self.subset.rows(*group.span(index)))
            group.block = Block(self.run, self.vectors, nodes, self.targets)
            group.block[name] = device.block(group.memory, len(nodes), self.program.width(name))
            edge_pass.run(group.block, slot)
        assert group.block is not None
        own = slice(first := rows.first - int(self.subset.firsts[group.first(index)]), first + rows.count)
        block = Block(self.run, self.vectors, group.block.nodes[own], self.targets)
        block[name] = group.block[name][own]
        return block

    def compute(
        self, index: int, slot: Slot, workspace: Buffer, outbound: Callable[[], Buffer]
    ) -> tuple[Block, dict[str, Encoded]]:
        device, rows, edge_pass = self.vectors.device, self.subset.rows(index), self.aggregation
        if self.group and edge_pass:
            block = self._from_group(self.group, edge_pass, index, slot)
        else:
            block = Block(self.run, self.vectors, device.list_nodes(rows), self.targets, slot.shares)
        staging, encoded = LateStaging(outbound), dict[str, Encoded]()
        unstaged: set[str] = set()  # stores that are computed in the workspace, and then encoded
        block.rows = replace(rows, first=rows.first + before) if (before := self.subset.before) else rows
        block.take = staging.take

        def place(name: str) -> None:
            stored, width = self.stores.get(name), self.program.width(name)
            buffer = stored.home(index) if stored else None
            if stored and stored.stages_blocks and stored.width == width:
                buffer = staging.take(size := 4 * rows.count * width)
                encoded[name] = Encoded(buffer, [size])
            elif stored and buffer is None:
                unstaged.add(name)
            block[name] = device.block(
                workspace[self.workspace[0][name] :] if buffer is None else buffer, rows.count, width
            )

        def load(name: str) -> None:
            first, *others = records = slot.loaded[name]
            goes_out = name in self.stores and self.stores[name].home(index) is None  # changed, and then written
            if first.sparse and not self.program.width(name):
                block.sparse[name] = first.sparse
            elif first.rows.count == rows.count and first.form == "float32" and not (others or goes_out):
                # Sets of rows are nested, so two of one size are the same, and the record is the block.
                block[name] = device.block(first.data, rows.count, self.loads[name].width)
            else:
                place(name)
                for record in records:
                    device.decode(record, block.nodes, block[name])

        def store(name: str | None) -> None:
            if name in unstaged:
                encoded[name] = self.stores[name].encode(device, block[name], staging)

        if edge_pass and not self.group:
            for name in edge_pass.own_inputs():
                load(name)
            place(edge_pass.output)
            edge_pass.run(block, slot)
            store(edge_pass.output)
        for op in self.ops:
            for name in op.inputs:
                if name not in block:
                    load(name)
            if op.output:
                place(op.output)
            op.run(block)
            for output in (op.output, *op.changes):
                store(output)
        return block, encoded

    def commit(self, index: int, computed: tuple[Block, dict[str, Encoded]]) -> list[Transfer]:
        block, encoded = computed
        block.commit()
        writes = [write for name, each in encoded.items() for write in self.stores[name].commit(index, each)]
        if self.send:
            self.send(index, encoded)
        return writes

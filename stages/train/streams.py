"""Read and write an activation's rows in order, in pieces of any size, from the calling thread."""

from collections.abc import Iterator
from itertools import cycle

from torch import Tensor

from outcrop.pipeline.memory.transfers import Buffer, Transfer
from outcrop.stages.train.nodes import Subset
from outcrop.stages.train.rig import Rig
from outcrop.stages.train.storage import Staging, Stored


class RowReader:
    """Gives the rows that an activation has for the nodes of `subset`, through one block in `buffer`."""

    def __init__(self, rig: Rig, source: Stored, subset: Subset, buffer: Buffer) -> None:
        self._rig, self._blocks = rig, self._read(source, subset, buffer)
        self._rest = rig.device.block(buffer, 0, source.width)

    def _read(self, source: Stored, subset: Subset, buffer: Buffer) -> Iterator[Tensor]:
        rig, device = self._rig, self._rig.device
        for block in subset.blocks():
            rig.settle()
            records, reads = source.fetch(block, Staging(rig.slots[0].inbound))
            rig.wait(reads)
            nodes = device.list_nodes(subset.rows(block))
            rows = device.block(buffer, len(nodes), source.width)
            for record in records:
                device.decode(record, nodes, rows)
            yield rows

    def take(self, count: int) -> Tensor:
        out = rest = self._rest.new_empty(count, self._rest.shape[1])
        while len(rest):
            if not len(self._rest):
                self._rest = next(self._blocks)
            count = min(len(rest), len(self._rest))
            rest[:count] = self._rest[:count]
            rest, self._rest = rest[count:], self._rest[count:]
        return out


class RowWriter:
    """Takes an activation's rows, and sends each block to storage once it is full."""

    def __init__(self, rig: Rig, target: Stored, buffer: Buffer) -> None:
        self._rig, self._target, self._buffer = rig, target, buffer
        self._blocks, self._filled = target.subset.blocks()[::-1], 0
        self._writes: list[list[Transfer]] = [[] for _ in rig.slots]
        self._turns = cycle(range(len(rig.slots)))

    def append(self, rows: Tensor) -> None:
        rig, target = self._rig, self._target
        while len(rows):
            index = self._blocks[-1]
            home, size = target.home(index), target.subset.rows(index).count
            block = rig.device.block(self._buffer if home is None else home, size, target.width)
            count = min(len(rows), size - self._filled)
            block[self._filled : self._filled + count] = rows[:count]
            rows, self._filled = rows[count:], (self._filled + count) % size
            if not self._filled:
                turn = next(self._turns)
                rig.wait(self._writes[turn])
                encoded = target.encode(rig.device, block, Staging(rig.slots[turn].outbound))
                rig.settle()
                self._writes[turn] = target.commit(self._blocks.pop(), encoded)

    def close(self) -> None:
        assert not self._blocks, "every row was written"
        self._rig.wait(write for writes in self._writes for write in writes)

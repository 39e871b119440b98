"""Read and write an activation's rows in order, in pieces of any size, from the calling thread."""

from collections import deque
from collections.abc import Iterator, Sequence

from torch import Tensor

from outcrop.pipeline.memory.transfers import Buffer, Transfer
from outcrop.stages.runtime.scan.device_graph import DeviceGraph
from outcrop.stages.runtime.scan.nodes import Subset
from outcrop.stages.runtime.scan.storage import Staging, Stored


class RowReader:
    """Gives the rows that an activation has for the nodes of `subset`, through one block in `buffer`."""

    def __init__(self, graph: DeviceGraph, source: Stored, subset: Subset, buffer: Buffer, inbound: Buffer) -> None:
        self._graph, self._blocks = graph, self._read(source, subset, buffer, inbound)
        self._rest = graph.device.block(buffer, 0, source.width)

    def _read(self, source: Stored, subset: Subset, buffer: Buffer, inbound: Buffer) -> Iterator[Tensor]:
        graph, device = self._graph, self._graph.device
        for block in subset.blocks():
            with graph.after_kernels():
                records, reads = source.fetch(block, Staging(inbound))
            graph.before_kernels(reads)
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

    def __init__(self, graph: DeviceGraph, target: Stored, buffer: Buffer, outbound: Sequence[Buffer]) -> None:
        self._graph, self._target, self._buffer = graph, target, buffer
        self._blocks, self._filled = target.subset.blocks()[::-1], 0
        self._outbound: deque[tuple[Buffer, list[Transfer]]] = deque((each, []) for each in outbound)

    def append(self, rows: Tensor) -> None:
        graph, target = self._graph, self._target
        while len(rows):
            index = self._blocks[-1]
            home, size = target.home(index), target.subset.rows(index).count
            block = graph.device.block(self._buffer if home is None else home, size, target.width)
            count = min(len(rows), size - self._filled)
            block[self._filled : self._filled + count] = rows[:count]
            rows, self._filled = rows[count:], (self._filled + count) % size
            if not self._filled:
                self._blocks.pop()
                if home is None:
                    self._send(index, block)

    def _send(self, index: int, block: Tensor) -> None:
        graph, (buffer, writes) = self._graph, self._outbound.popleft()
        graph.before_kernels(writes)
        encoded = self._target.encode(graph.device, block, Staging(buffer))
        with graph.after_kernels():
            self._outbound.append((buffer, self._target.commit(index, encoded)))

    def close(self) -> None:
        assert not self._blocks, "every row was written"
        self._graph.before_kernels(write for _, writes in self._outbound for write in writes)

"""Hand the halo of a scattered gradient back to its owners, which add it to their rows in the order of the ranks."""

import numpy as np
from torch import Tensor

from outcrop.pipeline.base.sizes import PAGE, round_up
from outcrop.pipeline.memory.transfers import Buffer, Transfer
from outcrop.stages.kernels.device import Record
from outcrop.stages.runtime.ranks.halo_rows import most_out_and_in, turn_bytes
from outcrop.stages.runtime.ranks.rounds import Exchange, Rounds
from outcrop.stages.runtime.scan.ownership import Owners
from outcrop.stages.runtime.scan.routes import Route
from outcrop.stages.runtime.scan.storage import Staging, Stored


class HaloSums:
    """The gradient is dense float32, and is changed where it lies."""

    def __init__(self, exchange: Exchange, owners: Owners, gradient: Stored, route: Route) -> None:
        self._device, self._ranks, self._owners = exchange.device, exchange.ranks, owners
        self._gradient, self._route, staging = gradient, route, Staging(exchange.memory)
        size = 4 * gradient.subset.most_rows * gradient.width
        self._total, self._share = staging.take(size), staging.take(size)
        self._records = staging.take(gradient.outbound_bytes())
        coming, going = most_out_and_in(turn_bytes(gradient, route, owners, PAGE))
        self._rounds = Rounds(exchange, staging.rest, going, coming, PAGE, self._land)
        self._begun: tuple[int, Buffer, Tensor] | None = None  # the block being added to, its nodes and its rows

    def run(self) -> None:
        gradient, transfers = self._gradient, self._device.transfers
        for blocks in self._owners.block_at.tolist():
            staging, fillers = Staging(self._rounds.next_buffer()), list[Transfer]()
            sizes = np.zeros((self._ranks.size, len(gradient.slabs)), np.int64)
            for rank, block in enumerate(blocks):
                if rank != self._ranks.rank and block >= 0 and gradient.subset.rows(block).count:
                    with transfers.after(transfers.queued()):
                        records, reads = gradient.fetch(block, staging)
                        for record in records if gradient.in_memory() else ():
                            reads += transfers.copy(record.data, staging.take(len(record.data))[: len(record.data)])
                    sizes[rank], fillers = [len(record.data) for record in records], fillers + reads
            self._rounds.start(sizes, fillers)
        self._rounds.finish()
        self._store()

    def _begin(self, block: int) -> tuple[int, Buffer, Tensor]:
        device, gradient = self._device, self._gradient
        nodes, home = device.list_nodes(gradient.subset.rows(block)), gradient.home(block)
        total = device.block(self._total if home is None else home, len(nodes), gradient.width)
        if home is None:
            with device.transfers.after(device.transfers.queued()):
                records, reads = gradient.fetch(block, Staging(self._records))
            device.transfers.before_kernels(reads)
            for record in records:
                device.decode(record, nodes, total)
        return block, nodes, total

    def _store(self) -> None:
        if self._begun and self._gradient.home(self._begun[0]) is None:
            (block, _, total), transfers = self._begun, self._device.transfers
            encoded = self._gradient.encode(self._device, total, Staging(self._records))
            with transfers.after(transfers.queued()):
                writes = self._gradient.commit(block, encoded)
            transfers.before_kernels(writes)

    def _land(self, number: int, rank: int, records: Buffer, sizes: list[int]) -> list[Transfer]:
        device, route, block = self._device, self._route, int(self._owners.block_at[number, self._ranks.rank])
        if not self._begun or self._begun[0] != block:
            self._store()
            self._begun = self._begin(block)
        _, nodes, total = self._begun
        share, numbers = device.block(self._share, *total.shape), nodes + route.shift(rank, block)
        for columns, size in zip(self._gradient.slabs, sizes, strict=True):
            device.decode(Record(records[:size], route.rows(rank, block), columns), numbers, share)
            records = records[round_up(size) :]
        total.add_(share)
        return []

"""Rounds of all-to-all, which a thread carries out while the caller goes on computing.

In a round each rank has some records for each other rank. Their sizes go first, since packed ones differ. What arrives
is landed in the order of the rounds, and only when its buffer is needed again, so no result depends on timing.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from outcrop.pipeline.base.sizes import round_up
from outcrop.pipeline.base.threads import Threads
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.memory.transfers import Buffer, Transfer, wait_all
from outcrop.stages.kernels.device import Device
from outcrop.stages.runtime.ranks.transports import Transport
from outcrop.stages.runtime.scan.storage import Staging

MOST_UNDER_WAY = 8

# Is given a round's number, another rank, and that rank's records with their sizes. Returns what still reads them.
Land = Callable[[int, int, Buffer, list[int]], list[Transfer]]


class Exchange:
    """The buffer and the thread that all rounds of a session use."""

    def __init__(self, pool: Pool, device: Device, transport: Transport, size: int) -> None:
        self.device, self.transport, self.ranks = device, transport, transport.ranks
        self.memory = device.allocate(size)
        self.thread = pool.enter_context(closing(Threads(1, "exchange", transport.start_thread)))
        self.seconds_waiting = 0.0


@dataclass
class _Slot:
    out: Buffer
    into: Buffer
    readers: list[Transfer] = field(default_factory=list)  # of `into`


class Rounds:
    def __init__(self, exchange: Exchange, memory: Buffer, most_out: int, most_in: int, unit: int, land: Land) -> None:
        """A round takes at most so many bytes out and in. Each record starts at a multiple of `unit`."""
        self._exchange, self._unit, self._land, self._transfers = exchange, unit, land, exchange.device.transfers
        staging, self._free = Staging(memory), deque[_Slot]()
        while not self._free or (len(self._free) < MOST_UNDER_WAY and staging.has(most_out, most_in)):
            self._free.append(_Slot(staging.take(most_out), staging.take(most_in)))
        self._busy: deque[tuple[int, _Slot, Future[tuple[list[list[int]], list[int]]]]] = deque()
        self.started = 0

    def next_buffer(self) -> Buffer:
        """Return where the next round's records go, in the order of the ranks."""
        if not self._free:
            self._land_oldest()
        return self._free[0].out

    def start(self, sizes: np.ndarray, fillers: Sequence[Transfer] = ()) -> None:
        """Send that buffer, once the kernels so far and `fillers` are done. `sizes` is (ranks, records)."""
        self.next_buffer()
        slot = self._free.popleft()
        earlier = [*self._transfers.queued(), *fillers, *slot.readers]
        self._busy.append((self.started, slot, self._exchange.thread.submit(self._swap, slot, sizes, earlier)))
        self.started += 1

    def _swap(self, slot: _Slot, sizes: np.ndarray, earlier: list[Transfer]) -> tuple[list[list[int]], list[int]]:
        """Return the sizes of the records that came from each rank, and their length together."""
        expected, each = np.empty_like(sizes), [sizes.shape[1]] * len(sizes)
        self._exchange.ranks.swap(sizes.reshape(-1), each, expected.reshape(-1), each)
        wait_all(earlier)
        tables = sizes.tolist(), expected.tolist()
        going, coming = ([sum(round_up(size, self._unit) for size in row) for row in table] for table in tables)
        self._exchange.transport.swap(slot.out, going, slot.into, coming)
        return tables[1], coming

    def _land_oldest(self) -> None:
        (number, slot, swap), start = self._busy.popleft(), time.perf_counter()
        (sizes, lengths), rest, slot.readers = swap.result(), slot.into, []
        self._exchange.seconds_waiting += time.perf_counter() - start
        for rank, length in enumerate(lengths):
            if length:
                slot.readers += self._land(number, rank, rest[:length], sizes[rank])
            rest = rest[length:]
        self._free.append(slot)

    def finish(self) -> None:
        """Land all that is under way. Later kernels see it, and may reuse the memory."""
        while self._busy:
            self._land_oldest()
        self._transfers.before_kernels(each for slot in self._free for each in slot.readers)

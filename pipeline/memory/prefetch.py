"""Reads ahead of compute and writes behind it, through a fixed ring of slots."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

from outcrop.pipeline.memory.transfers import Transfer, wait_all
from outcrop.pipeline.signals import heed_signals

Item = TypeVar("Item", contravariant=True)
Slot = TypeVar("Slot", contravariant=True)


class Work(Protocol[Item, Slot]):
    """What happens to each item. A slot has separate buffers for what is read and for what is written."""

    def fetch(self, item: Item, slot: Slot) -> list[Transfer]:
        """Start the item's reads. Called in order, on the calling thread."""

    def compute(self, item: Item, slot: Slot, lane: int) -> None:
        """Called on a lane's thread, once the reads are in and the slot's last writes are out."""

    def commit(self, item: Item, slot: Slot) -> list[Transfer]:
        """Start the item's writes. Called in order, on the calling thread, so sums made here are repeatable."""


def in_order(pool: ThreadPoolExecutor, call: Callable[[Any], Any], items: Iterable[Any], ahead: int) -> Iterator[Any]:
    """Like `pool.map`, with at most `ahead` results under way or waiting."""
    started: deque[Future[Any]] = deque()
    for item in items:
        if len(started) == ahead:
            yield started.popleft().result()
        started.append(pool.submit(call, item))
    while started:
        yield started.popleft().result()


class Ring:
    """Lanes are threads that each compute one item at a time.

    A GPU computes after it is asked, from one queue for each thread. `queued` stands for the calling thread's.
    """

    def __init__(
        self, lanes: int, start_lane: Callable[[], None] = lambda: None, queued: Callable[[], list[Transfer]] = list
    ) -> None:
        self._queued = queued
        self._lane = threading.local()
        numbers = iter(range(lanes))

        def start() -> None:
            self._lane.number = next(numbers)
            start_lane()

        self._pool = ThreadPoolExecutor(lanes, "outcrop-lane", start)
        self._waits = [0.0] * lanes

    @property
    def seconds_waiting(self) -> float:
        """Return the time that a lane has spent waiting on transfers, on average."""
        return sum(self._waits) / len(self._waits)

    def run(self, work: Work[Any, Any], items: Iterable[Any], slots: Sequence[Any]) -> None:
        free: deque[tuple[Any, list[Transfer]]] = deque((slot, []) for slot in slots)
        busy: deque[tuple[Any, Any, Future[None]]] = deque()

        def retire() -> None:
            item, slot, computed = busy.popleft()
            computed.result()
            free.append((slot, work.commit(item, slot)))

        for item in items:
            heed_signals()
            if not free:
                retire()
            slot, writes = free.popleft()
            before = writes, work.fetch(item, slot), self._queued()
            busy.append((item, slot, self._pool.submit(self._compute, work, item, slot, *before)))
        while busy:
            retire()
        for _, writes in free:
            wait_all(writes)

    def _compute(
        self,
        work: Work[Any, Any],
        item: Any,
        slot: Any,
        writes: list[Transfer],
        reads: list[Transfer],
        asked: list[Transfer],
    ) -> None:
        wait_all(asked)  # by the calling thread, which sets a pass up and adds up what the slot held
        start = time.perf_counter()
        wait_all(writes)
        wait_all(reads)
        self._waits[self._lane.number] += time.perf_counter() - start
        work.compute(item, slot, self._lane.number)
        wait_all(self._queued())

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

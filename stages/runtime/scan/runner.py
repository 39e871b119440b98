"""The scan runner: take a scan's blocks through a ring of buffers, with reads ahead of compute and writes behind it.

On a CPU, threads each compute one block at a time. On a GPU, one host thread only enqueues, and events order the
streams.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from outcrop.pipeline.base.signals import heed_signals, signal_waits
from outcrop.pipeline.base.threads import Call, Crew
from outcrop.pipeline.memory.transfers import Buffer, Transfer, Transfers, wait_all


@dataclass(frozen=True)
class Ring:
    """A block is read into a slot, computed in a workspace, and written from an outbound buffer."""

    slots: Sequence[Any]
    workspaces: Sequence[Buffer]  # one for each thread that computes
    outbound: Sequence[Buffer]  # on a CPU, one for each slot


class Work(Protocol):
    """What happens to each block."""

    def fetch(self, block: int, slot: Any) -> list[Transfer]:
        """Start the block's reads. Called in order, on the calling thread."""

    def compute(self, block: int, slot: Any, workspace: Buffer, outbound: Callable[[], Buffer]) -> Any:
        """Return what `commit` needs. Call `outbound` at most once, and late, as its last write may not be out yet."""

    def commit(self, block: int, computed: Any) -> list[Transfer]:
        """Start the block's writes. Called in order, on the calling thread, so sums made here are repeatable."""


class Runner(Protocol):
    @property
    def seconds_waiting(self) -> float:
        """Return how long a thread has been blocked by transfers, on average."""

    def run(self, work: Work, blocks: Iterable[int], ring: Ring) -> None:
        """Whatever is asked of the device after this returns sees the scan's results, and may reuse the ring.

        That holds too if a signal ends the scan early, since the blocks that were begun are finished first.
        """

    def side_by_side(self, call: Callable[[int], Any], count: int) -> list[Any]:
        """Return call(0), call(1), ..., made on the threads that compute."""


def _between_signals(run: Callable[[Iterator[int]], None], blocks: Iterable[int]) -> None:
    """Start no block while a signal waits, and heed it once those that were started are done."""
    waiting = deque(blocks)

    def some() -> Iterator[int]:
        while waiting and not signal_waits():
            yield waiting.popleft()

    while waiting:
        heed_signals()
        run(some())


class ThreadRunner:
    def __init__(self, threads: int, start_thread: Callable[[], None] = lambda: None) -> None:
        self._own, numbers = threading.local(), iter(range(threads))

        def start() -> None:
            self._own.number = next(numbers)
            start_thread()

        self.pool = Crew(threads, "compute", start)
        self._waits = [0.0] * threads

    @property
    def seconds_waiting(self) -> float:
        return sum(self._waits) / len(self._waits)

    def run(self, work: Work, blocks: Iterable[int], ring: Ring) -> None:
        _between_signals(partial(self._run, work, ring), blocks)

    def _run(self, work: Work, ring: Ring, blocks: Iterator[int]) -> None:
        free: deque[tuple[int, list[Transfer]]] = deque((place, []) for place in range(len(ring.slots)))
        busy: deque[tuple[int, int, Call]] = deque()

        def waited(transfers: list[Transfer]) -> None:
            if transfers:
                start = time.perf_counter()
                wait_all(transfers)
                self._waits[self._own.number] += time.perf_counter() - start

        def compute(block: int, place: int, reads: list[Transfer], writes: list[Transfer]) -> Any:
            def outbound() -> Buffer:
                waited(writes)
                return ring.outbound[place]

            waited(reads)
            result = work.compute(block, ring.slots[place], ring.workspaces[self._own.number], outbound)
            waited(writes)
            return result

        def commit() -> None:
            block, place, computed = busy.popleft()
            free.append((place, work.commit(block, computed.result())))

        for block in blocks:
            if not free:
                commit()
            place, writes = free.popleft()
            reads = work.fetch(block, ring.slots[place])
            busy.append((block, place, self.pool.submit(compute, block, place, reads, writes)))
        while busy:
            commit()
        wait_all(write for _, writes in free for write in writes)

    def side_by_side(self, call: Callable[[int], Any], count: int) -> list[Any]:
        calls = [self.pool.submit(call, number) for number in range(count)]
        for each in calls:  # even after an error, none is left writing to a buffer
            each.wait()
        return [each.result() for each in calls]

    def close(self) -> None:
        self.pool.close()


class StreamRunner:
    """Every slot has a read under way. The host blocks only for the disk, and for the size of a packed record.

    A block is committed once the next block's first kernels are enqueued, so the GPU has work while the host reads
    that size.
    """

    def __init__(self, transfers: Transfers) -> None:
        self._transfers, self.seconds_waiting = transfers, 0.0

    def side_by_side(self, call: Callable[[int], Any], count: int) -> list[Any]:
        return list(map(call, range(count)))

    def _before_kernels(self, transfers: Iterable[Transfer]) -> None:
        start = time.perf_counter()
        self._transfers.before_kernels(transfers)
        self.seconds_waiting += time.perf_counter() - start

    def run(self, work: Work, blocks: Iterable[int], ring: Ring) -> None:
        _between_signals(partial(self._run, work, ring), blocks)

    def _run(self, work: Work, ring: Ring, waiting: Iterator[int]) -> None:
        transfers = self._transfers
        fetched: deque[tuple[int, Any, list[Transfer]]] = deque()
        computed: deque[tuple[int, Any, list[Transfer]]] = deque()  # at most one, with the end of its kernels
        outbound: deque[tuple[Buffer, list[Transfer]]] = deque((buffer, []) for buffer in ring.outbound)

        def fetch(slot: Any, kernels: list[Transfer]) -> None:
            if (block := next(waiting, None)) is not None:
                with transfers.after(kernels):
                    fetched.append((block, slot, work.fetch(block, slot)))

        def commit() -> None:
            if computed:
                block, result, kernels = computed.pop()
                with transfers.after(kernels):
                    outbound[-1][1].extend(work.commit(block, result))

        def next_outbound() -> Buffer:
            commit()
            buffer, writes = outbound.popleft()
            self._before_kernels(writes)
            outbound.append((buffer, []))
            return buffer

        kernels = transfers.queued()
        for slot in ring.slots:
            fetch(slot, kernels)
        while fetched:
            block, slot, reads = fetched.popleft()
            self._before_kernels(reads)
            result = work.compute(block, slot, ring.workspaces[0], next_outbound)
            fetch(slot, kernels := transfers.queued())
            commit()
            computed.append((block, result, kernels))
        commit()
        self._before_kernels(write for _, writes in outbound for write in writes)

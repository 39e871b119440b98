"""Start the ranks, and see them to a committed result or to one error. No rank outlives `supervise`."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import NamedTuple

from outcrop.pipeline.base.errors import ClusterError
from outcrop.pipeline.base.signals import heed_signals, uninterrupted
from outcrop.pipeline.launch.log import Log
from outcrop.pipeline.launch.messages import Committed, Failed, Gone, Hear, Message, Output, Shown, Status, Worked
from outcrop.pipeline.launch.orders import Orders
from outcrop.pipeline.launch.process import Handle
from outcrop.pipeline.launch.watch import Watch
from outcrop.pipeline.ranks.group import LostRankError

TICK_SECONDS = 0.05
CAUSE_SECONDS = 5.0  # for the cause to be heard of, once a rank has lost touch with another
GRACE_SECONDS = 2.0  # for ranks that have nothing to save, once they are asked to stop
ECHO_SECONDS = 0.2  # a signal that comes again so soon was sent to the process and to its group
GO_ON = "Run the same command again; it resumes from the last checkpoint, if there is one."


class Peaks(NamedTuple):
    memory: int
    buffers: int


class _Supervisor:
    def __init__(self, watch: Watch, log: Log, before_commit: Callable[[], None]) -> None:
        self.handles: list[Handle] = []
        self.inbox = SimpleQueue[tuple[int, Message]]()
        self.watch, self.buffers, self.committed = watch, dict[int, int](), False
        self._log, self._before_commit = log, before_commit
        self._lost: tuple[float, ClusterError] | None = None
        self._interrupted_at: float | None = None
        self._guarded_at, self._failed = 0.0, set[int]()

    def hear(self, rank: int, message: Message) -> None:
        self.inbox.put((rank, message))

    def _who(self, *ranks: int) -> str:
        return ", ".join(f"rank {rank} ({self.handles[rank].place})" for rank in ranks)

    def _stop(self) -> None:
        if not self.watch.stopping:
            self.watch.stopping, self._guarded_at = True, self.watch.now
            for each in self.handles:
                each.tell("stop")

    def show(self, rank: int, message: Message) -> None:
        self.watch.hear(rank, message)
        if isinstance(message, Output):
            self._log.print(rank, message)
        elif isinstance(message, Shown):
            self._log.show(message)

    def _take(self, rank: int, message: Message) -> None:
        self.show(rank, message)
        match message:
            case Status(signalled=True):
                self._stop()
            case Worked(peak):
                self.buffers[rank] = peak
                if len(self.buffers) == len(self.handles):
                    self._before_commit()
                    self.handles[0].tell("commit")
            case Committed():
                self.committed = True
            case Gone(how) if rank not in self._failed and not (rank and len(self.buffers) == len(self.handles)):
                raise ClusterError(f"{self._who(rank)} {how}. {GO_ON}")
            case Failed():
                self._failed.add(rank)
                self._fail(rank, message.error(self._who(rank)))

    def _fail(self, rank: int, error: BaseException) -> None:
        if isinstance(error, LostRankError):
            lost = ClusterError(f"{self._who(rank)} {str(error).removeprefix(f'rank {rank} ')} {GO_ON}")
            self._lost = self._lost or (self.watch.now, lost)
        elif isinstance(error, KeyboardInterrupt) and rank:
            self._stop()  # the leader may still be saving
        else:
            raise error

    def _heed(self) -> None:
        try:
            heed_signals()
        except KeyboardInterrupt:
            if self._interrupted_at is not None and self.watch.now - self._interrupted_at > ECHO_SECONDS:
                raise
            self._interrupted_at = self.watch.now
            self._stop()

    def _judge(self) -> None:
        watch = self.watch
        if self._lost and watch.now - self._lost[0] > CAUSE_SECONDS:
            silent = [rank for rank, seen in enumerate(watch.ranks) if seen.heard_at <= self._lost[0]]
            if silent := [rank for rank in silent if rank not in self._failed]:
                raise ClusterError(f"{self._who(silent[0])} does not answer. {GO_ON}")
            raise self._lost[1]
        if watch.ranks[0].status.guarded:
            self._guarded_at = watch.now
        verdict = watch.verdict()
        if watch.stopping and (verdict or watch.now - self._guarded_at > GRACE_SECONDS):
            raise KeyboardInterrupt
        if verdict:
            raise ClusterError(f"{self._who(*verdict[0])} {verdict[1]}. {GO_ON}")

    def run(self) -> None:
        last = time.monotonic()
        while not self.committed:
            self._heed()
            with suppress(Empty):
                self._take(*self.inbox.get(timeout=TICK_SECONDS))
            self.watch.tick(-last + (last := time.monotonic()))
            self._judge()
        if self.watch.stopping:
            raise KeyboardInterrupt


def supervise(
    orders: Sequence[Orders], start: Callable[[Orders, Hear], Handle], log: Log, before_commit: Callable[[], None]
) -> list[Peaks]:
    supervisor = _Supervisor(Watch(len(orders), orders[0].share.names_gpu), log, before_commit)
    with uninterrupted():
        try:
            for each in orders:
                supervisor.handles.append(start(each, partial(supervisor.hear, each.rank)))
            supervisor.run()
        finally:
            for handle in supervisor.handles:
                handle.tell("exit") if supervisor.committed else handle.kill()
            for handle in supervisor.handles:
                handle.wait()
            while not supervisor.inbox.empty():
                supervisor.show(*supervisor.inbox.get())
    return [Peaks(seen.peak, supervisor.buffers[rank]) for rank, seen in enumerate(supervisor.watch.ranks)]

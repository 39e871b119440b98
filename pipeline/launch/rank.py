"""The life of one rank, as `process.spawn` starts it.

It does not act on SIGINT or SIGTERM. It tells its supervisor of them, which stops all ranks together.
"""

import atexit
import gc
import itertools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

import psutil

from outcrop.pipeline.base import signals
from outcrop.pipeline.base.progress import WAITING, Advance, Progress
from outcrop.pipeline.base.threads import start_daemon
from outcrop.pipeline.launch.messages import Committed, Failed, Message, Shown, Status, Worked
from outcrop.pipeline.launch.orders import RANK_FOLDER, Orders
from outcrop.pipeline.launch.whereabouts import Whereabouts
from outcrop.pipeline.memory import system
from outcrop.pipeline.memory.budget import measured_overhead
from outcrop.pipeline.ranks.group import LostRankError
from outcrop.pipeline.stage.user_imports import keeping_aside
from outcrop.pipeline.store import locks
from outcrop.pipeline.tasks.journal import Journal
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.pipeline.tasks.workers import Workers

if TYPE_CHECKING:
    from outcrop.pipeline.ranks.gloo import Group

REPORT_SECONDS = 0.25
LINGER_SECONDS = 30  # after a failure, so that the others' loss of this rank does not hide the cause


class _Supervisor:
    """The rank's end of the channel."""

    def __init__(self, channel: Connection) -> None:
        self._channel, self._sending = channel, threading.Lock()
        self._signals = signals.Noting()
        self.stop, self.commit, self.exit = (threading.Event() for _ in range(3))
        self.group: Group | None = None
        self.waiting = False  # for the other ranks, outside a collective

    def tell(self, message: Message) -> None:
        with self._sending:
            self._channel.send(message)

    def attend(self) -> None:
        """Take commands, and report each change of status. A rank that is idle sends nothing, and so looks idle."""
        status, whereabouts = Status(), Whereabouts()
        with suppress(EOFError, OSError):
            while not self.exit.is_set():
                if self._channel.poll(REPORT_SECONDS):
                    getattr(self, self._channel.recv()).set()
                    continue
                signalled, group = self._signals.signalled, self.group
                waiting, collectives = self.waiting or bool(group and group.waiting), group.collectives if group else 0
                now = Status(
                    waiting, collectives, bool(locks.awaited), signals.guarded(), signalled, *whereabouts.now()
                )
                if now != status:
                    self.tell(status := now)
            return
        os._exit(1)


class _Relayed(Progress):
    """The supervisor shows the leader's progress. That of the other ranks would only repeat it."""

    def __init__(self, orders: Orders, supervisor: _Supervisor) -> None:
        super().__init__(orders.title)
        self._tell = (lambda _: None) if orders.rank else supervisor.tell
        self._tracks = itertools.count()

    def say(self, text: str) -> None:
        self._tell(Shown("say", (text,)))

    @contextmanager
    def track(self, label: str, total: int, done: int = 0) -> Iterator[Advance]:
        self._tell(Shown("track", (name := next(self._tracks), label, total, done)))
        try:
            yield lambda remark: self._tell(Shown("advance", (name, remark)))
        finally:
            self._tell(Shown("end", (name,)))


def _choose_interface(host: str) -> None:
    """Have NCCL listen where gloo does, unless the user has chosen. It would otherwise avoid loopback."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == host for each in addresses):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")


def _join(orders: Orders, supervisor: _Supervisor) -> "Group":
    from torch.distributed import FileStore

    from outcrop.pipeline.ranks.gloo import PATIENCE, Group

    (store := FileStore(str(orders.meeting), -1)).set_timeout(PATIENCE)
    supervisor.waiting = True
    supervisor.group = group = Group(store, orders.rank, orders.share.trainers, orders.host)
    supervisor.waiting, group.asked_to_stop = False, supervisor.stop
    return group


def _work(orders: Orders, supervisor: _Supervisor, stack: ExitStack) -> None:
    share, progress, leads = orders.share, _Relayed(orders, supervisor), not orders.rank
    waiting, threads = partial(progress.say, WAITING), share.thread_count()
    _choose_interface(orders.host)
    for left in locks.work_folders(orders.store.scratch_for(orders.key, share.scratch).parent):
        if left.name.startswith(f"{RANK_FOLDER}-") and not left.name.startswith(orders.scratch.name[:-4]):
            locks.discard(left)  # by a rank whose machine was lost
    scratch = stack.enter_context(locks.claimed(orders.scratch))
    folder = (stack.enter_context(locks.claimed(orders.workplace, waiting)) if leads else scratch) / orders.key
    folder.mkdir()
    with system.importing():
        assignment = stack.enter_context(orders.parcel.opened())
        work = assignment.stage.load()
        group = _join(orders, supervisor)
    system.release_freed_memory()
    journal = Journal(folder, scratch)
    workers = stack.enter_context(Workers(share, threads, measured_overhead(threads, share)))
    tasks = Tasks(workers, scratch, progress, journal)
    draft = stack.enter_context(assignment.draft(folder, journal, waiting, leads))
    outcome = assignment.carry_out(work, draft, share, tasks, progress, group)
    system.release_freed_memory()
    supervisor.waiting = True
    supervisor.tell(Worked(tasks.budget.peak))
    if leads:
        supervisor.commit.wait()
        supervisor.waiting = False
        assignment.commit(draft, outcome)


def serve(channel: Connection) -> None:
    orders: Orders = channel.recv()
    supervisor = _Supervisor(channel)
    start_daemon("monitor", supervisor.attend)
    try:
        with orders.share.naming_worker(), keeping_aside(), ExitStack() as stack:
            _work(orders, supervisor, stack)
    except BaseException as error:
        supervisor.waiting = True
        supervisor.tell(Failed.of(error))
        supervisor.exit.wait(0 if isinstance(error, LostRankError) else LINGER_SECONDS)
    else:
        if not orders.rank:
            supervisor.tell(Committed())
        supervisor.exit.wait()


if __name__ == "__main__":
    atexit.register(gc.freeze)
    os.set_inheritable(descriptor := int(sys.argv.pop()), False)
    with suppress(EOFError):
        serve(Connection(descriptor))

"""A rank's process, as its parent sees it. The parent is the command, or a cluster's worker."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal, Protocol

import psutil

from outcrop.pipeline.base.signals import STOPPING
from outcrop.pipeline.base.sizes import KIB
from outcrop.pipeline.base.threads import start_daemon
from outcrop.pipeline.launch.messages import Command, Committed, Gone, Hear, Look, Output, Worked
from outcrop.pipeline.launch.orders import Orders
from outcrop.pipeline.store.locks import discard

LOOK_SECONDS = 1.0
EXIT_SECONDS = 5.0  # for a rank to exit by itself, and for a killed one to go
IDLE_SHARE = 0.05  # of a core: more than the threads of an idle rank take
IDLE_BYTES = 4 * KIB  # between two looks: more than its reports take
LONGEST_LINE = 64 * KIB
# Before any slow import, have the kernel kill the rank when the thread that started it ends: PR_SET_PDEATHSIG, SIGKILL.
DIE_WITH_PARENT = "import ctypes; ctypes.CDLL(None).prctl(1, 9)"
BOOT = f"{DIE_WITH_PARENT}; import runpy, sys; runpy.run_module(sys.argv.pop(1), None, '__main__', True)"


class Handle(Protocol):
    """What a supervisor needs of a rank. All that it learns comes to the `hear` that the handle was made with."""

    place: str

    def tell(self, command: Command) -> None: ...

    def kill(self) -> None:
        """Begin to end it at once."""

    def wait(self) -> None:
        """Wait a short time for it to end, and then kill it. Its last output has been heard afterwards."""


def start_module(module: str, *arguments: str, **options: Any) -> Any:
    """Start a new interpreter that finds the modules which this one does, and does not run its `__main__`."""
    command = [sys.executable, "-P", "-u", "-c", BOOT, module, *arguments]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, **options)


def spawn(channel: int, stdout: int, stderr: int) -> Any:
    return start_module("outcrop.pipeline.launch.rank", str(channel), stdout=stdout, stderr=stderr, pass_fds=[channel])


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """A child inherits this, so no Ctrl-C can reach it while it starts."""
    usual = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, usual)


def _ending(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    cause = ", perhaps for lack of memory" * (status == -signal.SIGKILL)
    return f"was killed by {signal.Signals(-status).name if -status < signal.SIGRTMIN else -status}{cause}"


class _Gauge:
    """Tells from the kernel's counters whether a process, or any that it has started, is doing anything."""

    def __init__(self, process: psutil.Process) -> None:
        self._process, self._time, self._seconds, self._bytes, self._peak = process, time.monotonic(), 0.0, 0, 0
        self._busy = False

    def look(self) -> Look:
        seconds, moved, states = 0.0, 0, set[str]()
        children = [] if self._busy else self._process.children(recursive=True)  # this reads every process's entry
        for each in (self._process, *children):
            with suppress(psutil.Error, OSError):
                seconds += sum(each.cpu_times()[:4])
                with suppress(AttributeError, psutil.AccessDenied, ValueError):  # some kernels do not count
                    moved += sum(each.io_counters()[2:])
                for file in Path(f"/proc/{each.pid}/task").glob("*/stat"):
                    states.add(file.read_text().rpartition(")")[2].split()[0])
        for line in Path(f"/proc/{self._process.pid}/status").read_text().splitlines():
            if line.startswith(("VmHWM", "VmRSS")):
                self._peak = max(self._peak, int(line.split()[1]) * KIB)
        now, state = time.monotonic(), self._process.status()
        # On a crowded machine a thread may be ready to run and get little time. One in state D waits for a disk.
        computes = seconds - self._seconds > IDLE_SHARE * (now - self._time) + 0.02 or state == psutil.STATUS_RUNNING
        look = Look(
            state == psutil.STATUS_STOPPED, computes, moved - self._bytes > IDLE_BYTES or "D" in states, self._peak
        )
        self._time, self._seconds, self._bytes, self._busy = now, seconds, moved, computes and not children
        return look


class RankProcess:
    """It dies with the thread that made it. Other threads do all the waiting, so a rank that hangs blocks no caller."""

    def __init__(self, orders: Orders, hear: Hear) -> None:
        self._orders, self._hear, self._commands = orders, hear, SimpleQueue[Orders | Command | None]()
        (channel, theirs), (out, their_out), (err, their_err) = Pipe(), os.pipe(), os.pipe()
        try:
            with _signals_blocked():
                self._child = spawn(theirs.fileno(), their_out, their_err)
        finally:
            theirs.close()
            os.close(their_out)
            os.close(their_err)
        self._process, self.place = psutil.Process(self._child.pid), f"process {self._child.pid}"
        self._gauge, self._closed = _Gauge(self._process), threading.Event()
        self._commands.put(orders)
        self._threads = [
            start_daemon("monitor", partial(self._write, Connection(os.dup(channel.fileno())))),
            start_daemon("monitor", partial(self._read, channel)),
            start_daemon("monitor", partial(self._copy, out, "stdout")),
            start_daemon("monitor", partial(self._copy, err, "stderr")),
        ]
        self._watcher = start_daemon("monitor", self._watch)

    def _write(self, channel: Connection) -> None:
        with channel, suppress(OSError):
            for command in iter(self._commands.get, None):
                channel.send(command)

    def _read(self, channel: Connection) -> None:
        with channel, suppress(EOFError, OSError):
            while True:
                if isinstance(message := channel.recv(), Worked | Committed):
                    self._look()  # for its peak
                self._hear(message)
        self._closed.set()

    def _copy(self, descriptor: int, stream: Literal["stdout", "stderr"]) -> None:
        with open(descriptor, errors="replace", newline="") as pipe:
            while line := pipe.readline(LONGEST_LINE):
                self._hear(Output(stream, line))

    def _look(self) -> None:
        with suppress(psutil.Error, OSError):
            self._hear(self._gauge.look())

    def _watch(self) -> None:
        while not self._closed.wait(LOOK_SECONDS) and self._child.poll() is None:
            self._look()
        status = self._child.wait()
        self._commands.put(None)
        for join in self._threads:
            join(LOOK_SECONDS)  # a process that the rank has started may still hold the pipes
        for folder in filter(Path.exists, self._orders.folders):
            discard(folder)
        self._hear(Gone(_ending(status)))

    def tell(self, command: Command) -> None:
        self._commands.put(command)

    def kill(self) -> None:
        with suppress(psutil.Error):
            for each in (self._process, *self._process.children(recursive=True)):
                each.kill()

    def wait(self) -> None:
        self._watcher(EXIT_SECONDS)
        self.kill()
        self._watcher(EXIT_SECONDS)

"""Move bytes between the disk and the memory that a device computes in, behind the computation.

Whatever runs in the background returns a `Transfer`. There are three ways to wait for one: `wait_all` blocks the host,
`Transfers.before_kernels` holds back the device's kernels, and `Transfers.after` holds back other transfers.
"""

import io
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from outcrop.pipeline.base.sizes import KIB, MIB, round_up
from outcrop.pipeline.base.threads import Crew
from outcrop.pipeline.memory.direct import DirectFile
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.memory.extents import Extents
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.memory.windows import Window

IO_THREADS = 4
GROWTH = 32 * MIB  # of the scratch file, at a time
LEAST_COPY_BEHIND = 256 * KIB  # a copy into untouched pages would hold up a scan's one committing thread

Buffer = Any  # a vector that a device can compute on: a NumPy array on the CPU, and a torch tensor on a GPU


class Transfer(Protocol):
    def result(self) -> Any:
        """Return once it is done, or raise if it failed."""


def wait_all(transfers: Iterable[Transfer]) -> None:
    for transfer in transfers:
        transfer.result()


class ScratchFile(DirectFile):
    """One file for spills, where new ones reuse the space of dead ones. It has no name, so even a crash frees it."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / "activations", os.O_RDWR | os.O_CREAT)
        self.path.unlink()
        self._extents = Extents()
        self._allocated = 0

    def take(self, count: int) -> int:
        offset = self._extents.grow(count)
        if offset + count > self._allocated:
            size = round_up(offset + count, GROWTH)
            # Writes that extend a file take its lock. If this fails, the write itself says why.
            with suppress(OSError):
                os.posix_fallocate(self.descriptor, self._allocated, size - self._allocated)
            self._allocated = size
        return offset

    def give(self, offset: int, count: int) -> None:
        self._extents.give(offset, count)


class Transfers:
    """For the CPU. Buffers are bytes that start on a page, and a spill is whole pages."""

    def __init__(self, scratch: ScratchFile) -> None:
        self._scratch = scratch
        self._pool = Crew(IO_THREADS, "io")
        self._lock = threading.Lock()
        self.moved = {"read": 0, "written": 0, "copied": 0}  # bytes from and to disk, and between host and GPU

    def describe(self) -> str:
        return "direct I/O" if self._scratch.direct else "buffered I/O, as this file system refuses direct I/O"

    def keep_scratch(self) -> Callable[[], None]:
        return io.FileIO(os.dup(self._scratch.descriptor)).close

    def _count(self, kind: str, count: int) -> None:
        with self._lock:
            self.moved[kind] += count

    def _start(self, kind: str, count: int, call: Callable[..., Any], *arguments: Any) -> Transfer:
        self._count(kind, count)
        return self._pool.submit(call, *arguments)

    def use_host(self, pool: Pool, windows: Sequence[Window], spills: int) -> None:
        """Where the host is a tier below the device, hold these windows there, and this many bytes of spills."""
        assert not windows and not spills, "the CPU has no tier between its memory and the disk"

    def read_rows(self, array: DiskArray, low: int, high: int, buffer: Buffer) -> Transfer:
        """Read rows [low, high) to `buffer[array.place(low, high)]`."""
        return self._start("read", array.buffer_bytes(low, high), array.read_into, low, high, buffer)

    def take(self, count: int) -> int:
        """Return the address of room for a spill."""
        return self._scratch.take(count)

    def give(self, address: int, count: int) -> None:
        self._scratch.give(address, count)

    def write(self, address: int, buffer: Buffer) -> Transfer:
        return self._start("written", len(buffer), self._scratch.write, buffer, address, len(buffer))

    def read(self, address: int, buffer: Buffer) -> Transfer:
        return self._start("read", len(buffer), self._scratch.read, buffer, address, len(buffer))

    def copy(self, source: Buffer, target: Buffer) -> list[Transfer]:
        """Copy within the device's memory."""
        if len(source) >= LEAST_COPY_BEHIND:
            return [self._pool.submit(np.copyto, target, source)]
        target[:] = source
        return []

    def queued(self) -> list[Transfer]:
        """Return an event that is reached once all the kernels that this thread has enqueued so far have run."""
        return []

    def before_kernels(self, transfers: Iterable[Transfer]) -> None:
        """Make the kernels that are enqueued from now on wait for these transfers."""
        wait_all(transfers)

    def after(self, kernels: Sequence[Transfer]) -> AbstractContextManager[None]:
        """Make the transfers that start inside this block wait for what `queued` returned: on a CPU, nothing."""
        return nullcontext()

    def peek(self, buffer: Buffer) -> np.ndarray:
        """Return at most a page of the device's bytes. The host waits for them, and for no later kernel."""
        return buffer

    def close(self) -> None:
        self._pool.close()

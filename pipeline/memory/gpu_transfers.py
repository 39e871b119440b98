"""Move bytes between a GPU and the two tiers below it: pinned host memory by copies, and the disk by kvikio.

A spill goes to the host while that has room, and otherwise straight to scratch. Nothing read from or written to disk
passes through the host's tier, so it never pushes anything out.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import kvikio
import kvikio.cufile_driver
import kvikio.defaults
import numpy as np
import torch
from torch import Tensor

from outcrop.pipeline.base.errors import StoreError
from outcrop.pipeline.base.sizes import KIB, MIB, PAGE
from outcrop.pipeline.memory.direct import aligned_bytes
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.memory.extents import UNBOUNDED, Extents
from outcrop.pipeline.memory.gpu import Mark, Runtime
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.memory.transfers import IO_THREADS, ScratchFile, Transfer, Transfers, wait_all
from outcrop.pipeline.memory.windows import Window

HOST = UNBOUNDED  # addresses from here on are in the host's tier
THREADS, TASK_BYTES = 8, 4 * MIB
BOUNCE_BYTES = (THREADS + IO_THREADS) * TASK_BYTES  # kvikio's own host buffers: one for each thread that transfers
PROBE_BYTES = 64 * KIB  # a smaller transfer never reaches cuFile
OPEN_FILES = 128  # opening one registers it with cuFile. Each takes two of the usual 1,024 descriptors

# By default kvikio has one thread, and reads through the page cache.
SETTINGS = {
    "num_threads": THREADS,
    "task_size": TASK_BYTES,
    "bounce_buffer_size": TASK_BYTES,
    "auto_direct_io_read": True,
    "auto_direct_io_write": True,
}


def _has_gpudirect() -> bool:
    """Without its kernel module cuFile only imitates GPUDirect, which kvikio's compatibility mode does better."""
    if kvikio.defaults.is_compat_mode_preferred():
        return False
    try:
        forced = kvikio.defaults.get("compat_mode") == kvikio.CompatMode.OFF
        return forced or bool(kvikio.cufile_driver.get("is_gds_available"))
    except RuntimeError:
        return False


def _move(start: Callable[..., Any], buffer: Tensor, offset: int, problem: str) -> None:
    """Run one transfer. kvikio's future does not keep its buffer or its file alive, so both outlast this call."""
    try:
        done = start(buffer, len(buffer), offset).get()
    except (RuntimeError, OSError) as error:
        raise StoreError(problem.replace("{cause}", str(error))) from error
    if done != len(buffer):
        raise StoreError(problem.replace("{cause}", f"{len(buffer) - done:,} bytes were not moved"))


def _hold(stream: Any, transfers: Iterable[Transfer]) -> None:
    """Make a stream wait for transfers. kvikio's are on no stream, so for those the host has to wait."""
    for transfer in transfers:
        if isinstance(transfer, Mark):
            stream.wait_event(transfer.event)
        else:
            wait_all([transfer])


class GpuTransfers(Transfers):
    """One host thread starts them all. Copies wait for events in their streams, and the disk's in an I/O thread."""

    def __init__(self, scratch: ScratchFile, runtime: Runtime) -> None:
        super().__init__(scratch)
        self._runtime = runtime
        self._windows: dict[Path, Window] = {}
        self._spills, self._room = torch.empty(0, dtype=torch.uint8), Extents(0)
        self._after: Sequence[Transfer] = ()
        self._mailbox = self.pin(aligned_bytes(PAGE))
        self._open_file = lru_cache(OPEN_FILES)(kvikio.CuFile)  # one that is dropped closes after its last read
        self.gpudirect = _has_gpudirect()
        try:
            self._opened = self._open()
        except (StoreError, RuntimeError):
            if not self.gpudirect:
                raise
            self.gpudirect = False
            self._opened = self._open()

    def _open(self) -> ExitStack:
        """Set kvikio up and try it, since it opens files even where it cannot move a byte."""
        with ExitStack() as opened:
            mode = {} if self.gpudirect else {"compat_mode": kvikio.CompatMode.ON}
            opened.enter_context(kvikio.defaults.set(SETTINGS | mode))
            unnamed = f"/proc/{os.getpid()}/fd/{self._scratch.descriptor}"
            self._file = opened.enter_context(kvikio.CuFile(unnamed, "r+"))
            probe = self._runtime.allocate(PROBE_BYTES)
            self._write(0, probe)
            self._read(0, probe)
            return opened.pop_all()

    def describe(self) -> str:
        return "kvikio with GPUDirect" if self.gpudirect else f"kvikio in compatibility mode, {super().describe()}"

    def use_host(self, pool: Pool, windows: Sequence[Window], spills: int) -> None:
        for window in windows:
            window.load(pool.allocate, lambda array, *place: self._pool.submit(array.read_into, *place))
            window.memory, self._windows[window.array.path] = self.pin(window.memory), window
        self._spills, self._room = self.pin(pool.allocate(spills)), Extents(spills)

    def pin(self, buffer: np.ndarray) -> Tensor:
        """Make whole pages of the host's memory fit for `upload` and `download`."""
        if len(buffer):
            self._runtime.pin(buffer)
        return torch.from_numpy(buffer)

    @contextmanager
    def after(self, kernels: Sequence[Transfer]) -> Iterator[None]:
        before, self._after = self._after, kernels
        try:
            yield
        finally:
            self._after = before

    def before_kernels(self, transfers: Iterable[Transfer]) -> None:
        _hold(self._runtime.kernels, transfers)

    def _copy(self, stream: Any, source: Tensor, target: Tensor) -> Transfer:
        _hold(stream, self._after)
        return self._runtime.copy(stream, source, target)

    def _start(self, kind: str, count: int, call: Callable[..., Any], *arguments: Any) -> Transfer:
        def in_turn(earlier: Sequence[Transfer]) -> None:
            wait_all(earlier)
            call(*arguments)

        return super()._start(kind, count, in_turn, self._after)

    def upload(self, pinned: Tensor, buffer: Tensor) -> Transfer:
        self._count("copied", len(pinned))
        return self._copy(self._runtime.inward, pinned, buffer)

    def download(self, buffer: Tensor, pinned: Tensor) -> Transfer:
        self._count("copied", len(buffer))
        return self._copy(self._runtime.outward, buffer, pinned)

    def peek(self, buffer: Tensor) -> np.ndarray:
        wait_all([self._copy(self._runtime.outward, buffer, self._mailbox)])
        return self._mailbox.numpy()[: len(buffer)].copy()

    def read_rows(self, array: DiskArray, low: int, high: int, buffer: Tensor) -> Transfer:
        if array.path in self._windows:
            return self.upload(self._windows[array.path].pages(low, high), buffer)
        return self._start("read", array.buffer_bytes(low, high), self._read_rows, array, low, high, buffer)

    def _read_rows(self, array: DiskArray, low: int, high: int, buffer: Tensor) -> None:
        for path, offset, count in array.extents(low, high):
            file = self._open_file(path)
            _move(file.pread, buffer[:count], offset, f"cannot read {path}: {{cause}}. Check the disk.")
            buffer = buffer[count:]

    def take(self, count: int) -> int:
        offset = self._room.take(count)
        return super().take(count) if offset is None else HOST + offset

    def give(self, address: int, count: int) -> None:
        if address >= HOST:
            self._room.give(address - HOST, count)
        else:
            super().give(address, count)

    def write(self, address: int, buffer: Tensor) -> Transfer:
        if address < HOST:
            return self._start("written", len(buffer), self._write, address, buffer)
        return self.download(buffer, self._spills[address - HOST :])

    def read(self, address: int, buffer: Tensor) -> Transfer:
        if address < HOST:
            return self._start("read", len(buffer), self._read, address, buffer)
        return self.upload(self._spills[address - HOST :][: len(buffer)], buffer)

    def _write(self, address: int, buffer: Tensor) -> None:
        problem = f"cannot spill to {self._scratch.path.parent}: {{cause}}. Free space, or set `resources.scratch`."
        _move(self._file.pwrite, buffer, address, problem)

    def _read(self, address: int, buffer: Tensor) -> None:
        problem = f"cannot read a spill in {self._scratch.path.parent}: {{cause}}. Check the disk and run again."
        _move(self._file.pread, buffer, address, problem)

    def copy(self, source: Tensor, target: Tensor) -> list[Transfer]:
        return [self._copy(self._runtime.outward, source, target)]

    def queued(self) -> list[Transfer]:
        return [self._runtime.queued()]

    def close(self) -> None:
        super().close()
        self._open_file.cache_clear()
        self._opened.close()

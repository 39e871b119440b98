"""A file for Arrow to write to, whose bytes other threads take to the disk."""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from outcrop.pipeline.base.sizes import KIB, MIB
from outcrop.pipeline.base.threads import Threads

LEAST_WRITE, MOST_WAITING = 256 * KIB, 2 * MIB
SYNC_BYTES = 16 * MIB  # are synced as they come, so that little is left for the sync at the end


class _Sink:
    """It has what Arrow asks of a Python file."""

    closed = False

    def __init__(self, file: BinaryIO, writer: Threads, syncer: Threads) -> None:
        self._file, self._writer, self._syncer = file, writer, syncer
        self._writes, self._unsynced = deque[tuple[int, Future[Any]]](), 0
        self._sync: Future[Any] | None = None

    def write(self, data: bytes) -> None:
        while self._writes and len(data) + sum(size for size, _ in self._writes) > MOST_WAITING:
            self._writes.popleft()[1].result()
        self._writes.append((len(data), self._writer.submit(self._file.write, bytes(data))))  # Arrow reuses its own
        self._unsynced += len(data)
        if self._unsynced >= SYNC_BYTES and (not self._sync or self._sync.done()):
            self._check_sync()
            self._sync, self._unsynced = self._syncer.submit(os.fsync, self._file.fileno()), 0

    def _check_sync(self) -> None:
        if self._sync:
            self._sync.result()

    def flush(self) -> None:
        while self._writes:
            self._writes.popleft()[1].result()
        self._check_sync()

    def close(self) -> None:
        self.closed = True
        self.flush()


@contextmanager
def writing_behind(path: Path) -> Iterator[pa.NativeFile]:
    with (
        path.open("wb") as file,
        Threads(1, "io") as writer,
        Threads(1, "io") as syncer,
        pa.BufferedOutputStream(pa.PythonFile(_Sink(file, writer, syncer), "w"), LEAST_WRITE) as sink,
    ):
        yield sink

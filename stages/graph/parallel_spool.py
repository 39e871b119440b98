"""Write one stream of rows as many spills, several at a time, since one writer leaves a fast disk mostly idle."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.base.threads import Threads
from outcrop.pipeline.memory.disk import Spill, Spool

MOST_THREADS, THREAD_ROOM = 4, 4 * MIB
USEFUL_ROOM = MOST_THREADS * THREAD_ROOM


class ParallelSpool(ExitStack):
    """Every `rows` rows become a spill, which can serve as a stored chunk. Threads take turns, and share `room`."""

    def __init__(self, folder: Path, dtype: DTypeLike, room: int, rows: int, row_shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        count = max(1, min(MOST_THREADS, room // THREAD_ROOM))
        self._threads = [self.enter_context(Threads(1, "io")) for _ in range(count)]
        self._start, self._rows = partial(Spool, folder, dtype, room // count, row_shape), rows
        self._spills: list[Future[Spill]] = []
        self._open()

    def _submit(self, call: Callable[[], Any]) -> Future[Any]:
        return self._threads[len(self._spills) % len(self._threads)].submit(call)

    def _open(self) -> None:
        self._spool, self._left = self._submit(self._start), self._rows

    def _close(self) -> None:
        self._spills.append(self._submit(partial(_closed, self._spool)))

    def append(self, rows: np.ndarray) -> list[Future[Any]]:
        """Start writing. The rows must stay as they are until what this returns is done."""
        writes = []
        while len(rows):
            if not self._left:
                self._close()
                self._open()
            self._spool = self._submit(partial(_appended, self._spool, rows[: self._left]))
            writes.append(self._spool)
            rows, self._left = rows[self._left :], max(0, self._left - len(rows))
        return writes

    def finish(self) -> list[Spill]:
        self._close()
        return [each.result() for each in self._spills]


def _appended(before: Future[Spool], rows: np.ndarray) -> Spool:
    """Each step of a spill takes the spool from the one before, so a failure reaches the last."""
    (spool := before.result()).append(rows)
    return spool


def _closed(before: Future[Spool]) -> Spill:
    return before.result().close()

"""A ring of pinned buffers, through which a stage's results go from a GPU to the threads that write them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from outcrop.pipeline.memory.direct import aligned_bytes
from outcrop.pipeline.memory.transfers import Transfer, wait_all

if TYPE_CHECKING:
    from outcrop.pipeline.memory.gpu_transfers import GpuTransfers

Write = Callable[[], Sequence[Transfer]]  # starts writing what has come, and returns what still reads the buffer


class Outbox:
    """The host waits for a download only once the next is queued, so the GPU works while the host writes."""

    def __init__(self, link: GpuTransfers, buffers: int, size: int) -> None:
        self._link = link
        self._ring = deque((link.pin(aligned_bytes(size)), list[Transfer]()) for _ in range(buffers))
        self._sent: tuple[Transfer, Write, list[Transfer]] | None = None

    def take(self) -> Tensor:
        """Return the next buffer, once what it held is written."""
        self._ring.rotate(-1)
        buffer, writes = self._ring[0]
        wait_all(writes)
        writes.clear()
        return buffer

    def send(self, source: Tensor, target: Tensor, write: Write) -> Transfer:
        """Once the kernels so far are done, download to a part of the buffer that was last taken."""
        with self._link.after(self._link.queued()):
            download = self._link.download(source, target)
        self.flush()
        self._sent = download, write, self._ring[0][1]
        return download

    def flush(self) -> None:
        """Wait for what was last sent, and start writing it."""
        if self._sent:
            (download, write, writes), self._sent = self._sent, None
            wait_all([download])
            writes += write()

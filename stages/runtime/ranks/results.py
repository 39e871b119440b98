"""Bring a result's rows from the ranks that computed them to whoever wants them, in the order that one rank gives."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.sizes import PAGE
from outcrop.pipeline.memory.disk import Spool
from outcrop.pipeline.ranks.group import Ranks

Receiver = Callable[[np.ndarray], None]


class Relay:
    """`receive` is called on the leader, or `everywhere`. Rows that are not due yet wait in `folder`."""

    def __init__(self, ranks: Ranks, folder: Path, receive: Receiver, everywhere: bool) -> None:
        self._ranks, self._folder, self._receive, self._everywhere = ranks, folder, receive, everywhere
        self._spool: Spool | None = None
        self._shapes: list[tuple[int, ...]] = []

    def add(self, rows: np.ndarray) -> None:
        if self._ranks.size == 1 or (self._ranks.leads and not self._everywhere):
            self._receive(rows)
            return
        self._spool = self._spool or Spool(self._folder, np.float32, 0)
        self._spool.widen(rows.nbytes + PAGE)
        self._spool.append(rows.reshape(-1))
        self._shapes.append(rows.shape)

    def deliver(self) -> None:
        """Hand on what waits, in the batches in which it came. Every rank calls this."""
        if self._ranks.size == 1:
            return
        ranks, waiting, low = self._ranks, self._spool and self._spool.close(), 0
        shapes, self._shapes, self._spool = self._shapes, [], None
        try:
            for owner, shape in ((owner, shape) for owner, each in enumerate(ranks.gather(shapes)) for shape in each):
                count, mine, receives = math.prod(shape), owner == ranks.rank, self._everywhere or ranks.leads
                if waiting and mine:
                    rows = waiting.read(low, low := low + count)
                else:
                    rows = np.empty(count * receives, np.float32)
                if self._everywhere:
                    ranks.broadcast(rows, owner)
                else:
                    sizes = [count * (mine and not rank) for rank in range(ranks.size)]
                    ranks.swap(rows, sizes, rows, [count * (receives and rank == owner) for rank in range(ranks.size)])
                if receives:
                    self._receive(rows.reshape(shape))
        finally:
            if waiting:
                waiting.delete()

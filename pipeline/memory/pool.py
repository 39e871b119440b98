"""Long-lived buffers, allocated once and owned by the budget."""

import contextlib
import mmap

import numpy as np

from outcrop.pipeline.base.sizes import PAGE, round_up
from outcrop.pipeline.memory.budget import Budget


class Pool(contextlib.ExitStack):
    """Everything taken from a pool counts against the budget until the pool closes."""

    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self._budget = budget
        self._maps: list[mmap.mmap] = []
        self.callback(self._return_pages)

    def _return_pages(self) -> None:
        """Views of the buffers may outlive the pool; the memory behind them must not."""
        for memory in self._maps:
            memory.madvise(mmap.MADV_DONTNEED)

    def reserve(self, count: int) -> None:
        """Count bytes that the caller allocates itself."""
        self.enter_context(self._budget.hold(count))

    def allocate(self, count: int) -> np.ndarray:
        """Return page-aligned bytes. Huge pages spare random gathers most of their TLB misses."""
        size = round_up(count)
        self.reserve(size)
        memory = mmap.mmap(-1, max(size, PAGE), flags=mmap.MAP_PRIVATE)
        self._maps.append(memory)
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(memory, np.uint8)[:size]

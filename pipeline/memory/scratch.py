"""One spill file with an allocator, so that new spills reuse the space of dead ones."""

import contextlib
import os
from pathlib import Path

from outcrop.pipeline.base.sizes import MIB, round_up
from outcrop.pipeline.memory.direct import DirectFile
from outcrop.pipeline.memory.extents import Extents

GROWTH = 32 * MIB


class ScratchFile(DirectFile):
    """The file has no name once open, so the system frees it even after a crash."""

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
            with contextlib.suppress(OSError):
                os.posix_fallocate(self.descriptor, self._allocated, size - self._allocated)
            self._allocated = size
        return offset

    def give(self, offset: int, count: int) -> None:
        self._extents.give(offset, count)

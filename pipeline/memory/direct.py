"""Direct I/O. Bytes move between the disk and our own buffers, so the page cache is not an uncounted second cache."""

import errno
import os
from pathlib import Path
from typing import Self

import numpy as np

from outcrop.pipeline.base.errors import StoreError
from outcrop.pipeline.base.sizes import GIB, PAGE, round_up

MOST_PER_CALL = GIB  # Linux moves under 2 GiB in one call


def aligned_bytes(count: int) -> np.ndarray:
    """Allocate whole pages, enough for `count` bytes."""
    size = round_up(count)
    buffer = np.empty(size + PAGE, np.uint8)
    skip = -buffer.ctypes.data % PAGE
    return buffer[skip : skip + size]


class DirectFile:
    """A file opened for direct I/O where its file system allows. Buffers and offsets are whole pages."""

    def __init__(self, path: Path, flags: int = os.O_RDONLY) -> None:
        self.path, self.direct = path, True
        try:
            self.descriptor = os.open(path, flags | getattr(os, "O_DIRECT", 0), 0o666)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self.descriptor, self.direct = os.open(path, flags, 0o666), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)

    def read(self, buffer: np.ndarray, offset: int, count: int) -> None:
        """Read `count` bytes, and whatever follows them in their last page."""
        done, end = 0, round_up(count)
        while done < count:
            got = os.preadv(self.descriptor, [buffer[done : min(end, done + MOST_PER_CALL)].data], offset + done)
            done += got
            if done < count and (got == 0 or got % PAGE):
                raise StoreError(f"{self.path} ends {count - done:,} bytes early. Check the disk and run again.")

    def write(self, buffer: np.ndarray, offset: int, count: int) -> None:
        """Write `count` bytes, and whatever follows them in their last page."""
        done, end = 0, round_up(count)
        while done < end:
            try:
                put = os.pwritev(self.descriptor, [buffer[done : min(end, done + MOST_PER_CALL)].data], offset + done)
            except OSError as error:
                raise StoreError(
                    f"cannot spill to {self.path.parent}: {error.strerror}. Free space, or set `resources.scratch`."
                ) from error
            if put == 0 or put % PAGE:
                raise StoreError(f"a write to {self.path} was cut short. Check the disk's free space.")
            done += put

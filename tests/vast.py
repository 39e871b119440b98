"""Arrays and files with more than 2^32 items, which take memory and disk only where they are touched."""

import mmap

import numpy as np

FAR = 2**32 + 4096  # past what a signed or an unsigned 32-bit number holds, and a whole number of pages
NO_RESERVE = 0x4000


def vast(count, dtype):
    return np.frombuffer(mmap.mmap(-1, count * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE | NO_RESERVE), dtype)


def far_in(values):
    """Return FAR zeros, followed by a vector."""
    array = vast(FAR + len(values), values.dtype)
    array[FAR:] = values
    return array


def write_at(path, byte, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with path.open("r+b") as file:
        file.seek(byte)
        file.write(np.ascontiguousarray(values).data)

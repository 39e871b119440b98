"""`.npy` files and raw binary. Nothing is mapped, which would count as resident, or unpickled."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.stage import InputError
from outcrop.stages.io.formats.array import Array, check_readable


def read_header(file: IO[bytes], name: object) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return an array's shape, whether it is in column order, and its type."""
    try:
        version = npy_format.read_magic(file)
        read = npy_format.read_array_header_1_0 if version == (1, 0) else npy_format.read_array_header_2_0
        shape, by_column, dtype = read(file)
    except ValueError as error:
        raise InputError(
            f"{name} is not a NumPy array ({error}). Save it with numpy.save, or if it is raw binary, give its `dtype` "
            "and `shape`."
        ) from error
    check_readable(name, shape or (1,), dtype)
    return shape or (1,), by_column, dtype


@dataclass(frozen=True)
class NpyFile(Array):
    path: Path
    shape: tuple[int, ...]
    by_column: bool
    dtype: np.dtype
    start: int

    @classmethod
    def open(cls, path: Path) -> "NpyFile":
        with path.open("rb") as file:
            array = cls(path, *read_header(file, path), file.tell())
        if path.stat().st_size < array.start + math.prod(array.shape) * array.dtype.itemsize:
            raise InputError(f"{path} is shorter than its shape {array.shape} needs. Copy or save it again.")
        return array

    @classmethod
    def raw(cls, path: Path, dtype_name: str, shape: tuple[int, ...]) -> "NpyFile":
        """One length of `shape` may be -1, for as many as there are."""
        try:
            dtype = np.dtype(dtype_name)
        except (TypeError, ValueError, SyntaxError) as error:
            raise InputError(f"{path}: `dtype` is {dtype_name!r}. Give one of NumPy's, such as float32.") from error
        check_readable(path, shape, dtype)
        with path.open("rb") as file:
            if file.read(len(npy_format.MAGIC_PREFIX)) == npy_format.MAGIC_PREFIX:
                raise InputError(f"{path} is a NumPy array with its own header. Remove `dtype` and `shape`.")
        size, stated = path.stat().st_size, abs(math.prod(shape)) * dtype.itemsize
        if shape.count(-1) == 1 and stated:
            shape = tuple(size // stated if length < 0 else length for length in shape)
        if min(shape) < 0 or size != math.prod(shape) * dtype.itemsize:
            raise InputError(
                f"{path} has {size:,} bytes, and {dtype} in shape {shape} takes "
                f"{abs(math.prod(shape)) * dtype.itemsize:,}. Check `dtype` and `shape`, and that the file is whole."
            )
        return cls(path, shape, False, dtype, 0)

    def transposed(self) -> "NpyFile":
        return replace(self, shape=self.shape[::-1], by_column=not self.by_column)

    def batches(self, low: int, high: int, rows: int) -> Iterator[np.ndarray]:
        return (self._read(*span) for span in ranges(low, high, rows))

    def _read(self, low: int, high: int) -> np.ndarray:
        rows = np.empty((high - low, self.width), self.dtype, "F" if self.by_column else "C")
        if self.by_column:
            pieces = [(column * self.shape[0] + low, rows[:, column]) for column in range(self.width)]
        else:
            pieces = [(low * self.width, rows.reshape(-1))]
        with self.path.open("rb") as file:
            for first, piece in pieces:
                file.seek(self.start + first * self.dtype.itemsize)
                if file.readinto(piece.view(np.uint8).data) != piece.nbytes:
                    raise InputError(f"{self.path} got shorter while it was read. Run again once it is complete.")
        return rows.astype(self.dtype.newbyteorder("="), copy=False)

"""`.npy` files, read a range of rows at a time. Nothing is mapped, which would count as resident, or unpickled."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from outcrop.pipeline.errors import InputError


def read_header(file: IO[bytes], name: object) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return an array's shape, whether it is in column order, and its type."""
    try:
        version = npy_format.read_magic(file)
        read = npy_format.read_array_header_1_0 if version == (1, 0) else npy_format.read_array_header_2_0
        shape, by_column, dtype = read(file)
    except ValueError as error:
        raise InputError(f"{name} is not a NumPy array ({error}). Save it with numpy.save.") from error
    if dtype.kind not in "biufUS":
        raise InputError(f"{name} holds {dtype}, not plain numbers or text. Convert it with astype and save it again.")
    return shape, by_column, dtype


@dataclass(frozen=True)
class NpyFile:
    path: Path
    shape: tuple[int, ...]
    by_column: bool
    dtype: np.dtype
    start: int

    @classmethod
    def open(cls, path: Path) -> "NpyFile":
        with path.open("rb") as file:
            array = cls(path, *read_header(file, path), file.tell())
        if len(array.shape) not in (1, 2):
            raise InputError(f"{path} has shape {array.shape}; expected one or two dimensions. Reshape it.")
        if path.stat().st_size < array.start + math.prod(array.shape) * array.dtype.itemsize:
            raise InputError(f"{path} is shorter than its shape {array.shape} needs. Copy or save it again.")
        return array

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    def transposed(self) -> "NpyFile":
        return replace(self, shape=self.shape[::-1], by_column=not self.by_column)

    def read(self, low: int, high: int) -> np.ndarray:
        """Return rows [low, high) as a matrix."""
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

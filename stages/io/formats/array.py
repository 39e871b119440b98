"""The interface of a dense array in a file, and a view of it as a table."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from outcrop.pipeline.base.sizes import ceil_div, ranges
from outcrop.pipeline.stage import InputError
from outcrop.stages.io.formats.table import Batch, Part, Table

MOST_COLUMNS = 1 << 17  # of an array that is read as a table, each of which takes memory outside the budget
BYTES_PER_VALUE = 48  # as read, converted and checked, for this batch and the last


class Array:
    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    seekable = True  # False where it can only be read from its start, by one reader
    working_bytes = 0  # the memory that reading takes, however small the batches are

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def row_bytes(self) -> int:
        """Return what reading one row at a time takes."""
        return self.working_bytes + self.width * BYTES_PER_VALUE

    def read(self, low: int, high: int, room: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield batches that fit in `room`, each with the number of its first row."""
        for batch in self.batches(low, high, max(1, room // (self.width * BYTES_PER_VALUE))):
            yield low, batch
            low += len(batch)

    def batches(self, low: int, high: int, rows: int) -> Iterator[np.ndarray]:
        """Yield rows [low, high) as matrices."""
        raise NotImplementedError

    def transposed(self) -> "Array":
        raise NotImplementedError

    def place(self, row: int, column: int) -> str:
        return f"{self.path}, row {row}, column {column} (from 0)"


def check_readable(name: object, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if dtype.kind not in "biufUST":
        raise InputError(f"{name} holds {dtype}, not plain numbers or text. Convert it with astype and save it again.")
    if len(shape) not in (1, 2):
        raise InputError(f"{name} has shape {shape}; expected one or two dimensions. Reshape it.")


def not_finite(place: str, value: float, what: str, advice: str = "") -> InputError:
    found = "empty or NaN" if np.isnan(value) else value
    return InputError(f"{place}: {what} is {found}. Replace it with a finite number that fits float32{advice}.")


def finite_rows(
    array: Array, first: int, rows: np.ndarray, dtype: DTypeLike = np.float32, *, what: str, advice: str = ""
) -> np.ndarray:
    """Convert the batch of an array that begins at row `first`. `what` names a value, for an error."""
    with np.errstate(over="ignore"):
        converted = np.ascontiguousarray(rows, dtype)
    if not np.isfinite(converted).all():
        row, column = divmod(int(np.argmin(np.isfinite(converted))), array.width)
        raise not_finite(array.place(first + row, column), rows[row, column], what, advice)
    return converted


def to_arrow(values: np.ndarray) -> pa.Array:
    if values.dtype.kind == "T":
        return pa.array(values.tolist(), pa.string())
    dtype = {"S": str, "e": np.float32, "g": np.float64}.get(values.dtype.char, values.dtype.newbyteorder("="))
    return pa.array(np.ascontiguousarray(values, dtype))


class ArrayTable(Table):
    def __init__(self, array: Array) -> None:
        if array.width > MOST_COLUMNS:
            raise InputError(
                f"{array.path} has shape {array.shape}, and a table at most {MOST_COLUMNS:,} columns. "
                "Give it a row for each item: save its transpose, or a vector."
            )
        self.path, self.names, self.rows, self.array = array.path, [""] * array.width, array.shape[0], array
        self.working_bytes = array.working_bytes

    def parts(self, count: int) -> list[Part | None]:
        return list(ranges(0, self.rows, max(1, ceil_div(self.rows, count)))) if self.array.seekable else [None]

    def batches(self, columns: Sequence[int], rows: int, part: Part | None = None) -> Iterator[Batch]:
        first, high = part or (0, self.rows)
        for batch in self.array.batches(first, high, max(1, rows * 8 // max(8, self.array.dtype.itemsize))):
            yield first, [to_arrow(batch[:, column]) for column in columns]
            first += len(batch)

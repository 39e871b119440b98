"""Every input with rows and columns, behind one interface that yields Arrow arrays."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from outcrop.pipeline.errors import InputError, suggest
from outcrop.pipeline.sizes import KIB, ceil_div, ranges
from outcrop.stages.ingest import File
from outcrop.stages.ingest.npy import NpyFile
from outcrop.stages.ingest.npz import SparseFile
from outcrop.stages.ingest.survey import open_array

BYTES_PER_CELL = 96  # a cell of a batch, and the copies made while converting it

Batch = tuple[int, list[pa.Array]]  # the number of its first row, and the columns asked for
Part = tuple[int, int]

pa.array(np.zeros(1))  # Arrow imports pandas, if installed, at its first conversion; let that precede the budget


class Table:
    path: Path
    names: list[str]  # one for each column; empty where the file gives none
    typed = True  # False where every cell is text, which may spell a number
    decimal_comma = False
    header_is_guess = False  # the first row was taken for a header only because it holds no numbers

    def parts(self, count: int) -> list[Part | None]:
        """Cut the table, in order, into at most `count` parts that can be read side by side."""
        return [None]

    def _read(self, columns: Sequence[int], rows: int, part: Part | None) -> Iterator[Batch]:
        raise NotImplementedError

    def read(self, columns: Sequence[int], room: int, part: Part | None = None) -> Iterator[Batch]:
        return self._read(columns, max(1, room // (BYTES_PER_CELL * len(columns))), part)

    def place(self, row: int) -> str:
        """Word where a row is, for an error."""
        return f"{self.path}, row {row} (from 0)"

    def remarks(self) -> list[str]:
        """Say what was left out of the table."""
        return []

    def find(self, *names: str) -> int | None:
        """Return the column with one of these names, in any case."""
        return next((index for index, name in enumerate(self.names) if name.lower() in names), None)

    def column(self, wanted: str | int, key: str) -> int:
        """Return the column that a recipe's `key` names."""
        if isinstance(wanted, int):
            if wanted >= len(self.names):
                raise InputError(
                    f"{self.path} has {len(self.names)} column(s), so none at position {wanted} (from 0) for `{key}`. "
                    "Check the file and its delimiter: comma, semicolon, tab or bar."
                )
            return wanted
        if self.names.count(wanted) > 1:
            raise InputError(f"{self.path} has several columns named {wanted!r}. Give `{key}` as a position from 0.")
        found = self.names.index(wanted) if wanted in self.names else self.find(wanted.lower())
        if found is None:
            raise InputError(
                f"{self.path} has no column {wanted!r} for `{key}`. {suggest(wanted, filter(None, self.names))}"
            )
        return found

    def describe(self, column: int) -> str:
        return repr(self.names[column]) if self.names[column] else f"column {column}"


class ParquetTable(Table):
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as file:
            self.names = file.schema_arrow.names
            self._groups = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]

    @contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        try:
            # With a buffer size, Arrow reads a page at a time and not a whole row group.
            with pq.ParquetFile(self.path, buffer_size=64 * KIB, pre_buffer=False) as file:
                yield file
        except (pa.ArrowInvalid, OSError) as error:
            raise InputError(f"{self.path} is not a whole Parquet file ({error}). Export or copy it again.") from error

    def parts(self, count: int) -> list[Part | None]:
        return list(ranges(0, len(self._groups), max(1, ceil_div(len(self._groups), count))))

    def _read(self, columns: Sequence[int], rows: int, part: Part | None) -> Iterator[Batch]:
        low, high = part or (0, len(self._groups))
        first, names = sum(self._groups[:low]), [self.names[column] for column in columns]
        with self._opened() as file:
            for group in range(low, high):
                for batch in file.iter_batches(rows, [group], list(dict.fromkeys(names)), use_threads=False):
                    cells = [batch.column(name) for name in names]
                    yield first, [c.dictionary_decode() if pa.types.is_dictionary(c.type) else c for c in cells]
                    first += batch.num_rows


class NpyTable(Table):
    def __init__(self, array: NpyFile) -> None:
        self.path, self.names, self.array = array.path, [""] * array.width, array

    def parts(self, count: int) -> list[Part | None]:
        return list(ranges(0, self.array.shape[0], max(1, ceil_div(self.array.shape[0], count))))

    def _read(self, columns: Sequence[int], rows: int, part: Part | None) -> Iterator[Batch]:
        rows = max(1, rows * 8 // max(8, self.array.dtype.itemsize))
        for low, high in ranges(*(part or (0, self.array.shape[0])), rows):
            batch = self.array.read(low, high)
            yield low, [_arrow(batch[:, column]) for column in columns]


class SparseTable(Table):
    """A sparse matrix as the table of its entries."""

    def __init__(self, matrix: SparseFile) -> None:
        self.path, self.names, self.matrix = matrix.path, ["row", "column", "value"], matrix

    def _read(self, columns: Sequence[int], rows: int, part: Part | None) -> Iterator[Batch]:
        first = 0
        for entries in self.matrix.entries(rows):
            yield first, [_arrow(entries[column]) for column in columns]
            first += len(entries[0])

    def place(self, row: int) -> str:
        return f"{self.path}, stored entry {row} (from 0)"


def _arrow(values: np.ndarray) -> pa.Array:
    plain = {"S": str, "f": np.float64}.get(values.dtype.kind, values.dtype.newbyteorder("="))
    return pa.array(np.ascontiguousarray(values, plain))


def open_table(file: File, known_names: Collection[str], least_columns: int) -> Table:
    """Open any table. In delimited text, a row with `least_columns` of the known names is the header."""
    if file.kind == "csv":
        from outcrop.stages.ingest.delimited import DelimitedTable

        return DelimitedTable(file.path, file.header, known_names, least_columns)
    if file.kind == "parquet":
        return ParquetTable(file.path)
    array = open_array(file)
    return NpyTable(array) if isinstance(array, NpyFile) else SparseTable(array)

"""Columns of numbers in a table, and columns of equally long lists, side by side as an array."""

import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outcrop.pipeline.stage import InputError
from outcrop.stages.io.formats.array import Array
from outcrop.stages.io.formats.cells import as_numbers, is_list, item_type
from outcrop.stages.io.formats.table import Part, Table, converted, in_row_order


def first_cells(table: Table, columns: Sequence[int]) -> list[pa.Array]:
    """Return each column's first cell that is not empty, if it has one among those of a typed table."""
    found = [pa.nulls(0) for _ in columns]
    for _, batch in table.batches(columns, 16) if table.typed else ():
        found = [old if len(old) else new.drop_null()[:1] for old, new in zip(found, batch, strict=True)]
        if all(len(cell) or not is_list(cell) for cell in found):
            break
    return found


class ColumnArray(Array):
    """A missing value reads as NaN. `rows` is how many the table must have."""

    seekable = False  # though a caller that takes several `groups` at a time may start anywhere

    def __init__(self, table: Table, columns: Sequence[int], rows: int, what: str) -> None:
        self.table, self.columns, self._what = table, list(columns), what
        samples = first_cells(table, columns)
        self._widths = [len(cell[0]) if is_list(cell) and len(cell) else 1 for cell in samples]
        self._lists = list(map(is_list, samples))
        self._ends = list(accumulate(self._widths))
        for column, cell in zip(columns, samples, strict=True):
            if pa.types.is_nested(item_type(cell)) or pa.types.is_temporal(item_type(cell)):
                raise InputError(
                    f"{table.path}: {table.describe(column)} holds {cell.type}. Give numbers or lists of them."
                )
        self.path, self.shape = table.path, (rows, self._ends[-1])
        self.dtype = np.dtype(np.float16 if set(map(item_type, samples)) == {pa.float16()} else np.float64)
        self.working_bytes, groups = table.working_bytes, table.row_groups()
        # Only if every group is full is it known at which row each begins.
        self.groups = groups if sum(count for _, count in groups) == rows else []

    def names(self) -> list[str]:
        """Name each column of the array; a list `feat` gives `feat[0]`, `feat[1]` and so on."""
        names = map(self.table.name_of, self.columns)
        return [
            f"{name}[{at}]" if listed else name
            for name, width, listed in zip(names, self._widths, self._lists, strict=True)
            for at in range(width)
        ]

    def place(self, row: int, column: int) -> str:
        return f"{self.table.place(row)}, {self.table.describe(self.columns[bisect_right(self._ends, column)])}"

    def batches(self, low: int, high: int, rows: int) -> Iterator[np.ndarray]:
        """To start inside a group, it reads that group from its start."""
        whole, stop = (low, high) == (0, self.shape[0]), 0
        assert whole or self.groups, "a table without groups is read whole"
        for part, count in [(None, high)] if whole else self.groups:
            done, stop = stop, stop + count
            if not (whole or (done < high and stop > low)):
                continue
            for block in self._blocks(rows, part):
                if len(wanted := block[max(0, low - done) : max(0, high - done)]):
                    yield wanted
                if high <= (done := done + len(block)) and high < stop:
                    return
            if done != stop:
                raise InputError(
                    f"{self.path} has {done if whole else self.table.count(sys.maxsize)} rows, but there are "
                    f"{self.shape[0]} nodes. Give one row for each node."
                )

    def _blocks(self, rows: int, part: Part | None) -> Iterator[np.ndarray]:
        table, columns = self.table, self.columns
        if table.typed:
            yield from converted(self._typed, table.batches(columns, rows, part))
            return
        for first, cells in table.end_to_end(columns, max(1, rows // 2), part):
            try:
                yield self._parsed(cells, first)
            except InputError:
                count = len(cells) // len(columns)
                batch = [cells[start : start + count] for start in range(0, len(cells), count)]
                yield from in_row_order(lambda row, some: self._parsed(pa.concat_arrays(some), row), first, batch)

    def _parsed(self, cells: pa.Array, first: int) -> np.ndarray:
        count = len(cells) // len(self.columns)
        return self.numbers(cells, lambda at: self.place(first + at % count, at // count)).reshape(-1, count).T

    def numbers(self, cells: pa.Array, place: Callable[[int], str]) -> np.ndarray:
        return as_numbers(cells, self.table, place, self._what)

    def _typed(self, first: int, cells: list[pa.Array]) -> np.ndarray:
        spans = zip(cells, self._ends, self._widths, strict=True)
        blocks = [self._block(each, first, end - width, width) for each, end, width in spans]
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1)

    def _block(self, cells: pa.Array, first: int, column: int, width: int) -> np.ndarray:
        if is_list(cells):
            if (wrong := pc.not_equal(pc.list_value_length(cells), width)).true_count:
                row = pc.index(wrong, True).as_py()
                raise InputError(
                    f"{self.place(first + row, column)}: the list has {len(cells[row])} values, and the first has "
                    f"{width}. Make them equally long."
                )
            if cells.null_count:
                block = np.full((len(cells), width), np.nan)
                filled = cells.is_valid().to_numpy(zero_copy_only=False)
                block[filled] = self._block(cells.drop_null(), first, column, width)
                return block
            cells = cells.flatten()
        if pa.types.is_floating(cells.type) and not cells.null_count:
            return cells.to_numpy().reshape(-1, width)
        return self.numbers(cells, lambda at: self.place(first + at // width, column)).reshape(-1, width)

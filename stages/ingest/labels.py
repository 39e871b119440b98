"""Labels to stored arrays. Ingest does not know the task, so it keeps them as one of three kinds.

    classes   `labels` has each node's class number
    lists     `targets` has a bit for each node and class
    numbers   `targets` has float32

In every kind, `labels` is -1 for an unlabelled node, and `classes` says what each class or column is called.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outcrop.pipeline.errors import InputError
from outcrop.pipeline.progress import note
from outcrop.pipeline.sizes import ceil_div, ranges
from outcrop.pipeline.stage import Facts
from outcrop.pipeline.store.arrays import ColdArray, RawArray
from outcrop.stages.ingest.classes import MAX_CLASSES, Classes, describe, distinct, has_fraction
from outcrop.stages.ingest.formats.array import Array, ArrayTable
from outcrop.stages.ingest.formats.cells import is_list, is_text
from outcrop.stages.ingest.formats.columns import ColumnArray, first_cells
from outcrop.stages.ingest.formats.table import Columns, Table
from outcrop.stages.ingest.matrices import batch_rows

Labels = Array | Columns
LABELS_PER_LIST = 16  # allowed for in a batch


def write_labels(source: Labels | None, count: int, folder: Path, room: int) -> tuple[np.ndarray | None, Facts]:
    """Return `labels` as stored, and their facts."""
    if source is None:
        return None, {}
    writer = _Writer(np.empty(count, np.int32), folder, room)
    if isinstance(source, Array) and source.width == 1:
        source = Columns(ArrayTable(source), [0])
    if isinstance(source, Array):
        kind, classes = writer.matrix(source, list(range(source.width)))
    elif len(source.columns) > 1 or _holds_vectors(source):
        array, names = ColumnArray(*source, count, "the label"), [source.table.names[at] for at in source.columns]
        kind, classes = writer.matrix(
            array, names if all(names) and len(names) == array.width else list(range(array.width))
        )
    else:
        kind, classes = writer.column(source.table, source.columns[0])
    text = any(isinstance(label, str) for label in classes)
    ColdArray(folder / "labels").save(writer.labels)
    ColdArray(folder / "classes").save(np.array(classes, np.dtypes.StringDType() if text else None))
    for remark in describe(classes) if kind != "numbers" else ():
        note(remark)
    if unlabelled := np.count_nonzero(writer.labels < 0):
        note(f"{unlabelled:,} node(s) are unlabelled")
    return writer.labels, {"classes": len(classes), "labels": kind if classes else "none"}


def _holds_vectors(source: Columns) -> bool:
    """Tell lists with a value for each label from lists of labels, which never repeat one."""
    (cell,) = first_cells(*source)
    if not (is_list(cell) and len(cell)) or is_text(cell.flatten()) or pa.types.is_nested(cell.type.value_type):
        return False
    if not pa.types.is_integer(cell.type.value_type):
        return True
    batches = source.table.batches(source.columns, max(1, 16384 // max(1, len(cell[0]))))
    rows = next(filter(len, (cells.drop_null() for _, (cells,) in batches))).to_pylist()
    repeats, flags = any(len(set(row)) < len(row) for row in rows), all(set(row) <= {0, 1} for row in rows)
    return len(set(map(len, rows))) == 1 and len(rows[0]) > 1 and (repeats or flags)


@dataclass(frozen=True)
class _Writer:
    """Each method fills `labels`, and returns the kind and what the classes are called."""

    labels: np.ndarray
    folder: Path
    room: int

    def _cells(self, table: Table, column: int, room: int) -> Iterator[tuple[int, pa.Array]]:
        done = 0
        for first, (cells,) in table.read([column], room):
            if pa.types.is_nested(cells.type.value_type if is_list(cells) else cells.type):
                raise InputError(
                    f"{table.path}: {table.describe(column)} holds {cells.type}. Give labels, or lists of them."
                )
            if (done := first + len(cells)) <= len(self.labels):
                yield first, cells
        if done != len(self.labels):
            raise InputError(
                f"{table.path} has {done} rows, but there are {len(self.labels)} nodes. Give one row for each."
            )

    def column(self, table: Table, column: int) -> tuple[str, list[Any]]:
        classes, not_numbers = Classes(table), None
        for first, cells in self._cells(table, column, self.room // 2):
            if is_list(cells) or (is_text(cells) and pc.match_substring(cells.cast(pa.string()), ";").true_count):
                return self._lists(table, column)
            values, codes = distinct(cells)
            fresh = [value for value in values if value not in classes.seen]
            self.labels[first : first + len(codes)] = classes.add(values)[codes]
            too_many = len(classes.seen) > MAX_CLASSES
            if not not_numbers and (too_many or has_fraction(fresh, table)):
                try:
                    return self._vector(table, column)
                except InputError as error:
                    not_numbers = error
            if too_many:
                raise InputError(
                    f"{table.path}: {table.describe(column)} has over {MAX_CLASSES:,} distinct labels, the limit for "
                    f"classes, and they are not all numbers. {not_numbers}"
                )
        names, renumbered = classes.finish()
        if not_numbers and not isinstance(names[0], str):
            raise not_numbers
        if any(str(value) in ("-1", "-1.0") and renumbered[at] < 0 for value, at in classes.seen.items()):
            note("the label -1 means unlabelled. If it is a class or a value here, write it otherwise")
        if not_numbers:
            note(f"warning: the labels are taken for classes, because not all are numbers. {not_numbers}")
        for low, high in ranges(0, len(self.labels), self.room // 16):
            self.labels[low:high] = renumbered[self.labels[low:high]]
        return "classes", names

    def _vector(self, table: Table, column: int) -> tuple[str, list[Any]]:
        """Change nothing unless every cell is a number."""
        array = ColumnArray(table, [column], len(self.labels), "the label")
        for _ in self._checked(array):
            pass
        self._store(array, np.float32, 1, lambda rows: rows)
        return "numbers", [0]

    def _checked(self, array: Array) -> Iterator[tuple[int, np.ndarray]]:
        """Yield float32 rows, each whole or all NaN."""
        if array.dtype.kind not in "biuf" or not array.width:
            raise InputError(
                f"{array.path} holds {array.dtype} in shape {array.shape}. A matrix of labels holds numbers."
            )
        first = 0
        for batch in array.batches(0, len(self.labels), batch_rows(array, self.room // 2)):
            with np.errstate(over="ignore"):
                rows = batch.astype(np.float32)
            if (wrong := ~np.isfinite(rows) & ~np.isnan(rows).all(1, keepdims=True)).any():
                row, column = divmod(int(wrong.argmax()), array.width)
                raise InputError(
                    f"{array.place(first + row, column)}: the label is {batch[row, column]}. Give a finite number that "
                    "fits float32, or leave all of the node's labels empty."
                )
            yield first, rows
            first += len(rows)

    def _store(self, array: Array, dtype: type, width: int, convert: Callable[[np.ndarray], np.ndarray]) -> None:
        def batches() -> Iterator[np.ndarray]:
            for first, rows in self._checked(array):
                unlabelled = np.isnan(rows[:, 0]) | ((rows == -1).all(1) & (dtype is np.uint8))
                self.labels[first : first + len(rows)] = np.where(unlabelled, -1, 0)
                yield convert(rows)

        RawArray.create(self.folder / "targets", (len(self.labels), width), dtype).write(0, len(self.labels), batches())

    def matrix(self, array: Array, names: list[Any]) -> tuple[str, list[Any]]:
        def flags(rows: np.ndarray) -> bool:
            return bool((((rows == 0) | (rows == 1)).all(1) | np.isnan(rows[:, 0]) | (rows == -1).all(1)).all())

        if all(flags(rows) for _, rows in self._checked(array)):
            self._store(array, np.uint8, ceil_div(array.width, 8), lambda rows: np.packbits(rows == 1, 1, "little"))
            return "lists", names
        self._store(array, np.float32, array.width, lambda rows: rows)
        return "numbers", names

    def _members(
        self, table: Table, column: int, classes: Classes
    ) -> Iterator[tuple[int, int, np.ndarray, np.ndarray]]:
        """Yield a batch's rows, and for each label in it its row in the batch and its number."""
        for first, cells in self._cells(table, column, self.room // LABELS_PER_LIST):
            lists = cells if is_list(cells) else pc.split_pattern(cells.cast(pa.string()), ";")
            members = lists.flatten()
            values, codes = distinct(pc.utf8_trim_whitespace(members) if is_text(members) else members)
            lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
            yield first, first + len(cells), np.repeat(np.arange(len(cells)), lengths), classes.add(values)[codes]
            if len(classes.seen) > MAX_CLASSES:
                raise InputError(
                    f"{table.path}: {table.describe(column)} has over {MAX_CLASSES:,} labels, the limit. Keep fewer."
                )

    def _lists(self, table: Table, column: int) -> tuple[str, list[Any]]:
        classes = Classes(table)
        for _ in self._members(table, column, classes):
            pass
        names, renumbered = classes.finish()
        width = max(1, ceil_div(len(names), 8))
        self.labels.fill(-1)

        def batches() -> Iterator[np.ndarray]:
            for low, high, rows, numbers in self._members(table, column, classes):
                rows, bits = rows[renumbered[numbers] >= 0], renumbered[numbers][renumbered[numbers] >= 0]
                self.labels[low + rows] = 0
                for start, stop in ranges(0, high - low, max(1, self.room // 4 // width)):
                    block = np.zeros((stop - start, width), np.uint8)
                    span = slice(*np.searchsorted(rows, [start, stop]))
                    np.bitwise_or.at(
                        block, (rows[span] - start, bits[span] >> 3), (1 << (bits[span] & 7)).astype(np.uint8)
                    )
                    yield block

        RawArray.create(self.folder / "targets", (len(self.labels), width), np.uint8).write(
            0, len(self.labels), batches()
        )
        return "lists", names

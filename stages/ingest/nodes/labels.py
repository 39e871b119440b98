"""Labels to stored arrays. Ingest does not know the task, so it keeps them as one of four kinds.

    classes   `labels` has each node's class number
    lists     `targets` has a bit for each node and class
    one-hot   both of those, for a matrix with one 1 in each row, which the task reads either way
    numbers   `targets` has float32

In every kind, `labels` is -1 for an unlabelled node, and `classes` says what each class or column is called.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outcrop.pipeline.base.progress import note
from outcrop.pipeline.base.sizes import ceil_div, ranges
from outcrop.pipeline.stage import Facts, InputError
from outcrop.pipeline.store.arrays import ColdArray, RawArray
from outcrop.stages.ingest.nodes import ambiguous_labels
from outcrop.stages.ingest.nodes.classes import MAX_CLASSES, NUMBER, Classes, distinct, listed_numbers, means_no_label
from outcrop.stages.ingest.nodes.joins import by_node
from outcrop.stages.ingest.nodes.node_keys import LabelType, Unlabelled
from outcrop.stages.io.formats.array import Array, ArrayTable
from outcrop.stages.io.formats.cells import is_list, is_text, item_type
from outcrop.stages.io.formats.columns import ColumnArray, first_cells
from outcrop.stages.io.formats.table import Columns, Table

Labels = Array | Columns
LABELS_PER_LIST = 16  # allowed for in a batch


class Vector(Protocol):
    """An int32 for each row, in memory or in a file."""

    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice, /) -> np.ndarray: ...
    def __setitem__(self, rows: slice, values: np.ndarray, /) -> None: ...


def write_labels(
    source: Labels, count: int, unlabelled: Unlabelled, label_type: LabelType, paths: Mapping[str, Path], room: int
) -> tuple[np.ndarray, Facts]:
    """Return `labels` as stored, and their facts. The array `targets` is in the order of the source's rows."""
    labels = np.empty(count, np.int32)
    facts = read_labels(source, labels, unlabelled, label_type, paths, room)
    labels = by_node(labels, source.table) if isinstance(source, Columns) else labels
    ColdArray(paths["labels"]).save(labels)
    if without := np.count_nonzero(labels < 0):
        note(f"{without:,} node(s) are unlabelled")
    return labels, facts


def read_labels(
    source: Labels, labels: Vector, unlabelled: Unlabelled, label_type: LabelType, paths: Mapping[str, Path], room: int
) -> Facts:
    """Fill `labels` in the order of the source's rows, and store `classes` and any `targets`."""
    writer = _Writer(labels, unlabelled, label_type, paths["targets"], room)
    if isinstance(source, Array) and source.width == 1:
        source = Columns(ArrayTable(source), [0])
    if isinstance(source, Array):
        kind, classes = writer.matrix(source, list(range(source.width)))
    elif len(source.columns) > 1 or holds_vectors(source):
        array, names = ColumnArray(*source, len(labels), "the label"), [source.table.names[at] for at in source.columns]
        named = all(names) and len(names) == array.width
        kind, classes = writer.matrix(array, names if named else list(range(array.width)))
    else:
        kind, classes = writer.column(source.table, source.columns[0])
    text = any(isinstance(label, str) for label in classes)
    ColdArray(paths["classes"]).save(np.array(classes, np.dtypes.StringDType() if text else None))
    if classes and kind != "numbers":
        note(f"the labels are {', '.join(map(repr, classes[:8]))}{' and more' * (len(classes) > 8)}")
    return {"classes": len(classes), "labels": kind if classes else "none"}


def holds_vectors(source: Columns) -> bool:
    """Tell whether the cells are vectors with a value for each class. A list of labels never repeats a value."""
    (cell,) = first_cells(*source)
    if not (is_list(cell) and len(cell)) or is_text(cell.flatten()) or pa.types.is_nested(cell.type.value_type):
        return False
    if not pa.types.is_integer(cell.type.value_type):
        return True
    batches = source.table.batches(source.columns, max(1, 16384 // max(1, len(cell[0]))))
    rows = next(filter(len, (cells.drop_null() for _, (cells,) in batches))).to_pylist()
    repeats, flags = any(len(set(row)) < len(row) for row in rows), all(set(row) <= {0, 1} for row in rows)
    return len(set(map(len, rows))) == 1 and len(rows[0]) > 1 and (repeats or flags)


def _is_fraction(label: str) -> bool:
    return bool(NUMBER.fullmatch(label.replace(",", "."))) and not label.lstrip("+-").isdigit()


class _NumberColumn(ColumnArray):
    """A column of labels as numbers, with NaN for the words that mean no label."""

    def __init__(self, table: Table, column: int, rows: int, unlabelled: Unlabelled) -> None:
        super().__init__(table, [column], rows, "the label")
        self._unlabelled = unlabelled

    def numbers(self, cells: pa.Array, place: Callable[[int], str]) -> np.ndarray:
        if is_text(cells):
            words = cells.filter(pc.invert(pc.match_substring_regex(cells, r"^-?[\d.,]+$"))).unique().to_pylist()
            gaps = pa.array([word for word in words if means_no_label(word, self._unlabelled)], cells.type)
            cells = pc.if_else(pc.is_in(cells, gaps), None, cells)
        return super().numbers(cells, place)


@dataclass(frozen=True)
class _Writer:
    """Each method fills `labels`, and returns the kind and what the classes are called."""

    labels: Vector
    unlabelled: Unlabelled
    label_type: LabelType
    targets: Path
    room: int

    def _cells(self, table: Table, column: int, room: int) -> Iterator[tuple[int, pa.Array]]:
        done = 0
        for first, (cells,) in table.read([column], room):
            if pa.types.is_nested(item_type(cells)):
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
        if self.label_type == "number":
            numbers = _NumberColumn(table, column, len(self.labels), self.unlabelled)
            return self._numbers(numbers, self._strays(numbers), [0])
        classes, not_numbers = Classes(table, self.unlabelled), None
        for first, cells in self._cells(table, column, self.room // 2):
            if is_list(cells) or (is_text(cells) and pc.match_substring(cells.cast(pa.string()), ";").true_count):
                return self._lists(table, column)
            values, codes = distinct(cells)
            fresh = [value for value in values if value not in classes.seen]
            self.labels[first : first + len(codes)] = classes.add(values)[codes]
            too_many = len(classes.seen) > MAX_CLASSES
            if self.label_type == "auto" and not not_numbers and (too_many or classes.has_fraction(fresh)):
                array = _NumberColumn(table, column, len(self.labels), self.unlabelled)
                try:
                    stray = self._strays(array)
                except InputError as error:
                    not_numbers = error
                else:
                    return self._numbers(array, stray, [0])
            if too_many:
                raise InputError(
                    f"{table.path}: {table.describe(column)} has over {MAX_CLASSES:,} distinct labels, the limit for "
                    + (f"classes, and they are not all numbers. {not_numbers}" if not_numbers else "classes.")
                )
        if not_numbers:
            names, _ = classes.finish()
            if not isinstance(names[0], str):
                raise not_numbers
            if self.unlabelled is None and 2 * sum(map(_is_fraction, names)) > len(names):
                raise InputError(
                    f"{not_numbers} If it means no label, list it in `unlabelled`. {ambiguous_labels.AS_TYPED}"
                )
        names, renumbered = self._finish(classes, table, column)
        for low, high in ranges(0, len(self.labels), self.room // 16):
            self.labels[low:high] = renumbered[self.labels[low:high]]
        return "classes", names

    def _finish(self, classes: Classes, table: Table, column: int) -> tuple[list[Any], np.ndarray]:
        names, renumbered = classes.finish()
        left_out = [value for value, at in classes.seen.items() if value and renumbered[at] < 0]
        if self.unlabelled is None:
            doubts = chain(ambiguous_labels.doubts(names), ambiguous_labels.lone_class(names, left_out))
            ambiguous_labels.refuse(f"{table.path}, {table.describe(column)}", doubts)
        if left_out:
            note(f"{', '.join(map(repr, left_out))} stand(s) for no label; the key `unlabelled` lists such values")
        if self.label_type == "auto" or not names:
            return names, renumbered
        for name in names:
            if not (isinstance(name, int) and 0 <= name < MAX_CLASSES):
                raise InputError(
                    f"{table.path}, {table.describe(column)}: the label {name!r} is no class number from 0 to "
                    f"{MAX_CLASSES - 1:,}. List it in `unlabelled`, or remove `label_type`."
                )
        return list(range(names[-1] + 1)), np.array([*names, -1], np.int32)[renumbered]

    def _strays(self, array: Array) -> Iterator[str]:
        """Check every number without storing it, and return a message for each that may stand for no label."""
        return ambiguous_labels.stray_values(rows for _, rows in self._checked(array))

    def _numbers(self, array: Array, doubts: Iterator[str], names: list[Any]) -> tuple[str, list[Any]]:
        if self.unlabelled is None:
            ambiguous_labels.refuse(array.path, doubts)
        self._store(array, "numbers")
        return "numbers", names

    def _checked(self, array: Array) -> Iterator[tuple[int, np.ndarray]]:
        """Yield float32 rows, each whole or all NaN."""
        if array.dtype.kind not in "biuf" or not array.width:
            raise InputError(
                f"{array.path} holds {array.dtype} in shape {array.shape}. A matrix of labels holds numbers."
            )
        for first, batch in array.read(0, len(self.labels), self.room // 2):
            with np.errstate(over="ignore"):
                rows = batch.astype(np.float32)
                for value in listed_numbers(self.unlabelled):
                    rows[(rows == np.float32(value)).all(1)] = np.nan
            if (wrong := ~np.isfinite(rows) & ~np.isnan(rows).all(1, keepdims=True)).any():
                row, column = divmod(int(wrong.argmax()), array.width)
                raise InputError(
                    f"{array.place(first + row, column)}: the label is {batch[row, column]}. Give a finite number that "
                    "fits float32, or leave all of the row's labels empty."
                )
            yield first, rows

    def _store(self, array: Array, kind: str) -> None:
        def batches() -> Iterator[np.ndarray]:
            for first, rows in self._checked(array):
                unlabelled = np.isnan(rows[:, 0]) if kind == "numbers" else self._without_flags(rows)
                classes = rows.argmax(1) if kind == "one-hot" else 0
                self.labels[first : first + len(rows)] = np.where(unlabelled, -1, classes)
                yield rows if kind == "numbers" else np.packbits(rows == 1, 1, "little")

        width, dtype = (array.width, np.float32) if kind == "numbers" else (ceil_div(array.width, 8), np.uint8)
        RawArray.create(self.targets, (len(self.labels), width), dtype).write(0, len(self.labels), batches())

    def _without_flags(self, rows: np.ndarray) -> np.ndarray:
        usual = (rows == -1).all(1) | (rows == -100).all(1)
        return np.isnan(rows[:, 0]) | (usual & (self.unlabelled is None))

    def matrix(self, array: Array, names: list[Any]) -> tuple[str, list[Any]]:
        one_hot, count = array.width > 1, 0
        for _, rows in self._checked(array):
            labelled = rows[~self._without_flags(rows)]
            if not ((labelled == 0) | (labelled == 1)).all():
                return self._numbers(array, self._strays(array), names)
            one_hot, count = one_hot and bool((labelled.sum(1) == 1).all()), count + len(labelled)
        kind = "one-hot" if one_hot and count else "lists"
        self._store(array, kind)
        return kind, names

    def _list_items(
        self, table: Table, column: int, classes: Classes
    ) -> Iterator[tuple[int, int, np.ndarray, np.ndarray]]:
        """Yield a batch's rows, and for each label in it its row in the batch and its number."""
        for first, cells in self._cells(table, column, self.room // LABELS_PER_LIST):
            lists = cells if is_list(cells) else pc.split_pattern(cells.cast(pa.string()), ";")
            items = lists.flatten()
            values, codes = distinct(pc.utf8_trim_whitespace(items) if is_text(items) else items)
            lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
            yield first, first + len(cells), np.repeat(np.arange(len(cells)), lengths), classes.add(values)[codes]
            if len(classes.seen) > MAX_CLASSES:
                raise InputError(
                    f"{table.path}: {table.describe(column)} has over {MAX_CLASSES:,} labels, the limit. Keep fewer."
                )

    def _lists(self, table: Table, column: int) -> tuple[str, list[Any]]:
        classes = Classes(table, self.unlabelled)
        for _ in self._list_items(table, column, classes):
            pass
        names, renumbered = self._finish(classes, table, column)
        width = max(1, ceil_div(len(names), 8))

        def batches() -> Iterator[np.ndarray]:
            for low, high, rows, numbers in self._list_items(table, column, classes):
                rows, bits = rows[renumbered[numbers] >= 0], renumbered[numbers][renumbered[numbers] >= 0]
                self.labels[low:high] = np.where(np.bincount(rows, minlength=high - low), 0, -1)
                for start, stop in ranges(0, high - low, max(1, self.room // 4 // width)):
                    block = np.zeros((stop - start, width), np.uint8)
                    span = slice(*np.searchsorted(rows, [start, stop]))
                    masks = (1 << (bits[span] & 7)).astype(np.uint8)
                    np.bitwise_or.at(block, (rows[span] - start, bits[span] >> 3), masks)
                    yield block

        targets = RawArray.create(self.targets, (len(self.labels), width), np.uint8)
        targets.write(0, len(targets), batches())
        return "lists", names

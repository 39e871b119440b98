"""The features and types that the user's files give for each row of the edges, read in step with those rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from outcrop.pipeline.stage import InputError
from outcrop.stages.ingest.edges.edge_table import EdgeTable
from outcrop.stages.ingest.encoding.column_values import ColumnValues
from outcrop.stages.ingest.encoding.encoding import feature_names, find_columns
from outcrop.stages.ingest.encoding.expansion import Expansion, WordWriter
from outcrop.stages.ingest.encoding.treatments import Treatment
from outcrop.stages.ingest.inputs.stage_keys import EdgeKeys
from outcrop.stages.io.formats.array import Array, finite_rows
from outcrop.stages.io.formats.columns import ColumnArray
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.io.formats.npz import SparseFile
from outcrop.stages.io.formats.number_lists import feature_array
from outcrop.stages.io.formats.table import Columns, Table
from outcrop.stages.io.readers import open_array, open_bare_table, reader_of

MOST_TYPES = 1 << 30  # so that twice as many, with their inverses, fit int32

Rows = Array | SparseFile | Columns  # with a row for each edge

finite_features = partial(finite_rows, what="the edge feature")


class FeatureColumns(ColumnArray):
    """Columns of the edges' own table. They are read with the endpoints, so that text is parsed once."""

    def __init__(self, source: Columns) -> None:
        super().__init__(feature_array(source, 0).table, source.columns, 0, "the edge feature")

    def rows(self, cells: Sequence[pa.Array], first: int) -> np.ndarray:
        return finite_features(self, first, self._typed(first, list(cells)))


class EncodedColumns:
    """Like `FeatureColumns`, for columns of any type."""

    def __init__(self, table: Table, features: Sequence[int], treatments: Sequence[Treatment]) -> None:
        (found,) = find_columns(treatments, [Columns(table, list(features))])
        self.table, self.columns, self.width = table, found.source.columns, len(feature_names(treatments))
        self._treatments, self._expansion = found.treatments, Expansion.of(found.treatments, found.starts)

    def rows(self, cells: Sequence[pa.Array], first: int) -> np.ndarray:
        batch = [ColumnValues(each, self.table, at, first) for each, at in zip(cells, self.columns, strict=True)]
        out = np.zeros((len(cells[0]), self.width), np.float32)
        self._expansion.fill(WordWriter(self._treatments).words(batch), out)
        return out


@dataclass(frozen=True)
class EdgeValues:
    """Only headers are read when it is opened. Columns that are encoded are added once that is fitted."""

    columns: FeatureColumns | EncodedColumns | None
    files: dict[str, File]  # under the keys `edge_features` and `edge_type`, as far as they are given
    arrays: dict[str, Rows]  # likewise
    typed: bool  # by `edge_type` or `edges.relation`

    @classmethod
    def open(cls, stage: EdgeKeys, edges: EdgeTable) -> "EdgeValues":
        files = {key: file for key in ("edge_features", "edge_type") if (file := getattr(stage, key))}
        if (stage.has_edge_data or edges.keeps_rows) and edges.preamble.mirror < 0:
            raise InputError(
                f"{edges.table.path} is skew-symmetric, which does not say what features, type or label an entry's "
                "reverse has. List both directions, in a `general` file."
            )
        columns = (
            FeatureColumns(Columns(edges.table, list(edges.features))) if edges.features and not stage.encode else None
        )
        if columns and not columns.width:
            raise InputError(f"{columns.path}: the lists in `edges.features` are empty. Fill them, or remove the key.")
        arrays = {key: _open_rows(file, key) for key, file in files.items()}
        return cls(columns, files, arrays, "edge_type" in files or edges.relation is not None)

    @property
    def width(self) -> int:
        """Return the number of features."""
        if rows := self.arrays.get("edge_features"):
            return _width(rows)
        return self.columns.width if self.columns else 0

    @property
    def working_bytes(self) -> int:
        """Return what reading the arrays takes, however small the batches are."""
        readers = (each.table if isinstance(each, Columns) else each for each in self.arrays.values())
        return sum(0 if isinstance(each, SparseFile) else each.working_bytes for each in readers)


def _width(rows: Rows) -> int:
    return feature_array(rows, 0).width if isinstance(rows, Columns) else (*rows.shape, 1)[1]


def _open_rows(file: File, key: str) -> Rows:
    rows: Rows
    if reader_of(file).array:
        rows = open_array(file)
        if rows.dtype.kind not in "biuf" or not _width(rows):
            raise InputError(f"{file.path} holds {rows.dtype} in shape {rows.shape}. Give `{key}` numbers.")
    else:
        table = open_bare_table(file)
        if not table or table.row_numbers():
            columns = "Name columns of the edges' own table in `edges.features`. " * (key == "edge_features")
            raise InputError(
                f"{file.path} is not an array. {columns}For a table with one row for each edge and no index, write "
                f"`{key}: {{path: ..., header: false}}`, or true if it has a header."
            )
        rows = Columns(table, list(range(len(table.names))))
    if key == "edge_type" and _width(rows) != 1:
        raise InputError(f"{file.path} has {_width(rows):,} columns. Give `edge_type` one whole number for each edge.")
    return rows


def whole_types(array: Array, first: int, rows: np.ndarray) -> np.ndarray:
    """Return a batch of an array as int32."""
    values = rows[:, 0].astype(np.float64)
    if not (valid := (values >= 0) & (values < MOST_TYPES) & (values == np.floor(values))).all():
        row = int(np.argmin(valid))
        found = "empty or NaN" if np.isnan(values[row]) else rows[row, 0]
        raise InputError(
            f"{array.place(first + row, 0)}: the edge's type is {found}. Give a whole number from 0 to "
            f"{MOST_TYPES - 1:,}."
        )
    return values.astype(np.int32)


def count_types(array: Array, room: int) -> int:
    """Return the largest type plus one."""
    batches = (whole_types(array, *batch) for batch in array.read(0, array.shape[0], room))
    return 1 + max((int(types.max(initial=0)) for types in batches), default=0)


class RowCursor:
    """Hands out an array's rows [low, high) in whatever numbers the batches of the edges have."""

    def __init__(
        self, array: Array, convert: Callable[[Array, int, np.ndarray], np.ndarray], low: int, high: int, room: int
    ) -> None:
        self._batches: Iterator[np.ndarray] = (convert(array, *batch) for batch in array.read(low, high, room))
        self._path, self._left = array.path, convert(array, low, np.empty((0, array.width)))

    def take(self, count: int) -> np.ndarray:
        rows, done = np.empty((count, *self._left.shape[1:]), self._left.dtype), 0
        while done < count:
            if (batch := self._left if len(self._left) else next(self._batches, None)) is None:
                raise InputError(f"the edges or {self._path} changed during the run. Run again once both are complete.")
            part, self._left = batch[: count - done], batch[count - done :]
            rows[done : done + len(part)] = part
            done += len(part)
        return rows

"""Columns of a table as ids and as numbers."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outcrop.pipeline.errors import InputError
from outcrop.stages.ingest.tables import Table


def is_text(cells: pa.Array) -> bool:
    return pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type) or pa.types.is_string_view(cells.type)


def as_ids(cells: pa.Array, table: Table, first: int) -> pa.Array:
    """Return a column of ids as int64 or as text."""
    if cells.null_count:
        row = first + pc.index(cells.is_null(), True).as_py()
        raise InputError(f"{table.place(row)}: an id is empty. Fill it in, or remove the row.")
    if is_text(cells):
        return cells.cast(pa.large_string())
    try:
        if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type):
            return cells.cast(pa.int64())
        problem = f"they are {cells.type}"
    except pa.ArrowInvalid as error:
        problem = str(error)
    raise InputError(f"{table.path}: ids must be text or signed 64-bit integers, but {problem}. Convert the column.")


def as_integers(ids: pa.Array) -> pa.Array | None:
    """Return ids as int64 if every one reads back as typed."""
    if not is_text(ids):
        return ids
    try:
        integers = ids.cast(pa.int64())
    except pa.ArrowInvalid:
        return None
    return integers if integers.cast(pa.large_string()).equals(ids) else None


def as_weights(cells: pa.Array, table: Table, first: int) -> np.ndarray:
    spelt = pc.replace_substring(cells, ",", ".") if table.decimal_comma else cells
    try:
        weights = spelt.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        weights = np.array([_number(cell) for cell in spelt])
    with np.errstate(over="ignore"):
        weights = weights.astype(np.float32)
    if not np.isfinite(weights).all():
        row = int(np.argmin(np.isfinite(weights)))
        found = "empty" if cells[row].as_py() is None else repr(cells[row].as_py())
        raise InputError(f"{table.place(first + row)}: the weight is {found}. Give a finite number that fits float32.")
    return weights


def _number(cell: pa.Scalar) -> float:
    try:
        return float(cell.cast(pa.float64()).as_py()) if cell.is_valid else np.nan
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return np.nan

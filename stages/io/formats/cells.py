"""Columns of a table as ids and as numbers."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outcrop.pipeline.stage import InputError
from outcrop.stages.io.formats.table import Table

ID_TYPES = {"int64": pa.int64(), "uint64": pa.uint64(), "text": pa.large_string()}
MISSING_NUMBER = ("", "nan", "NaN", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", r"\N")
YES, NO = ("true", "t", "yes", "y", "1", "1.0"), ("false", "f", "no", "n", "0", "0.0")
THOUSANDS = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"
CAST_ERRORS = (pa.ArrowInvalid, pa.ArrowNotImplementedError)


def is_text(cells: pa.Array) -> bool:
    return pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)


def is_list(cells: pa.Array) -> bool:
    return pa.types.is_list(cells.type) or pa.types.is_large_list(cells.type) or pa.types.is_fixed_size_list(cells.type)


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def item_type(cells: pa.Array) -> pa.DataType:
    return cells.type.value_type if is_list(cells) else cells.type


def cell_bytes(cells: pa.Array) -> np.ndarray:
    """Return the UTF-8 of a string array's cells end to end, without copying."""
    if not len(cells):
        return np.empty(0, np.uint8)
    _, offsets, data = cells.buffers()
    ends = np.frombuffer(offsets, np.int32)
    return np.frombuffer(data or b"", np.uint8)[ends[cells.offset] : ends[cells.offset + len(cells)]]


def kind_of(ids: pa.Array) -> str:
    return next(kind for kind, arrow in ID_TYPES.items() if arrow == ids.type)


def first_refused(cells: pa.Array, convert: Callable[[pa.Array], pa.Array | None]) -> int:
    """Find, by bisection, the first cell that `convert` refuses. It returns None for an array with such a cell."""
    low, high = 0, len(cells)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if convert(cells[low:middle]) is None else (middle, high)
    return low


def as_ids(cells: pa.Array, table: Table, first: int) -> pa.Array:
    """Return a column of ids as one of `ID_TYPES`."""
    if cells.null_count:
        row = first + pc.index(cells.is_null(), True).as_py()
        raise InputError(f"{table.place(row)}: an id is empty. Fill it in, or remove the row.")
    if is_text(cells):
        return cells.cast(pa.large_string())
    if not is_number(cells.type):
        raise InputError(f"{table.path}: ids must be text or integers, but they are {cells.type}. Convert the column.")
    for kind in ("int64", "uint64"):
        if (ids := ids_as(cells, kind)) is not None:
            break
    else:
        row = first_refused(cells, lambda part: ids_as(part, "int64"))
        raise InputError(
            f"{table.place(first + row)}: ids must be text or 64-bit integers, and this is {cells[row].as_py()}. "
            "Convert the column."
        )
    if pa.types.is_floating(cells.type) and len(ids):
        exact = 2 ** (np.finfo(f"float{cells.type.bit_width}").nmant + 1)
        if pc.max(pc.abs(cells)).as_py() > exact:
            raise InputError(f"{table.path}: ids over {exact:,} are rounded in {cells.type}. Save them as integers.")
    return ids


def ids_as(ids: pa.Array, kind: str) -> pa.Array | None:
    """Return ids as another of `ID_TYPES`, if every one reads back as it was."""
    try:
        converted = ids.cast(ID_TYPES[kind])
    except CAST_ERRORS:
        return None
    return converted if kind == "text" or not is_text(ids) or converted.cast(ids.type).equals(ids) else None


def _floats(cells: pa.Array) -> pa.Array | None:
    try:
        return cells.cast(pa.float64(), safe=False)
    except CAST_ERRORS:
        return None


def as_numbers(cells: pa.Array, table: Table, place: Callable[[int], str], what: str) -> np.ndarray:
    """Return float64, with NaN for a missing value. `place(index)` says where a cell is, for an error."""
    spelt = cells.cast(pa.string()) if is_text(cells) else cells
    if is_text(cells) and table.layout.allows_decimal_commas:
        if table.layout.shows_decimal_commas and (grouped := pc.match_substring_regex(spelt, THOUSANDS)).true_count:
            at = pc.index(grouped, True).as_py()
            raise InputError(
                f"{place(at)}: the point in {cells[at].as_py()!r} could mark thousands, since the table has decimal "
                "commas. Write the number with a comma or with neither."
            )
        spelt = pc.replace_substring(spelt, ",", ".")
    if (numbers := _floats(spelt)) is None and is_text(cells):
        spelt = pc.if_else(pc.is_in(spelt, pa.array(MISSING_NUMBER)), None, spelt)
        for word, digit in (("true", "1"), ("false", "0")):
            spelt = pc.if_else(pc.equal(pc.ascii_lower(spelt), word), digit, spelt)
        numbers = _floats(spelt)
    if numbers is None:
        at = first_refused(spelt, _floats)
        raise InputError(f"{place(at)}: {what} is {cells[at].as_py()!r}. Give a plain number, such as 1234.5.")
    return numbers.to_numpy(zero_copy_only=False)


def as_weights(cells: pa.Array, table: Table, first: int) -> np.ndarray:
    with np.errstate(over="ignore"):
        weights = as_numbers(cells, table, lambda row: table.place(first + row), "the weight").astype(np.float32)
    if not np.isfinite(weights).all():
        row = int(np.argmin(np.isfinite(weights)))
        found = "empty" if cells[row].as_py() is None else repr(cells[row].as_py())
        raise InputError(f"{table.place(first + row)}: the weight is {found}. Give a finite number that fits float32.")
    return weights

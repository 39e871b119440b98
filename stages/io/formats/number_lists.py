"""Features that are written as a list in one cell of text: `0.1,0.2`, `[0.1, 0.2]`, `[0.1 0.2]` or `0.1;0.2`."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outcrop.pipeline.stage import InputError
from outcrop.stages.io.formats.cells import as_numbers, is_text
from outcrop.stages.io.formats.columns import ColumnArray
from outcrop.stages.io.formats.table import Batch, Columns, Part, Table, converted

SAMPLE_ROWS = 64
TEXT_COPIES = 4  # a value's text, as it is trimmed and split, takes this many times what an array's value does
SEPARATORS = ";|, "  # a column's values are split at the first of these that occurs in it
AROUND = "[](){} \t\r\n"
# What Python prints around the values, as in `[np.float32(0.1)]` and `array([0.1], dtype=float32)`.
CALLS = r"\b(np\.\w+|array|tensor)\(|,\s*(dtype|device|shape|grad_fn|requires_grad)=.*|\)"
VALUE = r"(?i)^([-+]?((\d+\.?\d*|[.,]\d+|\d+,\d+)(e[-+]?\d+)?|nan|inf)|true|false|\.\.\.)$"
# One number with a decimal comma or with its digits in groups, such as `0,5` or `1,234.5`.
ONE_NUMBER = r"^[-+]?(\d*|[1-9]\d{0,2}([,. ]\d{2,3})*[,. ]\d{3})([.,]\d+)?([eE][-+]?\d+)?$"


def _bare(cells: pa.Array) -> pa.Array:
    """Remove the brackets, and a separator that ends the list."""
    if pc.match_substring(cells, "(").true_count:
        cells = pc.replace_substring_regex(cells, CALLS, "")
    return pc.ascii_rtrim(pc.ascii_ltrim(cells, AROUND), AROUND + SEPARATORS)


def _split(bare: pa.Array, separator: str) -> tuple[pa.Array, np.ndarray]:
    """Return the values of all cells end to end, and where those of each cell start."""
    lists = pc.ascii_split_whitespace(bare) if separator == " " else pc.split_pattern(bare, separator)
    return pc.ascii_trim(lists.flatten(), " \t\r\n'\""), lists.offsets.to_numpy()


def _all_numbers(values: pa.Array) -> bool:
    return bool(pc.match_substring_regex(values, VALUE).false_count == 0)


def find_separator(sample: pa.Array) -> str | None:
    """Return the separator of the values, if any cell is a list of numbers and could not be one number."""
    if not is_text(sample):
        return None
    cells = sample.cast(pa.large_string()).drop_null()
    bare = _bare(cells)
    separator = next((each for each in SEPARATORS if pc.match_substring(bare, each).true_count), " ")
    for at, (cell, inside) in enumerate(zip(cells.to_pylist(), bare.to_pylist(), strict=True)):
        listed = re.search(r"[\[{]", cell) or (separator in inside and not re.match(ONE_NUMBER, inside))
        if listed and _all_numbers(_split(bare[at : at + 1], separator)[0]):
            return separator
    return None


def holds_number_lists(column: pa.Array) -> bool:
    """Tell whether some cells of a column are text, and each that is not empty spells equally many numbers."""
    if not (separator := find_separator(column)):
        return False
    values, offsets = _split(_bare(column.cast(pa.large_string()).drop_null()), separator)
    return _all_numbers(values) and len(set(np.diff(offsets))) == 1


def parse_lists(cells: pa.Array, separator: str, table: Table, place: Callable[[int], str]) -> pa.Array:
    """Return lists of float64. `place(index)` says where a cell is, for an error."""
    values, offsets = _split(_bare(cells.cast(pa.large_string())), separator)

    def place_of_value(at: int) -> str:
        return place(int(np.searchsorted(offsets, at, "right")) - 1)

    if (cut := pc.index(values, "...").as_py()) >= 0:
        raise InputError(
            f"{place_of_value(cut)}: the list was printed with `...` in place of most of its values. Export it again, "
            "as Parquet or after `tolist()`."
        )
    # Where commas part the values, a point is a decimal point, whatever the rest of the table has.
    numbers = as_numbers(values, Table() if separator == "," else table, place_of_value, "the feature")
    return pa.ListArray.from_arrays(pa.array(offsets), pa.array(numbers), mask=cells.is_null())


def feature_array(source: Columns, rows: int) -> ColumnArray:
    """Return the columns side by side, with a list in a cell read as a list in Parquet is."""
    table, columns = source
    separators = {
        column: separator
        for column, cells in zip(columns, table.head(columns, SAMPLE_ROWS), strict=True)
        if is_text(cells) and pc.match_substring_regex(cells.cast(pa.large_string()), r"[\[{;|, ]").true_count
        if (separator := find_separator(cells))
    }
    return ColumnArray(_ListTable(table, separators) if separators else table, columns, rows, "the feature")


class _ListTable(Table):
    """A table, with lists of float64 in place of the text of some columns."""

    def __init__(self, table: Table, separators: dict[int, str]) -> None:
        self.path, self.names, self.rows, self.working_bytes = table.path, table.names, table.rows, table.working_bytes
        self.layout, self._table, self._separators = table.layout, table, separators

    def place(self, row: int) -> str:
        return self._table.place(row)

    def row_groups(self) -> list[tuple[Part, int]]:
        return self._table.row_groups()

    def batches(self, columns: Sequence[int], rows: int, part: Part | None = None) -> Iterator[Batch]:
        def parsed(first: int, batch: list[pa.Array]) -> Batch:
            pairs = zip(columns, batch, strict=True)
            return first, [self._lists(cells, first, at) if at in self._separators else cells for at, cells in pairs]

        return converted(parsed, self._table.batches(columns, max(1, rows // TEXT_COPIES), part))

    def _lists(self, cells: pa.Array, first: int, column: int) -> pa.Array:
        return parse_lists(cells, self._separators[column], self, partial(self.cell_place, column, first))

"""Delimited text and whitespace lists, with every cell as text.

Arrow's parser reads for as long as the rows are regular. At the first that is not, such as a comment, a quote after a
space or a row of the wrong length, the standard library's takes over. That one knows each row's line, and it alone
decides what is an error.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.progress import note
from outcrop.pipeline.base.sizes import KIB, ranges
from outcrop.stages.io.formats.table import Batch, Part, Table
from outcrop.stages.io.text.delimiters import DELIMITERS
from outcrop.stages.io.text.layout import Layout
from outcrop.stages.io.text.lines import (
    ATTRIBUTES,
    BLANKS,
    COMMENT,
    COMPRESSIONS,
    PADDING,
    Line,
    Row,
    open_bytes,
    quoting_of,
    read_lines,
    split_rows,
)
from outcrop.stages.io.text.quotes import Quoting

BLOCK_BYTES = 128 * KIB  # Arrow reads up to 32 blocks ahead
USUAL_COMPRESSION = 3
MOST_PARSED_COLUMNS = 32
MOST_LINES_NAMED = 5
MOST_PLAIN_CELLS = 16384  # as Python objects, at once


class _IrregularError(Exception):
    """The plain reader must go on from here."""


class TextTable(Table):
    """With `keep_empty`, a row of empty cells is a row."""

    typed = counted = False

    def __init__(self, path: Path, layout: Layout, keep_empty: bool, quoting: Quoting | None = None) -> None:
        self.path, self.names, self.layout = path, layout.names, layout
        self.header_is_guess, self.header_is_doubtful = layout.guess, layout.doubtful
        self.starts_counting, self.delimiter = layout.counting, layout.delimiter
        self.header_could_be_a_row = layout.header_could_be_a_row
        self.decimal_comma = layout.delimiter == ";"
        self.points_group = self.decimal_comma and layout.decimal_commas
        size = path.stat().st_size * (USUAL_COMPRESSION if path.suffix.lower() in COMPRESSIONS else 1)
        self.rows = size // layout.row_bytes
        self._keep_empty, self._quoting = keep_empty, quoting or quoting_of([path], layout.delimiter)
        self._may_repeat = any(self.names) and not layout.header_could_be_a_row
        self._comment = "[#%]" if layout.all_marked_are_comments else COMMENT
        self._noted: dict[str, list[int]] = {}  # what was done -> the first few lines

    def batches(self, columns: Sequence[int], rows: int, part: Part | None = None) -> Iterator[Batch]:
        for first, cells in self.end_to_end(columns, rows):
            count = len(cells) // len(columns)
            for low, high in ranges(0, count, rows):
                yield first + low, [cells[start + low : start + high] for start in range(0, len(cells), count)]

    def end_to_end(self, columns: Sequence[int], rows: int) -> Iterator[tuple[int, pa.Array]]:
        """A block of the file may have more than `rows`."""
        first = 0
        try:
            for cells in filter(len, self._regular(np.array(columns), rows)):
                yield first, cells
                first += len(cells) // len(columns)
        except (_IrregularError, pa.ArrowException, OSError):
            rest = islice(self.plain_rows(), first, None)
        else:
            rest = islice((), 0)
        wanted = ([row.cells[column] or None for column in columns] for row in rest)  # the others may be long lists
        while batch := list(islice(wanted, max(1, min(rows, MOST_PLAIN_CELLS // len(self.names))))):
            yield first, pa.array([cell for cells in zip(*batch, strict=True) for cell in cells], pa.string())
            first += len(batch)
        for what, lines in self._noted.items():
            note(self._remark(what, lines))
        if self.promised:
            self.promised.check(self.path, first)

    def _regular(self, columns: np.ndarray, rows: int) -> Iterator[pa.Array]:
        layout, width = self.layout, len(self.names)
        # Arrow's parser has a cost for each column of each block, so a wide table is read as lines and then split.
        by_line = layout.delimiter == BLANKS or (width > MOST_PARSED_COLUMNS and not layout.quotes)
        names = [str(column) for column in range(1 if by_line else width)]
        block = BLOCK_BYTES * (2 if rows * len(columns) > 1 << 16 else 1)
        reading = pyarrow.csv.ReadOptions(
            use_threads=False, block_size=block, column_names=names, skip_rows=layout.skip
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter="\x01" if by_line else layout.delimiter,
            quote_char=not by_line and '"',
            newlines_in_values=not by_line,
            invalid_row_handler=lambda row: "error" if row.text.strip(" ") else "skip",
        )
        converting = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
        with open_bytes(self.path) as stream, pyarrow.csv.open_csv(stream, reading, parsing, converting) as reader:
            for batch in filter(len, reader):
                cells = _split(batch.column(0), layout.delimiter, width) if by_line else pa.concat_arrays(batch.columns)
                if (cell_bytes(cells) == ord("\\")).any() and self._quoting.has_escapes:
                    raise _IrregularError
                yield self._chosen(_cleaned(cells), columns, by_line)

    def _chosen(self, cells: pa.Array, columns: np.ndarray, by_row: bool) -> pa.Array:
        """Return some columns end to end, from all the cells of a block, without its rows of empty cells."""
        width, count = len(self.names), len(cells) // len(self.names)
        row_step, column_step = (width, 1) if by_row else (1, count)
        rows = np.arange(count)
        if cells.null_count:
            filled = cells.is_valid().to_numpy(zero_copy_only=False)
            rows = rows[filled.reshape(count, width).any(1) if by_row else filled.reshape(width, count).any(0)]
            if len(rows) < count and self._keep_empty:
                raise _IrregularError
        if not by_row and len(rows) == count:
            self._check_firsts(cells[:count])
            return pa.concat_arrays([cells[column * count : (column + 1) * count] for column in columns])
        self._check_firsts(cells.take(rows * row_step))
        return cells.take((columns[:, None] * column_step + rows * row_step).reshape(-1))

    def _check_firsts(self, cells: pa.Array) -> None:
        """Leave comments, and the header again, to the plain reader."""
        data = cell_bytes(cells)
        marks = ((data == ord("#")) | (data == ord("%"))).any()
        if marks and pc.match_substring_regex(cells, f"^{self._comment}").true_count:
            raise _IrregularError
        if self._may_repeat and (pc.equal(cells, self.names[0]).true_count if self.names[0] else cells.null_count):
            raise _IrregularError

    def _note(self, what: str, line: int) -> None:
        lines = self._noted.setdefault(what, [])
        if len(lines) <= MOST_LINES_NAMED and line not in lines:
            lines.append(line)

    def _skips_comment(self, line: Line) -> bool:
        if found := bool(re.match(self._comment, line[1])):
            self._note("skipped the comment", line[0])
        return found

    def plain_rows(self) -> Iterator[Row]:
        layout, width, named = self.layout, len(self.names), any(self.names)
        lines = read_lines(self.path, layout.skip)
        for row in split_rows(self.path, lines, layout.delimiter, self._skips_comment, self._quoting):
            cells = row.cells
            if not any(cells) and not (self._keep_empty and len(cells) == width):
                continue
            if len(cells) != width:
                if row.marked:
                    self._note("skipped the comment", row.line)
                    continue
                if len(cells) < width or any(cells[width:]):
                    unnamed = len(cells) == width + 1 and named and row.line == layout.skip + 1
                    advice = "Mend or remove the row" + ", or name the column of row names in the header" * unnamed
                    raise InputError(
                        f"{self.path}, line {row.line}: {len(cells)} cell(s) where the table has {width}, parted by "
                        f"{DELIMITERS.get(layout.delimiter, repr(layout.delimiter))}. {advice}."
                    )
                del cells[width:]
            if self._may_repeat and cells == self.names:
                self._note("skipped the header again", row.line)
                continue
            if row.last_line > row.line:
                self._note("a quoted cell goes on over several lines, from the row", row.line)
            yield row

    def count(self, most: int) -> int:
        return sum(1 for _ in islice(self.plain_rows(), most))

    def place(self, row: int) -> str:
        return f"{self.path}, line {next(islice(self.plain_rows(), row, None)).line}"

    def remarks(self) -> list[str]:
        above = islice(read_lines(self.path), (self.layout.header_line or self.layout.skip + 1) - 1)
        filled = (number for number, text in above if re.search(r"[^\s,;]", text))
        lines = list(islice(filled, MOST_LINES_NAMED + 1))
        return [self._remark("skipped the title or comment", lines)] if lines else []

    def _remark(self, what: str, lines: list[int]) -> str:
        more = " and more" * (len(lines) > MOST_LINES_NAMED)
        return f"{self.path.name}: {what} on line(s) {', '.join(map(str, lines[:MOST_LINES_NAMED]))}{more}"


def cell_bytes(cells: pa.Array) -> np.ndarray:
    if not len(cells):
        return np.empty(0, np.uint8)
    _, offsets, data = cells.buffers()
    ends = np.frombuffer(offsets, np.int32)
    return np.frombuffer(data or b"", np.uint8)[ends[cells.offset] : ends[cells.offset + len(cells)]]


def _split(lines: pa.Array, delimiter: str, width: int) -> pa.Array:
    data = cell_bytes(lines)
    if ((data == ord('"')) | ((data < ord(" ")) & (data != ord("\t")))).any():
        raise _IrregularError
    if delimiter == BLANKS and (data == ord("#")).any() and pc.match_substring_regex(lines, r"\s#\s").true_count:
        raise _IrregularError
    trimmed = pc.utf8_trim(lines, PADDING if delimiter == BLANKS else " ")
    if delimiter == BLANKS and (data == ord("}")).any():
        trimmed = pc.replace_substring_regex(pc.replace_substring(trimmed, "\t", " "), ATTRIBUTES, r"\1 {}")
    lines = trimmed.filter(pc.not_equal(trimmed, ""))
    rows = pc.ascii_split_whitespace(lines) if delimiter == BLANKS else pc.split_pattern(lines, delimiter)
    if pc.not_equal(pc.list_value_length(rows), width).true_count:
        raise _IrregularError
    return rows.flatten()


def _cleaned(cells: pa.Array) -> pa.Array:
    """Trim the cells, and make the empty ones null."""
    data = cell_bytes(cells)
    if len(data) and (data.min() <= ord('"') or data.max() >= 0xC2):
        if pc.match_substring_regex(cells, r'^\s+"|[\r\n\x00]').true_count:
            raise _IrregularError
        cells = pc.utf8_trim(cells, PADDING)
    empty = pc.equal(pc.binary_length(cells), 0)
    return pc.if_else(empty, None, cells) if empty.true_count else cells

"""Delimited text and whitespace lists, with every cell as text.

Arrow's parser reads for as long as the rows are regular. At the first that is not, such as a comment, a quote after a
space or a row of the wrong length, the standard library's takes over. That one knows each row's line, and it alone
decides what is an error.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from outcrop.pipeline.errors import InputError
from outcrop.pipeline.sizes import KIB
from outcrop.stages.ingest.formats.layout import DELIMITERS, Layout
from outcrop.stages.ingest.formats.lines import (
    BLANKS,
    COMMENT,
    COMPRESSIONS,
    PADDING,
    Line,
    Row,
    open_bytes,
    read_lines,
    split_rows,
)
from outcrop.stages.ingest.formats.table import Batch, Part, Table

BLOCK_BYTES = 128 * KIB  # Arrow reads up to 32 blocks ahead
USUAL_COMPRESSION = 3
MOST_LINES_NAMED = 5
MOST_PLAIN_CELLS = 16384  # as Python objects, at once


class _IrregularError(Exception):
    """The plain reader must go on from here."""


class TextTable(Table):
    """With `keep_empty`, a row of empty cells is a row. `promised` is a count of rows, and who states it."""

    typed = counted = False

    def __init__(self, path: Path, layout: Layout, keep_empty: bool, promised: tuple[int, str] | None = None) -> None:
        self.path, self.names, self.layout = path, layout.names, layout
        self.header_is_guess, self.header_is_doubtful = layout.guess, layout.doubtful
        self.decimal_comma = layout.delimiter == ";"
        self.points_group = self.decimal_comma and layout.decimal_commas
        size = path.stat().st_size * (USUAL_COMPRESSION if path.suffix.lower() in COMPRESSIONS else 1)
        self.rows = promised[0] if promised else size // layout.line_bytes
        self._keep_empty, self._promised = keep_empty, promised
        self._comment = "[#%]" if layout.all_marked_are_comments else COMMENT
        self._noted: dict[str, list[int]] = {}  # what was done -> the first few lines

    def batches(self, columns: Sequence[int], rows: int, part: Part | None = None) -> Iterator[Batch]:
        first = 0
        for cells in self._cells(columns, rows):
            for low in range(0, len(cells[0]), rows):
                yield first + low, cells if len(cells[0]) <= rows else [each[low : low + rows] for each in cells]
            first += len(cells[0])
        if self._promised and first != self._promised[0]:
            raise InputError(
                f"{self.path} has {first:,} rows, and {self._promised[1]} says {self._promised[0]:,}. "
                "Copy it again, or mend the count."
            )

    def _cells(self, columns: Sequence[int], rows: int) -> Iterator[list[pa.Array]]:
        done = 0
        with suppress(_IrregularError, pa.ArrowException, OSError):
            for cells in self._regular(columns, rows):
                yield cells
                done += len(cells[0])
            return
        rest = ([row.cells[column] or None for column in columns] for row in islice(self.plain_rows(), done, None))
        while batch := list(islice(rest, max(1, min(rows, MOST_PLAIN_CELLS // len(columns))))):
            yield [pa.array(cells, pa.string()) for cells in zip(*batch, strict=True)]

    def _regular(self, columns: Sequence[int], rows: int) -> Iterator[list[pa.Array]]:
        blanks, width = self.layout.delimiter == BLANKS, len(self.names)
        names = [str(column) for column in range(1 if blanks else width)]
        block = BLOCK_BYTES * (2 if rows * len(columns) > 1 << 16 else 1)
        reading = pyarrow.csv.ReadOptions(
            use_threads=False, block_size=block, column_names=names, skip_rows=self.layout.skip
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter="\x01" if blanks else self.layout.delimiter,
            quote_char=not blanks and '"',
            newlines_in_values=not blanks,
            invalid_row_handler=lambda row: "error" if row.text.strip(" ") else "skip",
        )
        converting = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
        with open_bytes(self.path) as stream, pyarrow.csv.open_csv(stream, reading, parsing, converting) as reader:
            for batch in filter(len, reader):
                cells = _split(batch.column(0), width) if blanks else self._cleaned(batch.columns)
                self._check_firsts(cells[0])
                yield [cells[column] for column in columns]

    def _cleaned(self, columns: list[pa.Array]) -> list[pa.Array]:
        """Work on all columns laid end to end, since there may be thousands."""
        cells, count = pa.concat_arrays(columns), len(columns[0])
        data = _bytes(cells)
        odd = len(data) and (data.min() <= ord('"') or data.max() >= 0xC2)
        if odd:
            if pc.match_substring_regex(cells, r'^\s+"|[\r\n\x00]').true_count:
                raise _IrregularError
            cells = pc.utf8_trim(cells, PADDING)
        empty = pc.equal(pc.binary_length(cells), 0)
        if not (odd or empty.true_count):
            return columns
        cells = pc.if_else(empty, None, cells)
        columns = [cells[low : low + count] for low in range(0, len(cells), count)]
        blank = empty.to_numpy(zero_copy_only=False).reshape(-1, count).all(0)
        if blank.any() and self._keep_empty:
            raise _IrregularError
        return [column.filter(~blank) for column in columns] if blank.any() else columns

    def _check_firsts(self, cells: pa.Array) -> None:
        data = _bytes(cells)
        marks = ((data == ord("#")) | (data == ord("%"))).any()
        if marks and pc.match_substring_regex(cells, f"^{self._comment}").true_count:
            raise _IrregularError
        if any(self.names) and (pc.equal(cells, self.names[0]).true_count if self.names[0] else cells.null_count):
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
        for row in split_rows(self.path, read_lines(self.path, layout.skip), layout.delimiter, self._skips_comment):
            cells = row.cells
            if not any(cells) and not (self._keep_empty and len(cells) == width):
                continue
            if len(cells) != width:
                if row.marked:
                    self._note("skipped the comment", row.line)
                    continue
                if len(cells) < width or any(cells[width:]):
                    raise InputError(
                        f"{self.path}, line {row.line}: {len(cells)} cell(s) where the table has {width}, parted by "
                        f"{DELIMITERS.get(layout.delimiter, repr(layout.delimiter))}. Mend or remove the row."
                    )
                del cells[width:]
            if named and cells == self.names:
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
        noted = {"skipped the title or comment": list(islice(filled, MOST_LINES_NAMED + 1))} | self._noted
        return [
            f"{self.path.name}: {what} on line(s) {', '.join(map(str, lines[:MOST_LINES_NAMED]))}"
            + " and more" * (len(lines) > MOST_LINES_NAMED)
            for what, lines in noted.items()
            if lines
        ]


def _bytes(cells: pa.Array) -> np.ndarray:
    _, offsets, data = cells.buffers()
    ends = np.frombuffer(offsets, np.int32)
    return np.frombuffer(data or b"", np.uint8)[ends[cells.offset] : ends[cells.offset + len(cells)]]


def _split(lines: pa.Array, width: int) -> list[pa.Array]:
    data = _bytes(lines)
    if ((data == ord('"')) | ((data < ord(" ")) & (data != ord("\t")))).any():
        raise _IrregularError
    lines = pc.utf8_trim(lines, PADDING)
    if (data == ord("#")).any() and pc.match_substring_regex(lines, r"\s#\s").true_count:
        raise _IrregularError
    rows = pc.ascii_split_whitespace(lines.filter(pc.not_equal(lines, "")))
    if pc.not_equal(pc.list_value_length(rows), width).true_count:
        raise _IrregularError
    cells = rows.flatten() if data.max() < 0xC2 else pc.utf8_trim(rows.flatten(), PADDING)
    return [cells.take(np.arange(column, len(cells), width)) for column in range(width)]

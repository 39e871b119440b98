"""The one place where text becomes cells. `pyarrow.csv` finds the cells and undoes their quotes.

Arrow wants rows of one known length, and does not tell a row's line. Graph files also have titles, comments and runs of
blanks, and their errors must give a line. So unless each line of a block is one row of the expected length, Arrow gets
the block with a line end in place of each delimiter. It then returns one column that holds all the cells, and the byte
that stood after each cell tells where the rows end.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from outcrop.pipeline.base.sizes import MIB, format_bytes, ranges
from outcrop.pipeline.stage import InputError
from outcrop.stages.io.formats.cells import cell_bytes
from outcrop.stages.io.text.lines import ATTRIBUTES, BLANKS, COMMENT, CR, LF, MARKS, PADDING, Block, line_ends
from outcrop.stages.io.text.quotes import Quoting

MAX_CELL = MIB
MOST_PARSED_COLUMNS = 32  # Arrow spends time and memory on each column of each block, so more are parsed as one
MOST_PYTHON_CELLS = 4096  # at once
REMARK = r'^([^"#%][^"]*?) +# [^"]*$'  # after the cells of a whitespace list
QUOTE, SPACE = b'" '


class Row(NamedTuple):
    line: int
    last_line: int
    marked: bool  # it starts with one of `MARKS`, unquoted
    cells: list[str]


class Rows(NamedTuple):
    """The rows of a block. Cell c of row r is `cells[starts[r] + c * step]`: trimmed, and null if it is empty."""

    cells: pa.Array
    step: int
    starts: np.ndarray
    widths: np.ndarray
    lines: np.ndarray
    last_lines: np.ndarray
    marked: np.ndarray

    @classmethod
    def of(cls, cells: pa.Array, step: int, *places: np.ndarray) -> "Rows":
        data = cell_bytes(cells)
        if len(data) and (data.min() <= SPACE or data.max() >= 0xC2):
            cells = pc.utf8_trim(cells, PADDING)
            cells = pc.if_else(empty, None, cells) if (empty := pc.equal(cells, "")).true_count else cells
        return cls._make((cells, step, *places, np.zeros(len(places[0]), bool)))

    def select(self, rows: np.ndarray | slice) -> "Rows":
        return Rows(self.cells, self.step, *(each[rows] for each in self[2:]))

    def columns(self, columns: Sequence[int]) -> pa.Array:
        """Return some columns end to end. Every row must have them."""
        if len(self.starts) == self.step > 1:
            return pa.concat_arrays([self.cells[at * self.step : (at + 1) * self.step] for at in columns])
        return self.cells.take(np.add.outer(np.multiply(columns, self.step), self.starts).reshape(-1))

    def each(self) -> Iterator[Row]:
        for low, high in ranges(0, len(self.lines), max(1, MOST_PYTHON_CELLS // int(self.widths.max(initial=1)))):
            rows = self.select(slice(low, high))
            columns = np.arange(rows.widths.sum()) - (rows.widths.cumsum() - rows.widths).repeat(rows.widths)
            chosen = self.cells.take(rows.starts.repeat(rows.widths) + columns * self.step)
            cells = iter(chosen.fill_null("").to_numpy(zero_copy_only=False))
            for width, line, last, marked in zip(*(field.tolist() for field in rows[3:]), strict=True):
                yield Row(line, last, marked, list(islice(cells, width)))


@cache
def _options(delimiter: str, width: int) -> tuple[Any, ...]:
    types = dict.fromkeys(map(str, range(width)), pa.string())
    return (
        pyarrow.csv.ReadOptions(use_threads=False, block_size=1 << 30, column_names=list(types), skip_rows=1),
        pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False),
        pyarrow.csv.ConvertOptions(check_utf8=False, column_types=types, null_values=[""], strings_can_be_null=True),
    )


def _parse(text: bytes | memoryview, delimiter: str, width: int) -> pa.Array:
    """Return the columns end to end."""
    block = pa.BufferOutputStream()  # Arrow's own memory, which its reading thread can free without the GIL
    block.write(b"\n")  # a line to skip, or Arrow would drop a BOM that starts the text
    block.write(text)
    table = pyarrow.csv.open_csv(block.getvalue(), *_options(delimiter, width)).read_all()
    return pa.concat_arrays([chunk for column in table.columns for chunk in column.chunks])


def split_cells(text: bytes, delimiter: str, width: int = 0, first: int = 0) -> Rows:
    """Split whole lines, which count from `first`. `width` is the likely length of a row, if that is known.

    If a quote is still open at the end, the last row's last line is the one after the text.
    """
    if 0 < width <= MOST_PARSED_COLUMNS:
        with suppress(pa.ArrowInvalid):  # a row has another length
            cells = _parse(text, delimiter, width)
            # A line end or a quote that is left in a cell may mean a row of several lines, or a quote after a space.
            left = cell_bytes(cells).tobytes() if QUOTE in text else b""
            if not (LF in left or CR in left or QUOTE in left or (delimiter == BLANKS and cells.null_count)):
                lines = np.arange(first, first + (count := len(cells) // width))
                return Rows.of(cells, count, np.arange(count), np.broadcast_to(width, count), lines, lines)
    return _split_as_one_column(text, delimiter, first)


def _split_as_one_column(text: bytes, delimiter: str, first: int) -> Rows:
    data, ends_line = np.frombuffer(text, np.uint8), line_ends(text)
    is_break = ends_line | (data == ord(delimiter))
    # Arrow heeds a quote only at the very start of a cell, so spaces before one get a cell of their own.
    padded = delimiter != BLANKS and QUOTE in text and SPACE in text
    for found in re.finditer(rb'(?<![^%s\r\n]) +"' % re.escape(delimiter.encode()), text) if padded else ():
        is_break[found.end() - 2] = True
    breaks, column = np.flatnonzero(is_break), data.copy()
    column[breaks] = LF
    cells, ends_row = _parse(column.data, delimiter, 1), ends_line[breaks]
    last_lines = np.arange(np.count_nonzero(ends_row))
    if QUOTE in text and LF in (values := cell_bytes(cells)):
        # A break inside quotes ends no cell, and gets its byte back. One more, after the text, ends an open quote.
        ending = (pc.count_substring(cells, "\n").fill_null(0).to_numpy() + 1).cumsum() - 1
        values[values == LF] = data[np.delete(breaks, ending[ending < len(breaks)])]
        ends_row, breaks = np.append(ends_row, True), np.append(breaks, -1)[ending]
        last_lines, ends_row = (ends_row.cumsum() - 1)[ending][ends_row[ending]], ends_row[ending]
    stops = np.flatnonzero(ends_row) + 1
    if padded or (delimiter == BLANKS and cells.null_count):
        # Leave out the cells of those spaces; or else the nothing between two blanks, which is not `""`.
        kept = data[breaks] != SPACE if padded else data[np.append(0, breaks[:-1] + 1)] == QUOTE
        kept |= cells.is_valid().to_numpy(zero_copy_only=False) & (not padded)
        cells, stops = cells.filter(kept), kept.cumsum()[stops - 1]
    starts, lines = np.append(0, stops[:-1]), np.append(0, last_lines[:-1] + 1)
    rows = Rows.of(cells, 1, starts, stops - starts, first + lines, first + last_lines)
    return rows if rows.widths.all() else rows.select(rows.widths > 0)


def _as_lines(text: bytes) -> pa.Array:
    offsets = np.append(0, np.flatnonzero(line_ends(text)) + 1).astype(np.int32)
    return pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text))


def _as_spaced_cells(text: bytes) -> bytes:
    """Rid the lines of a whitespace list of tabs, of `{'weight': 2}` and of `# remarks`."""
    text = text.replace(b"\t", b" ")
    has_remarks = b"#" in text and b" # " in text
    has_padding = not text.isascii() and any(each.encode() in text for each in PADDING[2:])
    if has_remarks or has_padding or b"}" in text or QUOTE in text:
        lines = pc.replace_substring_regex(pc.utf8_trim(_as_lines(text), PADDING + "\r\n"), ATTRIBUTES, r"\1 {}")
        lines = pc.replace_substring_regex(lines, REMARK, r"\1") if has_remarks else lines
        text = cell_bytes(pc.binary_join_element_wise(lines, "", "\n")).tobytes()
    if QUOTE in text:
        return text
    data = np.frombuffer(text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if CR in text else text, np.uint8)
    for side in (-1, 1):  # aligned columns are parsed twice as fast without their spare spaces
        spare = (spaces := data == SPACE) & np.roll(spaces | (data == LF), side)
        data = data[~spare] if spare.any() else data
    return data.tobytes()


def _matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)


def _split_block(first: int, text: bytes, quoting: Quoting, width: int, comment: str) -> tuple[Rows, list[int]]:
    """Return the rows that are neither blank nor comments, and the lines of the comments."""
    indent = "^ *" if quoting.delimiter == "\t" else f"^[{PADDING}]*"
    text = _as_spaced_cells(text) if quoting.delimiter == BLANKS else text
    while True:
        rows = split_cells(quoting.respelt(text), quoting.delimiter, width, first)
        if not (rows.cells.null_count or b"#" in text or b"%" in text):
            return rows, []
        firsts = rows.columns([0])
        at = np.flatnonzero(pc.or_(*(pc.starts_with(firsts, mark) for mark in MARKS)).fill_null(True))
        if not len(at):
            return rows, []
        lines = _as_lines(text).take(rows.lines[at] - first)
        comments = at[_matches(lines, indent + comment)]
        if not len(open_quotes := comments[rows.last_lines[comments] > rows.lines[comments]]):
            break
        # A quote in a comment opens no cell, so the lines below are split again without it.
        each = text.splitlines(keepends=True)
        each[rows.lines[open_quotes[0]] - first] = b"#\n"
        text = b"".join(each)
    rows.marked[at] = _matches(lines, indent + "[#%]")
    left_out = np.append(comments, at[_matches(lines, indent + r"[\r\n]")])
    return rows.select(np.delete(np.arange(len(rows.lines)), left_out)), rows.lines[comments].tolist()


def read_rows(
    path: Path, blocks: Iterable[Block], quoting: Quoting, width: int = 0, comment: str = COMMENT
) -> Iterator[tuple[Rows, list[int]]]:
    """Yield each block's rows and the lines of its comments. A row that a block cuts short goes with the next."""
    first, unfinished = 0, b""
    for number, block in blocks:
        first, text = first if unfinished else number, unfinished + block + b"\n" * (block[-1] not in (LF, CR))
        (rows, comments), unfinished = _split_block(first, text, quoting, width, comment), b""
        if len(text) > MAX_CELL and pc.greater(pc.utf8_length(rows.cells), MAX_CELL).true_count:
            for at, row in enumerate(rows.each()):
                if max(map(len, row.cells)) > MAX_CELL:
                    yield rows.select(slice(at)), comments
                    raise InputError(
                        f"{path}, line {row.line}: a value is over {format_bytes(MAX_CELL)}, the limit. Shorten it, "
                        "or if a quote opens here, close the quote."
                    )
        if (rows.last_lines[-1:] > rows.lines[-1:]).any():
            lines, start = text.splitlines(keepends=True), int(rows.lines[-1])
            if rows.last_lines[-1] == first + len(lines):
                rows, first, unfinished = rows.select(slice(-1)), start, b"".join(lines[start - first :])
        yield rows, comments
    if unfinished:
        raise InputError(f"{path}, line {first}: a quote opens here, and it never closes. Close the quote.")

"""A text file as a table, with every cell as text."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outcrop.pipeline.base.progress import MOST_LINES_NAMED, OnLines, note
from outcrop.pipeline.base.sizes import KIB, ranges
from outcrop.pipeline.base.threads import made_ahead
from outcrop.pipeline.stage import InputError
from outcrop.stages.io.formats.cells import cell_bytes
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.io.formats.table import BY_LINE, BYTES_PER_CELL, Batch, Expected, Layout, Part, Table
from outcrop.stages.io.text.cuts import Piece, Stretch, line_ranges, scan
from outcrop.stages.io.text.delimiters import DELIMITERS
from outcrop.stages.io.text.layout import continue_layout, find_layout
from outcrop.stages.io.text.lines import COMMENT, COMPRESSIONS, Block, not_utf8, read_blocks, read_lines
from outcrop.stages.io.text.parser import Row, Rows, read_rows
from outcrop.stages.io.text.quotes import Quoting

LEAST_BLOCK, LEAST_BLOCK_AHEAD, MOST_BLOCK = 64 * KIB, 96 * KIB, 512 * KIB
BLOCK_COPIES = 55  # parsing a block of very short lines takes 50 times its size, and more blocks are read ahead
USUAL_COMPRESSION = 3

Noted = defaultdict[str, list[int]]  # what was done -> the first few lines


class TextTable(Table):
    """With `keep_empty`, a row of empty cells counts as a row, as it must where rows have no ids."""

    typed = counted = False
    pieces: list[Piece] | None = None  # it has several parts only once these are found, from `scans`

    def __init__(self, path: Path, layout: Layout, keep_empty: bool, quoting: Quoting | None = None) -> None:
        self.path, self.names, self.layout = path, layout.names, layout
        size = path.stat().st_size * (USUAL_COMPRESSION if path.suffix.lower() in COMPRESSIONS else 1)
        self.rows = size // layout.row_bytes
        self._keep_empty, self._quoting = keep_empty, quoting or Quoting(layout.delimiter, files=[path])
        self._may_repeat = any(self.names) and not layout.header_could_be_a_row
        self._comment = "[#%]" if layout.all_marked_are_comments else COMMENT

    def scans(self, count: int) -> list[Callable[[int], Stretch | None]]:
        """Return up to `count` tasks, of whose results `whole_rows` makes the pieces."""
        if self.path.suffix.lower() in COMPRESSIONS:
            return []
        spans = line_ranges(self.path, self.layout.delimiter, self.layout.skip, count)
        return [partial(scan, self.path, self.layout.delimiter, *span) for span in spans]

    def parts(self, count: int) -> list[Part | None]:
        """A stated count of rows can be checked piece by piece only if it says that each line is a row."""
        pieces = self.pieces or []
        count = min(count, len(pieces))
        if count < 2 or (self.promised and self.promised.rows != sum(piece.lines for piece in pieces)):
            return [None]
        return list(pairwise(len(pieces) * at // count for at in range(count + 1)))

    def row_groups(self) -> list[tuple[Part, int]]:
        return [((at, at + 1), piece.lines) for at, piece in enumerate(self.pieces or [])]

    def batches(self, columns: Sequence[int], rows: int, part: Part | None = None) -> Iterator[Batch]:
        for first, cells in self.end_to_end(columns, rows, part):
            count = len(cells) // len(columns)
            for low, high in ranges(0, count, rows):
                yield first + low, [cells[start + low : start + high] for start in range(0, len(cells), count)]

    def end_to_end(self, columns: Sequence[int], rows: int, part: Part | None = None) -> Iterator[tuple[int, pa.Array]]:
        """Yield a block of the file at a time, though it may have more rows than `rows`."""
        for piece in self.pieces[part[0] : part[1]] if self.pieces and part else [None]:
            yield from self._cells(columns, rows, piece)

    def _cells(self, columns: Sequence[int], rows: int, piece: Piece | None) -> Iterator[tuple[int, pa.Array]]:
        """Another thread reads and parses while the caller works. In a small room, it only inflates."""
        start = BY_LINE + piece.above if piece and piece.above > self.layout.skip else 0
        noted: Noted = defaultdict(list)
        first, size = start, max(LEAST_BLOCK, rows * len(columns) * BYTES_PER_CELL // BLOCK_COPIES)
        parse_ahead = size >= 2 * LEAST_BLOCK_AHEAD  # the parser and the caller then each have half of the room
        blocks = self._blocks(piece, min(MOST_BLOCK, size // 2 if parse_ahead else size))
        if not parse_ahead and self.path.suffix.lower() in COMPRESSIONS:
            blocks = made_ahead(blocks, 3)
        parsed = (block.columns(columns) for block in self._rows(blocks, noted))
        for cells in made_ahead(parsed, 2) if parse_ahead else parsed:
            yield first, cells
            first += len(cells) // len(columns)
        for what, lines in noted.items():
            note(OnLines(str(self.path), what, lines))
        if self.promised and not (piece and first - start == piece.lines):
            self.promised.check(self.path, self.count(sys.maxsize) if piece else first)

    def _blocks(self, piece: Piece | None, size: int) -> Generator[Block, None, None]:
        if piece:
            return read_blocks(self.path, piece.above, size, (piece.low, piece.high))
        return read_blocks(self.path, self.layout.skip, size)

    def _rows(self, blocks: Iterable[Block], noted: Noted) -> Iterator[Rows]:
        """Yield blocks of the table's rows. A faulty row is refused only once the rows above it have been taken."""
        width = len(self.names)
        for rows, comments in read_rows(self.path, blocks, self._quoting, width, self._comment):
            for line in comments[: MOST_LINES_NAMED + 1]:
                _keep(noted["skipped the comment"], line)
            firsts, fault = rows.columns([0]), None
            unusual = (rows.widths != width) | (rows.last_lines > rows.lines)
            if firsts.null_count or (self._may_repeat and pc.equal(firsts, self.names[0]).true_count):
                unusual |= pc.equal(firsts, self.names[0]).fill_null(True).to_numpy(zero_copy_only=False)
            if rows.marked.any() and 0 in cell_bytes(rows.cells):
                unusual |= rows.marked
            if unusual.any():
                kept = np.ones(len(unusual), bool)
                try:
                    for at, row in zip(np.flatnonzero(unusual), rows.select(unusual).each(), strict=True):
                        kept[at] = self._is_row(row, noted)
                except InputError as error:
                    kept[at:], fault = False, error
                rows = rows.select(kept)
            if len(rows.lines):
                yield rows
            if fault:
                raise fault

    def _is_row(self, row: Row, noted: Noted) -> bool:
        """Tell whether an unusual row belongs to the table, or refuse it. Empty cells may follow the last column."""
        cells, width, layout = row.cells, len(self.names), self.layout
        if not any(cells):
            return self._keep_empty and len(cells) == width
        if len(cells) != width and row.marked:
            _keep(noted["skipped the comment"], row.line)
            return False
        if len(cells) < width or any(cells[width:]):
            unnamed = len(cells) == width + 1 and any(self.names) and row.line == layout.skip + 1
            advice = "Mend or remove the row" + ", or name the column of row names in the header" * unnamed
            raise InputError(
                f"{self.path}, line {row.line}: {len(cells)} cell(s) where the table has {width}, parted by "
                f"{DELIMITERS.get(layout.delimiter, repr(layout.delimiter))}. {advice}."
            )
        if self._may_repeat and cells[:width] == self.names:
            _keep(noted["skipped the header again"], row.line)
            return False
        if "\0" in "".join(cells):
            raise not_utf8(self.path, row.line)
        if row.last_line > row.line:
            _keep(noted["a quoted cell goes on over several lines, from the row"], row.line)
        return True

    def _lines(self, piece: Piece | None = None) -> Iterator[int]:
        blocks = self._rows(self._blocks(piece, LEAST_BLOCK), defaultdict(list))
        return chain.from_iterable(rows.lines.tolist() for rows in blocks)

    def count(self, most: int) -> int:
        return sum(1 for _ in islice(self._lines(), most))

    def place(self, row: int) -> str:
        piece = next((each for each in reversed(self.pieces or []) if row >= BY_LINE + each.above), None)
        row -= BY_LINE + piece.above if piece else 0
        return f"{self.path}, line {next(islice(self._lines(piece), row, None))}"

    def remarks(self) -> list[str]:
        above = islice(read_lines(self.path), (self.layout.header_line or self.layout.skip + 1) - 1)
        filled = (number for number, text in above if re.search(r"[^\s,;]", text))
        lines = list(islice(filled, MOST_LINES_NAMED + 1))
        return [str(OnLines(str(self.path), "skipped the title or comment", lines))] if lines else []


def _keep(lines: list[int], line: int) -> None:
    if len(lines) <= MOST_LINES_NAMED or line < lines[-1]:
        lines[:] = sorted({*lines, line})[: MOST_LINES_NAMED + 1]


def open_text(file: File, expected: Expected) -> list[TextTable]:
    """Return a table for each file. All have the first one's layout, and spell quotes alike."""
    paths, tables, quoting = file.files(), list[TextTable](), None
    for path in paths:
        layout = continue_layout(path, tables[0].layout, expected) if tables else find_layout(path, file, expected)
        if layout:
            quoting = quoting or Quoting(layout.delimiter, files=paths)
            tables.append(TextTable(path, layout, not expected.id_columns, quoting))
    return tables

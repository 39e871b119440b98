"""Work out from its first lines how a text table is laid out: its delimiter, where it starts, and its header.

Readers that do this themselves take a row of the wrong length for the end of a title, and drop all before it without a
word. Here every line that is skipped is reported, and a file that could be read in two ways is refused.
"""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.stage import InputError
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.io.formats.table import Expected, Layout
from outcrop.stages.io.text import headers
from outcrop.stages.io.text.delimiters import find_delimiter
from outcrop.stages.io.text.lines import (
    BLANKS,
    COMMENT,
    MARKS,
    MOST_TITLES,
    NUMBER,
    PADDING,
    Line,
    all_numbers,
    read_lines,
)
from outcrop.stages.io.text.parser import Row, read_rows
from outcrop.stages.io.text.quotes import Quoting

HEAD_LINES, HEAD_BYTES = 200, MIB
IMPLIED = {"tsv": "\t", "whitespace": BLANKS}


def read_head(path: Path, skip: int = 0) -> list[Line]:
    """Return the first lines that are not blank. Of the comments above all else, only the last is kept."""
    head: list[Line] = []
    size = 0
    for line in (line for line in read_lines(path, skip) if line[1].strip(PADDING + "\r\n")):
        if len(head) == 1 and re.match(COMMENT, head[0][1]) and re.match(COMMENT, line[1]):
            head.clear()
        head.append(line)
        size += len(line[1])
        if len(head) == HEAD_LINES or (size > HEAD_BYTES and len(head) > 2):
            break
    return head


def _rows(path: Path, head: Sequence[Line], delimiter: str) -> list[Row]:
    """Parse some lines, which need not follow one another."""
    rows, numbers = list[Row](), [number for number, _ in head]
    text = "".join(text for _, text in head).encode()
    with suppress(InputError):  # the head may end inside a quote; reading will tell whether the file does
        for block, _ in read_rows(path, [(0, text)] if text else [], Quoting(delimiter, head)):
            rows += [row._replace(line=numbers[row.line], last_line=numbers[row.last_line]) for row in block.each()]
    return rows


def _commented_header(path: Path, head: Sequence[Line], first: Row, delimiter: str) -> Row | None:
    """Return the comment right above the first row, as a row: numpy.savetxt and SNAP put the header there."""
    above = [(number, text.lstrip("#% \t")) for number, text in head if number < first.line and text.startswith(MARKS)]
    return next((row for row in _rows(path, above[-1:], delimiter) if len(row.cells) == len(first.cells)), None)


def _below_titles(path: Path, rows: list[Row], ids: int) -> list[Row]:
    """Leave out the titles above a table with no known header."""
    width = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
    numeric = len(list(takewhile(lambda row: all_numbers(row.cells[:ids]), reversed(rows))))
    above = len(rows) - numeric if numeric > 1 and len(rows) - numeric <= min(numeric, MOST_TITLES) else 0
    for at, row in enumerate(rows[:MOST_TITLES]):
        filled, whole = sum(map(bool, row.cells)), len(row.cells) == width
        lone = filled == 1 < width and not (whole and all_numbers(row.cells[:1]))
        # A header with one cell too few has lost the name of a column of row numbers, as R writes it.
        misfit = at < above and not all_numbers(row.cells[:ids]) and len(row.cells) not in (width, width - 1)
        apart = at + 1 < above and (filled < width or rows[at + 1].line > row.last_line + 1)
        if not (lone or misfit or apart or (row.marked and (above or not whole))):
            if at + 1 < above and not any(map(NUMBER.fullmatch, row.cells + rows[at + 1].cells)):
                raise InputError(
                    f"{path}: line {row.line} could be a title or the header, and line {rows[at + 1].line} the header "
                    "or a row. Set `skip` to the number of lines above the table, which may be 0."
                )
            return rows[at:]
    return rows


def _named_header(rows: list[Row], expected: Expected) -> Row | None:
    """Return the first row with known names, unless a row of numbers comes before it."""
    several = any(sum(map(bool, row.cells)) > 1 for row in rows[-2:])
    for row in takewhile(lambda row: not all_numbers(row.cells[: max(1, expected.id_columns)]), rows[:MOST_TITLES]):
        cells = [row.cells[0].lstrip("#%") if row.marked else row.cells[0], *row.cells[1:]]
        if expected.is_header(cells) and (sum(map(bool, cells)) > 1 or not several):
            return row._replace(cells=cells)
    return None


def _counting_header(path: Path, rows: list[Row], file: File, ids: int) -> tuple[Row | None, bool]:
    """Return the row `0,1,2` if it is the header, and whether the rest of a list of edges has to tell."""
    verdict = headers.judge_counting_row(rows[0].cells, [row.cells for row in rows[1:]], ids)
    cause = f"{path}, line {rows[0].line}: this row {{}} the header that pandas writes above columns with no names."
    if file.header is False:
        if verdict == "header" and not ids and file.skip is None:
            raise InputError(f"{cause.format('looks like')} Set `header: true`; or if it is data, add `skip: 0`.")
        return None, False
    if verdict == "either" and ids == 1:
        raise InputError(
            f"{cause.format('could be a node, or')} Give the file as `{{path: ..., header: true}}`, or false."
        )
    return rows[0] if verdict == "header" else None, verdict == "either"


def find_layout(path: Path, file: File, expected: Expected) -> Layout | None:
    """Return None for a file with no rows and no header."""
    head, ids = read_head(path, file.skip or 0), expected.id_columns
    if not head:
        return None
    delimiter = file.delimiter or IMPLIED.get(file.format or "") or find_delimiter(path, head, expected)
    rows = [row for row in _rows(path, head, delimiter) if any(row.cells) or not ids]
    if not rows:
        return Layout(delimiter, [""] * max(1, ids), file.skip or 0)
    header = None if file.header is False else _named_header(rows, expected)
    if header:
        rows = [row for row in rows if row.line > header.line]
    elif file.skip is None and ids:
        rows = _below_titles(path, rows, ids)
        if ids == 1 and headers.is_count_line(rows[0].cells, [row.cells for row in rows[1:]]):
            del rows[0]
    guess = counting = False
    if not header and headers.is_counting_row(rows[0].cells) and rows[0].line == head[0][0] and not file.header:
        header, counting = _counting_header(path, rows, file, ids)
        rows = rows[1:] if header else rows
    elif not header and file.header is not False:
        is_data = headers.looks_like_data(rows[0].cells, [row.cells for row in rows[1:]], ids)
        commented = _commented_header(path, head, rows[0], delimiter)
        if commented and (expected.is_header(commented.cells) or (file.header and is_data)):
            header = commented
        elif file.header or not is_data:
            header, rows, guess = rows[0], rows[1:], file.header is None
    names = header.cells if header else [""] * len(rows[0].cells)
    while len(names) > 1 and not names[-1] and rows and len(rows[0].cells) < len(names):
        names = names[:-1]
    numeric = bool(rows) and all(row.marked or all_numbers(row.cells[:ids]) for row in rows) and not rows[0].marked
    return Layout(
        delimiter,
        names,
        skip=header.last_line if header else rows[0].line - 1,
        header_line=header.line if header else 0,
        header_is_guess=guess,
        header_is_doubtful=guess and not any(map(all_numbers, zip(*(row.cells for row in rows), strict=False))),
        starts_counting=counting,
        header_could_be_a_row=bool(header) and headers.could_be_a_row(names, [row.cells for row in rows], ids),
        all_marked_are_comments=numeric and delimiter in (BLANKS, "\t"),
        shows_decimal_commas=any("," in cell and NUMBER.fullmatch(cell) for row in rows for cell in row.cells),
        row_bytes=_row_bytes(head, rows),
    )


def _row_bytes(head: Sequence[Line], rows: Sequence[Row]) -> int:
    """A row may take many lines, as a vector that NumPy printed does, and even more than the head has."""
    later = head[len(head) // 2 :]
    lines = sum(row.last_line - row.line + 1 for row in rows) / len(rows) if rows else len(head)
    return int(lines * sum(len(text) for _, text in later)) // len(later)


def continue_layout(path: Path, first: Layout, expected: Expected) -> Layout:
    """Lay out a further file of a table as its first. It may repeat the header, in any order, or leave it out."""
    wanted = sorted(name.lower() for name in first.names)
    for row in _rows(path, read_head(path), first.delimiter)[:MOST_TITLES]:
        spelt = {name.lower(): name for name in first.names}
        same = any(first.names) and sorted(cell.lower() for cell in row.cells) == wanted
        if first.starts_counting and headers.is_counting_row(row.cells):
            raise InputError(
                f"{path}, line {row.line}: an earlier file starts with this row too, so it could be the header that "
                "pandas writes above columns with no names. Set `header` to true or false."
            )
        if (same and (row.cells == first.names or not all_numbers(row.cells))) or expected.is_header(row.cells):
            names = [spelt.get(cell.lower(), cell) for cell in row.cells]
            return replace(first, names=names, skip=row.last_line, header_line=row.line)
        if len(row.cells) == len(first.names) and not row.marked and all(row.cells[: expected.id_columns]):
            break
    comments = takewhile(lambda line: re.match(COMMENT, line[1]), read_lines(path))
    return replace(first, skip=sum(1 for _ in comments), header_line=0)

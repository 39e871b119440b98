"""Work out from its first lines how a text table is laid out: its delimiter, where it starts, and its header.

Readers that do this themselves take a row of the wrong length for the end of a title, and drop all before it without a
word. Here every line that is skipped is reported, and a file that could be read in two ways is refused.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from outcrop.pipeline.errors import InputError
from outcrop.pipeline.sizes import MIB
from outcrop.stages.ingest.formats.lines import (
    BLANKS,
    COMMENT,
    MARKS,
    NUMBER,
    PADDING,
    Line,
    Row,
    read_lines,
    split_rows,
)
from outcrop.stages.ingest.keys import File

HEAD_LINES, HEAD_BYTES = 200, MIB
MOST_TITLES = 20
DELIMITERS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", BLANKS: "blanks"}
IMPLIED = {"tsv": "\t", "whitespace": BLANKS}


@dataclass(frozen=True)
class Expected:
    """What a reader knows of a table before it looks."""

    id_columns: int  # how many of the first columns hold ids; with none, a row of empty cells is a row
    is_header: Callable[[list[str]], bool] = lambda cells: False


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: list[str]
    skip: int  # lines above the first row, the header included
    header_line: int = 0
    guess: bool = False  # as in `Table`
    doubtful: bool = False
    all_marked_are_comments: bool = False
    decimal_commas: bool = False  # some were seen
    quotes: bool = False  # some were seen
    line_bytes: int = 16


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
    rows: list[Row] = []
    with suppress(InputError):  # the head may end inside a quote; reading will tell whether the file does
        for row in split_rows(path, head, delimiter, lambda line: re.match(COMMENT, line[1])):
            rows.append(row)
    return rows


def _numbers(cells: Sequence[str]) -> bool:
    return all(map(NUMBER.fullmatch, cells))


def _delimiter(path: Path, head: Sequence[Line], expected: Expected) -> str:
    """Choose the one that gives a known header, and then the most rows of one length."""
    texts = [text for _, text in head if not text.startswith(MARKS)] or [text for _, text in head]
    lines = re.sub(r'"([^"]*)"', lambda quoted: re.sub(r"\W", "", quoted[1]) or "_", "".join(texts)).splitlines()
    cells = {
        each: [[cell.strip(PADDING) for cell in line.split(None if each == BLANKS else each)] for line in lines]
        for each in DELIMITERS
    }
    hits = {each: max(Counter(len(row) for row in cells[each] if len(row) > 1).values(), default=0) for each in cells}
    named = {
        each for each in cells if any(len(row) > 1 and expected.is_header(row) for row in cells[each][:MOST_TITLES])
    }
    # Rule out those that only occur inside another's values, or around them.
    usual = [each for each in DELIMITERS if each != BLANKS and 2 * hits[each] >= len(lines)]
    all_numbers = all(map(_numbers, cells[BLANKS][1:] or cells[BLANKS]))
    if hits[BLANKS] >= max(hits.values()) and all_numbers and cells[BLANKS] != cells["\t"]:
        return BLANKS
    padded = any(re.search(f"[{each}] | [{each}]", line) for each in usual for line in lines)
    if padded or "\t" in usual or (".csv" in path.suffixes and (usual or expected.id_columns < 2)):
        hits[BLANKS] = 0
    body = cells[";"][1:] or cells[";"]
    decimal = _numbers([cell for row in body for cell in row if "," in cell]) and not any("," in row[0] for row in body)
    if ";" in usual and decimal and "," not in named:
        hits[","] = 0
    options = [each for each in DELIMITERS if hits[each]]
    options = [each for each in options if each in named] or [
        each for each in options if expected.id_columns > 1 or 2 * hits[each] >= len(lines)
    ]
    best = [each for each in options if hits[each] == max(map(hits.__getitem__, options))] or [","]
    if len(best) > 1 and best[0] != "\t":
        raise InputError(
            f"{path}: its columns could be parted by {' or by '.join(DELIMITERS[each] for each in best)}. "
            f'Say which, as in `{{path: ..., delimiter: "{best[0]}"}}`.'
        )
    return best[0]


def _commented_header(path: Path, head: Sequence[Line], first: Row, delimiter: str) -> Row | None:
    """Return the comment right above the first row, as a row: numpy.savetxt and SNAP put the header there."""
    above = [(number, text.lstrip("#% \t")) for number, text in head if number < first.line and text.startswith(MARKS)]
    return next((row for row in _rows(path, above[-1:], delimiter) if len(row.cells) == len(first.cells)), None)


def _below_titles(path: Path, rows: list[Row], ids: int) -> list[Row]:
    """Leave out the titles above a table with no known header."""
    width = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
    numeric = len(list(takewhile(lambda row: _numbers(row.cells[:ids]), reversed(rows))))
    above = len(rows) - numeric if numeric > 1 and len(rows) - numeric <= min(numeric, MOST_TITLES) else 0
    for at, row in enumerate(rows[:MOST_TITLES]):
        filled, whole = sum(map(bool, row.cells)), len(row.cells) == width
        lone = filled == 1 < width and not (whole and _numbers(row.cells[:1]))
        # A header with one cell too few has lost the name of a column of row numbers, as R writes it.
        misfit = at < above and not _numbers(row.cells[:ids]) and len(row.cells) not in (width, width - 1)
        apart = at + 1 < above and (filled < width or rows[at + 1].line > row.last_line + 1)
        if not (lone or misfit or apart or (row.marked and (above or not whole))):
            if at + 1 < above and not any(map(NUMBER.fullmatch, row.cells + rows[at + 1].cells)):
                raise InputError(
                    f"{path}: line {row.line} could be a title or the header, and line {rows[at + 1].line} the header "
                    "or a row. Set `skip` to the number of lines above the table, which may be 0."
                )
            return rows[at:]
    return rows


def _looks_like_data(first: list[str], below: list[list[str]], ids: int) -> bool:
    if first[0] == "" or not ids:
        return not ids
    recurs = any(
        cell and cell == other
        for row in below
        for cell, other in zip(first[ids:], row[ids:], strict=False)
        if not NUMBER.fullmatch(cell)
    )
    if (
        any(map(NUMBER.fullmatch, first[:ids]))
        or recurs
        or {cell for row in below for cell in row[:ids]} & set(first[:ids])
    ):
        return True
    if below and all(_numbers(row[:ids]) for row in below):
        return False
    shapes = {re.sub(r"\d+", "0", cell) for row in below for cell in row[:ids] if re.search(r"\d", cell)}
    numbers = list(filter(NUMBER.fullmatch, first))
    counting = len(numbers) > 2 and numbers == list(map(str, range(len(numbers))))  # as pandas names columns
    return any(re.sub(r"\d+", "0", cell) in shapes for cell in first[:ids]) or bool(numbers and not counting)


def find_layout(path: Path, file: File, expected: Expected) -> Layout | None:
    """Return None for a file with no rows and no header."""
    head, ids = read_head(path, file.skip or 0), expected.id_columns
    if not head:
        return None
    delimiter = file.delimiter or IMPLIED.get(file.format or "") or _delimiter(path, head, expected)
    rows = [row for row in _rows(path, head, delimiter) if any(row.cells) or not ids]
    if not rows:
        return Layout(delimiter, [""] * max(1, ids), file.skip or 0)
    header = None
    if file.header is not False:
        titles = takewhile(lambda row: not _numbers(row.cells[: max(1, ids)]), rows[:MOST_TITLES])
        unmarked = (
            row._replace(cells=[row.cells[0].lstrip("#%") if row.marked else row.cells[0], *row.cells[1:]])
            for row in titles
        )
        widest = max(sum(map(bool, row.cells)) for row in rows[-2:])
        header = next(
            (
                row
                for row in unmarked
                if expected.is_header(row.cells) and (sum(map(bool, row.cells)) > 1 or widest == 1)
            ),
            None,
        )
    if header:
        rows = [row for row in rows if row.line > header.line]
    elif file.skip is None and ids:
        rows = _below_titles(path, rows, ids)
    guess = False
    if not header and file.header is not False:
        is_data = _looks_like_data(rows[0].cells, [row.cells for row in rows[1:]], ids)
        commented = _commented_header(path, head, rows[0], delimiter)
        if commented and (expected.is_header(commented.cells) or (file.header and is_data)):
            header = commented
        elif file.header or not is_data:
            header, rows, guess = rows[0], rows[1:], file.header is None
    names = header.cells if header else [""] * len(rows[0].cells)
    while len(names) > 1 and not names[-1] and rows and len(rows[0].cells) < len(names):
        names = names[:-1]
    numeric = bool(rows) and all(row.marked or _numbers(row.cells[:ids]) for row in rows) and not rows[0].marked
    return Layout(
        delimiter,
        names,
        skip=header.last_line if header else rows[0].line - 1,
        header_line=header.line if header else 0,
        guess=guess,
        doubtful=guess and not numeric,
        all_marked_are_comments=numeric and delimiter in (BLANKS, "\t"),
        decimal_commas=any("," in cell and NUMBER.fullmatch(cell) for row in rows for cell in row.cells),
        quotes=any('"' in text for number, text in head if rows and number >= rows[0].line),
        line_bytes=sum(len(text) for _, text in head[len(head) // 2 :]) // (len(head) - len(head) // 2),
    )


def continue_layout(path: Path, first: Layout, expected: Expected) -> Layout:
    """Lay out a further file of a table as its first. It may repeat the header, in any order, or leave it out."""
    wanted = sorted(name.lower() for name in first.names)
    for row in _rows(path, read_head(path), first.delimiter)[:MOST_TITLES]:
        spelt = {name.lower(): name for name in first.names}
        same = any(first.names) and sorted(cell.lower() for cell in row.cells) == wanted
        if same or expected.is_header(row.cells):
            names = [spelt.get(cell.lower(), cell) for cell in row.cells]
            return replace(first, names=names, skip=row.last_line, header_line=row.line)
        if len(row.cells) == len(first.names) and not row.marked and all(row.cells[: expected.id_columns]):
            break
    comments = takewhile(lambda line: re.match(COMMENT, line[1]), read_lines(path))
    return replace(first, skip=sum(1 for _ in comments), header_line=0)

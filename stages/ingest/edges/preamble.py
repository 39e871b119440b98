"""What Matrix Market and KONECT files say of themselves above their edges.

Of several files, each may repeat the first one's header, with its own count of rows or the whole table's, or have none.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from outcrop.pipeline.stage import InputError
from outcrop.stages.io.formats.cells import cell_bytes
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.io.formats.table import Batch, Expected, Layout, Part, Promise, Table
from outcrop.stages.io.readers import TEXT, join_tables, open_table, reader_of
from outcrop.stages.io.text.layout import find_layout
from outcrop.stages.io.text.lines import BLANKS, MARKS, MOST_TITLES, PADDING, Line, all_numbers, read_lines
from outcrop.stages.io.text.text_table import TextTable

KONECT = re.compile(r"%\s*(sym|asym|bip)(?:\s+(\w*weighted|\w*signed|positive|dynamic)\b.*)?", re.IGNORECASE)
KONECT_COUNTS = re.compile(r"%\s*(\d{1,18})\s+\d+\s+\d+")
FIELDS = ("pattern", "real", "double", "integer", "unsigned-integer")
MIRRORS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}


@dataclass(frozen=True)
class Preamble:
    origin: str = ""  # where this is stated, in words for the log
    weighted: bool = False  # in the third column
    mirror: int = 0  # 1 if each entry also stands for its reverse, -1 if with the weight negated, else 0
    shape: tuple[int, ...] = ()  # of a matrix: its sources and its targets
    first_id: int = 0
    bipartite: bool = False


class _Header(NamedTuple):
    preamble: Preamble
    promise: Promise | None
    layout: Layout | None = None  # where the format fixes it


def open_edge_list(file: File, expected: Expected, promised: Promise | None) -> tuple[Table, Preamble]:
    """Open a table of edges. In any other format than these two, its preamble is empty."""
    paths = file.files() if reader_of(file) is TEXT else []
    headers = {path: header for path in paths if (header := _read_header(path, file, first=path == paths[0]))}
    if not headers:
        return open_table(file, expected, promised), Preamble()
    stating, (preamble, _, layout) = next(iter(headers.items()))
    start = next(path for path in paths if path in headers or path.stat().st_size)
    if other := start if start != stating else next((at for at in headers if headers[at].preamble != preamble), None):
        raise InputError(
            f"{stating} and {other} do not have the same header, so they are not parts of one graph. Name the files of "
            "one graph in `edges`."
        )
    promised = _together([header.promise for header in headers.values()])
    if layout:
        layouts = {path: header.layout for path, header in headers.items()}
        rest = replace(layout, skip=0, header_line=0)
        tables = [_MatrixMarketTable(path, layouts.get(path) or rest, keep_empty=False) for path in paths]
        return join_tables(file, tables, promised), preamble
    layout = find_layout(stating, file, expected)
    weighted = preamble.weighted and layout is not None and len(layout.names) > 2
    return open_table(file, expected, promised), replace(preamble, weighted=weighted)


def _together(promises: Sequence[Promise | None]) -> Promise | None:
    stated = [promise for promise in promises if promise]
    if len(stated) < len(promises) or len(stated) == 1:
        return promises[0] if len(promises) == 1 else None
    total, counts = sum(promise.rows for promise in stated), {promise.rows for promise in stated}
    return Promise(total, "the sum of its headers", stated[0].or_more, counts.pop() if len(counts) == 1 else None)


def _filled_lines(path: Path, skip: int = 0) -> Iterator[Line]:
    """Leave out the quotes and the empty cells that a spreadsheet puts around a line."""
    stripped = ((number, text.strip(PADDING + '\r\n",;')) for number, text in read_lines(path, skip))
    return (line for line in stripped if line[1])


def _read_header(path: Path, file: File, first: bool) -> _Header | None:
    """Find a Matrix Market or KONECT header. Titles and comments may stand above it."""
    above = takewhile(lambda line: not all_numbers(line[1].split()[:2]), _filled_lines(path))
    lines = list(islice(above, MOST_TITLES))
    if file.format in (None, "mtx"):
        banner = next((line for line in lines if re.match(r"%+\s*matrixmarket\s+(matrix|vector)", line[1], re.I)), None)
        if banner or (first and (file.format or ".mtx" in map(str.lower, path.suffixes))):
            return _matrix_market(path, banner or next(iter(lines), (1, "")))
    for at, (number, text) in enumerate(lines):
        if found := KONECT.fullmatch(text):
            return _konect(path, number, found[1].lower(), (found[2] or "unweighted").lower(), lines[at + 1 : at + 2])
    return None


def _matrix_market(path: Path, banner: Line) -> _Header:
    words = banner[1].lower().lstrip("%").split()
    is_sparse = len(words) == 5 and words[:3] == ["matrixmarket", "matrix", "coordinate"]
    if not (is_sparse and words[3] in FIELDS and words[4] in MIRRORS):
        raise InputError(
            f"{path}, line {banner[0]}: expected `%%MatrixMarket matrix coordinate`, one of {', '.join(FIELDS)} and "
            f"one of {', '.join(MIRRORS)}. Save it so, or for a plain list of edges set `format: whitespace`."
        )
    below = (line for line in _filled_lines(path, banner[0]) if not line[1].startswith(MARKS))
    line, text = next(below, (banner[0] + 1, ""))
    if not re.fullmatch(r"\d{1,18}\s+\d{1,18}\s+\d{1,18}", text):
        raise InputError(f"{path}, line {line}: expected the counts of rows, columns and entries. Add them.")
    rows, columns, entries = map(int, text.split())
    weighted = words[3] != "pattern"
    return _Header(
        Preamble("its Matrix Market header", weighted, MIRRORS[words[4]], (rows, columns), first_id=1),
        Promise(entries, f"its line {line}"),
        Layout(BLANKS, [""] * (2 + weighted), line, header_line=banner[0], all_marked_are_comments=True),
    )


def _konect(path: Path, line: int, structure: str, weights: str, below: list[Line]) -> _Header:
    if weights == "dynamic":
        raise InputError(
            f"{path} lists additions and removals of edges. Keep the edges of one moment, and remove line {line}."
        )
    # Where a pair may be listed several times, the count can be that of the distinct pairs.
    repeats = weights == "positive" or weights.startswith("multi")
    counts = KONECT_COUNTS.fullmatch(below[0][1]) if below else None
    return _Header(
        Preamble("its KONECT header", weights != "unweighted", int(structure == "sym"), bipartite=structure == "bip"),
        Promise(int(counts[1]), f"its line {below[0][0]}", or_more=repeats) if counts else None,
    )


class _MatrixMarketTable(TextTable):
    """Its cells are numbers as C and Fortran write them: an index may be `007`, and a value `1.5D+02`."""

    def batches(self, columns: Sequence[int], rows: int, part: Part | None = None) -> Iterator[Batch]:
        for first, batch in super().batches(columns, rows, part):
            yield first, [(_index if at < 2 else _value)(cells) for at, cells in zip(columns, batch, strict=True)]


def _index(cells: pa.Array) -> pa.Array:
    padded = pc.less(cells, "1").true_count  # "+" and "0" sort before "1"
    return pc.replace_substring_regex(cells, r"^\+?0*(\d+)$", r"\1") if padded else cells


def _value(cells: pa.Array) -> pa.Array:
    fortran = (cell_bytes(cells) | 0x20 == ord("d")).any()  # in either case
    return pc.replace_substring_regex(cells, r"([\d.])[dD]([-+]?\d+)$", r"\1e\2") if fortran else cells

"""Text as numbered lines, and lines as rows of cells, by the standard library's reader."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.sizes import KIB, MIB, format_bytes
from outcrop.stages.io.text.quotes import Quoting

BLANKS = " "  # as a delimiter: any run of spaces and tabs
PADDING = " \t\xa0\ufeff"  # around a value, and no part of it
MARKS = ("#", "%")
COMMENT = r"[#%]([ \t\r\n#%]|$)"  # a comment in any file, where `#7` could be an id
ATTRIBUTES = r"^(\S+ \S+) \{.*\}\s*$"  # as networkx ends an edge; they count as one cell
MOST_TITLES = 20
MAX_LINE, MAX_CELL = 4 * MIB, MIB
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
NUMBER = re.compile(r"[-+]?(\d+|[.,]\d+)([.,]\d+)*\.?([eE][-+]?\d+)?")

Line = tuple[int, str]


class Row(NamedTuple):
    line: int
    cells: list[str]
    marked: bool  # it starts as a comment does, unquoted
    last_line: int


def all_numbers(cells: Iterable[str]) -> bool:
    return all(map(NUMBER.fullmatch, cells))


def open_bytes(path: Path) -> pa.NativeFile:
    return pa.input_stream(path, COMPRESSIONS.get(path.suffix.lower()))


def read_lines(path: Path, skip: int = 0) -> Iterator[Line]:
    """Yield the lines after the first `skip`, however each ends."""
    try:
        with io.TextIOWrapper(open_bytes(path), "utf-8-sig", "surrogateescape", newline="") as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE), ""), 1):
                if number <= skip:
                    continue
                if "\0" in line or not (
                    line.isascii() or line.lstrip().startswith(MARKS) or not re.search("[\udc80-\udcff]", line)
                ):
                    raise InputError(
                        f"{path}, line {number}: this is not UTF-8 text. Save it as UTF-8, plain or as "
                        f"{', '.join(COMPRESSIONS)}; or if it is no text, give its `format`."
                    )
                if len(line) == MAX_LINE:
                    raise InputError(f"{path}, line {number} is over {format_bytes(MAX_LINE)}, the limit. Split it.")
                yield number, line
    except OSError as error:
        raise InputError(f"{path} cannot be read to its end ({error}). Export or copy it again.") from error


def _has_escaped_quote(path: Path) -> bool:
    with suppress(OSError), open_bytes(path) as stream:  # reading its lines will report a damaged file
        block = b""
        while more := stream.read(64 * KIB):
            if b'\\"' in (block := block[-1:] + more):
                return True
    return False


def _lines_near_escapes(paths: Sequence[Path]) -> Iterator[str]:
    return (text for path in filter(_has_escaped_quote, paths) for _, text in read_lines(path))


def quoting_of(paths: Sequence[Path], delimiter: str) -> Quoting:
    return Quoting(delimiter, partial(_lines_near_escapes, paths))


def split_rows(
    path: Path, lines: Iterable[Line], delimiter: str, is_comment: Callable[[Line], object], quoting: Quoting
) -> Iterator[Row]:
    """Yield a row for each line that is neither blank nor a comment. A quoted cell may go on over several lines."""
    first = last = 0
    marked = False

    def texts() -> Iterator[str]:
        nonlocal first, last, marked
        for last, text in lines:
            if not first:
                start = text.lstrip(PADDING if delimiter != "\t" else " ")
                marked = start.startswith(MARKS)
                if not start or start[0] in "\r\n" or (marked and is_comment((last, start))):
                    continue
                first = last
            if "\\" in text:
                text = quoting.standard(text, in_quotes=last > first)
            if delimiter == BLANKS:
                text = text.strip(PADDING + "\r\n").replace("\t", " ")
                text = re.sub(ATTRIBUTES, r"\1 {}", text) if text.endswith("}") else text
                text = (text if '"' in text or marked else re.sub(r" +# .*", "", text)) + "\n"
            yield text
        if first:
            raise csv.Error("it never closes")

    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))  # the default is too small for a long list of features
    try:
        for cells in csv.reader(texts(), delimiter=delimiter, skipinitialspace=True):
            yield Row(first, [cell.strip(PADDING) for cell in cells], marked, last)
            first = 0
    except csv.Error as error:
        raise InputError(f"{path}, line {first}: a quote opens here, and {error}. Close the quote.") from error

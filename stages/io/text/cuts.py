"""Cut a plain text file between rows, into pieces that can be read side by side.

A line end inside a quoted cell ends no row. Two rules tell, without parsing, that no cell is open:

- An even number of quotes in a row leaves a cell open if it was open, and closed if it was closed.
- After an odd number of quotes that follow a letter, or other such byte, no cell is open. Either they have closed one,
  or they stand in a comment or an unquoted cell, where they mean nothing.

Any other quote may open a cell, and the file is not cut until the second rule applies again.
"""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice, pairwise
from pathlib import Path
from typing import Literal

import numpy as np

from outcrop.pipeline.base.sizes import KIB
from outcrop.stages.io.text.lines import BLANKS, CR, LF, MAX_LINE, line_ends

CHUNK = 128 * KIB  # a file with a longer line is not cut
LINE_END = rb"\r\n?|\n"


@dataclass(frozen=True)
class Stretch:
    """Some whole lines, by their bytes."""

    low: int
    high: int
    lines: int
    quotes: Literal["as before", "closed", "perhaps open"]  # at its end


@dataclass(frozen=True)
class Piece:
    """Some whole rows, by their bytes."""

    low: int
    high: int
    above: int  # the file's lines before it
    lines: int


@cache
def _closing(delimiter: str, in_line: bool) -> re.Pattern[bytes]:
    """Match the quotes of the second rule, and what follows them to the end of their line, or else of the text.

    A cell may start with padding, a backslash may escape a quote, and a whitespace list loses what is in braces.
    """
    quotes = rb'"(?<=[^%s\s\xa0\xbf"\\]")(?:"")*+' % re.escape(delimiter.encode())
    quotes += rb"(?![^\r\n]*\})" * (delimiter == BLANKS)
    if in_line:
        return re.compile(quotes + rb'(?:[^"\\\r\n]++|""|\\(?!"))*+(?:%s)' % LINE_END)
    return re.compile(quotes + rb'(?:[^"\\]++|""|\\(?!"))*+\Z')


def _chunks(path: Path, low: int, high: int) -> Iterator[bytes]:
    """Yield the bytes from `low` to `high` in chunks that end with a line. A line that is too long ends them early."""
    with path.open("rb", buffering=0) as file:
        while low < high:
            file.seek(low)
            if low + len(text := file.read(min(CHUNK, high - low))) < high:
                text = text[: max(text.rfind(LF), text.rfind(CR, 0, -1)) + 1]  # an LF may follow the last CR
            if not text:
                return
            yield text
            low += len(text)


def _bytes_above(path: Path, skip: int) -> int:
    with io.TextIOWrapper(path.open("rb"), "utf-8", "surrogateescape", newline="") as file:
        lines = islice(iter(lambda: file.readline(MAX_LINE), ""), skip)
        return sum(len(line.encode(errors="surrogateescape")) for line in lines)


def line_ranges(path: Path, delimiter: str, skip: int, count: int) -> list[tuple[int, int, bool]]:
    """Cut the lines after the first `skip` into up to `count` ranges of bytes, and say which surely end a row."""
    start, size = _bytes_above(path, skip), path.stat().st_size
    ends = {start: True}
    for wanted in (start + (size - start) * at // count for at in range(1, count)):
        text = next(_chunks(path, wanted, size), b"")
        closed = _closing(delimiter, in_line=True).search(text)
        if found := closed or re.search(LINE_END, text):
            ends[wanted + found.end()] = bool(closed)
    return [(low, high, sure) for (low, _), (high, sure) in pairwise(sorted((ends | {size: True}).items()))]


def scan(path: Path, delimiter: str, low: int, high: int, ends_row: bool, room: int) -> Stretch | None:
    """Count the lines of one of `line_ranges`, and follow its quotes. Return None if a line is too long for that."""
    done, lines, quoted = low, 0, b""
    for text in _chunks(path, low, high):
        done, lines = done + len(text), lines + int(np.count_nonzero(line_ends(text))) + (text[-1] not in (LF, CR))
        if not ends_row and b'"' in text and (text.count(b'"') > 2 * text.count(b'""') or b'\\"' in text):
            quoted = text
    if done < high:
        return None
    if ends_row or _closing(delimiter, in_line=False).search(quoted):
        return Stretch(low, high, lines, "closed")
    return Stretch(low, high, lines, "perhaps open" if quoted else "as before")


def whole_rows(stretches: Sequence[Stretch | None], skip: int) -> list[Piece]:
    """Join each stretch that may end inside a cell to the next."""
    pieces, closed = list[Piece](), True
    for each in stretches:
        if each is None:
            return []
        begun = Piece(each.low, each.low, skip, 0) if closed else pieces.pop()
        pieces.append(Piece(begun.low, each.high, begun.above, begun.lines + each.lines))
        skip, closed = skip + each.lines, closed if each.quotes == "as before" else each.quotes == "closed"
    return pieces

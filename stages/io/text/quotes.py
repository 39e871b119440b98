"""How a quoted cell spells a quote: doubled, as CSV does, or after a backslash, as Spark and R do.

In ordinary CSV a backslash means nothing, and `"C:\\"` is a whole cell. So backslashes are escapes only in a table that
has a row which makes no sense otherwise. Arrow's `escape_char` would also remove those outside quotes, which Spark
does not escape, so such a table is respelt as ordinary CSV.
"""

import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from pathlib import Path

from outcrop.pipeline.base.sizes import KIB
from outcrop.stages.io.text.lines import BLANKS, Line, open_bytes, read_lines

DOUBLED, ESCAPED = r'[^"]++|""', r'[^"\\]++|\\.'  # what may stand between a cell's quotes
QUOTED = re.compile(rf'"(?:{ESCAPED})*+"?', re.DOTALL)
RESPELT = {'\\"': '""', "\\\\": "\\"}

_telling = threading.Lock()  # so that of a table's readers only one searches its files for escapes


@cache
def _grammar(inside: str, delimiter: str) -> re.Pattern[str]:
    """Match a row whose quotes are all in place, though the last may still be `open`; or else a `malformed` line."""
    between, padding = (r" \t", "") if delimiter == BLANKS else (re.escape(delimiter), " *")
    opened = rf'{padding}"(?:{inside})*+'
    cell = rf'(?:{opened}"{padding}|[^"{between}\r\n]*+)'
    row = rf"(?:{cell}[{between}])*+(?:{cell}[^\S\r\n]*(?![^\r\n])|(?P<open>{opened}\Z))"
    return re.compile(rf"{row}|(?P<malformed>[^\r\n]+)", re.DOTALL)


def _quotes(line: str, inside: str, delimiter: str) -> str | None:
    """Return "open", "malformed", or None for a whole row."""
    return next(_grammar(inside, delimiter).finditer(line)).lastgroup


def _respelt_row(row: re.Match[str]) -> str:
    def respell(cell: re.Match[str]) -> str:
        return re.sub(r'\\["\\]', lambda escape: RESPELT[escape[0]], cell[0])

    return row[0] if row["malformed"] or "\\" not in row[0] else QUOTED.sub(respell, row[0])


def _has_escaped_quote(path: Path) -> bool:
    with suppress(OSError), open_bytes(path) as stream:  # reading its lines will report a damaged file
        block = b""
        while more := stream.read(64 * KIB):
            if b'\\"' in (block := block[-1:] + more):
                return True
    return False


@dataclass
class Quoting:
    """The quoting of one table. It is told from the lines of `head`, or from `files`, once a backslash turns up."""

    delimiter: str
    head: Sequence[Line] = ()
    files: Sequence[Path] = ()

    @cached_property
    def has_escapes(self) -> bool:
        likely = doubles = False
        for _, line in self.head or chain.from_iterable(map(read_lines, filter(_has_escaped_quote, self.files))):
            if '\\"' in line or (not doubles and '""' in line):
                doubled, escaped = (_quotes(line, inside, self.delimiter) for inside in (DOUBLED, ESCAPED))
                if doubled == "malformed" != escaped:
                    return True
                likely |= (doubled, escaped) == ("open", None)  # `"5\""` could also go on in the next line
                doubles |= escaped == "malformed" != doubled
        return likely and not doubles

    def respelt(self, text: bytes) -> bytes:
        """Spell whole lines as ordinary CSV does."""
        if not (b"\\" in text and b'"' in text):
            return text
        with _telling:
            if not self.has_escapes:
                return text
        return _grammar(ESCAPED, self.delimiter).sub(_respelt_row, text.decode()).encode()

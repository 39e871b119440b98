"""How a quoted cell spells a quote: doubled, as CSV does, or after a backslash, as Spark and R do.

In ordinary CSV a backslash means nothing, and `"C:\\"` is a whole cell. So backslashes are escapes only in a table that
has a row which makes no sense otherwise.
"""

import re
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from typing import Literal

DOUBLED, ESCAPED = r'[^"]++|""', r'[^"\\]++|\\.'  # what may stand between a cell's quotes
QUOTED = re.compile(rf'"((?:{ESCAPED})*+)("?)', re.DOTALL)
RESPELT = {'\\"': '""', "\\\\": "\\"}


@cache
def _grammar(inside: str, delimiter: str) -> re.Pattern[str]:
    between, padding = (r" \t", "") if delimiter == " " else (re.escape(delimiter), " *")
    opened = rf'{padding}"(?:{inside})*+'
    cell = rf'(?:{opened}"{padding}|[^"{between}]*+)'
    return re.compile(rf"(?:{cell}[{between}])*+(?:{cell}\s*|(?P<open>{opened}))", re.DOTALL)


def _quotes(line: str, inside: str, delimiter: str) -> Literal["closed", "open", "malformed"]:
    found = _grammar(inside, delimiter).fullmatch(line)
    return "malformed" if not found else "open" if found["open"] else "closed"


class Quoting:
    """The quoting of one table. `lines` gives its lines, and is called only once a backslash turns up."""

    def __init__(self, delimiter: str, lines: Callable[[], Iterable[str]]) -> None:
        self._delimiter, self._lines = delimiter, lines

    @cached_property
    def has_escapes(self) -> bool:
        likely = doubles = False
        for line in self._lines():
            if '\\"' in line or (not doubles and '""' in line):
                plain, escaped = (_quotes(line, inside, self._delimiter) for inside in (DOUBLED, ESCAPED))
                if plain == "malformed" != escaped:
                    return True
                likely |= (plain, escaped) == ("open", "closed")  # `"5\""` could also go on in the next line
                doubles |= escaped == "malformed" != plain
        return likely and not doubles

    @classmethod
    def of_head(cls, delimiter: str, head: Iterable[tuple[int, str]]) -> "Quoting":
        return cls(delimiter, [text for _, text in head].copy)

    def standard(self, line: str, in_quotes: bool) -> str:
        """Spell a line as ordinary CSV does. With `in_quotes`, it goes on with a cell of the line above."""
        whole = '"' * in_quotes + line
        if '"' not in whole or not self.has_escapes or _quotes(whole, ESCAPED, self._delimiter) == "malformed":
            return line

        def respell(cell: re.Match[str]) -> str:
            return '"' + re.sub(r'\\["\\]', lambda escape: RESPELT[escape[0]], cell[1]) + cell[2]

        return QUOTED.sub(respell, whole)[in_quotes:]

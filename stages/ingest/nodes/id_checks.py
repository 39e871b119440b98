"""Refuse text ids that are unlikely to be the nodes that were meant. `ids: text` takes them as they are."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outcrop.pipeline.stage import InputError
from outcrop.stages.io.formats.table import Columns, Table
from outcrop.stages.io.ids.node_set import Index, NodeSet
from outcrop.stages.io.ids.numeric_ids import FLOAT, NUMBER, as_integers, rounded

AS_TYPED = "`ids: text` keeps every id as it is typed."
MISSING = re.compile(
    r"[-+<(\[]?(nan?|n/a|nat|null|nil|none|inf|missing|unknown|undefined|blank|empty)[>)\]]?|\\n|#\D+[!?]|#div/0!|#n/a|[\W_]+"
)
TOTAL = r"(grand )?total:?"
FOOTER = re.compile(r"\b((sub)?totals?|sum|summe|gesamt|mean|average|avg|count|all|rows?)\b")
GROUPED = (
    r"^-?[1-9]\d{0,2}([,' \x{a0}\x{202f}]\d{3})+$|^[\d\x{ff10}-\x{ff19}]*[\x{ff10}-\x{ff19}][\d]*$"  # or full-width
)
POINTS = r"^-?[1-9]\d{0,2}(\.\d{3})+$"  # groups too, in a table with decimal commas
MOST_STRAYS = 8  # more words than this among numbers are names
LEAST_NUMBERS = 4  # a word in the first or last row is taken for a header or footer only beside so many numbers
BATCH = 4096

Fault = tuple[str, str]  # an id, and what is wrong with it


def _strays(batches: Iterable[pa.Array]) -> tuple[list[str], int]:
    """Return the ids that are no numbers, and how many are. Where there are many words, no number counts."""
    strays, numbers = [], 0
    for ids in batches:
        numeric = pc.match_substring_regex(ids, f"{NUMBER}|{GROUPED}")
        strays += ids.filter(pc.invert(numeric))[: MOST_STRAYS + 1].to_pylist()
        numbers += numeric.true_count
        if len(strays) > MOST_STRAYS:
            return strays, 0
    return strays, numbers


def _cause(word: str) -> str | None:
    if MISSING.fullmatch(word.lower()):
        return "marks a missing value"
    if re.fullmatch(r"\D+ \d+|\d+ \D+", word):
        return "is a number with other text"
    return "looks like the name of a row of totals" if FOOTER.search(word.lower()) else None


def _words_among_numbers(strays: list[str], numbers: int, index: Index, firsts: list[str]) -> Iterator[Fault]:
    causes = {word: _cause(word) for word in strays}
    if numbers >= LEAST_NUMBERS and len(firsts) == 2 and set(strays) == set(firsts):
        causes = {firsts[0]: "could be part of the header, which `skip` can leave out"}
    last = len(firsts) == len(strays) == 1 and index.find(pa.array(strays))[0] == numbers >= LEAST_NUMBERS
    if last and strays[0].replace(" ", "").isalpha():
        causes[strays[0]] = causes[strays[0]] or "looks like a footer"
    for word, cause in causes.items() if all(causes.values()) else ():
        yield word, f"the other ids are numbers, and {word!r} {cause}. Fill in the id, or remove the row."


def _odd_numbers(ids: pa.Array, index: Index, table: Table) -> Iterator[Fault]:
    grouped = f"{GROUPED}|{POINTS}" if table.layout.allows_decimal_commas else GROUPED
    for text in ids.filter(pc.match_substring_regex(ids, grouped))[:1].to_pylist():
        yield text, f"{text!r} is a number that is formatted for reading. Write ids with the digits 0 to 9 alone."
    floats = ids.filter(pc.match_substring_regex(ids, FLOAT))
    for text in floats.filter(rounded(floats))[:1].to_pylist():
        yield text, f"{text!r} has lost digits, so several ids may have become one. Export the ids in full, as text."
    whole = floats.filter(pc.equal(pc.floor(values := floats.cast(pa.float64())), values))
    if len(whole) and (integers := as_integers(whole)) is not None:
        yield from _twins(dict(zip(whole.to_pylist(), map(str, integers.to_pylist()), strict=True)), index)


def _twins(spellings: dict[str, str], index: Index) -> Iterator[Fault]:
    rows = index.find(pa.array(spellings.values(), pa.large_string()))
    for (text, twin), row in zip(spellings.items(), rows, strict=True):
        if row >= 0:
            yield text, f"the ids {text!a} and {twin!a} are two spellings of one value. Spell them alike."


def _decomposed(ids: pa.Array) -> dict[str, str]:
    """Return the ids with an accent apart from its letter, as macOS writes file names, and their usual forms."""
    texts = ids.filter(pc.invert(pc.string_is_ascii(ids))).to_pylist()
    return {text: unicodedata.normalize("NFC", text) for text in texts if not unicodedata.is_normalized("NFC", text)}


def _faults(index: Index, table: Table, columns: Sequence[int]) -> Iterator[Fault]:
    strays, numbers = _strays(index.batches(BATCH))
    if numbers and strays:
        firsts = [str(cells[0].as_py()) for cells in table.head(columns, 1)]
        yield from _words_among_numbers(strays, numbers, index, firsts)
    for ids in index.batches(BATCH):
        yield from _odd_numbers(ids, index, table) if not strays else _twins(_decomposed(ids), index)


def needs_no_check(ids: pa.Array) -> bool:
    """Tell whether some text ids are surely names, none of which could be another spelling of a second id."""
    strays, numbers = _strays([ids])
    return (not numbers or (len(strays) > 2 and not all(map(_cause, strays)))) and not _decomposed(ids)


def refuse_totals(table: Table, row: int, last: str | None, room: int) -> None:
    """Refuse a last row that is called `Total` in a first column without ids, unless a row shortly above is too."""
    if not (last and re.fullmatch(TOTAL, last.lower())):
        return
    alike = np.zeros(0, bool)
    for _, (cells,) in table.files()[-1].read([0], room):
        alike = np.append(alike, pc.equal(cells, last).fill_null(False))[-BATCH:]
    if alike.sum() <= 1:
        raise InputError(f"{table.place(row)}: {last!r} looks like the name of a row of totals. Remove the row.")


def check_text_ids(nodes: NodeSet, sources: Sequence[Columns], room: int) -> None:
    """`sources` are the columns that the ids came from: one in a table of nodes, or the ends in tables of edges."""
    for node, fault in _faults(Index(nodes), *sources[0]):
        raise InputError(f"{_place(node, sources, room)}: {fault} {AS_TYPED}")


def _place(node: str, sources: Sequence[Columns], room: int) -> str:
    for table, columns in sources:
        for first, batch in table.read(columns, room):
            rows = [pc.index(cells.cast(pa.large_string()), node).as_py() for cells in batch]
            if max(rows) >= 0:
                return table.place(first + min(row for row in rows if row >= 0))
    return str(sources[0].table.path)

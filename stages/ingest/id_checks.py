"""Refuse text ids that are unlikely to be the nodes that were meant. `ids: text` takes them as they are."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from outcrop.pipeline.errors import InputError
from outcrop.stages.ingest.formats.table import Table
from outcrop.stages.ingest.ids import Index, NodeSet
from outcrop.stages.ingest.numeric_ids import FLOAT, NUMBER, as_integers, rounded

AS_TYPED = "`ids: text` keeps every id as it is typed."
MISSING = re.compile(
    r"[-+<(\[]?(nan?|n/a|nat|null|nil|none|inf|missing|unknown|undefined|blank|empty)[>)\]]?|\\n|#\D+[!?]|#div/0!|#n/a|[\W_]+"
)
FOOTER = re.compile(r"\b((sub)?totals?|sum|summe|gesamt|mean|average|avg|count|all|rows?)\b")
MOST_STRAYS = 8  # more words than this among numbers are names
LEAST_NUMBERS = 4  # above a word that ends a table of nodes, for it to be a footer
BATCH = 4096


def are_names(batches: Iterable[pa.Array]) -> bool:
    """Tell whether some ids are neither numbers, nor marks of a missing value, nor the words of a footer."""
    return _strays(batches) is None


def _strays(batches: Iterable[pa.Array]) -> tuple[list[str], int] | None:
    """Return the ids that are no numbers, and how many are; or None if there are names among them."""
    strays, numbers = [], 0
    for ids in batches:
        numeric = pc.match_substring_regex(ids, NUMBER)
        strays += ids.filter(pc.invert(numeric))[: MOST_STRAYS + 1].to_pylist()
        numbers += numeric.true_count
        if len(strays) > MOST_STRAYS or (len(strays) > 1 and not all(map(_cause, strays))):
            return None
    return strays, numbers


def _cause(word: str) -> str | None:
    if MISSING.fullmatch(word.lower()):
        return "marks a missing value"
    return "looks like the name of a row of totals" if FOOTER.search(word.lower()) else None


def _faults(index: Index, listed: bool) -> Iterator[tuple[str, str]]:
    """Yield an id, and what is wrong with it."""
    strays, numbers = _strays(index.batches(BATCH)) or ([], 0)
    for word in strays if numbers else ():
        last = listed and numbers >= LEAST_NUMBERS and index.find(pa.array([word]))[0] == numbers
        if cause := _cause(word) or (last and word.replace(" ", "").isalpha() and "looks like a footer"):
            yield word, f"the other ids are numbers, and {word!r} {cause}. Fill in the id, or remove the row."
    for ids in index.batches(BATCH):
        floats = ids.filter(pc.match_substring_regex(ids, FLOAT)) if numbers and not strays else ids[:0]
        for text in floats.filter(rounded(floats))[:1].to_pylist():
            yield (
                text,
                f"{text!r} has lost digits, so several ids may have become one. Export the ids in full, as text.",
            )
        twins = {text: unicodedata.normalize("NFC", text) for text in _unusual(ids)}
        whole = floats.filter(pc.equal(pc.floor(values := floats.cast(pa.float64())), values))
        if len(whole) and (integers := as_integers(whole)) is not None:
            twins |= zip(whole.to_pylist(), map(str, integers.to_pylist()), strict=True)
        rows = index.find(pa.array(twins.values(), pa.large_string()))
        for (text, twin), row in zip(twins.items(), rows, strict=True):
            if row >= 0:
                yield text, f"the ids {text!a} and {twin!a} are two spellings of one value. Spell them alike."


def _unusual(ids: pa.Array) -> list[str]:
    """Return the ids with an accent apart from its letter, as macOS writes file names."""
    texts = ids.filter(pc.invert(pc.string_is_ascii(ids))).to_pylist()
    return [text for text in texts if not unicodedata.is_normalized("NFC", text)]


def needs_no_check(ids: pa.Array) -> bool:
    """Tell whether a batch of text ids has names in it, and no id that could have a twin."""
    strays = _strays([ids])
    return (strays is None or not strays[1] or not all(map(_cause, strays[0]))) and not _unusual(ids)


def check_text_ids(nodes: NodeSet, table: Table, columns: Sequence[int], room: int) -> None:
    """`columns` are those that the ids came from: one in a table of nodes, or two in a table of edges."""
    for node, fault in _faults(Index(nodes), listed=len(columns) == 1):
        raise InputError(f"{_place(node, table, columns, room)}: {fault} {AS_TYPED}")


def _place(node: str, table: Table, columns: Sequence[int], room: int) -> str:
    for first, batch in table.read(columns, room):
        rows = [pc.index(cells.cast(pa.large_string()), node).as_py() for cells in batch]
        if max(rows) >= 0:
            return table.place(first + min(row for row in rows if row >= 0))
    return str(table.path)

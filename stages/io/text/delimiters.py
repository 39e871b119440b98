"""Tell a text table's delimiter from its first lines."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from outcrop.pipeline.stage import InputError
from outcrop.stages.io.formats.table import Expected
from outcrop.stages.io.text.lines import ATTRIBUTES, BLANKS, MARKS, MOST_TITLES, Line, all_numbers
from outcrop.stages.io.text.parser import split_cells
from outcrop.stages.io.text.quotes import Quoting

DELIMITERS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", BLANKS: "blanks"}


def _cells(lines: list[str], delimiter: str) -> list[list[str]]:
    text = "\n".join(lines).replace("\t", " " if delimiter == BLANKS else "\t") + "\n"
    return [row.cells for row in split_cells(text.encode(), delimiter).each()]


def find_delimiter(path: Path, head: Sequence[Line], expected: Expected) -> str:
    """Choose the one that gives a known header, and then the most rows of one length."""
    texts = [text for _, text in head if not text.startswith(MARKS)] or [text for _, text in head]
    if all(re.match(ATTRIBUTES, text) for text in texts):
        return BLANKS
    if any(Quoting(each, head).has_escapes for each in DELIMITERS):
        texts = [re.sub(r'\\["\\]', "_", text) for text in texts]
    # What stands in quotes says nothing about the delimiter.
    text = re.sub(r'"([^"]*)"|"', lambda quoted: re.sub(r"\W", "", quoted[1] or "") or "_", "".join(texts))
    lines = text.splitlines()
    absent = [each for each in DELIMITERS if each != BLANKS and each not in text]  # these all give the same cells
    cells = dict.fromkeys(absent, _cells(lines, absent[0])) if absent else {}
    cells |= {each: _cells(lines, each) for each in DELIMITERS if each not in absent}
    hits = {each: max(Counter(len(row) for row in cells[each] if len(row) > 1).values(), default=0) for each in cells}
    named = {
        each for each in cells if any(len(row) > 1 and expected.is_header(row) for row in cells[each][:MOST_TITLES])
    }
    # Rule out those that only occur inside another's values, or around them.
    usual = [each for each in DELIMITERS if each != BLANKS and 2 * hits[each] >= len(lines)]
    numeric = all(map(all_numbers, cells[BLANKS][1:] or cells[BLANKS]))
    if hits[BLANKS] >= max(hits.values()) and numeric and cells[BLANKS] != cells["\t"]:
        return BLANKS
    padded = any(re.search(f"[{each}] | [{each}]", line) for each in usual for line in lines)
    if padded or "\t" in usual or (".csv" in path.suffixes and (usual or expected.id_columns < 2)):
        hits[BLANKS] = 0
    body = cells[";"][1:] or cells[";"]
    decimal = all_numbers([cell for row in body for cell in row if "," in cell]) and not any(
        "," in row[0] for row in body
    )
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

"""Tell a header with no known name from a row of data, by the rows below it."""

import re
from collections import Counter
from itertools import pairwise
from typing import Literal

from outcrop.stages.io.formats.cells import MISSING_NUMBER
from outcrop.stages.io.text.lines import NUMBER, all_numbers

Rows = list[list[str]]
Verdict = Literal["header", "data", "either"]

ENOUGH_ROWS = 8  # fewer rows than this may have a pattern by chance
MANY_IDS = 1000  # so many that a shuffled list is unlikely to start with 0


def is_counting_row(cells: list[str]) -> bool:
    """Tell whether a row is `0,1,2`, which pandas writes above columns that have no names."""
    return cells == list(map(str, range(len(cells))))


def _whole(cell: str) -> bool:
    return re.fullmatch(r"-?\d{1,18}", cell) is not None


def _misfits(first: list[str], below: Rows, ids: int) -> bool:
    """Tell whether a counting row is unlike the rows below it. pandas writes a point in every float, even in 1.0."""
    if len(below) < (ENOUGH_ROWS if ids > 1 else 2) or len(first) == 1:
        return False
    columns = [[cell for cell in column if cell] for column in zip(*below, strict=True)]
    if any(column and not any(map(_whole, column)) for column in columns):
        return True
    later = [int(cell) for column in columns[ids:] for cell in column if _whole(cell)]
    return len(first) > ids + 3 or (not ids and len(first) > 2 and max(later, default=0) < 2)


def judge_counting_row(first: list[str], below: Rows, ids: int) -> Verdict:
    """Decide about `0,1,2` above `below`. In a list of edges, "either" leaves it to the rest of the file."""
    below = [row for row in below if len(row) == len(first)]
    if not below:
        return "data"
    if ids == 1 and len(first) == 1:
        rest = [int(cell) for (cell,) in below if _whole(cell)]
        if len(rest) < max(ENOUGH_ROWS, len(below)) or 0 in rest:
            return "data"
        widest = max(high - low for low, high in pairwise(sorted(rest)))
        apart = 2 * min(rest) > max(rest) or min(rest) > ENOUGH_ROWS * widest
        shuffled = rest != sorted(rest) and max(rest) >= MANY_IDS
        return "either" if apart or shuffled else "data"
    if not ids and all(map(_whole, below[0])) and int(below[0][-1]) > len(first) - 1:
        return "data"
    if _misfits(first, [row for row in below if row != first], ids) or (
        ids == 1 and any(row[0] == "0" for row in below)
    ):
        return "header"
    return "data" if not ids or (ids == 1 and below[0][0] == "1") else "either"


def looks_like_data(first: list[str], below: Rows, ids: int) -> bool:
    if first[0] == "" or not ids:
        return not ids
    if any(map(NUMBER.fullmatch, first[:ids])) or (ids > 1 and not below):
        return True
    others = [row for row in below if row != first and len(row) == len(first)]
    columns = list(zip(*others, strict=True))
    # A word over a column of numbers is a name, unless it marks a missing value.
    words = [cell not in MISSING_NUMBER and not NUMBER.fullmatch(cell) for cell in first]
    if any(word and all_numbers(column) for word, column in list(zip(words, columns, strict=False))[ids:]):
        return False
    seen = [{cell for column in columns[:ids] for cell in column}] * ids + list(map(set, columns[ids:]))
    if any(cell in known for cell, known in zip(first, seen, strict=False) if cell):
        return True
    if columns and all(map(all_numbers, columns[:ids])):
        return all(cell in MISSING_NUMBER for cell in first[:ids])
    shapes = Counter(re.sub(r"\d+", "0", cell) for column in columns[:ids] for cell in column)
    alike = all(re.search(r"\d", cell) and 4 * shapes[re.sub(r"\d+", "0", cell)] > len(others) for cell in first[:ids])
    numbers = list(filter(NUMBER.fullmatch, first))
    return alike or bool(numbers and not (len(numbers) > 2 and is_counting_row(numbers)))


def could_be_a_row(names: list[str], below: Rows, ids: int) -> bool:
    """Tell whether the header's cells could also be a row of the table, so that a line like it is no repeat."""
    others = [row for row in below if row != names and len(row) == len(names)]
    if all_numbers(names):
        return not _misfits(names, others, ids)
    known = {cell for row in others for cell in row[:ids]}
    return ids > 1 and not known.isdisjoint(names[:ids])


def is_count_line(first: list[str], below: Rows) -> bool:
    """Tell whether `first` holds the counts of rows and of values, which word2vec and node2vec write on top."""
    return len(first) == 2 and all(map(_whole, first)) and {len(row) for row in below} == {int(first[1]) + 1} != {2}

"""What the distinct cells of a label column stand for, and their numbers."""

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outcrop.stages.ingest.nodes.node_keys import Unlabelled
from outcrop.stages.io.formats.cells import MISSING_NUMBER
from outcrop.stages.io.formats.table import Table

MAX_CLASSES = 100_000
NUMBER = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")  # `007` is a name
ALWAYS_MISSING = {"", "nan", "NaN", "null", "NULL"}
MISSING_WORDS = {
    *("unknown", "unk", "unlabelled", "unlabeled", "no label", "no_label", "missing", "undefined"),
    *("?", "n/a", "#n/a", "<na>", r"\n"),
}
MISSING_CLASSES = {-1, -99, -100, -999, -9999}  # where no other label is negative; -100 is torch's `ignore_index`


def distinct(cells: pa.Array) -> tuple[list[Any], np.ndarray]:
    """Return a column's distinct values, and which of them each cell has."""
    if pa.types.is_null(cells.type):
        cells = cells.cast(pa.string())
    elif pa.types.is_decimal(cells.type) or pa.types.is_float16(cells.type):
        cells = cells.cast(pa.float64())
    coded = pc.dictionary_encode(cells, "encode")
    return [None if value != value else value for value in coded.dictionary.to_pylist()], coded.indices.to_numpy()


def listed_numbers(unlabelled: Unlabelled) -> list[float]:
    texts = (str(value) for value in unlabelled or ())
    return [float(text) for text in texts if NUMBER.fullmatch(text)]


def means_no_label(text: str, unlabelled: Unlabelled) -> bool:
    if unlabelled is None:
        return text in ALWAYS_MISSING or text.lower() in MISSING_WORDS
    listed = (text.lower() == str(each).lower() if isinstance(each, bool) else text == str(each) for each in unlabelled)
    return text in ALWAYS_MISSING or any(listed)


def _missing_numbers(known: set[float], unlabelled: Unlabelled) -> set[float]:
    if unlabelled is not None:
        return set(listed_numbers(unlabelled))
    negative = {value for value in known if value < 0}
    if not negative <= MISSING_CLASSES or any(value % 1 for value in known):
        return set()
    return negative - {-1} if known - negative == {1} else negative  # -1 and 1 are two classes


def meanings(values: list[Any], table: Table, unlabelled: Unlabelled = None) -> list[Any]:
    """Return the label that each distinct cell stands for, all of one type, or None for an unlabelled node."""
    if not all(value is None or isinstance(value, int | float) for value in values):
        texts = [None if value is None or means_no_label(str(value), unlabelled) else str(value) for value in values]
        numbers = [None if text in MISSING_NUMBER else text for text in texts]
        if {text.lower() for text in numbers if text} == {"true", "false"}:
            return numbers if unlabelled is None else texts
        if table.layout.allows_decimal_commas:
            numbers = [text and text.replace(",", ".") for text in numbers]
        spelt = {text: float(text) for text in numbers if text and len(text) < 64 and NUMBER.fullmatch(text)}
        gaps_are_classes = unlabelled is not None and not any(value % 1 for value in spelt.values())
        all_spelt = all(text is None or text in spelt for text in numbers)
        if table.typed or not all_spelt or (gaps_are_classes and numbers.count(None) > texts.count(None)):
            missing = _missing_numbers(set(spelt.values()), unlabelled)
            pairs = zip(numbers if all_spelt and spelt and unlabelled is None else texts, numbers, strict=True)
            return [None if spelt.get(number or "") in missing else text for text, number in pairs]
        values = [text and (int(text) if text.lstrip("+-").isdigit() else float(text)) for text in numbers]
    missing = _missing_numbers(set(values) - {None}, unlabelled)
    values = [None if value in missing else value for value in values]
    known = [value for value in values if value is not None]
    if not all(math.isfinite(value) and value % 1 == 0 for value in known):
        return [value if value is None else float(value) for value in values]
    if large := [value for value in known if abs(value) >= 2**63]:
        return [value if value is None else (float if isinstance(large[0], float) else str)(value) for value in values]
    return [value if value is None or isinstance(value, bool) else int(value) for value in values]


class Classes:
    """Gives each distinct value a number when it is first seen, and renumbers them in sorted order at the end."""

    def __init__(self, table: Table, unlabelled: Unlabelled) -> None:
        self._table, self._unlabelled = table, unlabelled
        self.seen: dict[Any, int] = {}

    def add(self, values: Iterable[Any]) -> np.ndarray:
        return np.array([self.seen.setdefault(value, len(self.seen)) for value in values], np.int32)

    def has_fraction(self, values: list[Any]) -> bool:
        """Tell whether any cell, taken alone, is a number that cannot be a class."""
        suspects = (each for each in values if isinstance(each, float | str) and not str(each).isdigit())
        return any(isinstance(meanings([each], self._table, self._unlabelled)[0], float) for each in suspects)

    def finish(self) -> tuple[list[Any], np.ndarray]:
        """Return the label of each class, and the class, or -1, of each number given out."""
        meant = meanings(list(self.seen), self._table, self._unlabelled)
        classes = sorted(set(meant) - {None})
        number_of = {label: number for number, label in enumerate(classes)}
        return classes, np.array([number_of.get(label, -1) for label in meant], np.int32)

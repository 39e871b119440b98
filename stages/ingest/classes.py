"""What the distinct cells of a label column stand for, and their numbers."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outcrop.stages.ingest.formats.cells import MISSING_NUMBER
from outcrop.stages.ingest.formats.table import Table

MAX_CLASSES = 100_000
NUMBER = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")  # `007` is a name
MISSING = {"", "nan", "NaN", "-1", "-1.0"}  # among text labels, `NA` and `None` may be classes


def distinct(cells: pa.Array) -> tuple[list[Any], np.ndarray]:
    """Return a column's distinct values, and which of them each cell has."""
    if pa.types.is_null(cells.type):
        cells = cells.cast(pa.string())
    elif pa.types.is_decimal(cells.type) or pa.types.is_float16(cells.type):
        cells = cells.cast(pa.float64())
    coded = pc.dictionary_encode(cells, "encode")
    return [None if value != value else value for value in coded.dictionary.to_pylist()], coded.indices.to_numpy()


def meanings(values: list[Any], table: Table) -> list[Any]:
    """Return the label that each distinct cell stands for, all of one type, or None for an unlabelled node."""
    if not all(value is None or isinstance(value, int | float) for value in values):
        texts = [None if value is None else str(value) for value in values]
        numbers = [None if text is None or text in MISSING_NUMBER else text for text in texts]
        if {text.lower() for text in numbers if text} == {"true", "false"}:
            return numbers
        if table.decimal_comma:
            numbers = [text and text.replace(",", ".") for text in numbers]
        if table.typed or not all(text is None or (len(text) < 64 and NUMBER.fullmatch(text)) for text in numbers):
            return [None if text in MISSING else text for text in texts]
        values = [text and (int(text) if text.lstrip("+-").isdigit() else float(text)) for text in numbers]
    known = [value for value in values if value is not None]
    if not all(math.isfinite(value) and value % 1 == 0 for value in known):
        return [value if value is None else float(value) for value in values]
    if large := [value for value in known if abs(value) >= 2**63]:
        return [value if value is None else (float if isinstance(large[0], float) else str)(value) for value in values]
    unlabelled = -1 if min(known, default=0) >= -1 else None  # among other negative numbers, -1 is one of them
    return [
        None if value in (None, unlabelled) else value if isinstance(value, bool) else int(value) for value in values
    ]


def has_fraction(values: list[Any], table: Table) -> bool:
    """Tell whether any cell, taken alone, is a number that cannot be a class."""
    suspects = (
        value for value in values if isinstance(value, float) or (isinstance(value, str) and not value.isdigit())
    )
    return any(isinstance(meanings([value], table)[0], float) for value in suspects)


class Classes:
    """Numbers values as they come, and renumbers them in sorted order at the end."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self.seen: dict[Any, int] = {}

    def add(self, values: Iterable[Any]) -> np.ndarray:
        return np.array([self.seen.setdefault(value, len(self.seen)) for value in values], np.int32)

    def finish(self) -> tuple[list[Any], np.ndarray]:
        """Return the label of each class, and the class, or -1, of each number given out."""
        meant = meanings(list(self.seen), self._table)
        classes = sorted(set(meant) - {None})
        number_of = {label: number for number, label in enumerate(classes)}
        return classes, np.array([number_of.get(label, -1) for label in meant], np.int32)


def describe(classes: list[Any]) -> list[str]:
    """Name the first classes, and warn of any that are unlikely to be meant."""
    texts = [label for label in classes if isinstance(label, str)]
    lines = [f"the labels are {', '.join(map(repr, classes[:8]))}{' and more' * (len(classes) > 8)}"] * bool(classes)
    lines += [
        f"warning: {label!r} is a class. If it means unlabelled, leave those cells empty"
        for label in texts
        if label in MISSING_NUMBER
    ]
    if listed := next((label for label in texts if re.fullmatch(r"[\[{].*,.*[\]}]", label)), None):
        lines.append(f"warning: {listed!r} is one class. Join several labels with ';'")
    first: dict[str, str] = {}
    for label in texts:
        if (other := first.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip(". "), label)) != label:
            return [*lines, f"warning: the labels {other!a} and {label!a} look alike, and are two classes"]
    return lines

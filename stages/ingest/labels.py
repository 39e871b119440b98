"""Labels to class numbers, and the three ways to give a split."""

import math
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outcrop.pipeline.errors import InputError
from outcrop.pipeline.sizes import ranges
from outcrop.pipeline.stage import Facts
from outcrop.pipeline.store.arrays import ColdArray
from outcrop.stages.graph.facts import SPLITS
from outcrop.stages.graph.splitting import count_split, draw_split
from outcrop.stages.ingest import SplitFractions
from outcrop.stages.ingest.ids import Index, NodeSet
from outcrop.stages.ingest.tables import Table

MAX_CLASSES = 100_000
NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")
MISSING = {"", "nan", "NaN", "-1", "-1.0"}
MISSING_NUMBER = {"NA", "N/A", "#N/A", "null", "NULL", "None"}  # among text labels these may be classes
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], SPLITS["train"]),
    **dict.fromkeys(["val", "valid", "validation", "dev"], SPLITS["val"]),
    **dict.fromkeys(["test", "testing"], SPLITS["test"]),
    **dict.fromkeys(["", "none", "na", "nan", "null"], 0),
}

Column = tuple[Table, int]


def _coded(source: Column, room: int) -> Iterator[tuple[int, list[Any], np.ndarray]]:
    """Yield each batch's first row, its distinct values, and which of them each row has."""
    table, column = source
    for first, (cells,) in table.read([column], room):
        if pa.types.is_nested(cells.type):
            raise InputError(f"{table.path}: {table.describe(column)} holds {cells.type}. Give one value a node.")
        coded = pc.dictionary_encode(cells.cast(pa.string()) if pa.types.is_null(cells.type) else cells, "encode")
        yield first, coded.dictionary.to_pylist(), coded.indices.to_numpy()


def _read_labels(source: Column, count: int, room: int) -> tuple[np.ndarray, list[Any]]:
    """Return each node's class number or -1, and the label of each class, in sorted order."""
    table, column = source
    labels = np.empty(count, np.int32)
    seen: dict[Any, int] = {}
    for first, values, codes in _coded(source, room):
        numbers = [seen.setdefault(None if value != value else value, len(seen)) for value in values]
        labels[first : first + len(codes)] = np.array(numbers, np.int32)[codes]
        if len(seen) > MAX_CLASSES:
            raise InputError(
                f"{table.path}: {table.describe(column)} has over {MAX_CLASSES:,} distinct labels, the limit. "
                "Name a column of classes."
            )
    meanings = _meanings(list(seen), table)
    classes = sorted(set(meanings) - {None})
    number_of = {label: number for number, label in enumerate(classes)}
    renumbered = np.array([number_of.get(meaning, -1) for meaning in meanings], np.int32)
    for low, high in ranges(0, count, room // 16):
        labels[low:high] = renumbered[labels[low:high]]
    return labels, classes


def _meanings(values: list[Any], table: Table) -> list[Any]:
    """Return the label that each distinct cell stands for, all of one type, or None for an unlabelled node."""
    if not all(value is None or isinstance(value, int | float) for value in values):
        texts = [None if value is None or str(value) in MISSING else str(value) for value in values]
        numbers = [None if text is None or text in MISSING_NUMBER else text for text in texts]
        if table.decimal_comma:
            numbers = [text and text.replace(",", ".") for text in numbers]
        if table.typed or not all(text is None or NUMBER.fullmatch(text) for text in numbers):
            return texts
        values = [text and (int(text) if text.lstrip("-").isdigit() else float(text)) for text in numbers]
    values = [None if value == -1 else value for value in values]
    whole = all(value is None or (math.isfinite(value) and value % 1 == 0 and abs(value) < 2**63) for value in values)
    return [value if value is None or isinstance(value, bool) else (int if whole else float)(value) for value in values]


def _read_split_column(source: Column, count: int, room: int) -> np.ndarray:
    split = np.empty(count, np.uint8)
    for first, values, codes in _coded(source, room):
        words = ["" if value is None else str(value).strip().lower() for value in values]
        for code, word in enumerate(words):
            if word not in SPLIT_WORDS:
                place = source[0].place(first + int(np.argmax(codes == code)))
                raise InputError(f"{place}: unknown split {values[code]!r}. Write train, val, test, or nothing.")
        split[first : first + len(codes)] = np.array([SPLIT_WORDS[word] for word in words], np.uint8)[codes]
    return split


def _read_split_files(files: dict[str, Table], nodes: NodeSet, room: int) -> np.ndarray:
    index, split = Index(nodes), np.zeros(nodes.count, np.uint8)
    for name, table in files.items():
        column = table.find("id") or 0
        if table.header_is_guess and index.find(pa.array([table.names[column]], pa.large_string()))[0] >= 0:
            raise InputError(
                f"{table.path}: the first row, {table.names[column]!r}, could be a header or a node. "
                f"Write `{name}: {{path: ..., header: false}}`, or true."
            )
        for first, (cells,) in table.read([column], room):
            if pa.types.is_boolean(cells.type):
                raise InputError(f"{table.path} is a mask, and a split is a list of ids. Save numpy.flatnonzero(mask).")
            split[index.rows(cells, table, first)] |= SPLITS[name]
    return split


@dataclass(frozen=True)
class Targets:
    """Where labels and splits come from."""

    labels: Column | None
    split: Column | dict[str, Table] | SplitFractions | None

    def write(self, nodes: NodeSet, arrays: dict[str, ColdArray], room: int) -> tuple[Facts, list[str]]:
        """Store `labels`, `classes` and `split`. Return their facts, and remarks for the user."""
        facts: Facts = {}
        remarks: list[str] = []
        labels = np.full(nodes.count, -1, np.int8)
        if self.labels:
            labels, classes = _read_labels(self.labels, nodes.count, room)
            text = any(isinstance(label, str) for label in classes)
            arrays["labels"].save(labels)
            arrays["classes"].save(np.array(classes, np.dtypes.StringDType() if text else None))
            facts = {"classes": len(classes), "labels": _label_kind(classes)}
            remarks += _lookalikes(classes) if text else []
        if self.split is None:
            return facts, remarks
        if isinstance(self.split, SplitFractions):
            split = draw_split(labels, self.split.model_dump(), self.split.seed)
        elif isinstance(self.split, dict):
            split = _read_split_files(self.split, nodes, room)
        else:
            split = _read_split_column(self.split, nodes.count, room)
        arrays["split"].save(split)
        if self.labels and (unlabelled := np.count_nonzero(split[labels < 0])):
            remarks.append(f"{unlabelled:,} node(s) in a split have no label, and are left out of losses and scores")
        if shared := np.count_nonzero(np.bitwise_count(split) > 1):
            remarks.append(f"warning: {shared:,} node(s) are in more than one split")
        return facts | count_split(labels, split), remarks


def _lookalikes(classes: list[str]) -> list[str]:
    """Warn of the first two labels that differ only in case, Unicode form or a final full stop."""
    first: dict[str, str] = {}
    for label in classes:
        if (other := first.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip(". "), label)) != label:
            return [f"warning: the labels {other!a} and {label!a} look alike, and are two classes"]
    return []


def _label_kind(classes: list[Any]) -> str:
    if not classes:
        return "none"
    if isinstance(classes[0], float):
        return "fractions"
    return "lists" if any(";" in str(label) for label in classes) else "classes"

"""The task that a graph's labels suggest."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from outcrop.pipeline.base.sizes import MIB
from outcrop.stages.ingest.inputs.opened_files import NodeInputs
from outcrop.stages.ingest.nodes.classes import distinct, meanings
from outcrop.stages.ingest.nodes.labels import holds_vectors
from outcrop.stages.ingest.nodes.node_table import SetLabels
from outcrop.stages.io.formats.array import Array, ArrayTable
from outcrop.stages.io.formats.cells import as_numbers, is_list
from outcrop.stages.io.formats.npz import SparseFile
from outcrop.stages.io.formats.table import Columns
from outcrop.stages.io.readers import open_array

SAMPLE_ROWS = 65536
RARE = 10  # nodes of a class
MOST_WHOLE_CLASSES = 1000  # more distinct whole numbers look like a quantity


class Task(NamedTuple):
    name: str
    zeros_are_unlabelled: bool = False  # in a matrix that is otherwise one-hot
    has_rare_class: bool = False  # so rare that a random split may leave it out of the validation nodes


def guess_task(inputs: NodeInputs) -> Task | None:
    labels = inputs.labels
    if isinstance(labels, SetLabels):
        labels = open_array(next(iter(labels.labels.files().values())))
    if labels is None:
        return None
    if isinstance(labels, SparseFile):
        return Task("multiclass" if labels.count == labels.shape[0] else "multilabel")
    source = Columns(ArrayTable(labels), list(range(labels.width))) if isinstance(labels, Array) else labels
    return _of_matrix(source) if len(source.columns) > 1 or holds_vectors(source) else task_of_column(source)


def _of_matrix(source: Columns) -> Task:
    table, ones = source.table, set()
    for first, batch in table.read(source.columns, 4 * MIB):
        cells = [each.drop_null().flatten() if is_list(each) else each for each in batch]
        rows = np.stack([as_numbers(each, table, lambda at: str(table.path), "the label") for each in cells], 1)
        rows = rows.reshape(len(batch[0].drop_null()) or 1, -1) if is_list(batch[0]) else rows
        rows = rows[~(np.isnan(rows) | (rows == -1) | (rows == -100)).all(1)]
        if not np.isin(rows, (0, 1)).all():
            return Task("regression")
        ones |= set(rows.sum(1).clip(max=2).tolist())
        if 2 in ones and first >= SAMPLE_ROWS // len(batch):
            break
    return Task("multiclass", 0 in ones) if ones - {0} == {1} else Task("multilabel")


def task_of_column(source: Columns) -> Task | None:
    several, counts = False, Counter[Any]()
    # Two classes are certain only once the whole column is read: files are often sorted by label.
    for first, (cells,) in source.table.read(source.columns, 16 * MIB):
        several |= is_list(cells)
        values, codes = distinct(cells.flatten() if is_list(cells) else cells)
        counts.update(dict(zip(values, np.bincount(codes).tolist(), strict=True)))
        if len(counts) > 8 and first >= SAMPLE_ROWS:
            break
    found = Counter[Any]()
    for label, count in zip(meanings(list(counts), source.table), counts.values(), strict=True):
        found[label] += count
    del found[None]
    if several or any(isinstance(label, str) and ";" in label for label in found):
        return Task("multilabel")
    numbers = not any(isinstance(label, str) for label in found)
    if any(isinstance(label, float) for label in found) or (numbers and len(found) > MOST_WHOLE_CLASSES):
        return Task("regression")
    if len(found) == 2:
        return Task("binary", has_rare_class=min(found.values()) < RARE)
    return Task("multiclass") if found else None

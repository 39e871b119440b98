"""The ways to give a split: a column of words, of flags or of times; fractions; or files of ids or of masks."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from outcrop.pipeline.base.progress import note
from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.memory.disk import Spool
from outcrop.pipeline.stage import Facts, InputError
from outcrop.pipeline.store.arrays import ColdArray
from outcrop.stages.graph.facts import SPLITS
from outcrop.stages.graph.split_bits import count_split, draw_split
from outcrop.stages.ingest.nodes.classes import distinct
from outcrop.stages.ingest.nodes.joins import by_node
from outcrop.stages.ingest.nodes.node_keys import SplitFiles, SplitFractions
from outcrop.stages.ingest.nodes.node_table import SPLIT_WORDS, SetLabels, Split, TimeSplit
from outcrop.stages.ingest.nodes.time_split import split_by_time
from outcrop.stages.io.formats.cells import NO, YES
from outcrop.stages.io.formats.npy import NpyFile
from outcrop.stages.io.formats.table import Table
from outcrop.stages.io.ids.id_lists import listed_rows, mark_rows
from outcrop.stages.io.ids.node_set import Index, NodeSet

NOT_MARKED = (*NO, "", "na", "nan", "null")


def write_split(
    source: Split, labels: np.ndarray | None, nodes: NodeSet, allow_overlap: bool, target: Path, room: int
) -> Facts:
    known = np.full(nodes.count, -1, np.int8) if labels is None else labels
    split = np.zeros(nodes.count, np.uint8)
    if isinstance(source, SplitFractions):
        split = draw_split(known, source.model_dump(), source.seed)
    elif isinstance(source, SplitFiles):
        index = Index(nodes)
        for name, file in source.files().items():
            mark_rows(file, index, split, SPLITS[name], room, source.fold)
    elif isinstance(source, TimeSplit):
        split = split_by_time(source, labels, nodes.count, room)
    else:
        for name, column in source.split.items():
            words = dict.fromkeys(NOT_MARKED, 0) | dict.fromkeys(YES, SPLITS[name]) if name else SPLIT_WORDS
            for first, (cells,) in source.table.read([column], room):
                split[first : first + len(cells)] |= split_bits(cells, source.table, column, first, words)
        split = by_node(split, source.table)
    if not allow_overlap and (leaked := leaking(known, split)).any():
        raise _overlap(source, nodes, split, leaked)
    ColdArray(target).save(split)
    if labels is not None and (unlabelled := np.count_nonzero(split[labels < 0])):
        note(f"{unlabelled:,} node(s) in a split have no label, and are left out of losses and scores")
    if shared := np.count_nonzero(np.bitwise_count(split) > 1):
        note(f"{shared:,} node(s) are in more than one split")
    return dict(count_split(known, split))


def leaking(labels: np.ndarray, split: np.ndarray) -> np.ndarray:
    """Mark the labelled nodes that would be scored though they are trained on."""
    return (labels >= 0) & (split & SPLITS["train"] > 0) & (split != SPLITS["train"])


def _overlap(source: object, nodes: NodeSet, split: np.ndarray, leaked: np.ndarray) -> InputError:
    row, count = int(leaked.argmax()), int(np.count_nonzero(leaked))
    (node,), other = nodes.read(row, row + 1).tolist(), "val" if split[row] & SPLITS["val"] else "test"
    place, advice = "the columns of `nodes.split`", ""
    if isinstance(source, SplitFiles):
        place = " and ".join(str(source.files()[name].path) for name in ("train", other))
        advice = " If `0` is the header that pandas writes, give each file `header: true`." * (count == 1 and node == 0)
    return InputError(
        f"{count:,} training node(s) are also validation or test nodes, which would inflate the scores. Node {node!r} "
        f"is in both train and {other}, by {place}.{advice} Keep each in one split, or if this is meant, set "
        "`split.overlap: allow`."
    )


def split_bits(
    cells: pa.Array, table: Table, column: int, first: int, bits: Mapping[str, int] = SPLIT_WORDS
) -> np.ndarray:
    if cells.type.num_fields:
        raise InputError(f"{table.path}: {table.describe(column)} holds {cells.type}. Give one split a row.")
    values, codes = distinct(cells)
    words = ["" if value is None else str(value).strip().lower() for value in values]
    for code, word in enumerate(words):
        if word not in bits:
            place = table.place(first + int(np.argmax(codes == code)))
            flag = f"true or false in {table.describe(column)}"
            wanted = "train, val, test, or nothing" if "train" in bits else flag
            raise InputError(f"{place}: unknown split {values[code]!r}. Write {wanted}.")
    return np.array([bits[word] for word in words], np.uint8)[codes]


def scatter_labels(source: SetLabels, nodes: NodeSet, folder: Path, room: int) -> NpyFile:
    """Return a row for each node, NaN if it is in no split. The files are read for each block of rows that fits."""
    sets = [(getattr(source.ids, name), NpyFile.open(file.path)) for name, file in source.labels.files().items()]
    first = sets[0][1]
    for ids, labels in sets:
        wanted = NpyFile.open(ids.path).shape[0], first.width
        if (labels.shape[0], labels.width) != wanted or labels.dtype.kind in "US":
            raise InputError(
                f"{labels.path} holds {labels.dtype} in shape {labels.shape}. Give a row of {first.width} number(s) "
                f"for each id in {ids.path.name}."
            )
    index, spool = Index(nodes), Spool(folder, np.float64, room // 8, (first.width,))
    for low, high in ranges(0, nodes.count, max(1, (room // 2 + 16 * nodes.count) // (8 * first.width))):
        block = np.full((high - low, first.width), np.nan)
        for ids, labels in sets:
            done = 0
            for rows in listed_rows(ids, index, room // 4 // first.width):
                inside = (rows >= low) & (rows < high)
                block[rows[inside] - low] = next(labels.batches(done, done + len(rows), len(rows)))[inside]
                done += len(rows)
        spool.append(block)
    return NpyFile(spool.close().path, (nodes.count, first.width), False, np.dtype(np.float64), 0)

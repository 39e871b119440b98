"""The three ways to give a split: a column, files of ids, or fractions."""

from pathlib import Path

import numpy as np

from outcrop.pipeline.errors import InputError
from outcrop.pipeline.progress import note
from outcrop.pipeline.stage import Facts
from outcrop.pipeline.store.arrays import ColdArray
from outcrop.stages.graph.facts import SPLITS
from outcrop.stages.graph.splitting import count_split, draw_split
from outcrop.stages.ingest.classes import distinct
from outcrop.stages.ingest.formats.table import Columns
from outcrop.stages.ingest.ids import Index, NodeSet
from outcrop.stages.ingest.keys import SplitFiles, SplitFractions
from outcrop.stages.ingest.listing import mark_rows

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], SPLITS["train"]),
    **dict.fromkeys(["val", "valid", "validation", "dev"], SPLITS["val"]),
    **dict.fromkeys(["test", "testing"], SPLITS["test"]),
    **dict.fromkeys(["", "none", "na", "nan", "null"], 0),
}


def write_split(
    source: Columns | SplitFiles | SplitFractions,
    labels: np.ndarray | None,
    nodes: NodeSet,
    folder: Path,
    room: int,
) -> Facts:
    known = np.full(nodes.count, -1, np.int8) if labels is None else labels
    if isinstance(source, SplitFractions):
        split = draw_split(known, source.model_dump(), source.seed)
    elif isinstance(source, SplitFiles):
        index, split = Index(nodes), np.zeros(nodes.count, np.uint8)
        for name, file in ((name, file) for name, file in source if file):
            mark_rows(file, index, split, SPLITS[name], room)
    else:
        split = _read_column(source, nodes.count, room)
    ColdArray(folder / "split").save(split)
    if labels is not None and (unlabelled := np.count_nonzero(split[labels < 0])):
        note(f"{unlabelled:,} node(s) in a split have no label, and are left out of losses and scores")
    if shared := np.count_nonzero(np.bitwise_count(split) > 1):
        note(f"warning: {shared:,} node(s) are in more than one split")
    return dict(count_split(known, split))


def _read_column(source: Columns, count: int, room: int) -> np.ndarray:
    table, split = source.table, np.empty(count, np.uint8)
    for first, (cells,) in table.read(source.columns, room):
        if cells.type.num_fields:
            raise InputError(
                f"{table.path}: {table.describe(*source.columns)} holds {cells.type}. Give one split a node."
            )
        values, codes = distinct(cells)
        words = ["" if value is None else str(value).strip().lower() for value in values]
        for code, word in enumerate(words):
            if word not in SPLIT_WORDS:
                place = table.place(first + int(np.argmax(codes == code)))
                raise InputError(f"{place}: unknown split {values[code]!r}. Write train, val, test, or nothing.")
        split[first : first + len(codes)] = np.array([SPLIT_WORDS[word] for word in words], np.uint8)[codes]
    return split

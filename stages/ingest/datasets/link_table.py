"""The edges of an OGB link folder as one table: those of `raw/`, and then the held-out ones, each with its split."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from outcrop.pipeline.stage import InputError
from outcrop.stages.ingest.datasets.contents import Contents, EdgeContents, choose
from outcrop.stages.ingest.datasets.held_out import HeldOut, zip_batches
from outcrop.stages.ingest.datasets.saved_arrays import NotPlainError
from outcrop.stages.ingest.edges.edge_keys import EdgeFile
from outcrop.stages.ingest.edges.edge_table import open_edge_table
from outcrop.stages.io.formats.array import to_arrow
from outcrop.stages.io.formats.cells import as_numbers
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.io.formats.table import Batch, Expected, Part, Promise, Table
from outcrop.stages.io.readers import open_table
from outcrop.stages.io.text.text_table import BLOCK_COPIES, LEAST_BLOCK

HELD = {"val": "valid", "test": "test"}
KEYS = {"weight": "weight", "year": "time", "relation": "relation"}  # OGB's, and those under `edges`
CONVERT = (
    "If you trust it, load it with torch.load, and save each split's arrays beside it with "
    "numpy.savez('valid.npz', **arrays) and likewise test.npz"
)


class LinkFile(EdgeFile):
    values: dict[str, File]  # with a row for each edge of `raw/`, by OGB's keys; and `features`
    held_out: Sequence[File] = ()
    folder: str = ""  # the split's name
    only: tuple[str, int | None, str] | None = None  # the held-out edges between these types, and of this relation

    def splits(self) -> dict[str, HeldOut]:
        found = {name: HeldOut.open(self.held_out, self.folder, own) for name, own in HELD.items()}
        return {name: each.of_type(*self.only) if self.only else each for name, each in found.items() if each}

    def assembled(self, promised: Promise | None) -> "LinkTable":
        return LinkTable(self, promised)


class LinkTable(Table):
    def __init__(self, file: LinkFile, promised: Promise | None) -> None:
        edges = EdgeFile(**{key: getattr(file, key) for key in ("path", "header", "delimiter", "array")})
        self._raw = {"": open_edge_table(edges, promised)[0]}
        self._raw |= {key: open_table(each, Expected(0)) for key, each in file.values.items()}
        self._columns = [("", 0), ("", 1), ("split", 0)]
        self._columns += [(key, at) for key in file.values for at in range(len(self._raw[key].names))]
        self.names = ["src", "dst", *(key + f" {at}" * (key == "features") for key, at in self._columns[2:])]
        self.splits, raw = file.splits(), self._raw[""]
        held = sum(each.rows for each in self.splits.values())
        self._listed = None if file.only or not held else _listed_training(file, raw.rows - held)
        self._training = self._listed.rows if self._listed else raw.rows
        self.path, self.rows, self.layout = raw.path, self._training + held, raw.layout
        self.typed, self.counted = all(each.typed for each in self._raw.values()), raw.counted
        texts = sum(not each.typed for each in self._raw.values())
        self.working_bytes = sum(each.working_bytes for each in self._raw.values())
        self.working_bytes += max(0, texts - 1) * LEAST_BLOCK * BLOCK_COPIES
        for each in (*self.splits.values(), *filter(None, [self._listed])):
            needed = {"relation"} | ({"features"} if each is self._listed else set())
            if lacking := needed & file.values.keys() - each.arrays.keys():
                raise InputError(f"{each.path} has no `{min(lacking)}`, as the edges of {raw.path.parent} do. Add it.")

    @property
    def negatives(self) -> dict[str, int]:
        """Return the facts of the fixed negatives."""
        found = {name: each.negatives for name, each in self.splits.items()}
        if len(widths := {width for rows, width in found.values() if rows}) > 1:
            raise InputError(f"{self.splits['test'].path} has other kinds of negatives than valid. Make them alike.")
        return {f"{name}_negatives": rows for name, (rows, _) in found.items()} | {"candidates": max(widths, default=0)}

    def _of_raw(self, wanted: Sequence[tuple[str, int]], rows: int) -> Iterator[list[pa.Array]]:
        read = sorted({("", 0), *wanted} - {("split", 0)})
        columns = {key: [at for own, at in read if own == key] for key, _ in read}
        streams = [map(_cells, self._raw[key].batches(own, rows)) for key, own in columns.items()]
        for batch in zip_batches(streams, " and ".join(str(self._raw[key].path) for key in columns)):
            cells = dict(zip(read, batch, strict=True))
            yield [cells[each] if each in cells else pa.repeat("train", len(batch[0])) for each in wanted]

    def _of_split(
        self, name: str, split: HeldOut, wanted: Sequence[tuple[str, int]], rows: int
    ) -> Iterator[list[pa.Array]]:
        keys = [key for key in KEYS if key in split.arrays]
        for batch in split.batches([*keys, *split.ends], rows):
            values, count = dict(zip(keys, batch, strict=False)) | {"": np.hstack(batch[len(keys) :])}, len(batch[0])
            others = {"split": name, "weight": 1.0, "year": pa.scalar(None, pa.float64()), "features": 0.0}
            if count:
                yield [
                    to_arrow(values[key][:, at]) if key in values else pa.repeat(others[key], count)
                    for key, at in wanted
                ]

    def batches(self, columns: Sequence[int], rows: int, part: Part | None = None) -> Iterator[Batch]:
        first, wanted = 0, [self._columns[at] for at in columns]
        training = self._of_split("train", self._listed, wanted, rows) if self._listed else self._of_raw(wanted, rows)
        for cells in chain(training, *(self._of_split(*each, wanted, rows) for each in self.splits.items())):
            yield first, cells
            first += len(cells[0])

    def place(self, row: int) -> str:
        if row < self._training and not self._listed:
            return self._raw[""].place(row)
        for each in filter(None, (self._listed, *self.splits.values())):
            own = row - self._training * (not self._listed)
            if own < each.rows:
                return f"{each.path}, edge {own} (from 0){' of this type' * bool(each.chosen)}"
            row -= each.rows
        return str(self.path)


def _listed_training(file: LinkFile, rest: int) -> HeldOut | None:
    """OGB's own `raw/` has only the training edges. Where it has those of all splits, return the split's list."""
    with suppress(InputError):
        if (listed := HeldOut.open(file.held_out, file.folder, "train")) and listed.rows == rest:
            return listed
    return None


def _cells(batch: Batch) -> list[pa.Array]:
    return batch[1]


def _relation_number(edges: EdgeContents) -> int | None:
    """In a typed folder, all edges of a type have the same number."""
    if "relation" not in edges.values or not edges.values["relation"].path.stat().st_size:
        return None
    table = open_table(edges.values["relation"], Expected(0))
    return int(as_numbers(table.head([0], 1)[0], table, table.place, "the relation")[0])


def _as_links(edges: EdgeContents, found: Contents | None, typed: bool) -> EdgeContents:
    """`found` is given if these edges have held-out ones."""
    values = {} if typed else dict(edges.values)
    if not (found or values):
        return edges
    keys: dict[str, Any] = edges.edges.model_dump(exclude_defaults=True) | {KEYS[key]: key for key in values}
    if found:
        keys |= {"split": "split", "held_out": found.held_out, "folder": found.split_name}
        keys |= {"only": (edges.triple[0], _relation_number(edges), edges.triple[2])} if typed else {}
    if edges.features:
        values["features"], keys["features"] = edges.features, "features *"
    file = LinkFile(**keys, src=0, dst=1, same_nodes=True, values=values)
    return edges.model_copy(update={"edges": file, "features": None})


def task_name(triple: tuple[str, str, str], triples: Sequence[tuple[str, str, str]]) -> str:
    """Return what `dataset.task` calls an edge type: its name, or if another shares that, its folder's."""
    return triple[1] if sum(each[1] == triple[1] for each in triples) == 1 else "___".join(triple)


def _split_type(found: Contents, splits: Sequence[HeldOut], wanted: str | None) -> tuple[EdgeContents | None, str]:
    """Return the edge type that gets its held-out edges, or why none does."""
    triples = [each.triple for each in found.edge_types]
    types = {task_name(each.triple, triples): each for each in found.edge_types}
    if wanted is not None or len(types) == 1:
        chosen = choose(types, wanted, "task", splits[0].path.parent)
        if len(types) > 1 and not all({"head_type", "tail_type"} <= each.arrays.keys() for each in splits):
            return chosen, "its held-out edges name no types, so all are taken to be of the one in `dataset.task`"
        return chosen, ""
    return None, "its split is not read, since one edge type is split at a time; name that in `dataset.task`"


def with_links(found: Contents, task: str | None, is_named: bool) -> Contents:
    """Open what a link folder has beside its edges. A split that cannot be read is an error if it `is_named`."""
    typed, chosen, remark = list(found.node_types) != [""], None, ""
    try:
        if splits := list(filter(None, (HeldOut.open(found.held_out, found.split_name, own) for own in HELD.values()))):
            chosen, remark = _split_type(found, splits, task)
    except NotPlainError as error:
        if is_named:
            raise InputError(f"{error}. {CONVERT}.") from error
        remark = f"its split is not read: {error}. {CONVERT}"
    said = ["its held-out edges are rows of this graph, until `split_edges` holds them out"] * bool(chosen)
    edges = [_as_links(each, found if each is chosen else None, typed) for each in found.edge_types]
    return found.model_copy(update={"edge_types": edges, "remarks": [*found.remarks, *said, *filter(None, [remark])]})

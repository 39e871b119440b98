"""The held-out edges and the fixed negatives that an OGB folder has under `split/NAME`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from outcrop.pipeline.base.sizes import MIB, ranges
from outcrop.pipeline.stage import InputError
from outcrop.stages.ingest.datasets.ogb import split_and_key
from outcrop.stages.ingest.datasets.saved_arrays import SavedArray, saved_arrays
from outcrop.stages.io.formats.array import Array
from outcrop.stages.io.formats.cells import as_numbers
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.io.formats.table import Expected, Table
from outcrop.stages.io.readers import open_array, open_table, reader_of

ENDS = ("edge",), ("source_node", "target_node"), ("head", "tail")
REPLACED = {"target_node_neg": 1, "tail_neg": 1, "source_node_neg": 0, "head_neg": 0}  # the end that each replaces
VALUES = "weight", "year", "relation", "head_type", "tail_type"
ROWS = 1 << 14


def zip_batches(streams: Sequence[Iterator[Sequence[Any]]], place: object) -> Iterator[list[Any]]:
    """Join streams of batches of columns, which need not be cut alike, into one."""
    held: list[Sequence[Any]] = [[()] for _ in streams]
    while True:
        for at, stream in enumerate(streams):
            if not len(held[at][0]):
                held[at] = next((batch for batch in stream if len(batch[0])), [()])
        if not (count := min(len(batch[0]) for batch in held)):
            if any(len(batch[0]) for batch in held):
                raise InputError(f"{place} do not have the same number of rows. Download the data set again.")
            return
        yield [column[:count] for batch in held for column in batch]
        held = [[column[count:] for column in batch] for batch in held]


class _Listed(Array):
    """A list in a pickle."""

    def __init__(self, path: Path, values: list[Any]) -> None:
        self.path, self.shape, self.dtype, self._values = path, (len(values),), np.array(values[:1]).dtype, values

    def batches(self, low: int, high: int, rows: int) -> Iterator[np.ndarray]:
        return (np.array(self._values[first:last])[:, None] for first, last in ranges(low, high, rows))


class _Text(Array):
    def __init__(self, table: Table) -> None:
        self.path, self.shape, self.dtype = table.path, (table.count_all(4 * MIB), len(table.names)), np.dtype("f8")
        self._table = table

    def batches(self, low: int, high: int, rows: int) -> Iterator[np.ndarray]:
        for _, cells in self._table.end_to_end(range(self.width), rows):
            yield as_numbers(cells, self._table, lambda _: str(self.path), "the value").reshape(self.width, -1).T


def _saved(path: Path, values: Any) -> dict[str, Array]:
    found: dict[str, Array] = {}
    for key, each in values.items() if isinstance(values, dict) else ():
        if isinstance(each, SavedArray) and hasattr(each, "shape"):
            found[key] = each
        elif isinstance(each, list) and all(isinstance(item, str | int | float) for item in each):
            found[key] = _Listed(path, each)
    return found


def _open(files: Sequence[File], folder: str, split: str) -> dict[str, Array]:
    """Return a split's arrays by OGB's keys. A later file takes the place of an earlier one."""
    arrays: dict[str, Array] = {}
    for file in files:
        whose, key = split_and_key(file.path, folder) or ("", "")
        if whose not in (split, "all"):
            continue
        if file.path.suffix == ".pt":
            saved = saved_arrays(file.path)
            arrays |= _saved(file.path, saved.get(split) if whose == "all" else saved)
        elif not reader_of(file).array:
            arrays[key] = _Text(open_table(file, Expected(0)))
        elif isinstance(array := open_array(file), Array):
            arrays[file.array or key] = array
    return arrays


@dataclass(frozen=True)
class HeldOut:
    """The edges of one split."""

    arrays: dict[str, Array]
    ends: tuple[str, ...]  # the keys that hold them
    chosen: tuple[tuple[str, str | int], ...] = ()  # only the rows that have these values count

    @classmethod
    def open(cls, files: Sequence[File], folder: str, split: str) -> "HeldOut | None":
        if not (arrays := _open(files, folder, split)):
            return None
        path = next(iter(arrays.values())).path
        if not (ends := next((keys for keys in ENDS if arrays.keys() >= set(keys)), None)):
            raise InputError(
                f"{path} has {sorted(map(str, arrays))} for the split {split}. Give it `edge`, or `source_node` and "
                "`target_node`, or `head` and `tail`."
            )
        widths = {"edge": 2, "edge_neg": 2} | dict.fromkeys((*ENDS[1], *ENDS[2], *VALUES), 1)
        arrays = {key: each for key, each in arrays.items() if key in widths or key in REPLACED}
        for key, each in arrays.items():
            if widths.get(key) == 2 != each.width and each.shape[0] == 2 and not isinstance(each, _Text):
                arrays[key] = each = each.transposed()
            numbers = each.dtype.kind in "biuf" or key.endswith("_type")
            if len(each.shape) not in (1, 2) or each.width != widths.get(key, each.width or 1) or not numbers:
                raise InputError(
                    f"{each.path}: `{key}` holds {each.dtype} in shape {each.shape}. Give it rows of "
                    f"{widths.get(key, 'some')} number(s)."
                )
        count = arrays[ends[0]].shape[0]
        for key, each in arrays.items():
            if key != "edge_neg" and each.shape[0] != count:
                raise InputError(f"{each.path}: `{key}` has {each.shape[0]:,} rows. Give it one for each of {count:,}.")
        return cls(arrays, ends)

    @property
    def path(self) -> Path:
        return self.arrays[self.ends[0]].path

    @cached_property
    def rows(self) -> int:
        if not self.chosen:
            return self.arrays[self.ends[0]].shape[0]
        return sum(len(batch[0]) for batch in self.batches(self.ends[:1], ROWS))

    @property
    def replacements(self) -> list[str]:
        """Return the keys that have some negatives for each edge."""
        return [key for key in REPLACED if key in self.arrays]

    @property
    def negatives(self) -> tuple[int, int]:
        """Return the length of its list of fixed negatives, and their number for each edge, or 0 for a shared pool."""
        if not (widths := [self.arrays[key].width for key in self.replacements]):
            return self.arrays["edge_neg"].shape[0] if "edge_neg" in self.arrays else 0, 0
        if len(set(widths)) > 1:
            raise InputError(f"{self.path} has {widths} negatives for the ends of an edge. Give each as many.")
        return self.rows * len(widths) * (1 + widths[0]), widths[0]

    def of_type(self, source: str, relation: int | None, target: str) -> "HeldOut":
        wanted = {"head_type": source, "relation": relation, "tail_type": target}
        known = ((key, value) for key, value in wanted.items() if key in self.arrays and value is not None)
        return replace(self, chosen=tuple(known))

    def batches(self, keys: Sequence[str], rows: int) -> Iterator[list[np.ndarray]]:
        """Yield a matrix for each key."""
        read = [self.arrays[key] for key in (*keys, *dict(self.chosen))]
        streams = [zip(each.batches(0, each.shape[0], rows), strict=True) for each in read]
        for batch in zip_batches(streams, f"the arrays of {self.path}"):
            kept = np.ones(len(batch[0]), bool)
            for values, (_, wanted) in zip(batch[len(keys) :], self.chosen, strict=True):
                kept &= (values.astype(str) if isinstance(wanted, str) else values)[:, 0] == wanted
            yield [values[kept] for values in batch[: len(keys)]]

"""The column `edges.relation`, whose values are numbered in sorted order."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.stage import InputError
from outcrop.pipeline.store.arrays import ColdArray
from outcrop.stages.io.formats.cells import is_number, is_text
from outcrop.stages.io.formats.table import Table
from outcrop.stages.io.ids.numeric_ids import as_integers

BYTES_PER_NAME, COPIES = 256, 4  # as Python holds a name in a dict; and of its text
MOST_BYTES = 32 * MIB


def names_bytes(names: list[str]) -> int:
    return sum(BYTES_PER_NAME + COPIES * len(name) for name in names)


def _coded(cells: pa.Array, table: Table, column: int, first: int) -> tuple[list[str], np.ndarray]:
    """Return the distinct values as text, and which of them each cell has."""
    if not (
        is_text(cells) or is_number(cells.type) or pa.types.is_boolean(cells.type) or cells.null_count == len(cells)
    ):
        raise InputError(
            f"{table.path}: {table.describe(column)} holds {cells.type}. Give each relation a name or a number."
        )
    if (empty := pc.is_null(cells, nan_is_null=True)).true_count:
        place = table.cell_place(column, first, pc.index(empty, True).as_py())
        raise InputError(f"{place}: the relation is empty. Fill it in, or remove the row.")
    coded = pc.dictionary_encode(cells)
    return coded.dictionary.cast(pa.large_string()).to_pylist(), coded.indices.to_numpy()


@dataclass(frozen=True)
class Relations:
    column: int
    spellings: list[str]  # as in the table, where `5` and `5.0` are one relation
    numbers: list[int]  # of each

    @property
    def count(self) -> int:
        return 1 + max(self.numbers, default=0)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return dict(zip(self.spellings, self.numbers, strict=True))

    def of(self, cells: pa.Array, table: Table, first: int) -> np.ndarray:
        """Return the number of each cell's relation, as int32."""
        values, codes = _coded(cells, table, self.column, first)
        if not self._numbers.keys() >= set(values):
            raise InputError(f"{table.path} changed during the run. Run again once it is complete.")
        return np.array([self._numbers[value] for value in values], np.int32)[codes]


def _new_values(table: Table, column: int, seen: set[str], room: int) -> Iterator[list[str]]:
    for first, (cells,) in table.read([column], room):
        yield [value for value in _coded(cells, table, column, first)[0] if value not in seen]


def find_relations(table: Table, column: int, target: Path, room: int) -> Relations:
    """Number the relations, and store their names: as integers if all are whole numbers, which then sort as such."""
    seen, size = set[str](), 0
    for values in _new_values(table, column, seen, room // 2):
        seen.update(values)
        if (size := size + names_bytes(values)) > min(MOST_BYTES, room // 2):
            advice = "Name another column in `edges.relation`" if size > MOST_BYTES else "Raise `memory`"
            raise InputError(
                f"{table.path}: {table.describe(column)} has {len(seen):,} distinct values or more, too many to hold "
                f"as relations. {advice}, or number them in an array, `edge_type`."
            )
    spellings = sorted(seen)
    integers = as_integers(pa.array(spellings, pa.large_string())) if spellings else None
    typed = np.array(spellings, np.dtypes.StringDType()) if integers is None else integers.to_numpy()
    names, numbers = np.unique(typed, return_inverse=True)
    ColdArray(target).save(names)
    return Relations(column, spellings, numbers.tolist())

"""Find a weight, feature or relation that is the edges' label under another name, or in another unit.

Such a column has a correlation of 1 or -1 with the label; or, like a one-hot column, it has one value for each of a few
labels. Text is compared by its hashes.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outcrop.pipeline.stage import InputError
from outcrop.stages.graph.kept_rows import KeptRows
from outcrop.stages.ingest.edges.edge_table import EdgeTable
from outcrop.stages.io.formats.cells import CAST_ERRORS, as_numbers, is_list
from outcrop.stages.io.formats.table import BYTES_PER_CELL, Table
from outcrop.stages.io.ids import hash_table

ROUNDING = 1e-9  # of a squared correlation
MOST_LABELS = 64  # distinct ones, whose codes are looked for
LEAST_REPEATS = 4  # of a label, for its rows to agree by more than chance


def _comparable(cells: pa.Array, table: Table) -> np.ndarray:
    """Return a float64 for each cell, which is equal where the cells are."""
    with suppress(InputError):
        return np.nan_to_num(as_numbers(cells, table, str, "").astype(np.float32), nan=0, posinf=0, neginf=0)
    with suppress(*CAST_ERRORS):
        texts = pc.binary_join(cells.cast(pa.list_(pa.string())), ";") if is_list(cells) else cells
        return hash_table.hash_all(texts.cast(pa.large_string()).fill_null("")) >> np.uint64(40)
    return np.zeros(len(cells))


class _Correlations:
    """Between each column of one matrix and each of another, whose rows come in batches."""

    def __init__(self, left: np.ndarray, right: np.ndarray) -> None:
        self._origins, self._count = (left[0].copy(), right[0].copy()), 0  # so that the sums do not cancel
        self._moments = [np.zeros((2, each.shape[1])) for each in (left, right)]
        self._products = np.zeros((left.shape[1], right.shape[1]))

    def add(self, left: np.ndarray, right: np.ndarray) -> None:
        for side, origin, moments in zip((left, right), self._origins, self._moments, strict=True):
            side -= origin
            moments += side.sum(0), np.einsum("ij,ij->j", side, side)
        self._products += left.T @ right
        self._count += len(left)

    def perfect(self) -> np.ndarray:
        """Mark the columns on the right that follow one on the left."""
        spreads = np.outer(*(squares - sums**2 / self._count for sums, squares in self._moments))
        shared = self._products - np.outer(*(sums for sums, _ in self._moments)) / self._count
        return np.logical_or.reduce((spreads > 0) & (shared**2 >= (1 - ROUNDING) * spreads))


class _Codes:
    """Finds the columns that have the same value wherever the label is the same, in rows that come in batches."""

    def __init__(self, columns: int) -> None:
        self._firsts: dict[float, np.ndarray] = {}
        self._counts: Counter[float] = Counter()
        self._agree = np.ones(columns, bool)

    def add(self, labels: np.ndarray, rows: np.ndarray) -> None:
        for label in np.unique(labels):
            self._agree &= label in self._firsts or len(self._firsts) < MOST_LABELS
            if not self._agree.any():
                return
            own = rows[labels == label]
            self._agree &= (own == self._firsts.setdefault(label, own[0].copy())).all(0)
            self._counts[label] += len(own)

    def telling(self) -> np.ndarray:
        """Mark those of them that tell some labels apart."""
        firsts = np.array([self._firsts[label] for label, count in self._counts.items() if count >= LEAST_REPEATS])
        return self._agree & (firsts != firsts[:1]).any(0)


def find_copies(edges: EdgeTable, encoded: Sequence[int], rows: KeptRows, room: int) -> list[str]:
    """Return which of `weight`, `feature` and `relation` is the label. `encoded` columns are compared as typed."""
    table, labels, found, codes = edges.table, len(edges.label), None, None
    relation = [] if edges.relation is None else [edges.relation]
    columns = [*edges.label, *encoded, *relation]
    size = max(1, room // (2 * BYTES_PER_CELL * len(columns) + 8 * rows.row_bytes))
    for first, cells in table.batches(columns, size):
        batch = rows.read(first, first + len(cells[0]))
        if not len(taken := np.flatnonzero((batch["labels"] >= 0) & (batch["pairs"][:, 0] >= 0))):
            continue
        typed = [_comparable(each.take(taken), table) for each in cells]
        stored = {name: values[taken] for name, values in batch.items()}
        none = np.empty((len(taken), 0))
        sides = {
            "weight": [stored.get("weights", none)],
            "feature": [stored.get("features", none), *typed[labels : labels + len(encoded)]],
            "relation": [stored["pairs"][:, 2], *typed[labels + len(encoded) :]],
        }
        left = np.column_stack([none, stored.get("targets", stored["labels"]), *typed[:labels]])
        right = np.column_stack([none, *(each for side in sides.values() for each in side)])
        codes = codes or _Codes(right.shape[1])
        if labels == 1:
            codes.add(typed[0], right)
        (found := found or _Correlations(left, right)).add(left, right)
    if not (found and codes):
        return []
    names = [name for name, side in sides.items() for each in side for _ in range(each[0].size)]
    return list(
        dict.fromkeys(name for name, copy in zip(names, found.perfect() | codes.telling(), strict=True) if copy)
    )

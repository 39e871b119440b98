"""Find the node set: in a node table, or among the endpoints of the edges."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outcrop.pipeline.sizes import KIB, ranges
from outcrop.stages.ingest import hashing
from outcrop.stages.ingest.cells import as_ids, as_integers, is_text
from outcrop.stages.ingest.ids import NodeSet, spill_ids
from outcrop.stages.ingest.tables import Table

GROWTH = 1.4
LEAST_SAMPLE = 256 * KIB


class _NotIntegersError(Exception):
    """An id does not read back as typed, so all are text."""


def _id_batches(table: Table, columns: Sequence[int], room: int, as_text: bool) -> Iterator[pa.Array]:
    for first, batch in table.read(columns, room):
        for cells in batch:
            ids = as_ids(cells, table, first)
            if not (table.typed or as_text) and (ids := as_integers(ids)) is None:
                raise _NotIntegersError
            yield ids


def listed_nodes(table: Table, column: int, folder: Path, room: int) -> NodeSet:
    origin = f"the ids in {table.path.name}"
    try:
        return spill_ids(_id_batches(table, [column], room // 2, False), origin, folder, room // 8)
    except _NotIntegersError:
        return spill_ids(_id_batches(table, [column], room // 2, True), origin, folder, room // 8)


def endpoint_nodes(
    table: Table, columns: Sequence[int], allowance: int, folder: Path, room: int
) -> tuple[NodeSet | None, int]:
    """Return the distinct endpoints, sorted, and the bytes that finding them takes; no nodes if over `allowance`."""
    try:
        ids, needed = _distinct(_id_batches(table, columns, room // 2, False), allowance)
    except _NotIntegersError:
        ids, needed = _distinct(_id_batches(table, columns, room // 2, True), allowance)
    if needed > allowance:
        return None, needed
    order = pc.sort_indices(ids)
    batches = (ids.take(order[low:high]) for low, high in ranges(0, len(ids), max(1, room // 256)))
    return spill_ids(batches, f"the ids in {table.path.name}", folder, room // 8), needed


class _Table:
    """A hash table of distinct ids that grows."""

    def __init__(self) -> None:
        self.count = 0
        self._offsets, self._data, self._slots = np.zeros(1, np.int64), np.zeros(0, np.uint8), np.full(1, -1, np.int32)

    @property
    def needed(self) -> int:
        """Return the most that these ids take: while the table grows, as they are sorted, or once indexed."""
        return 2 * int(self._offsets[self.count]) + 32 * self.count

    def contents(self) -> tuple[np.ndarray, np.ndarray]:
        return self._offsets[: self.count + 1], self._data[: self._offsets[self.count]]

    def add(self, offsets: np.ndarray, data: np.ndarray, halvings: int) -> None:
        if (size := int(self._offsets[self.count]) + len(data)) > len(self._data):
            self._data.resize(int(size * GROWTH), refcheck=False)
        if (count := self.count + len(offsets)) > len(self._offsets):
            self._offsets.resize(int(count * GROWTH), refcheck=False)
            self._slots.resize(hashing.slot_count(len(self._offsets)), refcheck=False)
            hashing.fill(self._slots, *self.contents())
        table = self._slots, self._offsets, self._data, self.count
        self.count = hashing.probe(*table, offsets, data, hashing.APPEND, halvings, hashing.NO_ROWS)

    def sampled(self, halvings: int) -> "_Table":
        sample, (offsets, data) = _Table(), self.contents()
        for low, high in ranges(0, self.count, 4096):
            sample.add(offsets[low : high + 1] - offsets[low], data[offsets[low] : offsets[high]], halvings)
        return sample


def _distinct(batches: Iterator[pa.Array], allowance: int) -> tuple[pa.Array, int]:
    """Past the allowance, go on with an ever smaller sample, only to learn how much would be needed."""
    table, text, halvings = _Table(), False, 0
    for ids in batches:
        text = is_text(ids)
        table.add(*hashing.id_bytes(ids), halvings)
        while table.needed > max(allowance, LEAST_SAMPLE):
            halvings += 2
            table = table.sampled(halvings)
    needed = max(allowance + 1, (table.needed << halvings) * 9 // 8) if halvings else table.needed
    return hashing.from_bytes(*table.contents(), text), needed

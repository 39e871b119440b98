"""Find the node set: in a node table, or among the endpoints of the edges."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outcrop.pipeline.sizes import ranges
from outcrop.stages.ingest import hashing
from outcrop.stages.ingest.cells import as_ids, as_integers, is_text
from outcrop.stages.ingest.ids import NodeSet, spill_ids
from outcrop.stages.ingest.tables import Table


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
        ids, needed = _distinct(_id_batches(table, columns, room // 4, False), allowance, room)
    except _NotIntegersError:
        ids, needed = _distinct(_id_batches(table, columns, room // 4, True), allowance, room)
    if needed > allowance:
        return None, needed
    order = pc.sort_indices(ids)
    batches = (ids.take(order[low:high]) for low, high in ranges(0, len(ids), max(1, room // 256)))
    return spill_ids(batches, f"the ids in {table.path.name}", folder, room // 8), needed


def _cost(ids: pa.Array) -> int:
    """Return the most that `_unique` holds for these ids: copies, and for text Arrow's hash table as it grows."""
    return 4 * ids.nbytes + 96 * len(ids) if is_text(ids) else 3 * ids.nbytes


def _unique(batches: list[pa.Array]) -> pa.Array:
    if is_text(batches[0]):
        return pc.unique(pa.chunked_array(batches))
    values = np.concatenate([batch.to_numpy() for batch in batches])
    values.sort()
    return pa.array(np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]]))


def _distinct(batches: Iterator[pa.Array], allowance: int, room: int) -> tuple[pa.Array, int]:
    """Past the allowance, go on with an ever smaller sample by hash, only to learn how much would be needed."""
    held: list[pa.Array] = []
    known = pending = halvings = 0
    for ids in batches:
        held.append(_sample(ids, halvings))
        pending += _cost(held[-1])
        if pending > max(room // 4, known // 4):
            held, pending = [_unique(held)], 0
            while (known := _cost(held[0])) * 5 // 4 > max(allowance, room // 4):
                halvings += 1
                held = [_sample(held[0], halvings)]
    ids = _unique(held) if held else pa.array([], pa.int64())
    needed = _cost(ids) * 5 // 4
    return ids, max(allowance + 1, int((needed << halvings) * 1.2)) if halvings else needed


def _sample(ids: pa.Array, halvings: int) -> pa.Array:
    if not halvings or not len(ids):
        return ids
    hashes = np.empty(len(ids), np.int64)
    hashing.hashes(*hashing.id_bytes(ids), hashes)
    return ids.filter(hashes % (1 << halvings) == 0)

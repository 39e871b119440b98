"""Find the node set: in a node table, or among the endpoints of the edges."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import int64, uint64

from outcrop.pipeline.base.progress import note
from outcrop.pipeline.base.sizes import KIB, ceil_div, ranges
from outcrop.pipeline.stage import InputError
from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.ingest.nodes.id_checks import AS_TYPED, refuse_totals
from outcrop.stages.io.formats.cells import as_ids, first_refused, ids_as, is_text, kind_of
from outcrop.stages.io.formats.table import Columns, Table
from outcrop.stages.io.ids import hash_table
from outcrop.stages.io.ids.node_set import Index, NodeCount, NodeSet, spill_ids
from outcrop.stages.io.ids.numeric_ids import NUMBER, SPREADSHEET_DIGITS, as_integers, end_in_zeros

T = TypeVar("T")

GROWTH = 1.4
BYTES_TO_FIND = 32  # for each distinct id, beside two copies of it
MOST_ROWS_COUNTED = 1 << 20  # for a note: finding a line further down takes long
LEAST_SAMPLE = 256 * KIB


class _OtherKindError(Exception):
    """An id is not of the type tried. For a word among numbers, the arguments are its table, it and its row."""


def _id_batches(table: Table, columns: Sequence[int], room: int, kind: str) -> Iterator[pa.Array]:
    convert = as_integers if kind == "int64" else partial(ids_as, kind=kind)
    beside = [] if table.typed or 0 in columns else [0]
    batch: list[pa.Array] = []
    for first, batch in table.read([*columns, *beside], room):
        for cells in batch[: len(columns)]:
            ids = as_ids(cells, table, first)
            if table.typed and is_text(ids) and kind != "text":
                raise _OtherKindError
            if (alike := convert(ids)) is None:
                if table.typed or not (first or pc.match_substring_regex(ids, NUMBER).true_count):
                    raise _OtherKindError
                at = first_refused(ids, convert)
                raise _OtherKindError(table, ids[at].as_py(), first + at)
            if kind == "int64" and not (first or table.typed) and end_in_zeros(alike.to_numpy()):
                raise InputError(
                    f"{table.path}: the long ids all end in zeros after {SPREADSHEET_DIGITS} digits, as a spreadsheet "
                    f"rounds them, so several may have become one. Export the ids in full, as text. {AS_TYPED}"
                )
            yield alike
    if beside and batch:
        refuse_totals(table, first + len(batch[-1]) - 1, batch[-1])


def _in_first_kind(sources: Sequence[Columns], as_text: bool, room: int, use: Callable[[Iterator[pa.Array]], T]) -> T:
    """Call `use` on batches of the ids as integers. If one turns out to be no integer, start again with text."""

    def batches(kind: str) -> Iterator[pa.Array]:
        return (ids for source in sources for ids in _id_batches(*source, room, kind))

    for kind in () if as_text else ("int64", "uint64") if all(each.table.typed for each in sources) else ("int64",):
        try:
            return use(batches(kind))
        except _OtherKindError as error:
            if error.args:
                table, node, row = error.args
                place = table.place(row) if row < MOST_ROWS_COUNTED else table.path
                note(f"{place}: {node!r} is no plain integer, so all ids are text")
    return use(batches("text"))


def _names(sources: Sequence[Columns]) -> str:
    names = list(dict.fromkeys(each.table.path.name for each in sources))
    return " and ".join(names) if len(names) < 3 else f"{names[0]} and {len(names) - 1:,} other tables"


def listed_nodes(table: Table, column: int, as_text: bool, folder: Path, room: int) -> NodeSet:
    use = partial(spill_ids, origin=f"the ids in {table.path.name}", folder=folder, room=room // 8)
    return _in_first_kind([Columns(table, [column])], as_text, room // 2, use)


def endpoint_nodes(
    sources: Sequence[Columns], as_text: bool, allowance: int, folder: Path, room: int
) -> tuple[NodeSet | None, int]:
    """Return the distinct endpoints, sorted, and the bytes that finding them takes; no nodes if over `allowance`."""
    find = partial(_distinct, allowance=allowance, spare=room // 2)
    ids, needed = _in_first_kind(sources, as_text, room // 2, find)
    if needed > allowance:
        return None, needed
    return spill_ids(_sorted(ids, room), f"the ids in {_names(sources)}", folder, room // 8), needed


def _sorted(ids: pa.Array, room: int) -> Iterator[pa.Array]:
    order = pc.sort_indices(ids)
    each = max(256, 4 * ids.nbytes // max(1, len(ids)))
    return (ids.take(order[low:high]) for low, high in ranges(0, len(ids), max(1, room // each)))


def with_endpoints(
    nodes: NodeSet, sources: Sequence[Columns], allowance: int, folder: Path, room: int
) -> tuple[NodeSet | None, int]:
    """Like `endpoint_nodes`, but the `nodes` come first, in their order."""
    index = Index(nodes)
    unknown = (ids for source in sources for ids in _unknown_ids(index, *source, room // 2))
    ids, needed = _distinct(unknown, allowance, room // 2)
    if needed > allowance or not len(ids):
        return None if needed > allowance else nodes, needed
    batches = chain(index.batches(max(1, room // 1024)), _sorted(ids, room // 2))
    found = spill_ids(batches, f"{nodes.origin}, and {len(ids):,} more from {_names(sources)}", folder, room // 8)
    return replace(found, added=len(ids)), needed


def _unknown_ids(index: Index, table: Table, columns: Sequence[int], room: int) -> Iterator[pa.Array]:
    for first, batch in table.read(columns, room):
        for cells in batch:
            ids, rows = as_ids(cells, table, first), np.flatnonzero(index.rows_if_known(cells, table, first) < 0)
            if (alike := index.alike(unknown := ids.take(rows))) is None:
                at = first_refused(unknown, index.alike)
                raise InputError(
                    f"{table.place(first + int(rows[at]))}: {unknown[at].as_py()!r} cannot be added to nodes that are "
                    f"whole numbers. Mend or remove the row. {AS_TYPED}"
                )
            yield alike


def count_endpoints(sources: Sequence[Columns], as_text: bool, room: int) -> NodeCount:
    """Return, from a sample, at least the distinct endpoints and the bytes that indexing and finding them take."""
    find = partial(_distinct, allowance=room, spare=room // 2)
    sample, needed = _in_first_kind(sources, as_text, room // 2, find)
    size = len(hash_table.id_bytes(sample)[1])
    scale = needed / max(1, 2 * size + BYTES_TO_FIND * len(sample))
    count, batches = round(scale * len(sample)), ceil_div(needed, 7)  # an eighth of the whole is for batches
    return NodeCount(count, hash_table.table_bytes(count, round(scale * size)), needed + batches)


class _DistinctIds:
    """A hash table of distinct ids that grows."""

    def __init__(self) -> None:
        self.count = 0
        self._offsets, self._data, self._slots = np.zeros(1, np.int64), np.zeros(0, np.uint8), np.full(1, -1, np.int32)

    @property
    def needed(self) -> int:
        """Return the most that these ids take: while the table grows, as they are sorted, or once indexed."""
        return 2 * int(self._offsets[self.count]) + BYTES_TO_FIND * self.count

    def contents(self) -> tuple[np.ndarray, np.ndarray]:
        return self._offsets[: self.count + 1], self._data[: self._offsets[self.count]]

    def add(self, offsets: np.ndarray, data: np.ndarray, halvings: int) -> None:
        if (size := int(self._offsets[self.count]) + len(data)) > len(self._data):
            self._data.resize(int(size * GROWTH), refcheck=False)
        if (count := self.count + len(offsets)) > len(self._offsets):
            self._offsets.resize(int(count * GROWTH), refcheck=False)
            self._slots.resize(hash_table.slot_count(len(self._offsets)), refcheck=False)
            hash_table.fill(self._slots, *self.contents())
        table = self._slots, self._offsets, self._data, self.count
        self.count = hash_table.probe(*table, offsets, data, hash_table.APPEND, halvings, hash_table.NO_ROWS)

    def sampled(self, halvings: int) -> "_DistinctIds":
        sample, (offsets, data) = _DistinctIds(), self.contents()
        for low, high in ranges(0, self.count, 4096):
            sample.add(offsets[low : high + 1] - offsets[low], data[offsets[low] : offsets[high]], halvings)
        return sample


def _without_small_repeats(batches: Iterator[pa.Array], room: int) -> Iterator[pa.Array]:
    """Most integer ids are small, and a bit for each finds their repeats far sooner than hashing does."""
    seen = np.zeros(room // 8, np.uint64)
    for ids in batches:
        if kind_of(ids) == "int64":
            fresh = np.empty(len(ids), np.int64)
            ids = pa.array(fresh[: _keep_unseen(ids.to_numpy(), seen, fresh)])
        yield ids


@kernel(given(int64), uint64[::1], int64[::1])
def _keep_unseen(ids: np.ndarray, seen: np.ndarray, fresh: np.ndarray) -> int:
    count = 0
    for value in ids:
        word, bit = np.uint64(value) >> np.uint64(6), np.uint64(1) << np.uint64(value & 63)
        if word < len(seen):
            if seen[word] & bit:
                continue
            seen[word] |= bit
        fresh[count] = value
        count += 1
    return count


def _distinct(batches: Iterator[pa.Array], allowance: int, spare: int) -> tuple[pa.Array, int]:
    """Return the distinct ids and the bytes needed. Beyond `allowance`, only a sample is kept, to estimate those."""
    table, kind, halvings = _DistinctIds(), "int64", 0
    for ids in _without_small_repeats(batches, spare):
        kind = kind_of(ids)
        table.add(*hash_table.id_bytes(ids), halvings)
        while table.needed > max(allowance, LEAST_SAMPLE):
            halvings += 2
            table = table.sampled(halvings)
    needed = max(allowance + 1, (table.needed << halvings) * 9 // 8) if halvings else table.needed
    return hash_table.from_bytes(*table.contents(), kind), needed

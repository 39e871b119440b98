"""Find the node set: in a node table, or among the endpoints of the edges."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from traceback import clear_frames
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import int64, uint64

from outcrop.pipeline.base.progress import note
from outcrop.pipeline.base.sizes import KIB, ceil_div, ranges
from outcrop.pipeline.base.threads import in_rounds
from outcrop.pipeline.stage import InputError
from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.ingest.nodes.id_checks import AS_TYPED, refuse_totals
from outcrop.stages.io.formats.cells import as_ids, first_refused, ids_as, is_text, kind_of
from outcrop.stages.io.formats.table import Columns, Part, Table, converted, in_row_order
from outcrop.stages.io.ids import hash_table
from outcrop.stages.io.ids.node_set import Index, NodeCount, NodeSet, spill_ids
from outcrop.stages.io.ids.numeric_ids import NUMBER, SPREADSHEET_DIGITS, as_integers, end_in_zeros

T = TypeVar("T")
Streams = Iterable[Sequence[Iterator[pa.Array]]]  # for each table, the ids of each part

GROWTH = 1.4
BYTES_TO_FIND = 32  # for each distinct id, beside two copies of it
LEAST_SAMPLE = 256 * KIB


class _OtherKindError(InputError):
    """An id is not of the type tried. For a word among numbers, the arguments are its table, it and its row."""


def _as_kind(table: Table, kind: str, first: int, batch: list[pa.Array]) -> list[pa.Array]:
    convert, found = as_integers if kind == "int64" else partial(ids_as, kind=kind), []
    for ids in (as_ids(cells, table, first) for cells in batch):
        alike = None if table.typed and is_text(ids) and kind != "text" else convert(ids)
        if alike is None and table.typed:
            raise _OtherKindError
        if alike is None:
            at = first_refused(ids, convert)
            raise _OtherKindError(table, ids[at].as_py(), first + at)
        found.append(alike)
    return found


def _id_batches(
    table: Table, columns: Sequence[int], part: Part | None, room: int, kind: str, last_row: list[tuple[int, str]]
) -> Iterator[pa.Array]:
    """If the first column is not among `columns`, `last_row` gets the number and the first cell of the part's last."""
    beside = [] if table.typed or 0 in columns else [0]
    for first, batch in table.read([*columns, *beside], room, part):
        own, opens_numbers = batch[: len(columns)], kind == "int64" and not (first or table.typed)
        if opens_numbers and not all(pc.match_substring_regex(cells, NUMBER).true_count for cells in own):
            raise _OtherKindError
        for ids in chain.from_iterable(in_row_order(partial(_as_kind, table, kind), first, own)):
            if opens_numbers and end_in_zeros(ids.to_numpy()):
                raise InputError(
                    f"{table.path}: the long ids all end in zeros after {SPREADSHEET_DIGITS} digits, as a spreadsheet "
                    f"rounds them, so several may have become one. Export the ids in full, as text. {AS_TYPED}"
                )
            yield ids
        if beside:
            last_row[:] = [(first + len(batch[-1]) - 1, batch[-1][-1].as_py())]


def _in_first_kind(
    sources: Sequence[Columns], as_text: bool, readers: int, room: int, use: Callable[[Streams], T]
) -> T:
    """Call `use` on batches of the ids as integers. If one turns out to be no integer, start again with text."""

    def batches(kind: str) -> Streams:
        for source in sources:
            shares = source.table.for_threads(readers, room)
            lasts = [list[tuple[int, str]]() for _ in shares]
            yield [_id_batches(*source, *share, kind, last) for share, last in zip(shares, lasts, strict=True)]
            for last in [*chain(*lasts)][-1:]:  # the last part may have only empty rows
                refuse_totals(source.table, *last, room)

    for kind in () if as_text else ("int64", "uint64") if all(each.table.typed for each in sources) else ("int64",):
        try:
            return use(batches(kind))
        except _OtherKindError as error:
            clear_frames(error.__traceback__)  # they refer to each other, and hold the ids found so far
            if error.args:
                table, node, row = error.args
                note(f"{table.place(row)}: {node!r} is no plain integer, so all ids are text")
    return use(batches("text"))


def _names(sources: Sequence[Columns]) -> str:
    names = list(dict.fromkeys(each.table.path.name for each in sources))
    return " and ".join(names) if len(names) < 3 else f"{names[0]} and {len(names) - 1:,} other tables"


def listed_nodes(table: Table, column: int, as_text: bool, folder: Path, room: int) -> NodeSet:
    def use(streams: Streams) -> NodeSet:
        batches = (ids for parts in streams for part in parts for ids in part)
        return spill_ids(batches, f"the ids in {table.path.name}", folder, room // 8)

    return _in_first_kind([Columns(table, [column])], as_text, 1, room // 2, use)


def endpoint_nodes(
    sources: Sequence[Columns], as_text: bool, readers: int, allowance: int, folder: Path, room: int
) -> tuple[NodeSet | None, int]:
    """Return the distinct endpoints, sorted, and the bytes that finding them takes; no nodes if over `allowance`."""
    find = partial(_distinct, allowance=allowance, spare=room // 2)
    ids, needed = _in_first_kind(sources, as_text, readers, room // 2, find)
    if needed > allowance:
        return None, needed
    return spill_ids(_sorted(ids, room), f"the ids in {_names(sources)}", folder, room // 8), needed


def _sorted(ids: pa.Array, room: int) -> Iterator[pa.Array]:
    order = pc.sort_indices(ids)
    each = max(256, 4 * ids.nbytes // max(1, len(ids)))
    return (ids.take(order[low:high]) for low, high in ranges(0, len(ids), max(1, room // each)))


def with_endpoints(
    nodes: NodeSet, sources: Sequence[Columns], readers: int, allowance: int, folder: Path, room: int
) -> tuple[NodeSet | None, int]:
    """Like `endpoint_nodes`, but the `nodes` come first, in their order."""
    index = Index(nodes)
    unknown = (
        [_unknown_ids(index, *source, *share) for share in source.table.for_threads(readers, room // 2)]
        for source in sources
    )
    ids, needed = _distinct(unknown, allowance, room // 2)
    if needed > allowance or not len(ids):
        return None if needed > allowance else nodes, needed
    batches = chain(index.batches(max(1, room // 1024)), _sorted(ids, room // 2))
    found = spill_ids(batches, f"{nodes.origin}, and {len(ids):,} more from {_names(sources)}", folder, room // 8)
    return replace(found, added=len(ids)), needed


def _unknown_ids(
    index: Index, table: Table, columns: Sequence[int], part: Part | None, room: int
) -> Iterator[pa.Array]:
    def unknown_in(cells: pa.Array, first: int) -> pa.Array:
        ids, rows = as_ids(cells, table, first), np.flatnonzero(index.rows_if_known(cells, table, first) < 0)
        if (alike := index.alike(unknown := ids.take(rows))) is None:
            at = first_refused(unknown, index.alike)
            raise InputError(
                f"{table.place(first + int(rows[at]))}: {unknown[at].as_py()!r} cannot be added to nodes that are "
                f"whole numbers. Mend or remove the row. {AS_TYPED}"
            )
        return alike

    batches = table.read(columns, room, part)
    return chain.from_iterable(converted(lambda first, batch: [unknown_in(cells, first) for cells in batch], batches))


def count_endpoints(sources: Sequence[Columns], as_text: bool, room: int) -> NodeCount:
    """Return, from a sample, at least the distinct endpoints and the bytes that indexing and finding them take."""
    find = partial(_distinct, allowance=room, spare=room // 2)
    sample, needed = _in_first_kind(sources, as_text, 1, room // 2, find)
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

    def absent(self, ids: pa.Array) -> pa.Array:
        return ids.filter(hash_table.look_up(self._slots, self._offsets, self._data, ids) < 0)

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


def _distinct(streams: Streams, allowance: int, spare: int) -> tuple[pa.Array, int]:
    """Return the distinct ids and the bytes needed. Beyond `allowance`, only a sample is kept, to estimate those.

    Several readers look their ids up side by side, which leaves one thread only the new ones to add.
    """
    table, kind, halvings = _DistinctIds(), "int64", 0

    def sifted(ids: pa.Array) -> pa.Array:
        has_bits = kind_of(ids) == "int64" and ids.to_numpy().view(np.uint64).max(initial=0) < 8 * spare
        return ids if has_bits else table.absent(ids)

    batches = (in_rounds([map(sifted, each) for each in parts] if parts[1:] else parts) for parts in streams)
    for ids in _without_small_repeats(chain.from_iterable(batches), spare):
        kind = kind_of(ids)
        table.add(*hash_table.id_bytes(ids), halvings)
        while table.needed > max(allowance, LEAST_SAMPLE):
            halvings += 2
            table = table.sampled(halvings)
    needed = max(allowance + 1, (table.needed << halvings) * 9 // 8) if halvings else table.needed
    return hash_table.from_bytes(*table.contents(), kind), needed

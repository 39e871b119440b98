"""The node set: the user's id of each row, the row of each id, and the bytes that this index takes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.memory.disk import DiskArray, Spool, spill
from outcrop.pipeline.stage import InputError
from outcrop.pipeline.store.arrays import ColdArray
from outcrop.stages.graph.facts import MAX_NODES
from outcrop.stages.io.formats.array import to_arrow
from outcrop.stages.io.formats.cells import as_ids, first_refused, ids_as, is_text, kind_of
from outcrop.stages.io.formats.table import Table
from outcrop.stages.io.ids import hash_table
from outcrop.stages.io.ids.numeric_ids import NUMBER, as_integers


@dataclass(frozen=True)
class NodeSet:
    """Consecutive integers from `first`, or any ids, spilled with the slots of their hash table."""

    count: int
    origin: str  # completes "the nodes are ..."
    first: int = 0
    kind: str = "int64"  # one of `ID_TYPES`
    by_rows: bool = False  # no file lists the nodes: there is one for each row of the features or labels
    content: str = ""  # a hash of the ids
    offsets: DiskArray | None = None
    data: DiskArray | None = None
    slots: DiskArray | None = None
    added: int = 0  # the last ones, which occur only in the edges

    def __post_init__(self) -> None:
        if not 0 < self.count <= MAX_NODES:
            raise InputError(f"the nodes are {self.origin}: {self.count:,}. A graph needs 1 to {MAX_NODES:,}.")

    @property
    def identity(self) -> list[int | str]:
        return [self.count, self.first, self.kind, self.content]

    @property
    def index_bytes(self) -> int:
        return 0 if self.data is None else hash_table.table_bytes(self.count, self.data.nbytes)

    def indexed(self, place: Callable[[int], str], folder: Path, room: int) -> "NodeSet":
        """Build the hash table, and refuse an id that is listed twice."""
        if self.offsets is None or self.data is None:
            return self
        slots = np.empty(hash_table.slot_count(self.count), np.int32)
        offsets, data = self.offsets.read(), self.data.read()
        if (second := hash_table.fill(slots, offsets, data)) < self.count:
            repeated = hash_table.from_bytes(offsets, data, self.kind)[second : second + 1]
            node, first = repeated[0].as_py(), int(hash_table.look_up(slots, offsets, data, repeated)[0])
            spellings = "" if self.kind == "text" else f", or if {node} and {node}.0 are two nodes, set `ids: text`"
            raise InputError(
                f"{place(second)}: id {node!r} is already on {place(first)}. List each node once{spellings}."
            )
        return replace(self, slots=spill(folder, slots, room // 2))

    def read(self, low: int, high: int) -> np.ndarray:
        if self.offsets is None or self.data is None:
            return np.arange(low, high) + self.first
        offsets = self.offsets.read(low, high + 1)
        data = self.data.read(int(offsets[0]), int(offsets[-1]))
        ids = hash_table.from_bytes(offsets - offsets[0], data, self.kind)
        return np.array(ids.to_pylist(), np.dtypes.StringDType()) if self.kind == "text" else ids.to_numpy()

    def store(self, target: ColdArray, room: int) -> None:
        size = 0 if self.data is None else self.data.nbytes
        target.write(self.count, str if self.kind == "text" else self.kind, self.read, size, room)


class Index:
    """A node set loaded for looking up ids. It takes `NodeSet.index_bytes` of memory."""

    def __init__(self, nodes: NodeSet) -> None:
        self.nodes = nodes
        self._table = [array.read() for array in (nodes.slots, nodes.offsets, nodes.data) if array is not None]

    def batches(self, rows: int) -> Iterator[pa.Array]:
        nodes = self.nodes
        ids = hash_table.from_bytes(self._table[1], self._table[2], nodes.kind) if self._table else None
        for low, high in ranges(0, nodes.count, rows):
            yield pa.array(np.arange(low, high) + nodes.first) if ids is None else ids[low:high]

    def find(self, ids: pa.Array) -> np.ndarray:
        """Return each id's row, or -1. In a long list, the rows after the first -1 may be -1 too."""
        nodes = self.nodes
        alike = ids_as(ids, nodes.kind)
        if alike is None:  # some id is of another kind, so no node
            at = first_refused(ids, lambda part: ids_as(part, nodes.kind))
            after = self.find(ids[at + 1 :]) if len(ids) < 16 else np.full(len(ids) - at - 1, -1)
            return np.concatenate([self.find(ids[:at]), [-1], after])
        if not self._table:
            values = alike.to_numpy()
            if len(values) and nodes.first <= values.min() and values.max() < nodes.first + nodes.count:
                return values - nodes.first if nodes.first else values
            inside = (values >= nodes.first) & (values <= nodes.first + nodes.count - 1)
            return np.where(inside, values - nodes.first, -1)
        slots, offsets, data = self._table
        return hash_table.look_up(slots, offsets, data, alike)

    def rows_if_known(self, cells: pa.Array, table: Table, first: int) -> np.ndarray:
        """Return the row of each id in a column, or -1 if it is empty or no node. A garbled number is refused."""
        if cells.null_count == len(cells):
            return np.full(len(cells), -1)
        if pa.types.is_floating(cells.type):
            cells = pc.if_else(pc.is_nan(cells), None, cells)
        given = cells.is_valid().to_numpy(zero_copy_only=False)
        ids = as_ids(cells.fill_null(pa.scalar(0).cast(cells.type)) if cells.null_count else cells, table, first)
        if (alike := self.alike(ids)) is None:
            if is_text(ids):
                given = given & (numeric := pc.match_substring_regex(ids, NUMBER)).to_numpy(zero_copy_only=False)
                ids = pc.if_else(numeric, ids, pa.scalar("0", ids.type))
            if (alike := self.alike(ids)) is None:
                raise self._unknown(ids, first_refused(ids, self.alike), table, first)
        return np.where(given, self.find(alike), -1)

    def alike(self, ids: pa.Array) -> pa.Array | None:
        return as_integers(ids) if self.nodes.kind == "int64" else ids_as(ids, self.nodes.kind)

    def rows(self, cells: pa.Array, table: Table, first: int, advice: str = "") -> np.ndarray:
        """Return the row of each id in a column, all of which must be nodes. `advice` ends the error if one is not."""
        nodes, ids = self.nodes, as_ids(cells, table, first)
        if nodes.kind == "int64" and (integers := as_integers(ids)) is None:
            raise self._unknown(ids, first_refused(ids, as_integers), table, first)
        rows = self.find(integers if nodes.kind == "int64" else ids)
        if len(rows) and rows.min() < 0:
            raise self._unknown(ids, int(rows.argmin()), table, first, advice)
        return rows

    def _unknown(self, ids: pa.Array, at: int, table: Table, first: int, more: str = "") -> InputError:
        nodes, node = self.nodes, ids[at].as_py()
        advice = f"Add the node, or remove the row. {more}".rstrip()
        if (integer := as_integers(ids[at : at + 1])) is None and nodes.kind != "text":
            advice = "Write ids as whole numbers with all their digits, or remove the row."
        elif nodes.by_rows and integer is not None:
            likely = 1 if integer[0].as_py() == nodes.count and not nodes.first else "ID"
            advice = (
                f"If row 0 belongs to another id than {nodes.first}, set `first_id: {likely}`. If the ids are not "
                "consecutive, list them in `nodes`, in the order of the rows."
            )
        elif first + at == 0 and str(node) in ("0", "1") and not (table.typed or any(table.names)):
            advice = "If this row is the header that pandas writes, set the file's `header: true`."
        return InputError(f"{table.place(first + at)}: unknown node {node!r}; the nodes are {nodes.origin}. {advice}")


def spill_ids(batches: Iterable[pa.Array], origin: str, folder: Path, room: int) -> NodeSet:
    """Make a node set of ids of one kind, in the order given. It still has to be indexed."""
    ends, data = Spool(folder, np.int64, room // 2), Spool(folder, np.uint8, room // 2)
    ends.append(np.zeros(1))
    hashes = xxhash.xxh3_128(), xxhash.xxh3_128()
    count = size = first = 0
    kind, consecutive = "int64", True
    for ids in filter(len, batches):
        offsets, values = hash_table.id_bytes(ids)
        for spool, running, part in zip((ends, data), hashes, (offsets[1:] + size, values), strict=True):
            spool.append(part)
            running.update(part.data)
        kind = kind_of(ids)
        if consecutive := consecutive and kind == "int64":
            integers = ids.to_numpy()
            first = first if count else int(integers[0])
            consecutive = int(integers[0]) == first + count and int(integers[-1]) - int(integers[0]) == len(ids) - 1
            consecutive = consecutive and bool((np.diff(integers) == 1).all())
        count, size = count + len(ids), size + len(values)
    spills = ends.close(), data.close()
    if consecutive:
        for array in spills:
            array.delete()
        return NodeSet(count, origin, first)
    content = "".join(running.hexdigest() for running in hashes)
    return NodeSet(count, origin, kind=kind, content=content, offsets=spills[0], data=spills[1])


class NodeCount(NamedTuple):
    nodes: int
    index_bytes: int = 0
    finding_bytes: int = 0  # where the ids have to be found among the edges


def count_ids(batches: Iterable[pa.Array], typed: bool = True, as_text: bool = False) -> NodeCount:
    """Count distinct ids. Consecutive integers need no index. Unless the ids are `typed`, text may spell integers."""
    count, text_bytes, first, integers, consecutive = 0, 0, 0, not as_text, True
    for ids in filter(len, batches):
        numbers = as_integers(ids) if integers and not (typed and is_text(ids)) else None
        integers = numbers is not None
        if consecutive and numbers is not None:
            first = first if count else numbers[0].as_py()
            consecutive = np.array_equal(numbers.to_numpy() - first, np.arange(count, count + len(ids)))
        if is_text(ids) or as_text:
            text_bytes += pc.sum(pc.binary_length(ids.cast(pa.large_string()))).as_py()
        count += len(ids)
    index_bytes = 0 if integers and consecutive else hash_table.table_bytes(count, max(8 * count, text_bytes))
    return NodeCount(count, index_bytes)


def count_stored(ids: ColdArray) -> NodeCount:
    return count_ids(to_arrow(batch) for _, batch in ids.batches())

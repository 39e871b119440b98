"""The edge table: which of its columns mean what."""

import re
from dataclasses import dataclass, field

from outcrop.pipeline.errors import InputError
from outcrop.stages.ingest.formats.array import Array, ArrayTable
from outcrop.stages.ingest.formats.npz import SparseFile, SparseTable
from outcrop.stages.ingest.formats.opening import open_array
from outcrop.stages.ingest.formats.preamble import Preamble, open_edge_list
from outcrop.stages.ingest.formats.table import Expected, Promise, Table
from outcrop.stages.ingest.formats.text import TextTable
from outcrop.stages.ingest.keys import ARRAYS, EdgeFile

SOURCE_NAMES, TARGET_NAMES = {"src", "source", "from"}, {"dst", "dest", "destination", "target", "to"}


def _plain(name: str) -> str:
    """Reduce `FromNodeId` or `source_id` to the word that matters."""
    return re.sub(r"[\W_]|node|vertex|id", "", name.lower())


def find_endpoints(names: list[str]) -> tuple[int, int] | None:
    src, dst = (
        [at for at, name in enumerate(names) if _plain(name) in words] for words in (SOURCE_NAMES, TARGET_NAMES)
    )
    return (src[0], dst[0]) if src and dst else None


def open_edge_table(file: EdgeFile, promised: Promise | None = None) -> tuple[Table, Preamble]:
    if file.kind in ARRAYS:
        return _as_table(open_array(file))
    named = {name.lower() for name in (file.src, file.dst, file.weight) if isinstance(name, str)}

    def is_header(cells: list[str]) -> bool:
        return bool(find_endpoints(cells) or (named and named <= set(map(str.lower, cells))))

    return open_edge_list(file, Expected(2, is_header), promised)


def _as_table(array: Array | SparseFile) -> tuple[Table, Preamble]:
    if isinstance(array, SparseFile):
        if array.shape[0] != array.shape[1]:
            raise InputError(f"{array.path} has shape {array.shape}. An adjacency matrix must be square.")
        return SparseTable(array), Preamble("its shape", array.dtype.kind != "b", nodes=array.shape[0])
    if len(array.shape) != 2 or 2 not in array.shape:
        raise InputError(f"{array.path} has shape {array.shape}; edges are (2, E) or (E, 2). Reshape it.")
    return ArrayTable(array.transposed() if array.shape[0] == 2 else array), Preamble()


@dataclass(frozen=True)
class EdgeTable:
    table: Table
    src: int
    dst: int
    weight: int | None
    preamble: Preamble = field(default_factory=Preamble)

    @classmethod
    def open(cls, file: EdgeFile, promised: Promise | None = None) -> "EdgeTable":
        table, preamble = open_edge_table(file, promised)
        if file.src is None and file.dst is None:
            _refuse_doubtful_default(table)
        src = table.column(0 if file.src is None else file.src, "edges.src")
        dst = table.column(1 if file.dst is None else file.dst, "edges.dst")
        if src == dst:
            raise InputError(f"{file.path}: both endpoints are {table.describe(src)}. Set `edges.src` and `edges.dst`.")
        wanted = 2 if file.weight is None and preamble.weighted else file.weight
        weight = None if wanted is None or wanted is False else table.column(wanted, "edges.weight")
        if weight in (src, dst):
            raise InputError(
                f"{file.path}: {table.describe(weight)} is the weight and an endpoint. Set `edges.src` and `edges.dst`."
            )
        return cls(table, src, dst, weight, preamble)

    def describe(self) -> list[str]:
        table, used = self.table, (self.src, self.dst, self.weight)
        words = [f"from {table.describe(self.src)} to {table.describe(self.dst)}"]
        words.append("no weights" if self.weight is None else f"weights in {table.describe(self.weight)}")
        if unused := [column for column in range(len(table.names)) if column not in used]:
            words.append(f"not read: {table.describe(*unused)}")
        if not (table.typed or any(table.names) or self.preamble.origin):
            words.append("no header, so the first row is an edge")
        if self.preamble.mirror:
            words.append(f"each entry stands for its reverse too, as {self.preamble.origin} says")
        lines = [f"{table.path.name}: {'; '.join(words)}"]
        if table.header_is_guess:
            warning, row = "warning: " * table.header_is_doubtful, table.describe(self.src, self.dst)
            lines.append(
                f"{warning}{table.path.name}: the first row, {row}, was taken for a header. "
                "If it is an edge, set `edges.header: false`"
            )
        return lines


def _refuse_doubtful_default(table: Table) -> None:
    """The endpoints default to the first two columns, unless the header says otherwise."""
    if len(table.names) > 4 and isinstance(table, TextTable) and not any(table.names) and table.count(3) == 2:
        raise InputError(
            f"{table.path} has 2 rows of {len(table.names)} values, as a (2, E) array would. Save its transpose; or if "
            "these are two edges, set `edges.src` and `edges.dst`."
        )
    first_two = find_endpoints(table.names[:2]) == (0, 1)
    row_numbers = len(table.names) > 2 and 0 in table.row_numbers()
    if row_numbers or (not first_two and (table.reordered or find_endpoints(table.names))):
        raise InputError(
            f"{table.path} has the columns {table.names}, and the first two do not look like source and target. "
            "Name them in `edges.src` and `edges.dst`."
        )

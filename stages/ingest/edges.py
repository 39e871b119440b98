"""The edge table: which columns mean what, and its rows as entries of the adjacency."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from outcrop.pipeline.errors import InputError
from outcrop.stages.graph.runs import NO_VALUES
from outcrop.stages.graph.sorting import Entries
from outcrop.stages.ingest import EdgeFile
from outcrop.stages.ingest.cells import as_weights
from outcrop.stages.ingest.ids import Index, NodeSet
from outcrop.stages.ingest.tables import NpyTable, Part, SparseTable, Table, open_table

SOURCE_NAMES, TARGET_NAMES = ("src", "source", "from"), ("dst", "target", "to")


@dataclass(frozen=True)
class EdgeTable:
    table: Table
    src: int
    dst: int
    weight: int | None

    @classmethod
    def open(cls, file: EdgeFile) -> "EdgeTable":
        names = [name.lower() for name in (file.src, file.dst, file.weight) if isinstance(name, str)]
        table = open_table(file, {*SOURCE_NAMES, *TARGET_NAMES, *names}, least_columns=2)
        weight = file.weight
        if isinstance(table, NpyTable):
            shape = table.array.shape
            if len(shape) != 2 or 2 not in shape:
                raise InputError(f"{file.path} has shape {shape}; edges are (2, E) or (E, 2). Reshape it.")
            table = NpyTable(table.array.transposed()) if shape[0] == 2 else table
        elif isinstance(table, SparseTable):
            if table.matrix.shape[0] != table.matrix.shape[1]:
                raise InputError(f"{file.path} has shape {table.matrix.shape}. An adjacency matrix must be square.")
            weight = 2 if weight is None and table.matrix.dtype.kind != "b" else weight
        elif file.src is None and file.dst is None:
            _refuse_doubtful_default(table)
        src = table.column(0 if file.src is None else file.src, "edges.src")
        dst = table.column(1 if file.dst is None else file.dst, "edges.dst")
        if src == dst:
            raise InputError(f"{file.path}: both endpoints are {table.describe(src)}. Set `edges.src` and `edges.dst`.")
        return cls(table, src, dst, None if weight is None else table.column(weight, "edges.weight"))

    def describe(self) -> str:
        weights = "no weights" if self.weight is None else f"weights in {self.table.describe(self.weight)}"
        src, dst = self.table.describe(self.src), self.table.describe(self.dst)
        return f"{self.table.path.name}: from {src} to {dst}, {weights}"

    def entries(self, nodes: NodeSet, part: Part | None, room: int) -> Iterator[Entries]:
        index = Index(nodes)
        self._refuse_edge_as_header(index)
        columns = [self.src, self.dst] if self.weight is None else [self.src, self.dst, self.weight]
        for first, (src, dst, *weight) in self.table.read(columns, room, part):
            sources, targets = index.rows(src, self.table, first), index.rows(dst, self.table, first)
            yield targets, sources, as_weights(weight[0], self.table, first) if weight else NO_VALUES

    def _refuse_edge_as_header(self, index: Index) -> None:
        names = [self.table.names[self.src], self.table.names[self.dst]]
        if self.table.header_is_guess and index.find(pa.array(names, pa.large_string())).max() >= 0:
            raise InputError(
                f"{self.table.path}: the first row, {names[0]!r} and {names[1]!r}, could be a header or an edge. "
                "Set `edges.header` to true or false."
            )


def _refuse_doubtful_default(table: Table) -> None:
    """The endpoints default to the first two columns, unless the header says otherwise."""
    src, dst = table.find(*SOURCE_NAMES), table.find(*TARGET_NAMES)
    row_numbers = len(table.names) > 2 and not table.names[0] and any(table.names)
    if row_numbers or (src is not None and dst is not None and (src, dst) != (0, 1)):
        raise InputError(
            f"{table.path} has the columns {table.names}, and the first two do not look like source and target. "
            "Name them in `edges.src` and `edges.dst`."
        )

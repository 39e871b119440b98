"""Move a graph's edges to their rows and columns in one side's sheets, ready to be sorted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from outcrop.pipeline.store.arrays import ColdArray
from outcrop.stages.graph.edge_sets import Sheet
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.jit.gather import gather
from outcrop.stages.graph.permutation import inverse
from outcrop.stages.graph.sort.external_sort import Entries, EntrySource
from outcrop.stages.graph.sort.payload import Payload
from outcrop.stages.graph.sort.runs import NO_VALUES


@dataclass(frozen=True)
class Placement:
    """Rows are those of the tall matrix that `Sheet.first_row` counts in, and columns are local to their band."""

    orders: Sequence[ColdArray]  # of each node type
    firsts: Sequence[int]
    transposed: bool
    # For the edge types' own sheets and then for any pools, (3, edge types): the first row or -1, rows and band width.
    tables: Sequence[np.ndarray]
    banded: bool
    given: Payload | None  # what the edges come with
    kept: Payload | None  # what their tiles need of it
    typed: bool

    @classmethod
    def of(
        cls, graph: GraphFacts, sheets: Sequence[Sheet], orders: Sequence[ColdArray], given: Payload | None
    ) -> "Placement":
        tables, pooled = np.full((2, 3, len(graph.links)), -1), any(sheet.links[1:] for sheet in sheets)
        for sheet in sheets:
            tables[int(len(sheet.links) > 1)].T[list(sheet.links)] = sheet.first_row, sheet.rows, sheet.band_width
        kept = given if pooled or graph.edge_features or not graph.node_types else None
        banded, typed = any(sheet.bands > 1 for sheet in sheets), bool(graph.node_types)
        return cls(
            orders, graph.firsts, sheets[0].side == "out", list(tables[: 1 + pooled]), banded, given, kept, typed
        )

    def _positions(self) -> np.ndarray:
        """Return each ingest row's position among the nodes of its type."""
        positions = np.empty(self.firsts[-1], np.int32)
        for (low, high), order in zip(pairwise(self.firsts), self.orders, strict=True):
            inverse(order.load(), positions[low:high])
        return positions

    def entries(self, source: EntrySource, room: int) -> Iterator[Entries]:
        positions = self._positions()
        for targets, sources, values in source(room // (1 + self.typed)):
            ends = gather(positions, targets), gather(positions, sources)
            links: Any = values[:, self.given.features].view(np.int32) if self.given and self.typed else 0
            if self.given and not self.kept:
                values = values[:, -1].copy() if self.given.weighted else NO_VALUES
            for table in self.tables:
                yield self._placed(table, links, *ends[:: -1 if self.transposed else 1], values=values)

    def _placed(self, table: np.ndarray, links: Any, *ends: np.ndarray, values: np.ndarray) -> Entries:
        rows, columns = ends
        if table[0].min() < 0:
            present = np.flatnonzero(table[0][links] >= 0)
            rows, columns, links = rows[present], columns[present], links[present]
            values = values[present] if len(values) else values
        if self.banded:
            bands = columns // (widths := table[2].astype(np.int32)[links])  # several times as fast as `divmod`
            rows, columns = bands * table[1][links] + rows, columns - bands * widths
        return rows + table[0][links], columns, values

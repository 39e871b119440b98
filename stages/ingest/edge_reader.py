"""Read the rows of one edge type, with their weights, features and types."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from outcrop.pipeline.base.errors import placed
from outcrop.stages.graph.edge_data import EdgeBatch
from outcrop.stages.graph.sort.external_sort import Entries, Rules
from outcrop.stages.graph.sort.runs import NO_VALUES
from outcrop.stages.ingest.edges.edge_table import UNKNOWN, EdgeTable
from outcrop.stages.ingest.edges.relations import Relations, names_bytes
from outcrop.stages.ingest.edges.shares import Ends
from outcrop.stages.ingest.inputs.edge_values import (
    EncodedColumns,
    FeatureColumns,
    RowCursor,
    finite_features,
    whole_types,
)
from outcrop.stages.ingest.inputs.type_names import Triple
from outcrop.stages.io.formats.array import Array
from outcrop.stages.io.formats.cells import as_weights
from outcrop.stages.io.formats.table import BYTES_PER_CELL, Part, converted
from outcrop.stages.io.ids.node_set import Index


@dataclass(frozen=True)
class EdgeReader:
    """Reads one edge type."""

    edges: EdgeTable
    ends: Ends
    parts: list[Part | None]
    drops: bool = False  # an edge that names no node is left out
    firsts: tuple[int, int] = (0, 0)  # the rows at which the types of its source and its target begin
    kind: int = 0
    triple: Triple = ("", "", "")
    spans: Sequence[tuple[int, int]] = ()  # the arrays' rows that belong to each part
    columns: FeatureColumns | EncodedColumns | None = None
    features: Array | None = None
    types: Array | None = None
    relations: Relations | None = None
    type_count: int = 0

    @property
    def working_bytes(self) -> int:
        names = names_bytes(self.relations.spellings) if self.relations else 0
        return self.ends.index_bytes + self.edges.table.working_bytes + names

    def entries(self, part: int, ends: Sequence[Index], rules: Rules, room: int) -> Iterator[Entries]:
        for _, batch, _ in self.batches(part, ends, rules.words, room):
            targets, sources, values = batch.entries(rules)
            if self.drops:
                kept = (targets >= 0) & (sources >= 0)
                targets, sources, values = targets[kept], sources[kept], values[kept] if len(values) else values
            yield self._placed(targets, sources, values, rules)
            if self.edges.preamble.mirror < 0:
                apart = sources != targets
                yield self._placed(sources[apart], targets[apart], -values[apart] if len(values) else values, rules)

    def _placed(self, targets: np.ndarray, sources: np.ndarray, values: np.ndarray, rules: Rules) -> Entries:
        if not rules.kinds:
            return targets, sources, values
        columns = (sources + np.int64(self.firsts[0])) * len(rules.kinds) + self.kind
        return targets + np.int64(self.firsts[1]), columns, values

    def _rows(self, index: Index, end: int, ids: pa.Array, first: int) -> np.ndarray:
        key, name = ("src_type", "dst_type")[end], self.triple[2 * end]
        with placed(f"its `{key}` is {name!r}") if name else nullcontext():
            if self.drops:
                return index.rows_if_known(ids, self.edges.table, first)
            return index.rows(ids, self.edges.table, first, UNKNOWN)

    def batches(
        self, part: int, ends: Sequence[Index], words: int, room: int, more: Sequence[int] = ()
    ) -> Iterator[tuple[int, EdgeBatch, list[pa.Array]]]:
        """Yield each batch's first row, its edges, and the cells of `more` columns. Nodes count within their types.

        `words` is the length of the payload that the caller makes of an edge.
        """
        edges, listed = self.edges, self.columns
        own = [at for at in (edges.src, edges.dst, edges.weight, edges.relation) if at is not None]
        features = self.features and RowCursor(self.features, finite_features, *self.spans[part], room // 3)
        types = self.types and RowCursor(self.types, whole_types, *self.spans[part], room // 6)
        table, columns = (listed.table, own + listed.columns) if listed else (edges.table, own)
        rows = max(1, room // (BYTES_PER_CELL * ((2 * (2 + words) if words else len(own)) + len(more))))

        def convert(first: int, cells: list[pa.Array]) -> tuple[int, EdgeBatch, list[pa.Array]]:
            sources, targets = (self._rows(ends[end], end, cells[end], first) for end in (0, 1))
            weights = NO_VALUES if edges.weight is None else as_weights(cells[2], edges.table, first)
            found = listed.rows(cells[len(own) : len(columns)], first) if listed else None
            numbers = self.relations.of(cells[len(own) - 1], edges.table, first) if self.relations else None
            return first, EdgeBatch(targets, sources, weights, found, numbers), cells[len(columns) :]

        for first, batch, cells in converted(convert, table.batches([*columns, *more], rows, self.parts[part])):
            found = features.take(len(batch.targets)) if features else batch.features
            numbers = types.take(len(batch.targets)) if types else batch.types
            yield first, EdgeBatch(batch.targets, batch.sources, batch.weights, found, numbers), cells

"""The rows of an edge type that has `edges.time`, `edges.split` or `edges.label`, in the order of its table.

The stored edges are merged, mirrored and sorted, so `split_edges` makes its graph from these. A graph has those that
its columns call for; with types, their names end in `/source__name__target`.

    row_pairs     (rows, 3) int32, as a list of pairs. `src` is -1 in a row that `ingest` dropped
    row_weights   float32
    row_features  (rows, features) float32
    row_times     float64: seconds since 1970, or the numbers as given; NaN if empty
    row_splits    uint8, with the bits of `SPLITS`
    row_labels    int32. It, `row_targets` and `row_classes` are as `labels`, `targets` and `classes` are for nodes
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.stage import Result
from outcrop.stages.graph.facts import GraphFacts

NAMES = "pairs", "weights", "features", "times", "splits", "labels", "targets"
COPIES, BYTES_PER_ROW = 6, 128  # of a batch, with what a caller derives from it

RowBatch = dict[str, np.ndarray]


def rows_of(graph: Result, link: int) -> Result:
    """Return the part of a result that has an edge type's rows."""
    facts = GraphFacts(**graph.facts)
    return graph.member("__".join(facts.triple(link)), {}) if facts.node_types else graph


@dataclass(frozen=True)
class KeptRows:
    arrays: Mapping[str, DiskArray]  # by their names without `row_`

    @classmethod
    def stored(cls, graph: Result, link: int) -> "KeptRows":
        own = rows_of(graph, link)
        return cls({name: own.raw(f"row_{name}") for name in NAMES if own.has(f"row_{name}")})

    def only(self, *names: str) -> "KeptRows":
        return KeptRows({name: self.arrays[name] for name in names if name in self.arrays})

    @property
    def row_bytes(self) -> int:
        """Return the memory that a row of a batch takes."""
        return BYTES_PER_ROW + COPIES * sum(each.row_bytes for each in self.arrays.values())

    def read(self, low: int, high: int) -> RowBatch:
        return {name: each.read(low, high) for name, each in self.arrays.items()}

    def batches(self, low: int, high: int, room: int) -> Iterator[tuple[int, RowBatch]]:
        """Yield rows [low, high), each batch with the number of its first."""
        return ((span[0], self.read(*span)) for span in ranges(low, high, max(1, room // self.row_bytes)))

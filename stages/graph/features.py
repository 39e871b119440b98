"""A stored graph's features, which lie as dense rows, or as a CSR where that takes under half the space."""

from dataclasses import dataclass

import numpy as np
from numba import float32, int32, int64

from outcrop.pipeline.base.sizes import KIB, ranges
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.stage import Result
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.jit.decorators import given, kernel

SPARSE = "feature_offsets", "feature_columns", "feature_values"
ORDERED_SPARSE = tuple(f"ordered_{name}" for name in SPARSE)
PIECE_BYTES = 256 * KIB


@dataclass(frozen=True)
class _Densified(DiskArray):
    """Reads a CSR as if it were dense rows."""

    matrix: Adjacency

    def read_into(self, low: int, high: int, buffer: np.ndarray) -> np.ndarray:
        out = buffer[self.place(low, high)].view(np.float32).reshape(high - low, self.shape[1])
        for first, last in ranges(low, high, max(1, PIECE_BYTES // (self.row_bytes + 8))):
            _, offsets, columns, values = self.matrix.read(self.matrix.span(first, last))
            densify(offsets, 0, columns, values, np.arange(last - first), out[first - low : last - low])
        return out


def dense_features(graph: Result) -> DiskArray:
    """Return the features, or their codes, as rows in ingest order. Only the host can read those of a CSR."""
    if not graph.facts.get("fullest"):
        return graph.raw("features")
    matrix = Adjacency.stored(graph, SPARSE)
    return _Densified(matrix.offsets.path, np.dtype(np.float32), (matrix.nodes, graph.facts["features"]), matrix)


def find_fullest(offsets: DiskArray, room: int) -> list[int]:
    """Return `GraphFacts.fullest`: the entries in the longest row, in the 2 longest, in the 4 longest, and so on."""
    lengths = np.diff(offsets.read())
    lengths.sort()
    return [int(lengths[-(1 << power) :].sum()) for power in range((len(lengths) - 1).bit_length() + 1)]


@kernel(given(int64), int64, given(int32), given(float32), given(int64), float32[:, ::1])
def densify(
    offsets: np.ndarray, first: int, columns: np.ndarray, values: np.ndarray, nodes: np.ndarray, out: np.ndarray
) -> None:
    for row, node in enumerate(nodes):
        for column in range(out.shape[1]):
            out[row, column] = 0
        for entry in range(offsets[node] - first, offsets[node + 1] - first):
            out[row, columns[entry]] = values[entry]

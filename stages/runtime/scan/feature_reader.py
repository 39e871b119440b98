"""Read blocks of a graph's features from the store, in whichever form it has them: see `program.features`."""

from dataclasses import replace

import numpy as np

from outcrop.pipeline.base.sizes import PAGE, round_up
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.memory.transfers import Transfer
from outcrop.pipeline.memory.windows import Window
from outcrop.pipeline.stage import Result
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.codes import ProductCodes
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.features import ORDERED_SPARSE
from outcrop.stages.kernels.device import Codebook, Device, Record, SparseRows
from outcrop.stages.runtime.scan.nodes import Subset
from outcrop.stages.runtime.scan.storage import Staging, Stored, Streamed


class Sparse(Stored):
    """Sparse features, streamed from the store or kept for this rank's rows."""

    def __init__(self, matrix: Adjacency, width: int, subset: Subset, device: Device) -> None:
        super().__init__(width, subset)
        offsets, self.arrays, self._device = matrix.offsets.read(), [*matrix.columns, *matrix.weights], device
        self._offsets, self._firsts = device.put(offsets), offsets[subset.starts]
        self._matrix, self._kept = matrix, list[Window]()

    def windows(self) -> list[Window]:
        low, high = self._firsts[[self.subset.own.start, self.subset.own.stop]].tolist()
        return [Window(array, [(low, high)]) for array in self.arrays]

    def keep(self) -> None:
        self._kept = [each.load(self._device.allocate, self._device.transfers.read_rows) for each in self.windows()]

    def in_memory(self) -> bool:
        return bool(self._kept)

    def staging_bytes(self) -> int:
        return 2 * (round_up(4 * int(np.diff(self._firsts).max())) + PAGE)

    def fetch(self, block: int, staging: Staging) -> tuple[list[Record], list[Transfer]]:
        low, high = self._firsts[block : block + 2].tolist()
        parts, reads = [kept.rows(low, high) for kept in self._kept], []
        if not parts:
            buffers = [staging.take(array.buffer_bytes(low, high)) for array in self.arrays]
            reads = self._matrix.fetch(low, high, buffers, self._device.transfers.read_rows)
            parts = [buffer[array.place(low, high)] for array, buffer in zip(self.arrays, buffers, strict=True)]
        rows = SparseRows(self._offsets, low, *parts)
        return [Record(rows.columns, self.subset.rows(block), (0, self.width), "sparse", rows)], reads


def open_features(graph: Result, given: DiskArray | None, everyone: Subset, device: Device) -> Streamed | Sparse:
    """Open the graph's own features, or a node type's, unless others are `given`."""
    if given is not None:
        return Streamed(given, everyone, device.transfers)
    if (facts := GraphFacts(**graph.facts)).sparse:
        return Sparse(Adjacency.stored(graph, ORDERED_SPARSE), facts.features, everyone, device)
    rows = graph.raw("ordered_features")
    if facts.span:  # codes are only ever copied, so they can pass for float32
        rows = replace(rows, dtype=np.dtype(np.float32), shape=(len(rows), rows.row_bytes // 4))
    return Streamed(rows, everyone, device.transfers)


def open_codebook(graph: Result, device: Device) -> Codebook | None:
    return Codebook.of(ProductCodes.stored(graph), device) if graph.facts.get("span") else None

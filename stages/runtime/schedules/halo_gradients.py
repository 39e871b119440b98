"""Add up the gradient of a regathered source.

A wave produces gradients for its halo as well as for its own rows, so one row gets contributions from many waves. Those
for the first rows are added up in memory, as far as they fit. The others are written to disk once, each
with its node. At the end of the layer they are read back a band of rows at a time, and added in the order of the waves,
so the sum is the same in every run.
"""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from outcrop.pipeline.base.sizes import PAGE, ranges, round_up
from outcrop.pipeline.memory.transfers import Buffer
from outcrop.stages.runtime.scan.device_graph import DeviceGraph
from outcrop.stages.runtime.scan.nodes import Subset
from outcrop.stages.runtime.schedules.row_streams import RowWriter


class Accumulator:
    """During the scan its sums take the first `resident` bytes of the arena. Afterwards `drain` uses all of it."""

    def __init__(
        self, graph: DeviceGraph, subset: Subset, width: int, arena: Buffer, resident: int, staging: Buffer
    ) -> None:
        self._graph, self._width, self._arena = graph, width, arena
        self._subset, nodes, self._staging = subset, len(subset), staging
        self._held, self._band = min(nodes, resident // (4 * width)), len(arena) // (4 * width)
        self._sums = graph.device.block(arena, self._held, width).zero_()
        self._bands = list(ranges(self._held, nodes, self._band))
        self._spilled: dict[int, list[tuple[int, int]]] = defaultdict(list)  # band -> each piece's address and rows
        self._row_bytes = 4 * (width + 1)

    def _piece(self, count: int) -> tuple[Buffer, Tensor, Tensor]:
        """Lay out `count` rows, and then their places in their band."""
        device, size = self._graph.device, 4 * count * self._width
        places = device.block(self._staging[size:], count, 1).view(torch.int32)[:, 0]
        return self._staging[: round_up(size + 4 * count)], device.block(self._staging, count, self._width), places

    def add(self, nodes: np.ndarray, rows: Tensor) -> None:
        """`nodes` are ascending and distinct. Those that are not in the subset have no gradient."""
        graph, device, nodes = self._graph, self._graph.device, self._subset.find(nodes)
        if len(present := np.flatnonzero(nodes >= 0)) < len(nodes):
            nodes, rows = nodes[present], rows.index_select(0, device.place(torch.from_numpy(present)))
        cuts = np.searchsorted(nodes, [self._held, *(high for _, high in self._bands)]).tolist()
        device.add_rows(self._sums, device.place(torch.from_numpy(nodes[: cuts[0]])), rows[: cuts[0]])
        most = len(self._staging) // PAGE * PAGE // self._row_bytes
        for band in np.flatnonzero(np.diff(cuts)).tolist():
            for low, high in ranges(cuts[band], cuts[band + 1], most):
                buffer, values, places = self._piece(high - low)
                places.copy_(torch.from_numpy((nodes[low:high] - self._bands[band][0]).astype(np.int32)))
                values.copy_(rows[low:high])
                self._spilled[band].append((address := device.transfers.take(len(buffer)), high - low))
                with graph.after_kernels():
                    write = device.transfers.write(address, buffer)
                graph.before_kernels([write])

    def drain(self, writer: RowWriter) -> None:
        graph, transfers = self._graph, self._graph.device.transfers
        writer.append(self._sums)
        for band, (low, high) in enumerate(self._bands):
            sums = graph.device.block(self._arena, high - low, self._width).zero_()
            for address, count in self._spilled[band]:
                buffer, values, places = self._piece(count)
                with graph.after_kernels():
                    read = transfers.read(address, buffer)
                graph.before_kernels([read])
                sums.index_add_(0, places, values)
                transfers.give(address, len(buffer))
            writer.append(sums)

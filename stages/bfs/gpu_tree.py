"""A search's state on a GPU."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from outcrop.pipeline.sizes import ceil_div, ranges
from outcrop.stages.bfs.levels import NONE
from outcrop.stages.graph.cuda.launching import WARP, Launcher, strip_fields
from outcrop.stages.graph.tiles import Strip

KERNELS = Path(__file__).parent


class GpuTree:
    def __init__(self, gpu: Launcher, nodes: int, block_rows: int) -> None:
        self._gpu, self._nodes, self._rows, self._level = gpu, nodes, block_rows, 0
        self._visited, self._parents, self._levels, self._counts = (
            gpu.empty(torch.int32, count)
            for count in (ceil_div(nodes, WARP), nodes, nodes, ceil_div(nodes, block_rows))
        )

    def start(self, root: int) -> None:
        self._visited.zero_()
        self._levels.fill_(-1)
        self._parents.fill_(NONE)[root : root + 1].fill_(root)

    def cross(self, strip: Strip, block: int, pulls: bool) -> None:
        low, high, index = block * self._rows, min((block + 1) * self._rows, self._nodes), strip.index
        edges = *strip_fields(strip), strip.columns, index.column_bytes, strip.band * index.band_width
        state = self._visited, self._parents, *(() if pulls else (self._levels, self._level))
        self._gpu.launch("pull" if pulls else "push", high - low, *edges, low, high, *state)

    def settle(self, level: int) -> dict[int, int]:
        self._level, state = level, (self._visited, self._parents, self._levels)
        self._gpu.launch("settle", self._nodes, self._nodes, *state, level, self._rows, self._counts.zero_())
        counts = self._gpu.get(self._counts)
        return {block: int(counts[block]) for block in np.flatnonzero(counts).tolist()}

    def reached(self, order: np.ndarray) -> Iterator[np.ndarray]:
        for low, high in ranges(0, self._nodes, max(2048, self._nodes // 8)):
            levels, parents = (self._gpu.get(each[low:high]) for each in (self._levels, self._parents))
            found = levels >= 0
            yield np.stack([order[low:high][found], levels[found], order[parents[found]]], 1)

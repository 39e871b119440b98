"""The vectors that a model needs for each node, by position: its ingest row, label, scales and distance to a split."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from outcrop.pipeline.errors import InputError
from outcrop.pipeline.memory.prefetch import Transfers
from outcrop.pipeline.sizes import ceil_div, ranges
from outcrop.pipeline.store.result import Result
from outcrop.stages.graph.cpu.bcsr import add_degrees, edges_of, reach_sources
from outcrop.stages.graph.device import Scaling
from outcrop.stages.graph.facts import SPLITS
from outcrop.stages.graph.tiles import Strip, Tiles
from outcrop.stages.train.graph import ALL
from outcrop.stages.train.steps import Norm

ONES = np.empty(0, np.float32)

Visit = Callable[[int, Iterator[Strip]], None]


class TileScan:
    """Work for the ring: show every block's strips to `visit`."""

    def __init__(self, tiles: Tiles, transfers: Transfers, visit: Visit) -> None:
        self._tiles, self._transfers, self._visit = tiles, transfers, visit

    def fetch(self, block: int, slot: Any) -> list[Future[Any]]:
        slot.strips, reads = self._tiles.fetch(block, range(self._tiles.bands), slot.strip, self._transfers)
        return reads

    def compute(self, block: int, slot: Any, lane: int) -> None:
        self._visit(block, slot.strips)

    def commit(self, block: int, slot: Any) -> list[Future[Any]]:
        return []


class Nodes:
    """`hops[split][v]` is the least number of edges from v to a node of that split, or ALL if out of reach."""

    def __init__(self, result: Result, splits: Sequence[str], block_rows: int, labelled: bool) -> None:
        self._result = result
        self.ingest_rows = result.cold("order").load()
        self.count, self.block_rows = len(self.ingest_rows), block_rows
        self.blocks = ceil_div(self.count, block_rows)
        self.labels = self._by_position("labels") if labelled else np.empty(0, np.int32)
        self.hops: dict[str, np.ndarray] = {}
        self._firsts: dict[tuple[str | None, int], np.ndarray] = {}
        self._scale = self._loops = ONES
        if splits:
            split = self._by_position("split")
            if labelled:
                split[self.labels < 0] = 0
            self.hops = {name: np.where(split & SPLITS[name], np.uint8(0), np.uint8(ALL)) for name in splits}

    def _by_position(self, array: str) -> np.ndarray:
        by_row = self._result.cold(array).load()
        values = np.empty_like(by_row)
        for low, high in ranges(0, self.count, 16384):
            values[low:high] = by_row[self.ingest_rows[low:high]]
        return values

    def span(self, block: int) -> tuple[int, int]:
        return block * self.block_rows, min((block + 1) * self.block_rows, self.count)

    def within(self, split: str | None, hops: int, block: int) -> np.ndarray:
        """Return the positions in a block that are within `hops` of a split."""
        low, high = self.span(block)
        if split is None or hops == ALL:
            return np.arange(low, high)
        return (self.hops[split][low:high] <= hops).nonzero()[0] + low

    def firsts(self, split: str | None, hops: int) -> np.ndarray:
        """Return (blocks + 1,): how many such positions come before each block."""
        key = (None, ALL) if split is None or hops == ALL else (split, hops)
        if key not in self._firsts:
            counts = [len(self.within(split, hops, block)) for block in range(self.blocks)]
            self._firsts[key] = np.cumsum([0, *counts])
        return self._firsts[key]

    def row_count(self, split: str | None, hops: int) -> int:
        return int(self.firsts(split, hops)[-1])

    def pick(self, split: str | None, hops: int, block: int, wanted: np.ndarray) -> np.ndarray:
        """Return each wanted position's row in a record that has the block's positions within `hops`, or -1."""
        low, high = self.span(block)
        rows = np.full(high - low, -1)
        present = self.within(split, hops, block)
        rows[present - low] = np.arange(len(present))
        return rows[wanted - low]

    def scaling(self, norm: Norm, transposed: bool) -> Scaling:
        if norm == "gcn":
            return Scaling(self._scale, self._scale, self._loops)
        return Scaling(self._scale, ONES, ONES) if transposed else Scaling(ONES, self._scale, ONES)

    def measure(self, scan: Callable[[Visit], None], norm: Norm, reach: int) -> None:
        """Find the scales, and the hops up to `reach`, with one scan of the incoming edges for each hop."""
        if norm != "sum":
            self._scale = np.empty(self.count, np.float32)
            self._loops = np.ones(self.count if norm == "gcn" else 0, np.float32)
            scan(lambda block, strips: self._find_scales(block, strips, norm == "gcn"))
        for hop in range(reach):
            if not any((hops == hop).any() and (hops == ALL).any() for hops in self.hops.values()):
                break
            scan(lambda block, strips, hop=hop: self._spread(block, strips, hop))  # type: ignore[misc]

    def _find_scales(self, block: int, strips: Iterator[Strip], gcn: bool) -> None:
        low, high = self.span(block)
        nodes, degrees = np.arange(low, high), np.zeros(high - low)
        for strip in strips:
            add_degrees(*edges_of(strip, nodes), nodes, gcn, degrees, self._loops)
        if gcn:
            degrees += self._loops[low:high]
            if degrees.min() < 0:
                row = self.ingest_rows[low + degrees.argmin()]
                node = next(
                    ids[row - first] for first, ids in self._result.cold("ids").batches() if row < first + len(ids)
                )
                raise InputError(
                    f"the weights into node {node} add up to {degrees.min():g}, and gcn takes the square root of that. "
                    "Make the weights positive, or use sage."
                )
            degrees **= 0.5
        self._scale[low:high] = np.divide(1, degrees, out=degrees, where=degrees > 0)

    def _spread(self, block: int, strips: Iterator[Strip], hop: int) -> None:
        # Lanes may race on a node, but all write the same number.
        low, high = self.span(block)
        frontiers = [(hops, (hops[low:high] == hop).nonzero()[0] + low) for hops in self.hops.values()]
        for strip in strips:
            for hops, nodes in frontiers:
                reach_sources(*edges_of(strip, nodes), hop + 1, hops)

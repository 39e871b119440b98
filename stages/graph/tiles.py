"""Read BCSR tiles, a block of rows at a time.

The matrix is cut into tiles by partition (rows) and band (columns). Tile `band × parts + part` is stored as:

    bits      one bit for each row, in 64-bit words: set if the row has an edge in this tile
    rank      for each word, the bits set before it in the tile
    starts    where each non-empty row begins in the tile's columns, and where the last one ends
    columns   local to the band, ascending in each row; `values` beside them if the graph is weighted

Each is one array with all tiles end to end, and `tiles[t]` holds tile t's first word, first start and first edge. So a
block of rows is one range of `starts` and one of `columns` in each band, whatever partitions it crosses.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.memory.prefetch import Transfers, wait_all
from outcrop.pipeline.sizes import PAGE, ceil_div, ranges
from outcrop.pipeline.store.result import Result


@dataclass(frozen=True)
class Strip:
    """Some or all of the edges that a block's rows have in one band."""

    tiles: "Tiles"
    band: int
    first_slot: int  # the positions of `starts[0]` and `columns[0]` in their whole arrays
    first_edge: int
    starts: np.ndarray
    columns: np.ndarray
    values: np.ndarray  # empty if every edge counts 1


Piece = tuple[int, int, int, int, int]  # a strip yet to be read: band, first and last slot, first and last edge

_NO_VALUES = np.empty(0, np.float32)


class Tiles:
    """One direction of a graph. The bits and ranks are in memory; the rest streams unless it is kept."""

    def __init__(self, result: Result, side: str, weighted: bool, block_rows: int) -> None:
        self.bounds = result.cold("bounds").load()
        self.nodes, self.parts = int(self.bounds[-1]), len(self.bounds) - 1
        self.directory, self.bits, self.rank = (
            result.raw(f"{side}_{name}").read() for name in ("tiles", "bits", "rank")
        )
        self.bands = (len(self.directory) - 1) // self.parts
        self.band_width = ceil_div(self.nodes, self.bands)
        self._stored: list[DiskArray] = [
            result.raw(f"{side}_{name}") for name in ("starts", "columns", "values")[: 2 + weighted]
        ]
        self._kept: list[np.ndarray] | None = None
        self._spans = np.stack([self._find_spans(band, block_rows) for band in range(self.bands)], axis=1)

    def keep(self, pool: Pool) -> None:
        self._kept = [array.read_into(0, len(array), pool.allocate(array.nbytes)) for array in self._stored]

    def _find_spans(self, band: int, block_rows: int) -> np.ndarray:
        """Return (blocks, 4): the ranges of `starts` and of `columns` that each block has in this band."""
        firsts = np.arange(0, self.nodes, block_rows)
        rows = np.stack([firsts, np.minimum(firsts + block_rows, self.nodes) - 1], axis=1)
        part = np.searchsorted(self.bounds, rows, "right") - 1
        word, slot, edge = np.moveaxis(self.directory[band * self.parts + part], 2, 0)
        local = rows - self.bounds[part]
        word = word + (local >> 6)
        bit = np.uint64(1) << (local & 63).astype(np.uint64)
        counted = bit - np.uint64(1)
        counted[:, 1] |= bit[:, 1]  # the block's range ends after its last row
        slot = slot + self.rank[word] + np.bitwise_count(self.bits[word] & counted)
        flat, edges = slot.reshape(-1), edge.reshape(-1).copy()
        for low, high in ranges(int(flat[0]), int(flat[-1]) + 1, 16 * max(block_rows, PAGE)):
            inside = slice(*np.searchsorted(flat, [low, high]))
            edges[inside] += self._stored[0].read(low, high)[flat[inside] - low]
        return np.concatenate([slot + np.array([0, 1]), edges.reshape(-1, 2)], axis=1)

    def fetch(
        self, block: int, bands: Sequence[int], buffer: np.ndarray, transfers: Transfers
    ) -> tuple[Iterator[Strip], list[Future[Any]]]:
        """Start reading a block's strips, of which there is at least one. Iterate once the reads are in.

        Edges past what `buffer` holds, as around a hub, are read during the iteration, over the strips before them.
        """
        spans = self._spans[block].tolist()
        wanted: list[Piece] = [(band, *spans[band]) for band in bands if spans[band][3] > spans[band][2]]  # type: ignore[misc]
        wanted = wanted or [(0, spans[0][0], spans[0][1], spans[0][2], spans[0][2])]
        if (kept := self._kept) is not None:
            return (
                self._strip(piece, [a[r[0] : r[1]] for a, r in zip(kept, _ranges(piece), strict=False)])
                for piece in wanted
            ), []
        loads = self._loads(wanted, len(buffer))
        first, reads = self._start(next(loads), buffer, transfers)

        def strips() -> Iterator[Strip]:
            yield from first
            for load in loads:
                more, pending = self._start(load, buffer, transfers)
                wait_all(pending)
                yield from more

        return strips(), reads

    def _loads(self, wanted: list[Piece], capacity: int) -> Iterator[list[Piece]]:
        """Group pieces into bufferfuls, cutting those that do not fit."""
        edge_bytes = sum(array.row_bytes for array in self._stored[1:])
        load: list[Piece] = []
        left = capacity
        for band, first_slot, last_slot, low, high in wanted:
            overhead = self._stored[0].buffer_bytes(first_slot, last_slot) + 4 * PAGE
            while True:
                count = min(high - low, (left - overhead) // edge_bytes)
                if count > 0 or count == high - low:
                    load.append((band, first_slot, last_slot, low, low + count))
                    left -= overhead + count * edge_bytes
                    low += count
                    if low == high:
                        break
                assert load, "the buffer holds at least one edge"
                yield load
                load, left = [], capacity
        yield load

    def _start(
        self, load: list[Piece], buffer: np.ndarray, transfers: Transfers
    ) -> tuple[list[Strip], list[Future[Any]]]:
        strips, reads = [], []
        for piece in load:
            views = []
            for array, (low, high) in zip(self._stored, _ranges(piece), strict=False):
                size = array.buffer_bytes(low, high)
                reads.append(transfers.read(size, array.read_into, low, high, buffer))
                views.append(array.view(low, high, buffer))
                buffer = buffer[size:]
            strips.append(self._strip(piece, views))
        return strips, reads

    def _strip(self, piece: Piece, views: list[np.ndarray]) -> Strip:
        return Strip(self, piece[0], piece[1], piece[3], views[0], views[1], views[2] if views[2:] else _NO_VALUES)


def _ranges(piece: Piece) -> tuple[tuple[int, int], ...]:
    return piece[1:3], piece[3:5], piece[3:5]

"""Read BCSR tiles, a block of rows at a time.

The matrix is cut into tiles by partition (rows) and band (columns). Tile `band × parts + part` is stored as:

    bits      one bit for each row, in 64-bit words: set if the row has an edge in this tile
    rank      for each word, the bits set before it in the tile
    starts    where each non-empty row begins in the tile's columns, and where the last one ends
    columns   local to the band, ascending in each row; `values` beside them if the graph is weighted

Each is one array with all tiles end to end, and `tiles[t]` holds tile t's first word, first start and first edge. So a
block of rows is one range of `starts` and one of `columns` in each band, whatever partitions it crosses.

A graph with node types has several matrices, the sheets of `edge_sets`, whose tiles follow one another in those arrays.
Listed sheets come last, and have no bits or ranks. `rows` names the row of each of their `starts`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from outcrop.pipeline.base.sizes import PAGE, ceil_div, ranges
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.memory.transfers import Buffer, Transfer, Transfers
from outcrop.pipeline.memory.windows import Window
from outcrop.pipeline.stage import Result
from outcrop.stages.graph.edge_sets import sheets_of
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.node_types import node_types

DEGREE_ROWS = 2048


@dataclass(frozen=True)
class Index:
    """The arrays that stay in memory, and locate a row in the tiles."""

    bounds: Buffer
    directories: list[Buffer]  # for each band, its rows of `tiles`
    bits: Buffer
    rank: Buffer
    band_width: int
    column_bytes: int
    value_bytes: int = 4  # float32, or 2 for counts

    def moved(self, put: Callable[[np.ndarray], Buffer]) -> "Index":
        directories = [put(directory) for directory in self.directories]
        return replace(self, bounds=put(self.bounds), directories=directories, bits=put(self.bits), rank=put(self.rank))


@dataclass(frozen=True)
class Strip:
    """Some or all of the edges that a block's rows have in one band. The arrays are given as bytes."""

    index: Index
    band: int
    first_slot: int  # the positions of `starts[0]` and `columns[0]` in their whole arrays
    first_edge: int
    starts: Buffer
    columns: Buffer
    values: Buffer  # empty if every edge counts 1

    @property
    def edges(self) -> int:
        return len(self.columns) // self.index.column_bytes

    def unweighted(self) -> "Strip":
        return replace(self, values=self.columns[:0]) if len(self.values) else self


Piece = tuple[int, int, int, int, int]  # a strip yet to be read: band, first and last slot, first and last edge


class Tiles:
    """One sheet, such as one direction of a graph. Its bits and ranks are in memory; the rest may stream."""

    def __init__(self, result: Result, side: str, weighted: bool, block_rows: int, number: int = 0) -> None:
        self._result, self._side = result, side
        self.sheet = sheet = sheets_of(GraphFacts(**result.facts)).sides[side][number]
        self.nodes, self.bands = sheet.rows, sheet.bands
        self.arrays: list[DiskArray] = [
            result.raw(f"{side}_{name}") for name in ("starts", "columns", "values")[: 2 + weighted]
        ]
        directory = result.raw(f"{side}_tiles").read(sheet.first_tile, sheet.first_tile + sheet.tiles + 1)
        bounds, bits, rank = (
            self._listed_index(*directory[:, 1]) if sheet.listed else self._index(*directory[[0, -1], 0])
        )
        directory[:, 0] -= directory[0, 0]
        widths = [array.row_bytes for array in self.arrays[1:]]
        self.index = Index(bounds, np.split(directory[:-1], self.bands), bits, rank, sheet.band_width, *widths)
        self._kept: Sequence[Window] | None = None
        firsts = np.arange(0, self.nodes, block_rows)
        rows = np.stack([firsts, np.minimum(firsts + block_rows, self.nodes) - 1], axis=1)
        self._spans = np.stack([self._find_spans(band, rows) for band in range(self.bands)], axis=1)

    def _index(self, low: int, high: int) -> tuple[np.ndarray, ...]:
        bits, rank = (self._result.raw(f"{self._side}_{name}").read(int(low), int(high)) for name in ("bits", "rank"))
        return node_types(self._result)[self.sheet.domain].cold("bounds").load(), bits, rank

    def _listed_index(self, low: int, high: int) -> tuple[np.ndarray, ...]:
        listed, bits = self._result.raw(f"{self._side}_rows"), np.zeros(ceil_div(self.nodes, 64), np.uint64)
        skipped = len(self.arrays[0]) - len(listed)
        rows = listed.read(int(low) - skipped, int(high) - skipped)[:-1]
        np.bitwise_or.at(bits, rows >> 6, np.uint64(1) << (rows & 63).astype(np.uint64))
        counts = np.bitwise_count(bits)
        return np.array([0, self.nodes]), bits, np.cumsum(counts, dtype=np.uint32) - counts

    @property
    def edges_before(self) -> np.ndarray:
        """Return (blocks + 1,): how many edges come before each block."""
        return np.cumsum([0, *(self._spans[:, :, 3] - self._spans[:, :, 2]).sum(1)])

    def degrees(self) -> np.ndarray:
        """Return how many edges each row has."""
        counts = np.zeros(self.nodes, np.uint32)
        for low, high in ranges(0, self.nodes, DEGREE_ROWS):
            rows = np.arange(low, high).repeat(2).reshape(-1, 2)
            for band in range(self.bands):
                spans = self._find_spans(band, rows)
                counts[low:high] += (spans[:, 3] - spans[:, 2]).astype(np.uint32)
        return counts

    def edge_array(self, name: str) -> DiskArray:
        """Return `edge_features` or `edge_types`, whose rows lie as the edges do in `columns`."""
        return self._result.raw(f"{self._side}_{name}")

    def keep(self, allocate: Callable[[int], Buffer], transfers: Transfers) -> None:
        self.read_from([Window(array).load(allocate, transfers.read_rows) for array in self.arrays])

    def read_from(self, kept: Sequence[Window]) -> None:
        """Take strips from memory, which has a window on each of `arrays`."""
        self._kept = kept

    @staticmethod
    def windows(blocks: Mapping["Tiles", range]) -> list[Window]:
        """Return those that have some blocks of each of these sheets. They are of one side, so they share arrays."""
        spans = [
            _ranges(piece)
            for tiles, own in blocks.items()
            if own
            for piece in tiles._pieces(own.start, range(tiles.bands), len(own))
        ]
        return [Window(array, [each[at] for each in spans]) for at, array in enumerate(next(iter(blocks)).arrays)]

    def whole(self) -> Strip:
        """Return the kept edges of every band."""
        return self._kept_strip((0, 0, len(self.arrays[0]), 0, len(self.arrays[1])))

    @property
    def is_kept(self) -> bool:
        return self._kept is not None

    def _pieces(self, block: int, bands: Sequence[int], count: int) -> list[Piece]:
        spans = self._spans[block].tolist()
        if count > 1:
            lasts = self._spans[block : block + count][-1].tolist()
            spans = [[first[0], last[1], first[2], last[3]] for first, last in zip(spans, lasts, strict=True)]
        return [(band, *spans[band]) for band in bands]  # type: ignore[misc]

    def _wanted(self, block: int, bands: Sequence[int], count: int = 1) -> list[Piece]:
        if wanted := [piece for piece in self._pieces(block, bands, count) if piece[4] > piece[3]]:
            return wanted
        return [(0, first, last, edge, edge) for _, first, last, edge, _ in self._pieces(block, [0], count)]

    def fits(self, block: int, bands: Sequence[int], capacity: int) -> bool:
        """Tell whether `fetch` leaves all of a block's strips in a buffer of this size."""
        return self._kept is not None or len(list(self._loads(self._wanted(block, bands), capacity))) == 1

    def _find_spans(self, band: int, rows: np.ndarray) -> np.ndarray:
        """Return (blocks, 4): the ranges of `starts` and `columns` in a band, from each block's first and last row."""
        index = self.index
        part = np.searchsorted(index.bounds, rows, "right") - 1
        word, slot, edge = np.moveaxis(index.directories[band][part], 2, 0)
        local = rows - index.bounds[part]
        word = word + (local >> 6)
        bit = np.uint64(1) << (local & 63).astype(np.uint64)
        counted = bit - np.uint64(1)
        counted[:, 1] |= bit[:, 1]  # the block's range ends after its last row
        slot = slot + index.rank[word] + np.bitwise_count(index.bits[word] & counted)
        flat, edges = slot.reshape(-1), edge.reshape(-1).copy()
        for low, high in ranges(int(flat[0]), int(flat[-1]) + 1, 16 * PAGE):
            inside = slice(*np.searchsorted(flat, [low, high]))
            if inside.start < inside.stop:
                edges[inside] += self.arrays[0].read(low, high)[flat[inside] - low]
        return np.concatenate([slot + np.array([0, 1]), edges.reshape(-1, 2)], axis=1)

    def fetch(
        self, block: int, bands: Sequence[int], buffer: Buffer, transfers: Transfers, count: int = 1
    ) -> tuple[Iterator[Strip], list[Transfer]]:
        """Start reading the strips of `count` blocks, of which there is at least one. Iterate once the reads are in.

        Edges that `buffer` cannot hold, as at a hub, are read during the iteration, and overwrite earlier strips.
        """
        wanted = self._wanted(block, bands, count)
        if self._kept is not None:
            return map(self._kept_strip, wanted), []
        loads = self._loads(wanted, len(buffer))
        first, reads = self._start(next(loads), buffer, transfers)

        def strips() -> Iterator[Strip]:
            yield from first
            for load in loads:
                with transfers.after(transfers.queued()):
                    more, pending = self._start(load, buffer, transfers)
                transfers.before_kernels(pending)
                yield from more

        return strips(), reads

    def _loads(self, wanted: list[Piece], capacity: int) -> Iterator[list[Piece]]:
        """Group pieces into loads that each fill the buffer once, cutting those that do not fit."""
        edge_bytes = sum(array.row_bytes for array in self.arrays[1:])
        load: list[Piece] = []
        left = capacity
        for band, first_slot, last_slot, low, high in wanted:
            overhead = self.arrays[0].buffer_bytes(first_slot, last_slot) + 4 * PAGE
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

    def _start(self, load: list[Piece], buffer: Buffer, transfers: Transfers) -> tuple[list[Strip], list[Transfer]]:
        strips, reads = [], []
        for piece in load:
            views = []
            for array, (low, high) in zip(self.arrays, _ranges(piece), strict=False):
                reads.append(transfers.read_rows(array, low, high, buffer))
                views.append(buffer[array.place(low, high)])
                buffer = buffer[array.buffer_bytes(low, high) :]
            strips.append(self._strip(piece, views))
        return strips, reads

    def _kept_strip(self, piece: Piece) -> Strip:
        parts = zip(self._kept or (), _ranges(piece), strict=False)
        return self._strip(piece, [kept.rows(*span) for kept, span in parts])

    def _strip(self, piece: Piece, views: list[Buffer]) -> Strip:
        starts, columns, *values = views
        return Strip(self.index, piece[0], piece[1], piece[3], starts, columns, values[0] if values else columns[:0])


def _ranges(piece: Piece) -> tuple[tuple[int, int], ...]:
    return piece[1:3], piece[3:5], piece[3:5]

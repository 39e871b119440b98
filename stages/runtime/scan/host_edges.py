"""Read the edges on the host, whatever the device, to find the halos of waves and chunks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from outcrop.pipeline.base.sizes import PAGE
from outcrop.pipeline.base.threads import made_ahead
from outcrop.pipeline.memory.direct import aligned_bytes
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.memory.transfers import Transfers, wait_all
from outcrop.stages.graph.tiles import Strip, Tiles
from outcrop.stages.kernels.cpu import halos
from outcrop.stages.kernels.cpu.bcsr import edges_of
from outcrop.stages.runtime.scan.nodes import Nodes

SPARE_PAGES = 8  # in a window, so that a few edges that lie apart take one read


@dataclass(frozen=True)
class EdgeColumns:
    """What to list of each edge beside its other end."""

    weights: bool
    slots: bool

    @property
    def bytes(self) -> int:
        return 4 + 4 * self.weights + 8 * self.slots


@dataclass(frozen=True)
class Neighbours:
    """Node `nodes[i]` has the neighbours `sources[offsets[i] : offsets[i + 1]]`."""

    nodes: np.ndarray
    offsets: np.ndarray
    sources: np.ndarray
    weights: np.ndarray  # beside `sources`, or empty
    slots: np.ndarray  # likewise: each edge's place among all those of the tiles

    def rows(self, low: int, high: int) -> "Neighbours":
        return replace(self, nodes=self.nodes[low:high], offsets=self.offsets[low : high + 1])

    @property
    def span(self) -> slice:
        """Return where the edges of its nodes are."""
        return slice(self.offsets[0], self.offsets[-1])


@dataclass(frozen=True)
class HostReader:
    """What all sheets share."""

    transfers: Transfers
    buffer: np.ndarray
    nodes: int  # of the largest type

    @cached_property
    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        """Return working space for `take_rows`. Between its calls, the second numbers the nodes of a wave."""
        return np.zeros(self.nodes, bool), np.empty(self.nodes + 1, np.int32)


class HostEdges:
    """One sheet, whose rows are `nodes` and whose columns are `far`. `own` are the blocks of this rank."""

    def __init__(self, nodes: Nodes, own: range, far: Nodes, tiles: Tiles, reader: HostReader) -> None:
        self._nodes, self._own, self._far, self._tiles, self._reader = nodes, own, far, tiles, reader
        self.square = nodes is far  # a wave then gathers its own rows too

    @cached_property
    def degrees(self) -> np.ndarray:
        return self._tiles.degrees()

    def _strips(self, block: int) -> Iterator[Strip]:
        tiles = self._tiles
        strips, reads = tiles.fetch(block, range(tiles.bands), self._reader.buffer, self._reader.transfers)
        wait_all(reads)
        return strips

    def blocks_needed(self, split: str | None, hops: int, blocks: list[int]) -> np.ndarray:
        """Mark the blocks that send to the rows of these, and in a square sheet these too."""
        marks = np.zeros(self._far.blocks, bool)
        marks[blocks * self.square] = True
        for block in blocks:
            nodes = self._nodes.within(split, hops, block)
            for strip in self._strips(block):
                halos.mark_blocks(edges_of(strip, nodes), self._nodes.block_rows, marks)
        return marks

    def batches(self, split: str | None, hops: int, most: int, wanted: EdgeColumns) -> Iterator[Neighbours]:
        """Yield the nodes within `hops` of a split, with their edges.

        A batch has at most `most` edges, where a node counts as 8, or else it is a single node.
        """
        degrees, pieces, left = self.degrees, list[np.ndarray](), most
        for block in self._own:
            nodes = self._nodes.within(split, hops, block)
            while len(nodes):
                costs = np.cumsum(degrees[nodes], dtype=np.int64) + 8 * np.arange(1, len(nodes) + 1)
                if count := max(int(np.searchsorted(costs, left, "right")), not pieces):
                    pieces.append(nodes[:count])
                    nodes, left = nodes[count:], left - costs[count - 1]
                if len(nodes):
                    yield self._read(pieces, wanted)
                    pieces, left = [], most
        if pieces:
            yield self._read(pieces, wanted)

    def _read(self, pieces: list[np.ndarray], wanted: EdgeColumns) -> Neighbours:
        nodes, first = np.concatenate(pieces), 0
        offsets = np.concatenate([[0], np.cumsum(self.degrees[nodes], dtype=np.int64)])
        kinds = (True, np.int32), (wanted.weights, np.float32), (wanted.slots, np.int64)
        columns = [np.empty(offsets[-1] * present, dtype) for present, dtype in kinds]
        for piece in pieces:
            ends, first = offsets[first : first + len(piece)].copy(), first + len(piece)
            for strip in self._strips(int(piece[0]) // self._nodes.block_rows):
                halos.list_sources(edges_of(strip, piece), strip.first_edge, ends, *columns)
        return Neighbours(nodes, offsets, *columns)

    def waves(self, rows: Neighbours, most: int) -> Iterator[tuple[Neighbours, np.ndarray]]:
        """Cut rows into waves that reach at most `most` nodes, or are one row. Yield each, and those, ascending."""
        seen, found = self._reader.vectors
        while len(rows.nodes):
            taken, count = halos.take_rows(rows.nodes, rows.offsets, rows.sources, self.square, most, seen, found)
            yield rows.rows(0, taken), np.sort(found[:count]).astype(np.int64)
            rows = rows.rows(taken, len(rows.nodes))

    def number_wave(self, reached: np.ndarray) -> None:
        """Note the place of each node that a wave reaches."""
        self._reader.vectors[1][reached] = np.arange(len(reached))

    def number_chunk(self, rows: Neighbours, reached: np.ndarray, transposed: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the `edges` and `places` of some rows' `Subgraph`. Their own places are set only in a square sheet."""
        ends = np.empty((2, rows.offsets[-1] - rows.offsets[0]), np.int64)
        places, (far, near) = np.empty(len(rows.nodes) + ends.shape[1], np.int64), ends[::-1] if transposed else ends
        given = rows.nodes, rows.offsets, rows.sources, self.square, reached, self._reader.vectors[1]
        return ends, places[: halos.number_chunk(*given, places, near, far)]

    def edge_arrays(self, names: Sequence[str], pieces: Sequence[Neighbours]) -> Iterator[dict[str, np.ndarray]]:
        """Yield each piece's edge features or types. The next piece's are read while the caller computes."""
        tiles, slots = self._tiles, [each.slots[each.span] for each in pieces]
        arrays = {name: tiles.edge_array(name) for name in names}
        widest = max((each.row_bytes for each in arrays.values()), default=0)
        window = aligned_bytes(max(map(len, slots)) * widest + (SPARE_PAGES + 2) * PAGE)
        reads = (
            {name: _edge_rows(array, each, tiles.bands == 1, window) for name, array in arrays.items()}
            for each in slots
        )
        for found in made_ahead(reads, 2) if names and pieces[1:] else reads:
            self._reader.transfers.moved["read"] += sum(size for _, size in found.values())
            yield {name: rows for name, (rows, _) in found.items()}


def _edge_rows(array: DiskArray, slots: np.ndarray, ascending: bool, window: np.ndarray) -> tuple[np.ndarray, int]:
    """Return these rows, and the bytes that were read for them."""
    out, most = np.empty((len(slots), *array.shape[1:]), array.dtype), (len(window) - 2 * PAGE) // array.row_bytes
    order = None if ascending else np.argsort(slots, kind="stable")
    wanted, done, read = slots if order is None else slots[order], 0, 0
    while done < len(wanted):
        low, stop = int(wanted[done]), int(np.searchsorted(wanted, wanted[done] + most))
        rows = array.read_into(low, int(wanted[stop - 1]) + 1, window)
        if order is not None:
            out[order[done:stop]] = rows.take(wanted[done:stop] - low, axis=0)
        elif len(rows) == stop - done:
            out[done:stop] = rows
        else:
            rows.take(wanted[done:stop] - low, 0, out[done:stop], "clip")  # in any other mode it copies twice
        done, read = stop, read + rows.nbytes
    return out, read

"""Read the edges on the host, whatever the device, to find the halos of waves and chunks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from outcrop.pipeline.memory.transfers import Transfers, wait_all
from outcrop.stages.graph.tiles import Strip, Tiles
from outcrop.stages.kernels.cpu import halos
from outcrop.stages.kernels.cpu.bcsr import edges_of
from outcrop.stages.runtime.scan.nodes import Nodes


@dataclass(frozen=True)
class Neighbours:
    """Node `nodes[i]` has the in-neighbours `sources[offsets[i] : offsets[i + 1]]`."""

    nodes: np.ndarray
    offsets: np.ndarray
    sources: np.ndarray
    weights: np.ndarray | None  # beside `sources`

    def rows(self, low: int, high: int) -> "Neighbours":
        return Neighbours(self.nodes[low:high], self.offsets[low : high + 1], self.sources, self.weights)

    @property
    def own_weights(self) -> np.ndarray | None:
        return None if self.weights is None else self.weights[self.offsets[0] : self.offsets[-1]]


class HostEdges:
    def __init__(self, nodes: Nodes, tiles: dict[bool, Tiles], transfers: Transfers, buffer: np.ndarray) -> None:
        self._nodes, self._tiles, self._transfers, self._buffer = nodes, tiles, transfers, buffer

    @cached_property
    def _vectors(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the in-degrees, and working space for `take_rows`."""
        count = self._nodes.count
        return self._nodes.in_degrees(), np.zeros(count, bool), np.empty(count + 1, np.int32)

    def _strips(self, block: int, transposed: bool = False) -> Iterator[Strip]:
        tiles = self._tiles[transposed]
        strips, reads = tiles.fetch(block, range(tiles.bands), self._buffer, self._transfers)
        wait_all(reads)
        return strips

    def blocks_needed(self, split: str | None, hops: int, blocks: list[int], transposed: bool) -> np.ndarray:
        """Mark these blocks, and those that send to their rows."""
        marks = np.zeros(self._nodes.blocks, bool)
        marks[blocks] = True
        for block in blocks:
            nodes = self._nodes.within(split, hops, block)
            for strip in self._strips(block, transposed):
                halos.mark_blocks(edges_of(strip, nodes), self._nodes.block_rows, marks)
        return marks

    def batches(self, split: str | None, hops: int, most: int, weighted: bool) -> Iterator[Neighbours]:
        """Yield the nodes within `hops` of a split, with their in-edges.

        A batch has at most `most` edges, where a node counts as 8, or else it is a single node.
        """
        degrees, pieces, left = self._vectors[0], list[np.ndarray](), most
        for block in range(self._nodes.blocks):
            nodes = self._nodes.within(split, hops, block)
            while len(nodes):
                costs = np.cumsum(degrees[nodes], dtype=np.int64) + 8 * np.arange(1, len(nodes) + 1)
                if count := max(int(np.searchsorted(costs, left, "right")), not pieces):
                    pieces.append(nodes[:count])
                    nodes, left = nodes[count:], left - costs[count - 1]
                if len(nodes):
                    yield self._read(pieces, weighted)
                    pieces, left = [], most
        if pieces:
            yield self._read(pieces, weighted)

    def _read(self, pieces: list[np.ndarray], weighted: bool) -> Neighbours:
        nodes = np.concatenate(pieces)
        offsets = np.concatenate([[0], np.cumsum(self._vectors[0][nodes], dtype=np.int64)])
        sources, weights, first = np.empty(offsets[-1], np.int32), np.empty(offsets[-1] * weighted, np.float32), 0
        for piece in pieces:
            ends, first = offsets[first : first + len(piece)].copy(), first + len(piece)
            for strip in self._strips(int(piece[0]) // self._nodes.block_rows):
                halos.list_sources(edges_of(strip, piece), ends, sources, weights)
        return Neighbours(nodes, offsets, sources, weights if weighted else None)

    def groups(
        self, rows: Neighbours, node_cost: int, edge_cost: int, limit: int
    ) -> Iterator[tuple[Neighbours, np.ndarray]]:
        """Cut rows into groups that cost at most `limit`, or one row. Yield each, and its nodes and halo, ascending."""
        _, seen, found = self._vectors
        while len(rows.nodes):
            arrays = rows.nodes, rows.offsets, rows.sources
            taken, count = halos.take_rows(*arrays, node_cost, edge_cost, limit, seen, found)
            yield rows.rows(0, taken), np.sort(found[:count]).astype(np.int64)
            rows = rows.rows(taken, len(rows.nodes))

    def renumber(self, rows: Neighbours, reached: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows' nodes followed by their halo, and their edges as places in that list."""
        nodes = np.concatenate([rows.nodes, np.delete(reached, np.searchsorted(reached, rows.nodes))])
        places = self._vectors[2]
        places[nodes] = np.arange(len(nodes))
        targets = np.repeat(np.arange(len(rows.nodes)), np.diff(rows.offsets))
        return nodes, np.stack([places[rows.sources[rows.offsets[0] : rows.offsets[-1]]], targets])

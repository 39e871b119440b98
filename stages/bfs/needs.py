"""How a search shares out its memory. The plan and the run both ask here."""

from dataclasses import dataclass

from outcrop.pipeline.errors import InputError
from outcrop.pipeline.sizes import KIB, MIB, PAGE, ceil_div, round_up
from outcrop.stages.graph.facts import GraphFacts

BUFFERS = 3  # of strips, for each search: the one in use, the next, and the last
LEAST_BUFFER, MOST_BUFFER = 128 * KIB, 2 * MIB
BATCH_BYTES = 192 * KIB  # of rows on their way out


@dataclass(frozen=True)
class Shares:
    size: int
    lanes: int  # each searches from one root at a time
    buffer: int  # 0 where the tiles are kept

    @property
    def kept(self) -> bool:
        return not self.buffer


@dataclass(frozen=True)
class Needs:
    graph: GraphFacts

    def __post_init__(self) -> None:
        if self.graph.members:
            raise InputError("the input has merged nodes, whose edges are not real ones. Search the full graph.")

    @property
    def _sides(self) -> int:
        return 1 if self.graph.symmetric else 2

    @property
    def tiles(self) -> int:
        """Return the bytes of the starts and the columns."""
        graph = self.graph
        starts = min(graph.edges, graph.nodes * graph.bands) + graph.parts * graph.bands
        narrow = ceil_div(graph.nodes, graph.bands) <= 1 << 16
        return self._sides * (4 * starts + (2 if narrow else 4) * graph.edges + 2 * PAGE)

    @property
    def _index(self) -> int:
        graph = self.graph
        return self._sides * (graph.bands * (graph.nodes * 3 // 16 + 64 * graph.parts) + 8 * PAGE)

    @property
    def _fixed(self) -> int:
        """Return the index, where each block lies, and the order."""
        blocks = 2 * (self.tiles // LEAST_BUFFER + 8 * self.graph.nodes // LEAST_BUFFER + 1)
        return self._index + 64 * blocks * self.graph.bands + 4 * self.graph.nodes

    @property
    def _lane(self) -> int:
        return 12 * self.graph.nodes + self.graph.nodes // 8 + BATCH_BYTES

    @property
    def on_gpu(self) -> int:
        return self._index + 9 * self.graph.nodes + 16 * PAGE

    @property
    def least(self) -> int:
        return self._fixed + self._lane + min(self.tiles, BUFFERS * LEAST_BUFFER)

    def share(self, size: int, threads: int, on_gpu: bool) -> Shares:
        room = max(size, self.least) - self._fixed
        if on_gpu:  # where the state would be, the host has room to find the blocks
            return Shares(self._fixed + self._lane, 1, LEAST_BUFFER)
        if room >= self.tiles + self._lane:
            lanes = min(threads, (room - self.tiles) // self._lane)
            return Shares(self._fixed + self.tiles + lanes * self._lane, lanes, 0)
        lanes = max(1, min(threads, room // (self._lane + BUFFERS * MOST_BUFFER)))
        buffer = min(MOST_BUFFER, (room // lanes - self._lane) // BUFFERS // PAGE * PAGE)
        return Shares(self._fixed + lanes * (self._lane + BUFFERS * buffer), lanes, buffer)

    def block_rows(self, buffer: int) -> int:
        """Return so many that a usual block half fills a buffer, and that any block's starts fit."""
        usual = self.graph.nodes * buffer * self._sides // (2 * self.tiles)
        return round_up(max(1, min(usual, buffer // 16, self.graph.nodes)), 64)

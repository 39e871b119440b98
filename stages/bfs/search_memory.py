"""How a search shares out its memory. The plan and the run both ask here."""

from dataclasses import dataclass

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.sizes import KIB, MIB, PAGE, ceil_div, round_up
from outcrop.stages.graph.facts import GraphFacts

BUFFERS = 3  # of strips, for each search: the one in use, the next, and the last
LEAST_BUFFER, MOST_BUFFER = 128 * KIB, 2 * MIB
BATCH_BYTES = 192 * KIB  # of rows on their way out
ROW_BYTES = 12  # node, level and parent
LEAST_BATCH, MOST_BATCH = BATCH_BYTES // BUFFERS // ROW_BYTES, 1 << 20  # rows that leave a GPU in one copy
MOST_GPU_BUFFER = 64 * MIB
CHUNK = 512  # edges of a hub that a warp takes, as in search.cu


def chunk_list_bytes(edges: int) -> int:
    return 24 * (edges // CHUNK)


@dataclass(frozen=True)
class Shares:
    size: int
    lanes: int  # each searches from one root at a time
    buffer: int  # 0 where the tiles are kept; with a GPU, where the host may keep those that the GPU cannot
    batch: int = LEAST_BATCH  # rows in each of the pinned buffers that a GPU's trees leave through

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
        return ROW_BYTES * self.graph.nodes + self.graph.nodes // 8 + BATCH_BYTES

    @property
    def _on_gpu(self) -> int:
        """Return the index, the parents, the levels, the order, and a bit and some counts for each node."""
        return self._index + 25 * self.graph.nodes // 2 + 16 * PAGE

    @property
    def _kept_on_gpu(self) -> int:
        return self.tiles + chunk_list_bytes(self.graph.edges)

    @property
    def least_on_gpu(self) -> int:
        return self._on_gpu + ROW_BYTES * LEAST_BATCH + BUFFERS * LEAST_BUFFER + chunk_list_bytes(LEAST_BUFFER // 2)

    def most_on_gpu(self, batch: int) -> int:
        return max(self.least_on_gpu, self._on_gpu + ROW_BYTES * batch + self._kept_on_gpu)

    @property
    def least(self) -> int:
        return self._fixed + self._lane + min(self.tiles, BUFFERS * LEAST_BUFFER)

    def share(self, size: int, threads: int, on_gpu: bool) -> Shares:
        room = max(size, self.least) - self._fixed
        if on_gpu:  # where the state would be, the host has room to find the blocks, and then for its batches
            tiles = self.tiles * (room >= self.tiles + self._lane)
            batch = min(self.graph.nodes, MOST_BATCH, ((room - tiles) // BUFFERS - PAGE) // ROW_BYTES)
            lane = max(self._lane, BUFFERS * round_up(ROW_BYTES * batch))
            return Shares(self._fixed + tiles + lane, 1, 0 if tiles else LEAST_BUFFER, batch)
        if room >= self.tiles + self._lane:
            lanes = min(threads, (room - self.tiles) // self._lane)
            return Shares(self._fixed + self.tiles + lanes * self._lane, lanes, 0)
        lanes = max(1, min(threads, room // (self._lane + BUFFERS * MOST_BUFFER)))
        buffer = min(MOST_BUFFER, (room // lanes - self._lane) // BUFFERS // PAGE * PAGE)
        return Shares(self._fixed + lanes * (self._lane + BUFFERS * buffer), lanes, buffer)

    def share_gpu(self, size: int, batch: int) -> tuple[int, int]:
        """Return the bytes of each buffer of strips, or 0 where the GPU keeps the tiles; and the rows of a batch."""
        room = max(size, self.least_on_gpu) - self._on_gpu - ROW_BYTES * LEAST_BATCH
        if size >= self.least_on_gpu and room >= self._kept_on_gpu:
            return 0, min(batch, LEAST_BATCH + (room - self._kept_on_gpu) // ROW_BYTES)
        spare = max(0, size - self.least_on_gpu)  # of which the batch takes a sixteenth, and the list of chunks less
        buffer = min(MOST_GPU_BUFFER, LEAST_BUFFER + spare * 9 // (10 * BUFFERS) // PAGE * PAGE)
        return buffer, min(batch, LEAST_BATCH + spare // 16 // ROW_BYTES)

    def block_rows(self, buffer: int) -> int:
        """Return so many that a usual block half fills a buffer, and that any block's starts fit."""
        usual = self.graph.nodes * buffer * self._sides // (2 * self.tiles)
        return round_up(max(1, min(usual, buffer // 16, self.graph.nodes)), 64)

"""How searches divide their memory. The estimate and the run use the same figures."""

from dataclasses import dataclass

from outcrop.pipeline.base.sizes import KIB, MIB, PAGE, ceil_div, round_up
from outcrop.pipeline.stage import InputError
from outcrop.stages.graph.facts import GraphFacts

BUFFERS = 3  # of strips, for each search: the one in use, the next, and the last
LEAST_BUFFER, MOST_BUFFER = 128 * KIB, 2 * MIB  # the most is for each band, which takes reads of its own
MOST_SPARE = 128 * MIB
BATCH_BYTES = 192 * KIB  # of rows on their way out
ROW_BYTES = 12  # node, level and parent
LEAST_BATCH, MOST_BATCH = BATCH_BYTES // BUFFERS // ROW_BYTES, 1 << 20  # rows that leave a GPU in one copy
MOST_GPU_BUFFER = 64 * MIB
PAGING = 512  # bytes of pages for each byte that it takes to list them
CHUNK = 512  # edges of a hub that a warp takes, as in search.cu


def chunk_list_bytes(edges: int) -> int:
    return 24 * (edges // CHUNK)


@dataclass(frozen=True)
class Shares:
    size: int
    threads: int  # each searches from one root at a time
    buffer: int  # bytes for a block of tiles, or 0 if the host has room for all the tiles
    batch: int = LEAST_BATCH  # rows in each of the pinned buffers that a GPU's trees leave through
    spare: int = 0  # bytes that each thread has for pages, beyond its queue and its buffers

    @property
    def kept(self) -> bool:
        return not self.buffer


class Needs:
    """The bytes that searches of a graph take, on the host and on a GPU."""

    def __init__(self, graph: GraphFacts) -> None:
        if graph.members:
            raise InputError("the input has merged nodes, whose edges are not real ones. Search the full graph.")
        self.graph, self._sides = graph, 1 if graph.symmetric else 2
        starts = min(graph.edges, graph.nodes * graph.bands) + graph.parts * graph.bands
        column_bytes = 2 if ceil_div(graph.nodes, graph.bands) <= 1 << 16 else 4
        self.tiles = self._sides * (4 * starts + column_bytes * graph.edges + 2 * PAGE)  # the starts and the columns
        index = self._sides * (graph.bands * (graph.nodes * 3 // 16 + 64 * graph.parts) + 8 * PAGE)

        blocks = 2 * (self.tiles // LEAST_BUFFER + 8 * graph.nodes // LEAST_BUFFER + 1)
        self._fixed = index + 64 * blocks * graph.bands + 4 * graph.nodes  # with where each block lies, and the order
        self._per_thread = ROW_BYTES * graph.nodes + graph.nodes // 8 + BATCH_BYTES
        self._paging = (self.tiles // self._sides + 4 * graph.nodes) // PAGING + 2 * PAGE
        self.least = self._fixed + self._per_thread + min(self.tiles, self._paging + BUFFERS * LEAST_BUFFER)

        # A GPU holds the index, the parents, the levels, the order, and the bitmap with its counts.
        self._on_gpu = index + 25 * graph.nodes // 2 + 16 * PAGE
        self._kept_on_gpu = self.tiles + chunk_list_bytes(graph.edges)
        streaming = BUFFERS * LEAST_BUFFER + chunk_list_bytes(LEAST_BUFFER // 2)
        self.least_on_gpu = self._on_gpu + ROW_BYTES * LEAST_BATCH + streaming

    def most_on_gpu(self, batch: int) -> int:
        return max(self.least_on_gpu, self._on_gpu + ROW_BYTES * batch + self._kept_on_gpu)

    def share(self, size: int, threads: int, on_gpu: bool) -> Shares:
        room = max(size, self.least) - self._fixed
        if on_gpu:  # the host holds no tree, and uses a thread's bytes to index the blocks and then for its batches
            tiles = self.tiles * (room >= self.tiles + self._per_thread)
            batch = min(self.graph.nodes, MOST_BATCH, ((room - tiles) // BUFFERS - PAGE) // ROW_BYTES)
            batches = max(self._per_thread, BUFFERS * round_up(ROW_BYTES * batch))
            return Shares(self._fixed + tiles + batches, 1, 0 if tiles else LEAST_BUFFER, batch)
        if room >= self.tiles + self._per_thread:
            threads = min(threads, (room - self.tiles) // self._per_thread)
            return Shares(self._fixed + self.tiles + threads * self._per_thread, threads, 0)
        own = self._per_thread + self._paging
        threads = max(1, min(threads, room // (own + BUFFERS * MOST_BUFFER)))
        left = room // threads - own
        buffer = min(MOST_BUFFER * self.graph.bands, left // BUFFERS // PAGE * PAGE)
        spare = min(self.tiles // self._sides, MOST_SPARE, (left - BUFFERS * buffer) * 3 // 4) // PAGE * PAGE
        each = own + BUFFERS * buffer + spare + spare // PAGING
        return Shares(self._fixed + threads * each, threads, buffer, spare=spare)

    def share_gpu(self, size: int, batch: int) -> tuple[int, int]:
        """Return the bytes of each buffer of strips, or 0 where the GPU keeps the tiles; and the rows of a batch."""
        room = max(size, self.least_on_gpu) - self._on_gpu - ROW_BYTES * LEAST_BATCH
        if size >= self.least_on_gpu and room >= self._kept_on_gpu:
            return 0, min(batch, LEAST_BATCH + (room - self._kept_on_gpu) // ROW_BYTES)
        spare = max(0, size - self.least_on_gpu)  # of which the batch takes a sixteenth, and the list of chunks less
        buffer = min(MOST_GPU_BUFFER, LEAST_BUFFER + spare * 9 // (10 * BUFFERS) // PAGE * PAGE)
        return buffer, min(batch, LEAST_BATCH + spare // 16 // ROW_BYTES)

    def block_rows(self, buffer: int) -> int:
        """Return a block's rows: an average block half fills a buffer, and the starts of any block fit."""
        usual = self.graph.nodes * buffer * self._sides // (2 * self.tiles)
        return round_up(max(1, min(usual, buffer // 16, self.graph.nodes)), 64)

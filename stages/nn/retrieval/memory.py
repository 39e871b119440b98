"""How much ranking holds at a time. Plans ask, so this imports nothing large."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

from outcrop.pipeline.base.sizes import GIB, KIB, MIB, PAGE, round_up
from outcrop.stages.graph.edge_types import pair_facts
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.nn.objectives.link_metrics import cutoff, is_by_source
from outcrop.stages.runtime.program.workload import Room

SEGMENT = 128  # candidates; a tile has a whole number of these, as in ranking.cu
STRIP = 6  # the most queries that a CPU scores at once
LEAST_BYTES = MIB
CACHED_BYTES, MOST_TILE = 128 * KIB, 512  # a CPU's tile stays in its second cache, and a strip's scores in its first
QUERIES_PER_THREAD, CPU_CHUNK = 1 << 15, 1 << 14
GPU_QUERIES, GPU_CHUNK, GPU_SCORES = 1 << 17, 1 << 16, 1 << 26
MOST_LISTED = 1 << 22
INDEX_BYTES, BYTES_PER_RANK = 256, 48  # of a query: its ranges and places; and each of its top k as they are handed out


class RankingSizes(NamedTuple):
    queries: int  # in a batch, which takes one pass over the candidates; its pairs are no more
    chunk: int  # candidates that are read at a time
    listed: int  # known nodes of a batch's queries
    threads: int
    tile: int  # on a CPU, the candidates in a thread's cache; on a GPU, the scores of one launch


@dataclass(frozen=True)
class RankingMemory:
    nodes: int  # the most at either end
    width: int
    queries: int
    known: int  # entries of the queries' lists, at most
    k: int  # 0 where given pairs are ranked
    threads: int
    on_gpu: bool

    def _query_bytes(self) -> int:
        return 16 * self.width + INDEX_BYTES + BYTES_PER_RANK * min(self.k, self.nodes)

    def _workspace(self, tile: int) -> int:
        return 4 * tile * (self.width + STRIP) + 2 * PAGE

    def _sizes(self, share: int) -> RankingSizes:
        """Give each part about `share` bytes, and the queries several times that."""

        def within(least: int, wanted: int, most: int) -> int:
            return max(least, min(wanted, most) // least * least)

        nodes, row = round_up(self.nodes, SEGMENT), 4 * self.width
        most = GPU_QUERIES if self.on_gpu else QUERIES_PER_THREAD * self.threads
        queries = within(1, 6 * share // self._query_bytes(), min(most, self.queries))
        chunk = within(SEGMENT, share // row, min(nodes, GPU_CHUNK if self.on_gpu else CPU_CHUNK))
        listed = min(self.known, max(self.nodes, min(share // 4, MOST_LISTED)))  # a hub's list is held whole
        if self.on_gpu:
            return RankingSizes(queries, chunk, listed, 1, within(SEGMENT, 2 * share, min(GPU_SCORES, queries * chunk)))
        threads = within(1, 2 * share // self._workspace(SEGMENT), self.threads)
        tile = within(SEGMENT, min(CACHED_BYTES, 2 * share // threads) // row, min(chunk, MOST_TILE))
        return RankingSizes(queries, chunk, listed, threads, tile)

    def _room(self, sizes: RankingSizes) -> Room:
        chunk, lists = sizes.chunk * 4 * (self.width + 1) + 6 * PAGE, 4 * sizes.listed + 4 * PAGE
        host = sizes.queries * self._query_bytes() + 3 * chunk + lists * (2 if self.k else 1) + 64 * KIB
        if not self.on_gpu:
            return Room(host + sizes.threads * self._workspace(sizes.tile))
        query = 12 * self.width + 64 + 8 * min(self.k, self.nodes)
        return Room(host, sizes.queries * query + chunk + lists + 4 * sizes.tile + sizes.tile // SEGMENT + 16 * KIB)

    @property
    def least(self) -> Room:
        host, device = self._room(self._sizes(0))
        return Room(host + LEAST_BYTES, device + LEAST_BYTES * self.on_gpu)

    @property
    def useful(self) -> Room:
        """Return the room beyond which it is no faster."""
        return Room(*map(max, self.least, self._room(self._sizes(GIB // 8))))

    def sizes(self, room: Room) -> RankingSizes:
        def exceeds(kibibytes: int) -> bool:
            host, device = self._room(self._sizes(kibibytes * KIB))
            return host > room.host or device > room.device

        sizes = self._sizes(KIB * max(0, bisect_right(range(GIB // 8 // KIB + 1), False, key=exceeds) - 1))
        if not self.on_gpu:
            return sizes
        spare = max(0, room.device - self._room(sizes).device) // (5 * SEGMENT) * SEGMENT  # if the host is the limit
        return sizes._replace(tile=min(sizes.tile + spare, GPU_SCORES, sizes.queries * sizes.chunk))


def metric_memory(graph: GraphFacts, metric: str, width: int, threads: int, on_gpu: bool) -> RankingMemory:
    """Return what a `RankingMetric` takes, for ends of this width. That covers spilling them, and the baseline."""
    pairs = pair_facts(graph)
    link, k = graph.links[pairs.link], cutoff(metric) if is_by_source(metric) else 0
    nodes = max(graph.types[end].nodes for end in link.ends)
    queries, known = pairs.anchors_each * max(pairs.val, pairs.test), pairs.anchors_each * pairs.total
    if k:
        queries = min(queries, graph.types[link.source].nodes * max(1, pairs.relations))
    return RankingMemory(nodes, max(2, width), queries, known, k, threads, on_gpu)

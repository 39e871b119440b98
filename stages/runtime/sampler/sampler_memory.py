"""How a sampler divides its memory between edges and instances. The estimate and the run use the same figures."""

from dataclasses import dataclass, replace

from outcrop.pipeline.base.sizes import KIB, MIB, PAGE
from outcrop.pipeline.stage import Resources
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.kernels.hardware import Hardware
from outcrop.stages.runtime.sampler.settings import Settings

LEAST_SLOTS, MOST_PAGES = 8, 1 << 14
BYTES_PER_PAGE = 64  # its place, its first edge, and the length of its queue
BYTES_PER_DRAW = 64  # an edge of a subgraph: its place and key, its ends, and their copies on the way out
BYTES_PER_SEEN = 96  # a node of a subgraph, and its unit of the frontier
LEAST_DRAWS, USEFUL_DRAWS = 4096, 1 << 17
USEFUL_WALK_BYTES = 4 * MIB  # of one thread's walks, where no batch has to share pages
GPU_WALKER_BYTES, USEFUL_GPU_WALKERS = 48, 1 << 20
GPU_THREADS = 2  # one keeps the GPU busy while the other waits for a number


def least_cache(edges: int, edge_bytes: int) -> int:
    """Return the bytes of a few pages, and of the tables that list them all."""
    page = max(PAGE, 2 * edges // MOST_PAGES)
    return LEAST_SLOTS * page * edge_bytes + BYTES_PER_PAGE * (edges // page + 2)


@dataclass(frozen=True)
class Shares:
    """The bytes that each use gets."""

    cache: int  # for the edges
    threads: int
    work: int  # for all the threads' instances
    resident: bool  # the cache holds every edge


@dataclass(frozen=True)
class Needs:
    """The bytes that a sampler must have, and those that it can use."""

    fixed: int  # for the vectors with a value for each node
    edges: int
    edge_bytes: int
    least_work: int  # for each thread
    useful_work: int
    paged_work: int  # at most, where the edges do not fit

    @property
    def _whole(self) -> int:
        return (self.edges + 2 * PAGE) * self.edge_bytes

    @property
    def least(self) -> int:
        return self.fixed + min(self._whole, least_cache(self.edges, self.edge_bytes)) + self.least_work

    def useful(self, threads: int) -> int:
        return self.fixed + self._whole + threads * max(self.least_work, self.useful_work)

    def share(self, size: int, threads: int) -> Shares:
        """Where the edges do not fit, many instances at once save more reads than a large cache does."""
        room = size - self.fixed
        if room >= self._whole + self.least_work:
            return Shares(self._whole, min(threads, (room - self._whole) // self.least_work), room - self._whole, True)
        cache = max(
            least_cache(self.edges, self.edge_bytes), room - max(self.least_work, min(self.paged_work, room * 5 // 8))
        )
        return Shares(cache, max(1, min(threads, (room - cache) // self.least_work)), room - cache, False)


class WalkShape:
    """The size of a walker's state and of its walk. A uniform walk has the least state."""

    def __init__(self, settings: Settings) -> None:
        algorithm = settings.algorithm()
        self.pool = settings.pool if algorithm.vertex_bias else 0
        # For want of a bound to reject by, a step may compute the bias of every edge of its row.
        self.weighs_rows = bool(algorithm.edge_bias) and algorithm.most is None
        self.fields = 9 if settings.weighted or algorithm.edge_bias or algorithm.update or algorithm.vertex_bias else 2
        # A walk lists its nodes, and with a pool the node that each step left.
        self.width = 1 + settings.length * (2 if self.pool else 1)
        self.state_bytes = 4 * (self.fields + self.pool) + 2 + 16 * self.weighs_rows
        self.gpu_bytes = GPU_WALKER_BYTES + 4 * (1 + self.pool + self.width)  # a walker's state, start, pool and walk


def most_seen(fanouts: tuple[int, ...], pooled: bool, nodes: int) -> int:
    """Return the most nodes that one instance visits before its last hop."""
    total = frontier = 1
    for fanout in fanouts[:-1]:
        frontier = nodes if fanout < 0 else min(nodes, fanout if pooled else frontier * fanout)
        total += frontier
    return min(total, nodes)


def least_draws(settings: Settings, edges: int) -> int:
    """Return the most edges that one node's draw chooses together, which a batch must have room for."""
    fanouts = (fanout for sheet in settings.sheets(0) for fanout in sheet.fanouts)
    return max(LEAST_DRAWS, *(fanout if settings.replace else min(fanout, edges) for fanout in fanouts))


def needs_of(settings: Settings, graph: GraphFacts, instances: int) -> Needs:
    algorithm, edge_bytes = settings.algorithm(), 4 + 4 * (graph.weighted and settings.reads_weights())
    rows, edges = settings.matrix(graph)
    if algorithm.kind == "walk":
        shape = WalkShape(settings)
        one = shape.state_bytes + 8 * shape.width
        return Needs(
            fixed=rows * (16 + 8 * settings.weighted) + 8 * PAGE,
            edges=edges,
            edge_bytes=edge_bytes + 8 * settings.weighted,
            least_work=512 * KIB + 4 * one,
            useful_work=min(4 * USEFUL_WALK_BYTES, 4 * instances * one),
            paged_work=instances * shape.state_bytes * 4 // 3 + 8 * MIB,
        )
    by_node = BYTES_PER_SEEN * most_seen(settings.fanouts, algorithm.pooled, graph.nodes) + rows // 8
    each = BYTES_PER_DRAW + BYTES_PER_SEEN
    return Needs(
        fixed=8 * rows + 4 * PAGE,
        edges=edges,
        edge_bytes=edge_bytes,
        least_work=by_node + each * least_draws(settings, edges),
        useful_work=by_node + each * USEFUL_DRAWS,
        paged_work=1 << 62,
    )


def split_needs(settings: Settings, graph: GraphFacts, count: int, resources: Resources) -> tuple[Needs, Needs | None]:
    """Return what `count` instances need of the host, and of a GPU if one is named. Only that GPU then holds edges."""
    needs = needs_of(settings, graph, count)
    if not resources.names_gpu:
        return needs, None
    host = replace(needs, edges=0)
    if settings.algorithm().kind == "walk":
        each = WalkShape(settings).gpu_bytes
        useful = each * min(count, USEFUL_GPU_WALKERS) // GPU_THREADS
        needs = replace(needs, least_work=each * min(count, 256), useful_work=useful, paged_work=each * count)
    return host, needs


def gpu_shares(needs: Needs, hardware: Hardware) -> Shares:
    hardware.least_buffers(needs.least, 0)
    threads = min(hardware.resources.thread_count(), GPU_THREADS)
    return needs.share(max(needs.least, min(hardware.memory, needs.useful(threads))), threads)


def draws_within(settings: Settings, edges: int, needs: Needs, shares: Shares) -> tuple[int, int]:
    """Return the threads that grow subgraphs, and the edges that each has room for. Paging allows one thread."""
    threads = shares.threads if shares.resident else 1
    spare = (shares.work // threads - needs.least_work) // (BYTES_PER_DRAW + BYTES_PER_SEEN)
    return threads, least_draws(settings, edges) + spare

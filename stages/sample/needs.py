"""How sampling shares out its memory. The plan and the run both ask here."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.sizes import KIB, MIB, PAGE, format_bytes
from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.memory.devices import choose_device
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.stage.protocol import Estimate
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.kernels.hardware import Hardware
from outcrop.stages.sample.algorithms import Algorithm

if TYPE_CHECKING:
    from outcrop.stages.sample import Sample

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
    cache: int  # for the edges
    threads: int
    work: int  # for all the threads' instances
    resident: bool  # the cache holds every edge


@dataclass(frozen=True)
class Needs:
    fixed: int  # vectors by node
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


@dataclass(frozen=True)
class OnGpu:
    """What a task is told of its GPU. It shares that memory out itself, since only it can see how much is free."""

    resources: Resources
    needs: Needs


@dataclass(frozen=True)
class WalkShape:
    """What a walker holds. One that only follows edges, all alike, has the least state."""

    algorithm: Algorithm
    weighted: bool
    length: int
    wanted_pool: int

    @property
    def pool(self) -> int:
        return self.wanted_pool if self.algorithm.vertex_bias else 0

    @property
    def scans(self) -> bool:
        return bool(self.algorithm.edge_bias) and self.algorithm.most is None

    @property
    def fields(self) -> int:
        algorithm = self.algorithm
        return 9 if self.weighted or algorithm.edge_bias or algorithm.update or algorithm.vertex_bias else 2

    @property
    def width(self) -> int:
        """Return the numbers of a walk: its nodes, and with a pool the node that each step left."""
        return 1 + self.length * (2 if self.pool else 1)

    @property
    def state_bytes(self) -> int:
        return 4 * (self.fields + self.pool) + 2 + 16 * self.scans

    @property
    def gpu_bytes(self) -> int:
        """Return what a walker takes of a GPU: its state, start, pool and walk."""
        return GPU_WALKER_BYTES + 4 * (1 + self.pool + self.width)


def walk_needs(shape: WalkShape, graph: GraphFacts, instances: int) -> Needs:
    weights = graph.weighted and (shape.weighted or bool(shape.algorithm.edge_bias))
    one = shape.state_bytes + 8 * shape.width
    return Needs(
        fixed=graph.nodes * (16 + 8 * shape.weighted) + 8 * PAGE,
        edges=graph.edges,
        edge_bytes=4 + 4 * weights + 8 * shape.weighted,
        least_work=512 * KIB + 4 * one,
        useful_work=min(4 * USEFUL_WALK_BYTES, 4 * instances * one),
        paged_work=instances * shape.state_bytes * 4 // 3 + 8 * MIB,
    )


def most_seen(fanouts: tuple[int, ...], pooled: bool, nodes: int) -> int:
    """Return the most nodes that one instance visits before its last hop."""
    total = frontier = 1
    for fanout in fanouts[:-1]:
        frontier = nodes if fanout < 0 else min(nodes, fanout if pooled else frontier * fanout)
        total += frontier
    return min(total, nodes)


def least_draws(fanouts: tuple[int, ...], replace: bool, edges: int) -> int:
    """Return the most edges that are chosen together."""
    return max(LEAST_DRAWS, *(fanout if replace else min(fanout, edges) for fanout in fanouts))


def subgraph_needs(
    algorithm: Algorithm, fanouts: tuple[int, ...], replace: bool, weighted: bool, graph: GraphFacts
) -> Needs:
    weights = graph.weighted and (weighted or bool(algorithm.edge_bias or algorithm.update))
    by_node = BYTES_PER_SEEN * most_seen(fanouts, algorithm.pooled, graph.nodes) + graph.nodes // 8
    each = BYTES_PER_DRAW + BYTES_PER_SEEN
    return Needs(
        fixed=8 * graph.nodes + 4 * PAGE,
        edges=graph.edges,
        edge_bytes=4 + 4 * weights,
        least_work=by_node + each * least_draws(fanouts, replace, graph.edges),
        useful_work=by_node + each * USEFUL_DRAWS,
        paged_work=1 << 62,
    )


def needs_of(stage: Sample, graph: GraphFacts, instances: int) -> Needs:
    algorithm, weighted = stage.find_algorithm(), stage.weighted and graph.weighted
    if graph.members:
        raise InputError(f"{stage.input!r} has merged nodes, whose edges are not real ones. Sample the full graph.")
    if algorithm.kind == "walk":
        return walk_needs(WalkShape(algorithm, weighted, stage.length, stage.pool), graph, instances)
    return subgraph_needs(algorithm, stage.fanouts, stage.replace, weighted, graph)


def split_needs(stage: Sample, graph: GraphFacts, instances: int, resources: Resources) -> tuple[Needs, OnGpu | None]:
    """Return those of the host, and of a GPU if one is named. The edges are then the GPU's alone."""
    needs, algorithm = needs_of(stage, graph, instances), stage.find_algorithm()
    if not resources.names_gpu:
        return needs, None
    host = replace(needs, edges=0)
    if algorithm.kind == "walk":
        each = WalkShape(algorithm, False, stage.length, stage.pool).gpu_bytes
        useful = each * min(instances, USEFUL_GPU_WALKERS) // GPU_THREADS
        needs = replace(needs, least_work=each * min(instances, 256), useful_work=useful, paged_work=each * instances)
    return host, OnGpu(resources, needs)


def gpu_shares(needs: Needs, hardware: Hardware) -> Shares:
    hardware.least_buffers(needs.least, 0)
    threads = min(hardware.resources.thread_count(), GPU_THREADS)
    return needs.share(max(needs.least, min(hardware.memory, needs.useful(threads))), threads)


def draws_within(stage: Sample, edges: int, needs: Needs, shares: Shares) -> tuple[int, int]:
    """Return the threads that grow subgraphs, and the edges that each has room for. Pages serve one thread."""
    threads = shares.threads if shares.resident else 1
    spare = (shares.work // threads - needs.least_work) // (BYTES_PER_DRAW + BYTES_PER_SEEN)
    return threads, least_draws(stage.fanouts, stage.replace, edges) + spare


def project(stage: Sample, graph: GraphFacts, instances: int, buffers: int, resources: Resources) -> Estimate:
    (needs, on_gpu), algorithm = split_needs(stage, graph, instances, resources), stage.find_algorithm()
    threads, where, device_bytes = resources.thread_count(), "each worker's GPU" if on_gpu else "the CPU", 0
    size = max(needs.least, min(buffers - LEAST_ROOM, needs.useful(threads)))
    shares = needs.share(size, threads)
    if on_gpu and not resources.cluster and (gpu := choose_device(resources).gpu) and not graph.guessed:
        hardware = Hardware(resources, 0, gpu, gpu.memory)
        shares, where = gpu_shares(on_gpu.needs, hardware), str(gpu)
        device_bytes = on_gpu.needs.fixed + shares.cache + shares.work
    held = "all edges in memory" if shares.resident else f"edges through {format_bytes(shares.cache)} of pages"
    if algorithm.kind == "walk":
        output = 4 * instances * WalkShape(algorithm, False, stage.length, stage.pool).width
        stored = output + graph.edges * needs.edge_bytes + needs.fixed
        scratch = max(16 * graph.edges, 2 * output * (not shares.resident))
    else:
        degree, drawn, frontier = graph.edges / graph.nodes, 0.0, 1.0
        for fanout in stage.fanouts:
            each = degree if fanout < 0 else fanout if stage.replace or algorithm.pooled else min(fanout, degree)
            frontier = min(
                graph.edges,
                min(each, 2) * frontier if algorithm.count else each * (1 if algorithm.pooled else frontier),
            )
            drawn += frontier
        stored = scratch = int(6 * instances * drawn)
    return Estimate(
        {},
        schedule=f"{stage.algorithm} on {where}, {held}, {shares.threads} thread(s)",
        least_buffers=0 if graph.guessed else max(needs.least, graph.index_bytes * bool(stage.starts)) + LEAST_ROOM,
        buffers=size + LEAST_ROOM,
        store_bytes=stored,
        scratch_bytes=scratch,
        device_bytes=device_bytes,
        rough=algorithm.kind != "walk" or not isinstance(stage.starts, tuple | None),
    )

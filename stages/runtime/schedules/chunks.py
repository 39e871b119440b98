"""Cut a wave into chunks, and apply an op to them: a chunk to a thread on a CPU, and one after another on a GPU.

Chunks commit in order, on the calling thread. So sums and gradients add up the same way in every run.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise, starmap

import numpy as np
import torch
from torch import Tensor

from outcrop.pipeline.base.signals import heed_signals
from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.base.threads import Call
from outcrop.pipeline.memory.system import reusing_heap
from outcrop.stages.kernels.hardware import CPU_SLOTS_AHEAD
from outcrop.stages.runtime.program.block import Block, Subgraph
from outcrop.stages.runtime.program.op import ChunkMemory, Regather
from outcrop.stages.runtime.scan.device_graph import DeviceGraph
from outcrop.stages.runtime.scan.host_edges import Neighbours
from outcrop.stages.runtime.scan.passes import Pass

CHUNKS_AHEAD = min(2, CPU_SLOTS_AHEAD)  # of the threads, so that none waits for the calling one
SHARES_PER_THREAD = 3  # of the heap: for those too, and as a thread's allocator keeps over twice what a chunk takes
# Python's share of a chunk holds its lock, so chunks grow with the threads that take turns at that.
TENSOR_BYTES, TENSOR_BYTES_PER_THREAD = 2 * MIB, MIB // 2  # of a chunk's widest
HEAP_BYTES_PER_THREAD = 4 * MIB  # that each thread has at least
BYTES_PER_POOL_THREAD = 16 * MIB  # of the heap; on less, torch's threads mostly wait for each other


@dataclass(frozen=True)
class Gathered:
    """A wave, with the rows of the nodes that it reaches."""

    rows: Neighbours
    halo: np.ndarray  # those nodes, ascending
    source: Tensor
    gradients: Tensor


@dataclass(frozen=True)
class Chunk:
    subgraph: Subgraph
    alone: bool  # it is all of its wave, or a hub that takes more than a thread's share of the heap


def _cuts(costs: np.ndarray, low: int, high: int, limit: int) -> list[int]:
    """Cut these rows into pieces that cost at most `limit`, or are one row. `costs` are running totals."""
    cuts = [low]
    while (low := cuts[-1]) < high:
        cuts.append(min(high, max(low + 1, int(costs.searchsorted(costs[low] + limit, "right")) - 1)))
    return cuts


class Chunks:
    """Those of one scan. All that are under way take three quarters of the `heap` bytes at most."""

    def __init__(self, graph: DeviceGraph, work: Pass, op: Regather, cost: ChunkMemory, heap: int) -> None:
        on_cpu, room = None if graph.blocking.on_gpu else cost.on_cpu, heap * 3 // 4
        self._graph, self._work, self._op = graph, work, op
        self._cost = replace(cost, node=on_cpu.node, edge=on_cpu.edge) if on_cpu else cost
        least = min(HEAP_BYTES_PER_THREAD, graph.most_chunk)
        self._threads = threads = max(1, min(graph.blocking.threads, math.isqrt(room // least))) if on_cpu else 1
        self._slots, self._least = threads + CHUNKS_AHEAD, least * threads
        self._share = self._limit = min(
            room // (SHARES_PER_THREAD * threads) if threads > 1 else room, graph.most_chunk
        )
        self._pool_threads = min(graph.threads, heap // BYTES_PER_POOL_THREAD) if threads == 1 else 1
        if on_cpu and on_cpu.widest and self._pool_threads <= 1:
            weights = sum(work.run.weights[name].nbytes for name in op.gradients())  # each chunk adds to all of them
            tensor = max(TENSOR_BYTES, TENSOR_BYTES_PER_THREAD * threads, weights)
            self._limit = min(self._share, on_cpu.edge * tensor // on_cpu.widest)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Let each chunk reuse the memory of the last. Torch spreads an op that takes no threads over the cores."""
        graph, before = self._graph, torch.get_num_threads()
        try:
            torch.set_num_threads(max(1, self._pool_threads))
            with reusing_heap(0 if graph.blocking.on_gpu else self._share):
                yield
        finally:
            torch.set_num_threads(before)

    def cut(self, wave: Gathered) -> Iterator[Chunk]:
        """The edges' arrays are read in pieces as large as a chunk could be, so that reads are large."""
        graph, op, cost, rows = self._graph, self._op, self._cost, wave.rows
        edges, count = graph.edges[graph.sheet(op)], len(rows.nodes)

        def placed(array: np.ndarray) -> Tensor:
            return graph.device.place(torch.from_numpy(array))

        node = cost.node + (cost.padded and cost.padded * (int(edges.degrees.max()) + 1))
        costs, limit = rows.offsets * cost.edge + np.arange(count + 1) * node, self._limit
        if self._threads > 1:  # a small wave too has work for them all
            limit = min(limit, max(self._least, int(costs[-1] - costs[0]) // self._slots))
        apart = graph.nodes[op.own].ingest_rows[rows.nodes[: count * (not edges.square)]]
        ingest_rows = placed(np.concatenate([graph.nodes[op.far].ingest_rows[wave.halo], apart]))
        edges.number_wave(wave.halo)
        bounds = list(pairwise(_cuts(costs, 0, count, self._share // limit * limit if op.edge_arrays else limit)))
        pieces = list(starmap(rows.rows, bounds))
        for (first, last), piece, arrays in zip(bounds, pieces, edges.edge_arrays(op.edge_arrays, pieces), strict=True):
            arrays |= {"edge_weights": piece.weights[piece.span]} if op.weighted else {}
            if "edge_features" in arrays:
                arrays["edge_features"] = np.ascontiguousarray(arrays["edge_features"][:, : graph.edge_features(op)])
            for low, high in pairwise(_cuts(costs, first, last, limit)):
                ends, places = edges.number_chunk(rows.rows(low, high), wave.halo, op.transposed)
                if not edges.square:
                    places[: high - low] = np.arange(low, high) + len(wave.halo)
                start = rows.offsets[low] - rows.offsets[first]
                on_host = {name: array[start : start + ends.shape[1]] for name, array in arrays.items()}
                by_edge = {name: placed(array) for name, array in on_host.items()}
                tensors = placed(ends), by_edge, placed(places), ingest_rows, wave.source, wave.gradients
                alone = high - low == count or costs[high] - costs[low] > self._share
                yield Chunk(Subgraph(high - low, *tensors, on_host | {"edges": ends}), alone)

    def apply(
        self, chunks: Iterable[Chunk], take: Callable[[int], Tensor] | None, append: Callable[[Tensor], None] | None
    ) -> None:
        """`take` gives the next rows of the op's second input, and `append` gets those of its output."""
        graph, work, op = self._graph, self._work, self._op
        started: deque[tuple[Block, Call]] = deque()

        def commit(block: Block, result: Tensor | None) -> None:
            block.commit()
            if result is not None and append:
                append(result)

        def finish(left: int) -> None:
            while len(started) > left:
                commit(started[0][0], started[0][1].result())
                started.popleft()

        try:
            for number, chunk in enumerate(chunks):
                heed_signals()
                here = chunk.alone or self._threads == 1
                finish(0 if here else self._slots - 1)
                shares = None if here else graph.shares[number % self._slots]
                block = Block(work.run, work.vectors, None, work.targets, shares)
                arguments = block, chunk.subgraph, take(chunk.subgraph.own) if take else None
                if here:
                    commit(block, op.apply(*arguments))
                else:
                    started.append((block, graph.thread_pool(self._threads).submit(op.apply, *arguments)))
                del block, chunk, arguments
            finish(0)
        finally:
            for _, each in started:  # even after an error, none is left reading the arena
                each.wait()

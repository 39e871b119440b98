"""The regather schedule for any one-hop function, after GriNNder (Song et al. 2026).

Each wave gathers its rows and their halo through the cache. The function then sees a chunk of the wave at a time, as
large as its temporaries allow. Outputs go straight to storage. Backward gathers again and recomputes, so no gathered
copy is ever stored. All of this runs on the calling thread, and torch spreads each operation over the cores.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise, starmap

import numpy as np
import torch
from torch import Tensor

from outcrop.pipeline.base.signals import heed_signals
from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory.system import reusing_heap
from outcrop.stages.runtime.planner.arena import split_arena
from outcrop.stages.runtime.program.block import Block, Subgraph
from outcrop.stages.runtime.program.op import ChunkMemory, Regather
from outcrop.stages.runtime.scan.device_graph import DeviceGraph
from outcrop.stages.runtime.scan.host_edges import EdgeColumns, HostEdges, Neighbours
from outcrop.stages.runtime.scan.nodes import Nodes
from outcrop.stages.runtime.scan.passes import Pass
from outcrop.stages.runtime.scan.spills import SpillSpace
from outcrop.stages.runtime.scan.storage import Stored
from outcrop.stages.runtime.schedules.cache import BlockUses, Cache
from outcrop.stages.runtime.schedules.halo_gradients import Accumulator
from outcrop.stages.runtime.schedules.row_streams import RowReader, RowWriter

READS_TOGETHER = 8
BYTES_PER_THREAD = 16 * MIB  # of `heap`; on less, threads mostly wait for each other
WAVE_INDEX_BYTES = 40  # for each row that a wave gathers


class RegatherSchedule:
    """A wave's list of edges takes an eighth of the `heap` bytes, its list of nodes another, and a chunk the rest."""

    def __init__(self, graph: DeviceGraph, heap: int) -> None:
        self._graph, self._heap, self._most_chunk = graph, heap, min(heap * 3 // 4, graph.most_chunk)
        self._needs: dict[tuple[object, ...], BlockUses] = {}

    def _waves(
        self, edges: HostEdges, split: str | None, hops: int, most_rows: int, wanted: EdgeColumns
    ) -> Iterator[tuple[Neighbours, np.ndarray]]:
        for batch in edges.batches(split, hops, self._heap // 8 // wanted.bytes, wanted):
            yield from edges.waves(batch, most_rows)

    def _find_needs(self, nodes: Nodes, key: tuple[HostEdges, str | None, int, int, EdgeColumns]) -> BlockUses:
        if key not in self._needs:
            starts = np.arange(nodes.blocks + 1) * nodes.block_rows
            marks = (np.diff(np.searchsorted(halo, starts)) > 0 for _, halo in self._waves(*key))
            self._needs[key] = BlockUses.collect(marks, nodes.blocks)
        return self._needs[key]

    def run(self, work: Pass, op: Regather, source: Stored, space: SpillSpace) -> None:
        graph, split, width, arena = self._graph, work.program.target, source.width, space.arena
        declared, record = op.memory(work.program.width), 0 if source.in_memory() else source.staging_bytes()
        source_bytes, far = record * len(source.subset.blocks()), graph.nodes[op.far]
        scattered = work.stores[op.output].subset if op.output and op.scatters else None
        shares = split_arena(len(arena), source_bytes, record, declared.gradient_row * len(scattered or ()))
        memory = arena[shares.gradient :]
        most_rows = min(shares.wave // declared.halo_row, self._heap // 8 // WAVE_INDEX_BYTES)
        assert declared.chunk
        waves = graph.edges[graph.sheet(op)], split, op.hops, most_rows, EdgeColumns(op.weighted, bool(op.edge_arrays))
        cache = Cache(graph, source, memory[: shares.cache], self._find_needs(far, waves), READS_TOGETHER)

        (workspace, inbound, outbound), offsets = graph.own_buffers(work, declared.outbound), work.workspace[0]
        reader = writer = sums = None
        for name in op.inputs[1:]:
            subset = graph.subsets[split, op.hops, op.own]
            reader = RowReader(graph, work.loads[name], subset, workspace[offsets[name] :], inbound)
        if op.output:
            writer = RowWriter(graph, work.stores[op.output], workspace[offsets[op.output] :], outbound)
        if scattered is not None:
            sums = Accumulator(graph, scattered, width, arena, shares.gradient, inbound)
        block = Block(work.run, work.vectors, None, work.targets)

        with ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(max(1, min(graph.threads, self._heap // BYTES_PER_THREAD)))
            stack.enter_context(reusing_heap(0 if graph.blocking.on_gpu else self._most_chunk))
            for number, (wave, halo) in enumerate(self._waves(*waves)):
                count = len(halo) * (1 + op.scatters)
                if len(halo) <= most_rows:
                    rows = graph.device.block(memory[shares.cache :], count, width)
                else:  # one hub, for which room was set aside
                    rows = graph.device.block(memory, 0, width).new_empty(count, width)
                gathered, gradients = rows[: len(halo)], rows[len(halo) :].zero_()
                self._gather(cache, far, number, halo, gathered)
                for subgraph in self._chunks(op, declared.chunk, wave, halo, gathered, gradients):
                    heed_signals()
                    result = op.apply(block, subgraph, reader.take(subgraph.own) if reader else None)
                    if result is not None and writer:
                        writer.append(result)
                    del result, subgraph
                if sums:
                    sums.add(halo, gradients)
            if sums and writer:
                sums.drain(writer)
        if writer:
            writer.close()

    def _gather(self, cache: Cache, nodes: Nodes, wave: int, halo: np.ndarray, out: Tensor) -> None:
        device = self._graph.device
        cuts, placed = np.searchsorted(halo, np.arange(nodes.blocks + 1) * nodes.block_rows).tolist(), device.put(halo)
        for held, _ in cache.visit(wave, np.flatnonzero(np.diff(cuts))):
            for block, (_, records) in held.items():
                for record in records:
                    device.decode(record, placed[cuts[block] : cuts[block + 1]], out[cuts[block] : cuts[block + 1]])

    def _chunks(
        self, op: Regather, cost: ChunkMemory, wave: Neighbours, halo: np.ndarray, source: Tensor, gradients: Tensor
    ) -> Iterator[Subgraph]:
        graph, edges, count = self._graph, self._graph.edges[self._graph.sheet(op)], len(wave.nodes)

        def placed(array: np.ndarray) -> Tensor:
            return graph.device.place(torch.from_numpy(array))

        node = cost.node + (cost.padded and cost.padded * (int(edges.degrees.max()) + 1))
        costs = wave.offsets * cost.edge + np.arange(count + 1) * node
        apart = graph.nodes[op.own].ingest_rows[wave.nodes[: count * (not edges.square)]]
        places = placed(np.arange(-count, len(halo)))
        ingest_rows = placed(np.concatenate([graph.nodes[op.far].ingest_rows[halo], apart]))
        edges.number_wave(halo, count)
        cuts, limit = [0], self._most_chunk
        while (low := cuts[-1]) < count:
            cuts.append(max(low + 1, int(np.searchsorted(costs, costs[low] + limit, "right")) - 1))
        chunks = list(starmap(wave.rows, pairwise(cuts)))
        for low, rows, arrays in zip(cuts, chunks, edges.edge_arrays(op.edge_arrays, chunks), strict=False):
            (in_wave, ends), own = edges.number_chunk(rows, op.transposed), len(rows.nodes)
            places[:own].copy_(placed(in_wave - count if edges.square else np.arange(own) + len(halo) + low))
            arrays |= {"edge_weights": rows.weights[rows.span]} if op.weighted else {}
            if "edge_features" in arrays:
                arrays["edge_features"] = np.ascontiguousarray(arrays["edge_features"][:, : graph.edge_features(op)])
            by_edge = {name: placed(array) for name, array in arrays.items()}
            yield Subgraph(own, placed(ends), by_edge, places, ingest_rows, source, gradients, arrays | {"edges": ends})

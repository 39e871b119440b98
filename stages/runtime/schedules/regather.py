"""The regather schedule for any one-hop function, after GriNNder (Song et al. 2026).

Each wave gathers its rows and their halo through the cache. The function then sees a chunk of the wave at a time, as
`chunks.py` cuts them. Outputs go straight to storage. Backward gathers again and recomputes, so no gathered copy is
ever stored.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial

import numpy as np
from torch import Tensor

from outcrop.pipeline.base.sizes import MIB
from outcrop.stages.runtime.planner.arena import split_arena
from outcrop.stages.runtime.program.op import Regather
from outcrop.stages.runtime.scan.device_graph import DeviceGraph
from outcrop.stages.runtime.scan.host_edges import EdgeColumns, HostEdges, Neighbours
from outcrop.stages.runtime.scan.nodes import Nodes
from outcrop.stages.runtime.scan.passes import Pass
from outcrop.stages.runtime.scan.spills import SpillSpace
from outcrop.stages.runtime.scan.storage import Stored
from outcrop.stages.runtime.schedules.cache import BlockUses, Cache, Entry
from outcrop.stages.runtime.schedules.chunks import Chunk, Chunks, Gathered
from outcrop.stages.runtime.schedules.halo_gradients import Accumulator
from outcrop.stages.runtime.schedules.row_streams import RowReader, RowWriter

READS_TOGETHER = 8
BYTES_PER_THREAD = MIB  # of gathered rows, at least
WAVE_INDEX_BYTES = 40  # for each row that a wave gathers


class RegatherSchedule:
    """A wave's list of edges takes an eighth of the `heap` bytes, its list of nodes another, and chunks the rest."""

    def __init__(self, graph: DeviceGraph, heap: int) -> None:
        self._graph, self._heap = graph, heap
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
        chunks = Chunks(graph, work, op, declared.chunk, self._heap)

        with closing(cache), chunks.running():
            for number, (wave, halo) in enumerate(self._waves(*waves)):
                count = len(halo) * (1 + op.scatters)
                if len(halo) <= most_rows:
                    rows = graph.device.block(memory[shares.cache :], count, width)
                else:  # one hub, for which room was set aside
                    rows = graph.device.block(memory, 0, width).new_empty(count, width)
                gathered, gradients = rows[: len(halo)], rows[len(halo) :].zero_()
                self._gather(cache, far, number, halo, gathered)
                cut = _reading_ahead(cache, chunks.cut(Gathered(wave, halo, gathered, gradients)))
                chunks.apply(cut, reader.take if reader else None, writer.append if writer else None)
                if sums:
                    sums.add(halo, gradients)
            if sums and writer:
                sums.drain(writer)
        if writer:
            writer.close()

    def _gather(self, cache: Cache, nodes: Nodes, wave: int, halo: np.ndarray, out: Tensor) -> None:
        graph, device = self._graph, self._graph.device
        cuts, placed = np.searchsorted(halo, np.arange(nodes.blocks + 1) * nodes.block_rows).tolist(), device.put(halo)

        def decode(entries: Sequence[Entry], step: int, first: int) -> None:
            for each in entries[first::step]:
                rows = slice(cuts[each.block], cuts[each.block + 1])
                for record in each.records or ():
                    device.decode(record, placed[rows], out[rows])

        for held, _ in cache.visit(wave, np.flatnonzero(np.diff(cuts)), halves=True):
            cache.read_ahead(READS_TOGETHER)
            size = 4 * out.shape[1] * sum(cuts[each.block + 1] - cuts[each.block] for each in held)
            if (threads := min(graph.blocking.threads, len(held), size // BYTES_PER_THREAD)) > 1:
                graph.side_by_side(partial(decode, held, threads), threads)
            else:
                decode(held, 1, 0)


def _reading_ahead(cache: Cache, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Start some of the next wave's reads with each chunk."""
    for chunk in chunks:
        cache.read_ahead(READS_TOGETHER // 2)
        yield chunk

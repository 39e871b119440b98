"""The regather schedule for any one-hop function, after GriNNder (Song et al. 2026).

Each wave gathers its rows and their halo through the cache. The function then sees a chunk of the wave at a time, as
large as its temporaries allow. Outputs go straight to storage. Backward gathers again and recomputes, so no gathered
copy is ever stored. All of this runs on the calling thread, and torch spreads each operation over the cores.
"""

from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from outcrop.pipeline.base.signals import heed_signals
from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory.transfers import Buffer
from outcrop.stages.runtime.planner.arena import share_arena
from outcrop.stages.runtime.program.block import Block, Subgraph
from outcrop.stages.runtime.program.ops import Regather
from outcrop.stages.runtime.scan.device_graph import Rig
from outcrop.stages.runtime.scan.host_edges import Neighbours
from outcrop.stages.runtime.scan.passes import Pass
from outcrop.stages.runtime.scan.storage import Stored
from outcrop.stages.runtime.schedules.cache import Cache, Needs
from outcrop.stages.runtime.schedules.halo_gradients import Accumulator
from outcrop.stages.runtime.schedules.row_streams import RowReader, RowWriter

READS_TOGETHER = 8
BYTES_PER_THREAD = 16 * MIB  # of `loose`; on less, threads mostly wait for each other
INDEX_BYTES = 64  # on the host, for each node and edge of a chunk
WAVE_INDEX_BYTES = 24  # for each row that a wave gathers


class Regatherer:
    """Of the `loose` bytes, a wave's lists of edges and of nodes take an eighth each, and a chunk takes the rest."""

    def __init__(self, rig: Rig, loose: int) -> None:
        self._rig, self._loose = rig, loose
        self._needs: dict[tuple[object, ...], Needs] = {}

    def _waves(
        self, split: str | None, hops: int, most_rows: int, weighted: bool
    ) -> Iterator[tuple[Neighbours, np.ndarray]]:
        for batch in self._rig.edges.batches(split, hops, self._loose // 8 // (8 if weighted else 4), weighted):
            yield from self._rig.edges.groups(batch, 1, 0, most_rows)

    def _find_needs(self, split: str | None, hops: int, most_rows: int, weighted: bool) -> Needs:
        nodes, key = self._rig.nodes, (split, hops, most_rows, weighted)
        if key not in self._needs:
            starts = np.arange(nodes.blocks + 1) * nodes.block_rows
            marks = (np.diff(np.searchsorted(halo, starts)) > 0 for _, halo in self._waves(*key))
            self._needs[key] = Needs.collect(marks, nodes.blocks)
        return self._needs[key]

    def run(self, work: Pass, step: Regather, source: Stored, arena: Buffer) -> None:
        rig, split, width = self._rig, work.program.target, source.width
        record = 0 if source.in_memory() else source.staging_bytes()
        whole = 4 * width * rig.nodes.count * step.scatters
        shares = share_arena(len(arena), record * len(source.subset.blocks()), record, whole)
        memory = arena[shares.gradient :]
        most_rows = min(shares.wave // (4 * width * (1 + step.scatters)), self._loose // 8 // WAVE_INDEX_BYTES)
        waves = split, step.hops, most_rows, step.weighted
        cache = Cache(rig, source, memory[: shares.cache], self._find_needs(*waves), READS_TOGETHER)

        (workspace, inbound, outbound), offsets = rig.own_buffers(work), work.workspace[0]
        reader = writer = sums = None
        for name in step.inputs[1:]:
            subset = rig.subsets[split, step.hops]
            reader = RowReader(rig, work.loads[name], subset, workspace[offsets[name] :], inbound)
        if step.output:
            writer = RowWriter(rig, work.stores[step.output], workspace[offsets[step.output] :], outbound)
        if step.scatters:
            sums = Accumulator(rig, width, arena, shares.gradient, inbound)
        block = Block(work.run, rig.machine, None, work.targets)

        with ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(max(1, min(rig.threads, self._loose // BYTES_PER_THREAD)))
            for number, (wave, halo) in enumerate(self._waves(*waves)):
                count = len(halo) * (1 + step.scatters)
                if len(halo) <= most_rows:
                    rows = rig.device.block(memory[shares.cache :], count, width)
                else:  # one hub, for which room was set aside
                    rows = rig.device.block(memory, 0, width).new_empty(count, width)
                gathered, gradients = rows[: len(halo)], rows[len(halo) :].zero_()
                self._gather(cache, number, halo, gathered)
                for subgraph, places in self._chunks(step, wave, halo):
                    heed_signals()
                    given = reader.take(subgraph.own) if reader else None
                    result = step.apply(block, subgraph, gathered.index_select(0, places), given)
                    if result is not None and sums:
                        gradients.index_add_(0, places, result)
                    elif result is not None and writer:
                        writer.append(result)
                    del result, given
                if sums:
                    sums.add(halo, gradients)
            if sums and writer:
                sums.drain(writer, split, work.program.reach(step.hops + 1))
        if writer:
            writer.close()

    def _gather(self, cache: Cache, wave: int, halo: np.ndarray, out: Tensor) -> None:
        device, nodes = self._rig.device, self._rig.nodes
        cuts, placed = np.searchsorted(halo, np.arange(nodes.blocks + 1) * nodes.block_rows).tolist(), device.put(halo)
        for held, _ in cache.visit(wave, np.flatnonzero(np.diff(cuts))):
            for block, (_, records) in held.items():
                for record in records:
                    device.decode(record, placed[cuts[block] : cuts[block + 1]], out[cuts[block] : cuts[block + 1]])

    def _chunks(self, step: Regather, wave: Neighbours, halo: np.ndarray) -> Iterator[tuple[Subgraph, Tensor]]:
        """Yield each chunk, and the places of its nodes among the wave's."""
        rig, costs = self._rig, (step.node_bytes + INDEX_BYTES, step.edge_bytes + INDEX_BYTES)
        for rows, reached in rig.edges.groups(wave, *costs, self._loose * 3 // 4):
            nodes, edges = rig.edges.renumber(rows, reached)
            places = rig.device.place(torch.from_numpy(np.searchsorted(halo, nodes)))
            yield Subgraph(len(rows.nodes), rig.nodes.ingest_rows[nodes], edges, rows.own_weights), places


def hub_bytes(step: Regather, width: int, degree: int) -> int:
    """Return what a step takes for one node with this many in-edges."""
    return (degree + 1) * (step.node_bytes + step.edge_bytes + 2 * INDEX_BYTES + 8 * width)

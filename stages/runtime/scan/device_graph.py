"""What sweeps run on: a device, with the graph's vectors, its tiles and a ring of buffers moved in."""

import copy
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace

import numpy as np
import torch

from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.memory.scratch import ScratchFile
from outcrop.pipeline.memory.transfers import Buffer, Transfer, Transfers
from outcrop.pipeline.stage.context import Context
from outcrop.stages.graph.codes import ProductCodes
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.tiles import Tiles
from outcrop.stages.kernels.cpu.device import start_thread
from outcrop.stages.kernels.device import Device, Slab
from outcrop.stages.nn.core.model import Model
from outcrop.stages.runtime.planner.block_sizes import Blocking
from outcrop.stages.runtime.planner.ring_sizes import BlockBytes, RingCounts, fill_ring
from outcrop.stages.runtime.program.block import Machine
from outcrop.stages.runtime.program.ops import Aggregate
from outcrop.stages.runtime.program.program import ALL
from outcrop.stages.runtime.program.scans import Schedule
from outcrop.stages.runtime.scan.host_edges import HostEdges
from outcrop.stages.runtime.scan.nodes import Nodes, ScanSlot, Supervision, TileScan, Visit
from outcrop.stages.runtime.scan.passes import Group, Pass, Slot
from outcrop.stages.runtime.scan.runner import Ring, Runner, StreamRunner, ThreadRunner
from outcrop.stages.runtime.scan.storage import Residence, Staging, Stored


class Rig:
    """All that it allocates or starts belongs to `pool`, and ends with it."""

    def __init__(
        self,
        pool: Pool,
        context: Context,
        device: Device,
        model: Model,
        schedules: Sequence[Schedule],
        blocking: Blocking,
        given: Supervision,
    ) -> None:
        graph, self.device, self.blocking = context.inputs["input"], device, blocking
        facts, crossings = GraphFacts(**graph.facts), [step for each in schedules for step in each.crossings]
        self.nodes = Nodes(
            graph, sorted({each.program.target or "" for each in schedules} - {""}), blocking.rows, given
        )
        weighted = facts.counted or (facts.weighted and any(step.weighted for step in crossings))
        incoming = Tiles(graph, "in", weighted, blocking.rows)
        backward = any(step.transposed for step in crossings) and not facts.symmetric
        self.tiles = {False: incoming, True: Tiles(graph, "out", weighted, blocking.rows) if backward else incoming}
        self._norms = {(step.norm, step.weighted) for step in crossings if isinstance(step, Aggregate)}
        self._measure(context, schedules)
        if any(each.regathered for each in schedules):
            self._open_edges(pool, context)
        self._move_in(pool, model, schedules, ProductCodes.stored(graph) if facts.span else None)
        self.threads = context.resources.thread_count()
        self.counts, self._waited = Counter[str](), 0.0

    def _measure(self, context: Context, schedules: Sequence[Schedule]) -> None:
        """Scan the edges for degrees and hops. This happens once, so the host does it for any device."""
        with Pool(context.budget) as pool:
            transfers = pool.enter_context(closing(Transfers(pool.enter_context(ScratchFile(context.tasks.scratch)))))
            runner = pool.enter_context(closing(ThreadRunner(threads := self.blocking.scan_threads)))
            slots = [ScanSlot(pool.allocate(self.blocking.strip)) for _ in range(self.blocking.scan_slots)]
            ring = Ring(slots, [None] * threads, [])

            def scan(visit: Visit) -> None:
                runner.run(TileScan(self.tiles[False], transfers, visit), range(self.nodes.blocks), ring)

            reach = max((hops for each in schedules for _, hops in each.program.steps if hops != ALL), default=0)
            self.nodes.measure(scan, self._norms, reach)

    def _open_edges(self, pool: Pool, context: Context) -> None:
        tiles, transfers = self.tiles, self.device.transfers
        if self.blocking.on_gpu:  # beside a GPU, the host keeps its own index and reads for itself
            tiles = {side: copy.copy(each) for side, each in tiles.items()}
            transfers = pool.enter_context(closing(Transfers(pool.enter_context(ScratchFile(context.tasks.scratch)))))
        self.edges = HostEdges(self.nodes, tiles, transfers, pool.allocate(self.blocking.strip))

    def _move_in(self, pool: Pool, model: Model, schedules: Sequence[Schedule], codes: ProductCodes | None) -> None:
        """Give the device its vectors, indexes and buffers."""
        device, nodes, blocking = self.device, self.nodes, self.blocking
        wanted = {(each.program.target, sweep.hops) for each in schedules for sweep in each.sweeps}
        self.subsets = {key: nodes.subset(device, *key) for key in wanted | {(None, ALL)}}
        self.scalings = {norm: nodes.scalings(device, *norm) for norm in self._norms}
        self._where = device.put(np.empty(nodes.count, np.int64))
        for tiles in set(self.tiles.values()):
            tiles.index = tiles.index.moved(device.put)
        codebook = codes and codes.for_kernels(device.put)
        self.machine = Machine(device, device.put(nodes.ingest_rows), device.put(nodes.labels), codebook)
        self._ring, self._shares = device.allocate(blocking.ring), list[dict[str, torch.Tensor]]()
        if blocking.on_gpu:
            self._runner: Runner = StreamRunner(device.transfers)
        else:
            self._runner = pool.enter_context(closing(ThreadRunner(blocking.lanes, start_thread)))
            steps = [step for each in schedules for sweep in each.sweeps for step in sweep.steps]
            shapes = {name: (model.shapes[name], torch.float32) for step in steps for name in step.gradients()}
            shapes |= {name: (shape, torch.float64) for step in steps for name, shape in step.sums().items()}
            for _ in range(blocking.slots):
                self._shares.append({name: torch.empty(shape, dtype=dtype) for name, (shape, dtype) in shapes.items()})

    def _cut_ring(self, block: BlockBytes, counts: RingCounts) -> tuple[Ring, Buffer]:
        """Return the buffers of one sweep, and the bytes that are left."""
        take, shares = (staging := Staging(self._ring)).take, iter(self._shares)
        workspaces = [take(block.workspace) for _ in range(counts.workspaces)]
        outbound = [take(block.outbound) for _ in range(counts.outbound)]
        slots = [
            Slot(take(block.inbound), take(counts.group * block.strip), next(shares, None)) for _ in range(counts.slots)
        ]
        return Ring(slots, workspaces, outbound), staging.rest

    def sweep(self, work: Pass, blocks: Iterable[int] | None = None) -> None:
        blocking, block = self.blocking, work.block_bytes(self.blocking.strip)
        counts = RingCounts(blocking.lanes, blocking.slots, blocking.slots)
        if blocking.on_gpu:
            counts = fill_ring(blocking.ring, block, blocking.most_group)
        ring, rest = self._cut_ring(block, counts)
        if counts.group > 1:
            work = replace(work, group=Group(counts.group, rest, work.subset))
        self._runner.run(work, work.subset.blocks() if blocks is None else blocks, ring)

    def own_buffers(self, work: Pass) -> tuple[Buffer, Buffer, Sequence[Buffer]]:
        """Return a workspace, an inbound buffer and two outbound ones, for a sweep that the calling thread runs."""
        ring, rest = self._cut_ring(work.block_bytes(0), RingCounts(slots=0, outbound=2))
        return ring.workspaces[0], rest, ring.outbound

    def locate(self, source: Stored, part: Residence, transposed: bool) -> tuple[Tiles, list[int], Slab]:
        """Point the device at a part of a source. Return the tiles, the bands with edges from it, and its slab."""
        tiles, (low, high) = self.tiles[transposed], part.columns
        slab, width = Slab(part.memory, self._where, high - low, part.packed, half=part.half), tiles.index.band_width
        placed = [(offset, source.subset.rows(block)) for block, offset in part.offsets.items()]
        self.device.locate(slab, placed)
        bands = {band for _, rows in placed for band in range(rows.low // width, (rows.high - 1) // width + 1)}
        return tiles, sorted(bands), slab

    def after_kernels(self) -> AbstractContextManager[None]:
        """Make the transfers that start inside this block wait for the kernels that were asked before it."""
        return self.device.transfers.after(self.device.transfers.queued())

    def before_kernels(self, transfers: Iterable[Transfer]) -> None:
        """Wait for transfers outside the sweep runner, where no thread has other work meanwhile."""
        start = time.perf_counter()
        self.device.transfers.before_kernels(transfers)
        self._waited += time.perf_counter() - start

    def meters(self) -> Mapping[str, float]:
        """Return running totals, under the names of `train`'s metrics."""
        moved = {f"bytes_{kind}": count for kind, count in self.device.transfers.moved.items()}
        counts = {name: self.counts[name] for name in ("cache_hits", "cache_misses")}
        return {**moved, **counts, "io_wait_seconds": self._runner.seconds_waiting + self._waited}

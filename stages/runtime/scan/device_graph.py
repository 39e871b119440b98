"""A graph as a device holds it: the vectors of its nodes, the index of its tiles, and the ring of buffers."""

import copy
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from outcrop.pipeline.base.sizes import round_up
from outcrop.pipeline.base.threads import Crew
from outcrop.pipeline.memory.budget import Budget
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.memory.transfers import Buffer, Transfer
from outcrop.pipeline.memory.windows import Window
from outcrop.pipeline.ranks.group import Ranks
from outcrop.pipeline.stage import Result
from outcrop.stages.graph.edge_sets import EdgeSet, Sheet, sheets_of
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.permutation import inverse
from outcrop.stages.graph.tiles import Tiles
from outcrop.stages.kernels.cpu.device import start_thread
from outcrop.stages.kernels.device import Device, Slab
from outcrop.stages.kernels.hardware import CPU_SLOTS_AHEAD
from outcrop.stages.runtime.planner.placement import Planner
from outcrop.stages.runtime.planner.ring_sizes import BlockBytes, RingCounts, fill_cpu_ring, fill_gpu_ring
from outcrop.stages.runtime.program.block import NodeVectors, Run
from outcrop.stages.runtime.program.derived import shape_of
from outcrop.stages.runtime.program.halos import Halo
from outcrop.stages.runtime.program.op import EdgeOp
from outcrop.stages.runtime.program.program import ALL, Program
from outcrop.stages.runtime.program.row_ops import Add, Apply
from outcrop.stages.runtime.program.scans import Compiled, halos_of, subsets_of
from outcrop.stages.runtime.program.workload import Workload
from outcrop.stages.runtime.scan.feature_reader import open_codebook
from outcrop.stages.runtime.scan.host_edges import HostEdges, HostReader
from outcrop.stages.runtime.scan.host_graph import HostGraph, ScanTiles, host_transfers
from outcrop.stages.runtime.scan.nodes import NodeInputs, Subset
from outcrop.stages.runtime.scan.passes import Group, Pass, Slot
from outcrop.stages.runtime.scan.routes import Route, swap_marks
from outcrop.stages.runtime.scan.runner import Ring, Runner, StreamRunner, ThreadRunner, Work
from outcrop.stages.runtime.scan.storage import ResidentPart, Staging, Stored


class DeviceGraph:
    """All that it allocates or starts belongs to `pool`, and ends with it. `nodes` and `vectors` are by node type."""

    def __init__(
        self,
        pool: Pool,
        budget: Budget,
        scratch: Path,
        graph: Result,
        device: Device,
        planner: Planner,
        workload: Workload,
        inputs: NodeInputs,
        ranks: Ranks,
    ) -> None:
        programs, blocking, facts = planner.programs, planner.blocking, GraphFacts(**graph.facts)
        self.device, self.blocking, self.ranks, self._scratch = device, blocking, ranks, scratch
        self.host = host = HostGraph(graph, programs, blocking, inputs)
        self.nodes, self.tiles, self.sheet = host.nodes, host.tiles, host.sheet
        self._sheets, self._links = sheets_of(facts), facts.links
        with host.scanning(budget, scratch) as scan:  # this happens once, so the host does it for any device
            scales = host.find_scales(scan, ranks)
            host.find_hops(scan, ranks)
            host.share_out(ranks.size)
            self.own = [each.blocks(ranks.rank) for each in host.owners]
            self.routes = {halo: self._route(scan, halo) for halo in halos_of(programs)}
        self.scalings = {key: scales.pop(key).placed(device) for key in list(scales)}
        if waved := [scan.edge_op for each in programs for scan in each.scans if scan.memory.in_waves and scan.edge_op]:
            self._open_edges(pool, {(op.edges, op.transposed) for op in waved})
        self._move_in(pool, graph, programs, workload.shapes)
        self.most_chunk = planner.hardware.traits.most_chunk
        self.threads = planner.hardware.resources.thread_count()
        self.counts, self._waited = Counter[str](), 0.0

    def _route(self, scan: ScanTiles, halo: Halo) -> Route:
        host, ranks, nodes, own = self.host, self.ranks, self.nodes[halo.domain], self.own[halo.domain]
        marks = host.halo_marks(scan, halo, ranks.rank)
        host.halo_rows[halo] = ranks.gather(int(np.bitwise_count(marks).sum(dtype=np.int64)))
        wanted = swap_marks(ranks, host.owners[halo.domain], marks)
        held = Subset.of(self.device, marks | nodes.marks(halo.split, halo.hops, own), nodes.count)
        return Route(held, Subset.of(self.device, wanted, 8 * wanted.size), own, nodes.block_rows)

    def vectors_for(self, domain: int, op: EdgeOp | None) -> NodeVectors:
        """Return those for a scan that opens with `op`."""
        if op is None:
            return self.vectors[domain]
        return replace(
            self.vectors[op.own], edge_count=self.sheet(op).edges, far_ingest_rows=self.vectors[op.far].ingest_rows
        )

    def edge_features(self, op: EdgeOp) -> int:
        """Return how many leading columns of `edge_features` are those of an op's edge type."""
        return self._links[self.sheet(op).links[0]].features

    def _open_edges(self, pool: Pool, wanted: set[tuple[EdgeSet, bool]]) -> None:
        # Beside a GPU, the host keeps its own index and reads for itself.
        on_gpu, most = self.blocking.on_gpu, max(each.count for each in self.nodes)
        transfers = host_transfers(pool, self._scratch) if on_gpu else self.device.transfers
        reader, opened = HostReader(transfers, pool.allocate(self.blocking.strip), most), dict[Sheet, HostEdges]()
        for edges, transposed in wanted:
            sheet, (own, far) = self._sheets.along(edges, transposed), edges.ends(transposed)
            tiles = copy.copy(self.tiles[sheet]) if on_gpu else self.tiles[sheet]
            opened[sheet] = HostEdges(self.nodes[own], self.own[own], self.nodes[far], tiles, reader)
        self.edges = opened

    def _move_in(
        self, pool: Pool, graph: Result, programs: Sequence[Compiled], weights: Mapping[str, tuple[int, ...]]
    ) -> None:
        """Give the device its vectors, indexes and buffers."""
        device, nodes, blocking = self.device, self.nodes, self.blocking
        wanted = subsets_of(programs) | {(None, ALL, domain) for domain in range(len(nodes))}
        self.subsets = {key: nodes[key[2]].subset(device, *key[:2], self.own[key[2]]) for key in wanted}
        self._where = device.put(np.empty(max(each.count for each in nodes), np.int64))
        for tiles in self.tiles.values():
            tiles.index = tiles.index.moved(device.put)
        common = open_codebook(graph, device), graph.facts["edges"]
        self.vectors = [
            NodeVectors(device, device.put(each.ingest_rows), device.put(each.labels), *common) for each in nodes
        ]
        paired = {each.domain for compiled in programs for each in compiled.paired.values()}
        self.positions = {domain: device.put(inverse(nodes[domain].ingest_rows)) for domain in paired}
        self._ring, self.shares = device.allocate(blocking.ring - blocking.exchange), list[dict[str, torch.Tensor]]()
        if blocking.on_gpu:
            self._runner: Runner = StreamRunner(device.transfers)
        else:
            self._runner = runner = pool.enter_context(closing(ThreadRunner(blocking.threads, start_thread)))
            self._pool, self._thread_pools = pool, {blocking.threads: runner.pool}
            ops = [op for each in programs for scan in each.scans for op in (scan.edge_op, *scan.ops) if op]
            shapes = {name: (shape_of(name, weights), torch.float32) for op in ops for name in op.gradients()}
            shapes |= {name: (shape, torch.float64) for op in ops for name, shape in op.sums().items()}
            for _ in range(blocking.threads + CPU_SLOTS_AHEAD):
                self.shares.append({name: torch.empty(shape, dtype=dtype) for name, (shape, dtype) in shapes.items()})

    def _cut_ring(self, block: BlockBytes, counts: RingCounts) -> tuple[Ring, Buffer]:
        """Return the buffers of one scan, and the bytes that are left."""
        take, shares = (staging := Staging(self._ring)).take, iter(self.shares)
        workspaces = [take(block.workspace) for _ in range(counts.workspaces)]
        outbound = [take(block.outbound) for _ in range(counts.outbound)]
        slots = [
            Slot(take(block.inbound), take(counts.group * block.strip), next(shares, None)) for _ in range(counts.slots)
        ]
        return Ring(slots, workspaces, outbound), staging.rest

    def tile_windows(self) -> dict[str, list[Window]]:
        """Return, for each side, those that have the edges of this rank's rows."""
        sides: dict[str, dict[Tiles, range]] = {}
        for sheet, tiles in self.tiles.items():
            sides.setdefault(sheet.side, {})[tiles] = self.own[sheet.domain]
        return {side: Tiles.windows(blocks) for side, blocks in sides.items()}

    def keep_tiles(self) -> None:
        sides = self.tile_windows()
        for window in (each for windows in sides.values() for each in windows):
            window.load(self.device.allocate, self.device.transfers.read_rows)
        for sheet, tiles in self.tiles.items():
            tiles.read_from(sides[sheet.side])

    def scan(self, work: Pass, blocks: Iterable[int] | None = None) -> None:
        blocking, block = self.blocking, work.block_bytes(self.blocking.strip)
        if blocking.on_gpu:
            counts = fill_gpu_ring(len(self._ring), block, blocking.most_group)
        else:
            counts = fill_cpu_ring(len(self._ring), block, blocking.threads, len(self.shares))
        ring, rest = self._cut_ring(block, counts)
        if counts.group > 1:
            work = replace(work, group=Group(counts.group, rest, work.subset))
        self._runner.run(work, work.subset.blocks() if blocks is None else blocks, ring)

    def copy(self, source: Stored | None, target: Stored, domain: int) -> None:
        """With no source, write zeros."""
        program, subset, width = Program("copy", None), target.subset, target.width
        loads = {program.constant("source", width): source} if source else {}
        op = Add(("source",), "target") if source else Apply((), "target", lambda _, out: out.zero_())
        program.add(op, ALL, width)
        workspace = {"source": 0, "target": 0}, round_up(4 * subset.most_rows * width)
        self.scan(
            Pass(self.vectors[domain], program, Run({}), subset, 0, workspace, None, [op], loads, {"target": target})
        )

    def stream(
        self, work: Work, count: int, slot: Callable[[Buffer], object], inbound: int, workspace: int, outbound: int
    ) -> None:
        """Take pieces of work through the ring one after another. Each may use all threads, by `side_by_side`."""
        take, runner = Staging(self._ring).take, StreamRunner(self.device.transfers)
        ring = Ring([slot(take(inbound)) for _ in range(2)], [take(workspace)], [take(outbound) for _ in range(2)])
        runner.run(work, range(count), ring)
        self._waited += runner.seconds_waiting

    def side_by_side(self, call: Callable[[int], Any], count: int) -> list[Any]:
        return self._runner.side_by_side(call, count)

    def thread_pool(self, count: int) -> Crew:
        """Return a CPU's threads that compute. Fewer are a pool apart, as each thread keeps memory that it frees."""
        if count not in self._thread_pools:
            self._thread_pools[count] = self._pool.enter_context(closing(Crew(count, "compute", start_thread)))
        return self._thread_pools[count]

    def own_buffers(self, work: Pass, outbound: int) -> tuple[Buffer, Buffer, Sequence[Buffer]]:
        """Return a workspace, an inbound buffer and so many outbound ones, for a scan that the calling thread runs."""
        ring, rest = self._cut_ring(work.block_bytes(0), RingCounts(slots=0, outbound=outbound))
        return ring.workspaces[0], rest, ring.outbound

    def locate(self, source: Stored, part: ResidentPart, op: EdgeOp) -> tuple[Tiles, list[int], Slab]:
        """Point the device at a part of a source. Return the tiles, the bands with edges from it, and its slab."""
        tiles, (low, high) = self.tiles[self.sheet(op)], part.columns
        slab, width = Slab(part.memory, self._where, high - low, part.packed, half=part.half), tiles.index.band_width
        placed = [(offset, source.subset.rows(block)) for block, offset in part.offsets.items()]
        self.device.locate(slab, placed)
        bands = {band for _, rows in placed for band in range(rows.low // width, (rows.high - 1) // width + 1)}
        return tiles, sorted(bands), slab.with_origins(placed, self.nodes[op.far].count, self.blocking.rows)

    def after_kernels(self) -> AbstractContextManager[None]:
        """Make the transfers that start inside this block wait for the kernels that were asked before it."""
        return self.device.transfers.after(self.device.transfers.queued())

    def before_kernels(self, transfers: Iterable[Transfer]) -> None:
        """Wait for transfers outside the scan runner, where no thread has other work meanwhile."""
        start = time.perf_counter()
        self.device.transfers.before_kernels(transfers)
        self._waited += time.perf_counter() - start

    def meters(self) -> Mapping[str, float]:
        """Return running totals, under the names of `train`'s metrics."""
        moved = {f"bytes_{kind}": count for kind, count in self.device.transfers.moved.items()}
        counts = {name: self.counts[name] for name in ("cache_hits", "cache_misses")}
        return {**moved, **counts, "io_wait_seconds": self._runner.seconds_waiting + self._waited}

"""What the host finds out before a session runs: degrees, hops, which rank owns which rows, and their halos.

It loads no torch, so `outcrop plan` can count with it too.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from outcrop.pipeline.memory.budget import Budget
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.memory.transfers import ScratchFile, Transfers
from outcrop.pipeline.ranks.group import Ranks
from outcrop.pipeline.stage import Result
from outcrop.stages.graph.edge_sets import Sheet, sheets_of
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.features import ORDERED_SPARSE
from outcrop.stages.graph.node_types import node_types
from outcrop.stages.graph.tiles import Strip, Tiles
from outcrop.stages.kernels.cpu.bcsr import edges_of, reach_sources
from outcrop.stages.runtime.planner.block_sizes import Blocking
from outcrop.stages.runtime.program.halos import Halo
from outcrop.stages.runtime.program.op import EdgeOp, ScalingKey
from outcrop.stages.runtime.program.program import ALL
from outcrop.stages.runtime.program.scans import Compiled, scalings_of, sheets_read
from outcrop.stages.runtime.scan.nodes import NodeInputs, Nodes, ScanSlot, TileScan, Visit
from outcrop.stages.runtime.scan.ownership import Owners, scan_work, share_out
from outcrop.stages.runtime.scan.runner import Ring, ThreadRunner
from outcrop.stages.runtime.scan.scales import Scales

ScanTiles = Callable[[Sheet, Iterable[int], Visit], None]  # shows the strips of some blocks


def host_transfers(pool: Pool, scratch: Path) -> Transfers:
    return pool.enter_context(closing(Transfers(pool.enter_context(ScratchFile(scratch)))))


class HostGraph:
    """`nodes` and `owners` are by node type. Once it has them, and `halo_rows`, it is the planner's `RowCounts`."""

    def __init__(self, graph: Result, programs: Sequence[Compiled], blocking: Blocking, inputs: NodeInputs) -> None:
        self._programs, self._blocking, facts = programs, blocking, GraphFacts(**graph.facts)
        self._graph = graph
        self._edge_ops = [op for each in programs for op in each.program.edge_ops]
        targets = {each.program.target: each.program.domain for each in programs if each.program.target}
        self.nodes = [
            Nodes(each, sorted(targets), blocking.rows, inputs if number in targets.values() else None)
            for number, each in enumerate(node_types(graph))
        ]
        weighted = facts.counted or (facts.weighted and any(op.weighted for op in self._edge_ops))
        self._sheets, read = sheets_of(facts), sheets_read(programs, facts)
        self.tiles = {each: Tiles(graph, each.side, weighted, blocking.rows, each.number) for each in read}
        self.owners = [Owners.evenly(each.blocks, 1) for each in self.nodes]
        self.halo_rows: dict[Halo, list[int]] = {}  # of each rank

    def sheet(self, op: EdgeOp) -> Sheet:
        return self._sheets.along(op.edges, op.transposed)

    @contextmanager
    def scanning(self, budget: Budget, scratch: Path) -> Iterator[ScanTiles]:
        with Pool(budget) as pool:
            transfers, blocking = host_transfers(pool, scratch), self._blocking
            runner = pool.enter_context(closing(ThreadRunner(blocking.scan_threads)))
            slots = [ScanSlot(pool.allocate(blocking.strip)) for _ in range(blocking.scan_slots)]
            ring = Ring(slots, [None] * blocking.scan_threads, [])
            yield lambda sheet, blocks, visit: runner.run(TileScan(self.tiles[sheet], transfers, visit), blocks, ring)

    def find_scales(self, scan: ScanTiles, ranks: Ranks) -> dict[ScalingKey, Scales]:
        """Each rank goes through some of the edges, and all get the whole vectors."""
        scales = {key: Scales(self.nodes[key[0].target], *key[1:]) for key in sorted(scalings_of(self._programs))}
        for (edges, norm, _), each in scales.items():
            if norm != "sum":
                parts = Owners.evenly((nodes := self.nodes[edges.target]).blocks, ranks.size)
                scan(self._sheets.along(edges, False), parts.blocks(ranks.rank), each.visit)
                for vector, rank in product(each.vectors, range(ranks.size)):
                    ranks.broadcast(vector[slice(*nodes.starts[parts.cuts[rank : rank + 2]])], rank)
        return scales

    def find_hops(self, scan: ScanTiles, ranks: Ranks) -> None:
        used = sorted({op.edges for op in self._edge_ops})
        reach = max((hops for each in self._programs for _, hops, _ in each.program.ops if hops != ALL), default=0)
        for hop, edges in product(range(reach), used):
            if (targets := self.nodes[edges.target]).spreads_to(sources := self.nodes[edges.source], hop):
                blocks = Owners.evenly(targets.blocks, ranks.size).blocks(ranks.rank)
                scan(self._sheets.along(edges, False), blocks, partial(targets.spread, sources, hop))
                for hops in sources.hops.values():
                    ranks.reduce(hops, "min")

    def share_out(self, ranks: int) -> None:
        """Choose the `owners`, once the hops are known."""
        if ranks == 1:
            return
        work = [np.zeros(each.blocks) for each in self.nodes]
        for compiled, scan in ((each, scan) for each in self._programs for scan in each.scans if not scan.pair_op):
            (row, edge), (hops, domain) = scan_work(compiled, scan), scan.rows
            rows = np.diff((nodes := self.nodes[domain]).firsts(compiled.program.target, hops))
            edges = np.diff(self.tiles[self.sheet(scan.edge_op)].edges_before) if scan.edge_op else 0
            work[domain] += rows * (row + edge * edges / np.diff(nodes.starts))
        self.owners = share_out(work, [each.places() for each in self.nodes], ranks)

    def halo_marks(self, scan: ScanTiles, halo: Halo, rank: int) -> np.ndarray:
        """Return a rank's halo, in the form of `Nodes.marks`."""
        nodes = self.nodes[halo.domain]
        unneeded = np.full(nodes.count, bool(halo.reaches), np.uint8)

        def reach(rows: Nodes, hops: int, block: int, strips: Iterable[Strip]) -> None:
            within = rows.within(halo.split, hops, block)
            for strip in strips:
                reach_sources(edges_of(strip, within), 0, unneeded)

        for edges, transposed, hops in halo.reaches:
            sheet = self._sheets.along(edges, transposed)
            rows, own = self.nodes[sheet.domain], self.owners[sheet.domain].blocks(rank)
            firsts = rows.firsts(halo.split, hops)
            scan(sheet, [block for block in own if firsts[block + 1] > firsts[block]], partial(reach, rows, hops))
        marks = nodes.marks(halo.split, halo.hops) & ~nodes.packed(unneeded)
        marks[self.owners[halo.domain].blocks(rank)] = 0
        return marks

    def own(self, split: str | None, hops: int, domain: int) -> int:
        return self.owners[domain].most(self.nodes[domain].firsts(split, hops))

    def held(self, halo: Halo) -> int:
        own = np.diff(self.nodes[halo.domain].firsts(halo.split, halo.hops)[self.owners[halo.domain].cuts])
        return int((own + self.halo_rows[halo]).max())

    def sent(self, halo: Halo) -> int:
        return sum(self.halo_rows[halo])

    def edges(self, sheet: Sheet) -> int:
        return self.owners[sheet.domain].most(self.tiles[sheet].edges_before)

    def entries(self) -> int:
        offsets, rows = self._graph.raw(ORDERED_SPARSE[0]), self.nodes[0].starts[self.owners[0].cuts].tolist()
        return int(np.diff([offsets.read(row, row + 1)[0] for row in rows]).max())

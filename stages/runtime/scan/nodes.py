"""The vectors that a model needs for each node, by position: its ingest row, label, scales and distance to a split."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from outcrop.pipeline.base.sizes import ceil_div, ranges
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.memory.transfers import Buffer, Transfer, Transfers
from outcrop.pipeline.stage import InputError, Result
from outcrop.stages.graph.facts import SPLITS, GraphFacts
from outcrop.stages.graph.tiles import Strip, Tiles
from outcrop.stages.kernels.cpu.bcsr import add_degrees, edges_of, reach_sources
from outcrop.stages.kernels.device import Device, Rows, Scaling
from outcrop.stages.runtime.program.op import ADDED_LOOPS, Norm
from outcrop.stages.runtime.program.program import ALL, LISTED

ONES = np.empty(0, np.float32)

Visit = Callable[[int, Iterable[Strip]], None]


@dataclass(frozen=True)
class NodeInputs:
    """What a session is told of the nodes beyond the stored graph. A position is a row in partition order."""

    labelled: bool  # it reads the labels, and its splits leave out unlabelled nodes
    targets: DiskArray | None = None  # TARGETS, by position
    marks: DiskArray | None = None  # by ingest row, in place of the stored `split`
    features: DiskArray | None = None  # by position, in place of the stored ones
    bits: Mapping[str, int] = field(default_factory=lambda: {**SPLITS, LISTED: 0xFF})  # of each target, in the marks


@dataclass
class ScanSlot:
    buffer: np.ndarray
    strips: Iterable[Strip] = ()


class TileScan:
    """Work for the scan runner, on the host: show every block's strips to `visit`."""

    def __init__(self, tiles: Tiles, transfers: Transfers, visit: Visit) -> None:
        self._tiles, self._transfers, self._visit = tiles, transfers, visit

    def fetch(self, block: int, slot: ScanSlot) -> list[Transfer]:
        slot.strips, reads = self._tiles.fetch(block, range(self._tiles.bands), slot.buffer, self._transfers)
        return reads

    def compute(self, block: int, slot: ScanSlot, workspace: Buffer, outbound: Callable[[], Buffer]) -> None:
        self._visit(block, slot.strips)

    def commit(self, block: int, computed: None) -> list[Transfer]:
        return []


def degrees(graph: Result, transposed: bool = False) -> np.ndarray:
    """Return the in-degrees, or the out-degrees, by ingest row."""
    if transposed and not graph.facts["symmetric"]:
        counts = np.zeros(graph.facts["nodes"], np.uint32)
        for sources in graph.raw("edge_sources").batches(16384):
            np.add.at(counts, sources, np.uint32(1))
        return counts
    offsets = graph.raw("edge_offsets")
    counts = np.empty(len(offsets) - 1, np.uint32)
    for low, high in ranges(0, len(counts), 16384):
        counts[low:high] = np.diff(offsets.read(low, high + 1))
    return counts


class Subset:
    """The nodes that have a row in an activation, on a device. `firsts[b]` counts those before block b."""

    def __init__(self, bits: Buffer, rank: Buffer, firsts: np.ndarray, block_rows: int, nodes: int) -> None:
        self._bits, self._rank, self._block_rows, self._nodes = bits, rank, block_rows, nodes
        self.firsts, self.most_rows = firsts, int(np.diff(firsts).max())

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def blocks(self) -> list[int]:
        """Return the blocks that have any."""
        return np.flatnonzero(np.diff(self.firsts)).tolist()

    def rows(self, block: int, count: int = 1) -> Rows:
        """Return those of `count` blocks together."""
        (first, *_, last), low = self.firsts[block : block + count + 1].tolist(), block * self._block_rows
        return Rows(self._bits, self._rank, first, low, min(low + count * self._block_rows, self._nodes), last - first)


class Nodes:
    """`hops[split][v]` is the least number of edges from v to a node of that split, or ALL if out of reach."""

    def __init__(self, result: Result, splits: Sequence[str], block_rows: int, given: NodeInputs) -> None:
        self._result, labelled = result, given.labelled
        self.ingest_rows = result.cold("order").load()
        self.count, self.block_rows = len(self.ingest_rows), block_rows
        self.blocks = ceil_div(self.count, block_rows)
        self.labels = self._by_position("labels") if labelled else np.empty(0, np.int32)
        self.hops: dict[str, np.ndarray] = {}
        self._firsts: dict[tuple[str | None, int], np.ndarray] = {}
        self._scales: dict[tuple[Norm, bool], tuple[np.ndarray, np.ndarray]] = {}  # and the loops
        self._facts = GraphFacts(**result.facts)
        self.counted = self._facts.counted  # a stored edge stands for several, whether or not an op reads weights
        self._sizes = self._by_position("sizes") if self._facts.members else None
        if splits:
            split = self._by_position("split") if given.marks is None else self._reordered(given.marks.read())
            if labelled:
                split[self.labels < 0] = 0
            bits = {name: np.uint8(given.bits[name]) for name in splits}
            self.hops = {name: np.where(split & bit, np.uint8(0), np.uint8(ALL)) for name, bit in bits.items()}

    def _by_position(self, array: str) -> np.ndarray:
        return self._reordered(self._result.cold(array).load())

    def degrees(self, transposed: bool) -> np.ndarray:
        return self._reordered(degrees(self._result, transposed))

    def _reordered(self, by_row: np.ndarray) -> np.ndarray:
        values = np.empty_like(by_row)
        for low, high in ranges(0, self.count, 16384):
            values[low:high] = by_row[self.ingest_rows[low:high]]
        return values

    def span(self, block: int) -> tuple[int, int]:
        return block * self.block_rows, min((block + 1) * self.block_rows, self.count)

    def within(self, split: str | None, hops: int, block: int) -> np.ndarray:
        """Return the positions in a block that are within `hops` of a split."""
        low, high = self.span(block)
        if split is None or hops == ALL:
            return np.arange(low, high)
        return (self.hops[split][low:high] <= hops).nonzero()[0] + low

    def firsts(self, split: str | None, hops: int) -> np.ndarray:
        """Return (blocks + 1,): how many such positions come before each block."""
        key = (None, ALL) if split is None or hops == ALL else (split, hops)
        if key not in self._firsts:
            counts = [len(self.within(split, hops, block)) for block in range(self.blocks)]
            self._firsts[key] = np.cumsum([0, *counts])
        return self._firsts[key]

    def row_count(self, split: str | None, hops: int) -> int:
        return int(self.firsts(split, hops)[-1])

    def subset(self, device: Device, split: str | None, hops: int) -> Subset:
        bits = np.zeros(0 if self.row_count(split, hops) == self.count else ceil_div(self.count, 64), np.uint64)
        if split and len(bits):
            packed = np.packbits(self.hops[split] <= hops, bitorder="little")
            bits.view(np.uint8)[: len(packed)] = packed
        counts = np.bitwise_count(bits)
        rank = np.cumsum(counts, dtype=np.uint32) - counts
        return Subset(device.put(bits), device.put(rank), self.firsts(split, hops), self.block_rows, self.count)

    def scalings(self, device: Device, norm: Norm, weighted: bool) -> dict[bool, Scaling]:
        """Return the scaling of the adjacency, and under True that of its transpose."""
        scale, loops = self._scales.get((norm, weighted), (ONES, ONES))
        both, target = norm not in ("mean", "sum"), scale
        # A group's row is the mean of what its nodes would get.
        if self._sizes is not None and (both or (norm == "sum" and self.counted)):
            target = np.divide(scale if both else 1, self._sizes, dtype=np.float32)
        placed, loops = device.put(scale if both else ONES), device.put(loops)
        ends = placed, placed if both and target is scale else device.put(target)
        return {False: Scaling(*ends, loops), True: Scaling(ends[1], ends[0], loops)}

    def measure(self, scan: Callable[[Visit], None], norms: set[tuple[Norm, bool]], reach: int) -> None:
        """Find the scales, and the hops up to `reach`, with one scan of the incoming edges for each hop."""
        for norm, weighted in sorted(each for each in norms if each[0] != "sum"):
            loops = np.full(self.count, ADDED_LOOPS[norm], np.float32) if norm in ADDED_LOOPS else ONES
            self._scales[norm, weighted] = np.empty(self.count, np.float32), loops
            scan(
                partial(self._find_scales, norm, weighted, self._by_position("loops") if self._facts.members else None)
            )
        for hop in range(reach):
            if not any((hops == hop).any() and (hops == ALL).any() for hops in self.hops.values()):
                break
            scan(partial(self._spread, hop))

    def _find_scales(
        self, norm: Norm, weighted: bool, lacking: np.ndarray | None, block: int, strips: Iterable[Strip]
    ) -> None:
        """`lacking` counts each group's nodes that have no loop. Its edge to itself stands for the others' loops."""
        (low, high), (scale, loops), gcn = self.span(block), self._scales[norm, weighted], norm in ADDED_LOOPS
        nodes, degrees = np.arange(low, high), np.zeros(high - low)
        if lacking is not None:
            loops[low:high] = 0
        # As in PyG, a mean divides by the number of edges, whatever their weights.
        for strip in strips if self.counted or (weighted and norm != "mean") else map(Strip.unweighted, strips):
            add_degrees(edges_of(strip, nodes), nodes, gcn, degrees, loops)
        if gcn:
            loops[low:high] += 0 if lacking is None else lacking[low:high]
            degrees += loops[low:high]
            degrees /= 1 if self._sizes is None else self._sizes[low:high]
        if degrees.min() < 0:
            raise InputError(
                f"the weights into {self._name(self.ingest_rows[low + degrees.argmin()])} add up to "
                f"{degrees.min():g}, and gcn takes the square root of that. Make the weights positive, or use sage."
            )
        if norm != "mean":
            degrees **= 0.5
        scale[low:high] = np.divide(1, degrees, out=degrees, where=degrees > 0)

    def _name(self, row: int) -> str:
        if self._facts.members:
            row = int(np.argmax(self._result.cold("groups").load() == row))
        node = self._result.cold("ids").item(row)
        return f"{'the group of ' * bool(self._facts.members)}node {node}"

    def _spread(self, hop: int, block: int, strips: Iterable[Strip]) -> None:
        # Threads may race on a node, but all write the same number.
        low, high = self.span(block)
        frontiers = [(hops, (hops[low:high] == hop).nonzero()[0] + low) for hops in self.hops.values()]
        for strip in strips:
            for hops, nodes in frontiers:
                reach_sources(edges_of(strip, nodes), hop + 1, hops)

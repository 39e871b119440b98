"""The vectors that a model needs for each node, by position: its ingest row, label and distance to a split."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from outcrop.pipeline.base.sizes import ceil_div, ranges
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.memory.transfers import Buffer, Transfer, Transfers
from outcrop.pipeline.stage import Result
from outcrop.stages.graph.facts import SPLITS, GraphFacts
from outcrop.stages.graph.tiles import Strip, Tiles
from outcrop.stages.kernels.cpu.bcsr import edges_of, reach_sources
from outcrop.stages.kernels.cpu.records import find_rows
from outcrop.stages.kernels.device import Device, Rows
from outcrop.stages.runtime.program.program import ALL, LISTED

Visit = Callable[[int, Iterable[Strip]], None]


@dataclass(frozen=True)
class NodeInputs:
    """What a session is told of the target's nodes beyond the stored graph. A position is a row in partition order."""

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


class Subset:
    """The nodes that have a row in an activation, on a device. `firsts[b]` counts those before block b."""

    def __init__(self, bits: Buffer, rank: Buffer, firsts: np.ndarray, block_rows: int, nodes: int) -> None:
        self._bits, self._rank, self._block_rows, self._nodes = bits, rank, block_rows, nodes
        self.firsts, self.most_rows = firsts, int(np.diff(firsts).max(initial=0))
        self.own = range(len(firsts) - 1)  # the blocks that this rank may compute
        self.before = 0  # the like rows of the ranks before it
        self._on_host = np.empty(0, np.uint64), np.empty(0, np.uint32)

    @classmethod
    def of(cls, device: Device, marks: np.ndarray, nodes: int) -> "Subset":
        """See `Nodes.marks`."""
        firsts = np.cumsum([0, *np.bitwise_count(marks).sum(1, dtype=np.int64)])
        bits = np.zeros(0 if firsts[-1] == nodes else ceil_div(marks.size, 8), np.uint64)
        bits.view(np.uint8)[: marks.size] = marks.reshape(-1)[: 8 * len(bits)]
        counts = np.bitwise_count(bits)
        rank = np.cumsum(counts, dtype=np.uint32) - counts
        subset = cls(device.put(bits), device.put(rank), firsts, 8 * marks.shape[1], nodes)
        subset._on_host = bits, rank
        return subset

    def find(self, nodes: np.ndarray) -> np.ndarray:
        """Return each node's row, or −1. Both are on the host."""
        find_rows(*self._on_host, 0, nodes, found := np.empty_like(nodes))
        return found

    @property
    def starts(self) -> np.ndarray:
        """Return (blocks + 1,): the position at which each block begins."""
        return np.minimum(np.arange(len(self.firsts)) * self._block_rows, self._nodes)

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def blocks(self) -> list[int]:
        """Return the blocks that have any."""
        return np.flatnonzero(np.diff(self.firsts)).tolist()

    def rows(self, block: int, count: int = 1) -> Rows:
        """Return those of `count` blocks together."""
        first, last = self.firsts.item(block), self.firsts.item(min(block + count, len(self.firsts) - 1))
        low = block * self._block_rows
        return Rows(self._bits, self._rank, first, low, min(low + count * self._block_rows, self._nodes), last - first)


class Nodes:
    """Those of one type. `hops[split][v]` is the least number of edges from v to a node of that split, or ALL."""

    def __init__(self, result: Result, splits: Sequence[str], block_rows: int, given: NodeInputs | None) -> None:
        """Only the target's type is `given` inputs, and has nodes in the splits."""
        self._result, self._facts, labelled = result, GraphFacts(**result.facts), given and given.labelled
        self.ingest_rows = result.cold("order").load()
        self.count, self.block_rows = len(self.ingest_rows), block_rows
        self.blocks = ceil_div(self.count, block_rows)
        self.starts = np.minimum(np.arange(self.blocks + 1) * block_rows, self.count)  # of the blocks
        self.labels = self.by_position("labels") if labelled else np.empty(0, np.int32)
        self.hops = {name: np.full(self.count, ALL, np.uint8) for name in splits}
        self._firsts: dict[tuple[str | None, int], np.ndarray] = {}
        self.counted = self._facts.counted  # a stored edge stands for several, whether or not an op reads weights
        self.sizes = self.by_position("sizes") if self._facts.members else None
        if splits and given:
            split = self.by_position("split") if given.marks is None else self._reordered(given.marks.read())
            if labelled:
                split[self.labels < 0] = 0
            for name, hops in self.hops.items():
                hops[split & np.uint8(given.bits[name]) > 0] = 0

    def by_position(self, array: str) -> np.ndarray:
        return self._reordered(self._result.cold(array).load())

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

    def packed(self, chosen: np.ndarray) -> np.ndarray:
        marks = np.zeros((self.blocks, self.block_rows // 8), np.uint8)
        marks.reshape(-1)[: ceil_div(self.count, 8)] = np.packbits(chosen, bitorder="little")
        return marks

    def marks(self, split: str | None, hops: int, blocks: range | None = None) -> np.ndarray:
        """Return (blocks, block_rows / 8): a bit for each node, set if it is within `hops` and in these `blocks`."""
        marks = self.packed(np.ones(self.count, bool) if split is None else self.hops[split] <= hops)
        if blocks is not None:
            marks[: blocks.start] = marks[blocks.stop :] = 0
        return marks

    def subset(self, device: Device, split: str | None, hops: int, own: range) -> Subset:
        subset = Subset.of(device, self.marks(split, hops, own), self.count)
        subset.own, subset.before = own, int(self.firsts(split, hops)[own.start])
        return subset

    def places(self) -> np.ndarray:
        """Return where the middle of each block is, in partitions from the first."""
        bounds = self._result.cold("bounds").load()
        middles = (self.starts[:-1] + self.starts[1:] - 1) / 2
        part = np.searchsorted(bounds, middles, "right") - 1
        return part + (middles - bounds[part]) / np.diff(bounds)[part]

    def name(self, position: int) -> str:
        row = self.ingest_rows[position]
        if self._facts.members:
            row = int(np.argmax(self._result.cold("groups").load() == row))
        node = self._result.cold("ids").item(row)
        return f"{'the group of ' * bool(self._facts.members)}{self._facts.name or 'node'} {node}"

    def spreads_to(self, sources: "Nodes", hop: int) -> bool:
        """Tell whether a scan of edges from `sources` can bring any of those within `hop` + 1."""
        return any((hops == hop).any() and (sources.hops[name] == ALL).any() for name, hops in self.hops.items())

    def spread(self, sources: "Nodes", hop: int, block: int, strips: Iterable[Strip]) -> None:
        # Threads may race on a node, but all write the same number.
        low, high = self.span(block)
        frontiers = {name: (hops[low:high] == hop).nonzero()[0] + low for name, hops in self.hops.items()}
        for strip in strips:
            for name, nodes in frontiers.items():
                reach_sources(edges_of(strip, nodes), hop + 1, sources.hops[name])

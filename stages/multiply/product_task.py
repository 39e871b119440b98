"""Make a range of one product's rows, in one process, and spill them in order.

After Peridot (Jayakody and Wang), blocks of whole rows are cut by a bound on their output, and allocated to fit. Each
lane reads its own block, so reads overlap the others' sums. A row too long for a block goes through in pieces.
"""

import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.base.threads import Threads
from outcrop.pipeline.memory.disk import DiskArray, SplitSpool, Spool
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.memory.transfers import wait_all
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.multiply import row_kernels
from outcrop.stages.multiply.row_kernels import SPARE, Block, Held, Rows, Sums
from outcrop.stages.multiply.product_memory import Shares
from outcrop.stages.multiply.right_factor import Right, read_entries

BYTES_PER_ROW = 32
CHUNK_ENTRIES = 1 << 21  # of a stored product. The first task's spills, which alone line up with them, become chunks


class Span(NamedTuple):
    low: int
    high: int
    long: bool  # one row, whose bound is over a block or whose terms are not held


@dataclass(frozen=True)
class Part:
    """Some rows of a product."""

    lengths: Sequence[DiskArray]
    columns: Sequence[DiskArray]
    weights: Sequence[DiskArray]
    blocks: int
    peak_device_bytes: int = 0


@dataclass(frozen=True)
class Pruning:
    """A row keeps its `most` largest entries of at least `threshold`."""

    most: int
    threshold: float = 0

    @property
    def least(self) -> int:
        """Return the bits of the least float32 that stays, which is never zero."""
        return max(1, int(np.float32(min(self.threshold, 3e38)).view(np.int32)))


def overflow_error() -> InputError:
    return InputError("a sum of paths is too large for float32. Set `normalize`, or scale the weights down.")


class CpuRows:
    """Multiplies blocks by the right factor's rows that it was last given, on any thread."""

    def __init__(self, nodes: int, block: int) -> None:
        self.nodes, self.block, self._own = nodes, block, threading.local()

    def start_lane(self) -> None:
        self._own.sums = Sums.clear(self.nodes)

    def hold(self, right: Held) -> None:
        self._right = right

    def output_bytes(self, bounds: np.ndarray) -> np.ndarray:
        return 8 * np.minimum(bounds, self.nodes)

    def multiply(self, block: Block) -> Rows:
        out = _empty_rows(len(block.bounds), int(np.minimum(block.bounds, self.nodes).sum()))
        return _first(out, row_kernels.multiply_rows(block, self._right, self._own.sums, out))

    def multiply_long(self, left: Adjacency, row: int, right: Right) -> Rows:
        scales, sums = np.zeros(self.nodes), self._own.sums
        for _, columns, weights in left.entries(self.block, *left.offsets.read(row, row + 2).tolist()):
            np.add.at(scales, columns, weights.astype(np.float64) if len(weights) else 1.0)
        for piece in right.pieces(scales):
            row_kernels.add_piece(right.held.offsets, *piece, scales, sums)
        out = _empty_rows(1, self.nodes)
        out.lengths[0] = row_kernels.take_sums(sums, out, 0)
        return _first(out, out.lengths[0])


def _empty_rows(rows: int, entries: int) -> Rows:
    return Rows(np.empty(rows, np.int32), np.empty(entries + SPARE, np.int32), np.empty(entries, np.float32))


def _first(rows: Rows, entries: int) -> Rows:
    return Rows(rows.lengths, rows.columns[:entries], rows.weights[:entries])


@dataclass(frozen=True)
class Product:
    """A task's description."""

    left: Adjacency
    right: Adjacency
    bounds: DiskArray
    pruning: Pruning
    shares: Shares
    resources: Resources
    folder: Path

    def run(self, low: int, high: int, room: int) -> Part:
        if self.resources.names_gpu:
            from outcrop.stages.multiply.gpu_product_task import run_on_gpu

            return run_on_gpu(self, low, high, room)
        starts = (partial(Spool, self.folder, dtype, room // 4) for dtype in (np.int32, np.int32, np.float32))
        spools, blocks = [SplitSpool(start, sys.maxsize if low else CHUNK_ENTRIES) for start in starts], 0
        device, lanes = CpuRows(self.left.nodes, self.shares.block), self.shares.lanes
        right = Right(self.right, self.shares.cache, self.shares.block // 16)
        device.hold(right.held)
        with (
            Threads(lanes, "compute", device.start_lane) as pool,
            Threads(2, "io") as writers,
        ):
            for spans in self.waves(device, right, low, high):
                # A lane has room for the output of one long row only.
                for long, some in groupby(spans, lambda span: span.long):
                    for rows in pool.in_order(partial(self.make, device, right), some, lanes * (2 - long)):
                        pairs = zip(spools, rows, strict=True)
                        wait_all([writers.submit(SplitSpool.append, *pair) for pair in pairs])
                        blocks += 1
                        del rows, pairs
        lengths, columns, weights = (spool.close() for spool in spools)
        return Part(lengths, columns, weights, blocks)

    def waves(self, device: CpuRows, right: Right, low: int, high: int) -> Iterator[Iterable[Span]]:
        """Yield the blocks of each wave, whose terms `right` holds until the next is asked for."""
        while low < high:
            stop = right.hold_for(self.left, low, high)
            yield self._cut(device, low, stop) if stop > low else [Span(low, low + 1, True)]
            low = max(stop, low + 1)

    def _cut(self, device: CpuRows, low: int, high: int) -> Iterator[Span]:
        for first, last in ranges(low, high, device.block // (2 * BYTES_PER_ROW)):
            lengths = np.diff(self.left.offsets.read(first, last + 1))
            ends = np.cumsum(device.output_bytes(self.bounds.read(first, last)) + 8 * lengths + BYTES_PER_ROW)
            at = 0
            while at < len(ends):
                stop = int(np.searchsorted(ends, (ends[at - 1] if at else 0) + device.block, "right"))
                yield Span(first + at, first + max(stop, at + 1), stop == at)
                at = max(stop, at + 1)

    def read(self, span: Span) -> Block:
        offsets = self.left.offsets.read(span.low, span.high + 1)
        entries = read_entries(self.left, int(offsets[0]), int(offsets[-1]))
        return Block(offsets - offsets[0], *entries, self.bounds.read(span.low, span.high))

    def make(self, device: CpuRows, right: Right, span: Span) -> Rows:
        """Make rows on the CPU."""
        rows = device.multiply_long(self.left, span.low, right) if span.long else device.multiply(self.read(span))
        if not np.isfinite([rows.weights.min(initial=0), rows.weights.max(initial=0)]).all():
            raise overflow_error()
        if (pruning := self.pruning) == Pruning(device.nodes):
            return rows
        return _first(rows, row_kernels.prune(rows, rows.weights.view(np.int32), pruning.least, pruning.most))

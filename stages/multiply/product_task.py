"""The task that computes a range of one product's rows, in one process, and spills them in order.

After Peridot (Jayakody and Wang), blocks of whole rows are cut by a bound on their output, and allocated to fit. Each
thread reads its own block, so reads overlap the others' sums. A row too long for a block is summed in pieces.
"""

import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.threads import Threads
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.memory.transfers import Transfer, wait_all
from outcrop.pipeline.stage import InputError, Resources
from outcrop.stages.graph.adjacency import Adjacency, Span
from outcrop.stages.graph.parallel_spool import ParallelSpool
from outcrop.stages.multiply import row_kernels
from outcrop.stages.multiply.product_memory import Shares
from outcrop.stages.multiply.right_factor import Right
from outcrop.stages.multiply.row_kernels import SPARE, Block, Held, Rows, Sums

BYTES_PER_ROW = 32
CHUNK_ENTRIES = 1 << 21  # in a chunk of a stored product. The first task's spills have as many, and need no copying


@dataclass(frozen=True)
class Part:
    """The rows that one task computed, as spills to lay end to end."""

    lengths: Sequence[DiskArray]
    columns: Sequence[DiskArray]
    weights: Sequence[DiskArray]
    blocks: int
    peak_device_bytes: int = 0


class Output(ExitStack):
    """Spills a task's lengths, columns and weights in the background, each through its number of bytes in `rooms`."""

    def __init__(self, folder: Path, rooms: Sequence[int], spill_entries: int) -> None:
        super().__init__()
        kinds = zip((np.int32, np.int32, np.float32), rooms, strict=True)
        self._spools = [self.enter_context(ParallelSpool(folder, *each, spill_entries)) for each in kinds]

    def write(self, rows: Rows) -> list[Transfer]:
        return [each for spool, array in zip(self._spools, rows, strict=True) for each in spool.append(array)]

    def finish(self, blocks: int, peak_device_bytes: int = 0) -> Part:
        lengths, columns, weights = (spool.finish() for spool in self._spools)
        return Part(lengths, columns, weights, blocks, peak_device_bytes)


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
    """Multiplies blocks of `block` bytes by the rows that `right` holds at the time, on any started thread."""

    def __init__(self, right: Held, block: int) -> None:
        self._right, self.nodes, self.block, self._own = right, len(right.offsets) - 1, block, threading.local()

    def start_thread(self) -> None:
        self._own.sums = Sums.clear(self.nodes)

    def output_bytes(self, bounds: np.ndarray) -> np.ndarray:
        return 8 * np.minimum(bounds, self.nodes)

    def multiply(self, block: Block) -> Rows:
        out = _empty_rows(len(block.bounds), int(np.minimum(block.bounds, self.nodes).sum()))
        return _first(out, row_kernels.multiply_rows(block, self._right, self._own.sums, out))

    def multiply_long(self, left: Adjacency, row: Span, right: Right) -> Rows:
        scales, sums = np.zeros(self.nodes), self._own.sums
        for _, columns, weights in left.entries(self.block, *row.offsets.tolist()):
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
    """left × right, where `bounds` has the multiplications of each row."""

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
        right = Right(self.right, self.shares.cache, self.shares.block // 16)
        device, threads, blocks = CpuRows(right.held, self.shares.block), self.shares.threads, 0
        with (  # threads end in the reverse order of their start, so the next task's get the same heaps from glibc
            Output(self.folder, [room // 4] * 3, sys.maxsize if low else CHUNK_ENTRIES) as output,
            Threads(threads, "compute", device.start_thread) as pool,
        ):
            for spans in self.waves(device, right, low, high):
                # A thread has room for the output of one long row only.
                for long, some in groupby(spans, lambda span: span.oversized):
                    for rows in pool.in_order(partial(self.make, device, right), some, threads * (2 - long)):
                        wait_all(output.write(rows))
                        blocks += 1
                        del rows
            return output.finish(blocks)

    def waves(self, device: CpuRows, right: Right, low: int, high: int) -> Iterator[Iterable[Span]]:
        """Yield the blocks of each wave. `right` holds the rows that a wave needs until the next is asked for.

        A row is oversized if its bound exceeds a block, or if `right` cannot hold the rows that it needs.
        """
        while low < high:
            stop = right.hold_for(self.left, low, high)
            yield self._cut(device, low, stop) if stop > low else [self.left.span(low, low + 1, oversized=True)]
            low = max(stop, low + 1)

    def _cut(self, device: CpuRows, low: int, high: int) -> Iterator[Span]:
        def cost(span: Span) -> np.ndarray:
            output = device.output_bytes(self.bounds.read(span.first, span.stop))
            return output + 8 * np.diff(span.offsets) + BYTES_PER_ROW

        return self.left.cut(low, high, device.block // (2 * BYTES_PER_ROW), device.block, cost)

    def read(self, span: Span) -> Block:
        return Block(*self.left.read(span)[1:], self.bounds.read(span.first, span.stop))

    def make(self, device: CpuRows, right: Right, span: Span) -> Rows:
        """Compute and prune a span's rows on the CPU."""
        rows = device.multiply_long(self.left, span, right) if span.oversized else device.multiply(self.read(span))
        if not np.isfinite([rows.weights.min(initial=0), rows.weights.max(initial=0)]).all():
            raise overflow_error()
        if (pruning := self.pruning) == Pruning(device.nodes):
            return rows
        return _first(rows, row_kernels.prune(rows, rows.weights.view(np.int32), pruning.least, pruning.most))

"""Blocks of a product on a GPU. A block is one upload, three launches and one download, and the host waits for no size.

Its bytes have the same layout in pinned memory and on the GPU, and the part that comes back has room for the bound:

    places, offsets, columns, weights, overflow    go up
    overflow, ends, columns, weights               come down
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, cycle
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from outcrop.pipeline.base.sizes import ceil_div, round_up
from outcrop.pipeline.memory.transfers import Transfer
from outcrop.stages.kernels.cuda.launcher import WARP, Launcher
from outcrop.stages.kernels.cuda.outbox import Outbox
from outcrop.stages.multiply.product_memory import BLOCKS_PER_THREAD
from outcrop.stages.multiply.product_task import CpuRows, Pruning, overflow_error
from outcrop.stages.multiply.row_kernels import Block, Held, Rows

KERNELS = Path(__file__).parent
BUFFERS, TABLES = 2, 4  # the GPU has room for so many blocks, and for so many times a block's bytes as tables
HEADER_BYTES = 64  # that a block takes beyond its rows' own: the last offsets, the flag, and padding

Write = Callable[[Rows], Sequence[Transfer]]


def table_words(bounds: np.ndarray, nodes: int) -> np.ndarray:
    """Return the size of each row's table: a hash table, unless that would be longer than a bitmap."""
    bitmap = ceil_div(nodes, WARP)
    return np.where(4 * bounds <= bitmap, 4 * bounds, np.minimum(bounds, nodes) + bitmap)


def row_bytes(bounds: np.ndarray, nodes: int, pruning: Pruning) -> np.ndarray:
    """Return what each row's output or its table takes of a block, whichever is more."""
    return np.maximum(8 * np.minimum(bounds, pruning.most), -(-8 * table_words(bounds, nodes) // TABLES))


class GpuRows(CpuRows):
    """Each array of `right` must start on a page, and share none. Rows too long for a block are left to the CPU."""

    def __init__(self, gpu: Launcher, right: Held, block: int, pruning: Pruning) -> None:
        super().__init__(right, block)
        self.start_thread()  # for the long rows
        self._gpu, self._pruning, size = gpu, pruning, round_up(block + HEADER_BYTES, 8)
        distinct = {id(array): array.view(np.uint8) for array in right}
        pairs = {key: (gpu.link.pin(each), gpu.empty(torch.uint8, len(each))) for key, each in distinct.items()}
        self._pairs, self._placed = list(pairs.values()), [pairs[id(array)][1] for array in right]
        self._buffers = cycle([gpu.empty(torch.uint8, size) for _ in range(BUFFERS)])
        self._tables = gpu.empty(torch.int64, TABLES * size // 8)
        self._outbox = Outbox(gpu.link, BLOCKS_PER_THREAD, size)

    def output_bytes(self, bounds: np.ndarray) -> np.ndarray:
        return row_bytes(bounds, self.nodes, self._pruning)

    def upload_right(self) -> None:
        """Change `right` and call this only after a `flush`. Uploads keep their order, so a block's covers these."""
        for pinned, placed in self._pairs:
            if len(pinned):
                self._gpu.link.upload(pinned, placed)

    def send(self, block: Block, write: Write) -> None:
        """Queue a block, and hand the one before it to its `write`."""
        gpu, count, pruning = self._gpu, len(block.bounds), self._pruning
        entries = int(np.minimum(block.bounds, pruning.most).sum())
        given = np.append(0, table_words(block.bounds, self.nodes).cumsum()), *block[:3], np.zeros(1, np.int64)
        sizes = [*(array.nbytes for array in given), 8 * count, 4 * entries, 4 * entries]
        starts = list(accumulate((round_up(size, 8) for size in sizes), initial=0))
        parts = [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]
        # This buffer's last block came down before the host went on from the block after it.
        pinned, buffer = self._outbox.take(), next(self._buffers)
        for array, part in zip(given, parts, strict=False):
            pinned.numpy()[part] = array.view(np.uint8)
        gpu.link.before_kernels([gpu.link.upload(pinned[: starts[len(given)]], buffer)])

        places, *left, overflow, ends, columns, weights = (buffer[part] for part in parts)
        factors = *left, count, *self._placed, self.nodes
        gpu.launch("multiply_rows", count * WARP, places, *factors, pruning.least, pruning.most, self._tables, ends)
        ends.view(torch.int64).cumsum_(0)
        gpu.launch("join_rows", count * WARP, places, self._tables, ends, count, columns, weights, overflow)
        back = slice(parts[-4].start, parts[-1].stop)
        self._outbox.send(buffer[back], pinned[back], partial(_receive, write, *(pinned[part] for part in parts[-4:])))

    def flush(self) -> None:
        self._outbox.flush()


def _receive(write: Write, overflow: Tensor, ends: Tensor, columns: Tensor, weights: Tensor) -> Sequence[Transfer]:
    if overflow.any():
        raise overflow_error()
    lengths = np.diff(ends.numpy().view(np.int64), prepend=0).astype(np.int32)
    count = lengths.sum(dtype=np.int64)
    return write(Rows(lengths, columns.numpy().view(np.int32)[:count], weights.numpy().view(np.float32)[:count]))

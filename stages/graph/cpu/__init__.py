"""The CPU device: numba kernels and torch's dense products, one block to a thread.

Each call is single-threaded, and the schedule runs one lane for each core. A block then stays in its core's cache from
aggregation to dense product to packing, and no two thread pools spin against each other.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from outcrop.stages.graph.cpu import elementwise, gathering, records
from outcrop.stages.graph.cpu.bcsr import edges_of
from outcrop.stages.graph.device import Scaling, Slab
from outcrop.stages.graph.tiles import Strip

_NO_BIAS = np.empty(0, np.float32)
_HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)  # numba has no float16 on the CPU


def _views(buffer: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return bytes as a packed record's values and masks."""
    return buffer.view(np.float32), buffer


class Cpu:
    name = "cpu"

    @contextmanager
    def in_use(self) -> Iterator[None]:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    def start_lane(self) -> None:
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)  # a confident model's gradients get that small, and are then very slow

    def block(self, buffer: np.ndarray, rows: int, width: int) -> Tensor:
        return torch.from_numpy(buffer[: rows * width * 4].view(np.float32).reshape(rows, width))

    def encode(self, block: Tensor, low: int, high: int, packed: bool, record: np.ndarray) -> int:
        if packed:
            return 4 * records.pack(block.numpy(), low, high, record.view(np.uint32), *_views(record))
        size = len(block) * (high - low) * 4
        record[:size].view(np.float32).reshape(-1, high - low)[:] = block.numpy()[:, low:high]
        return size

    def decode(self, record: np.ndarray, packed: bool, pick: np.ndarray, block: Tensor, low: int, high: int) -> None:
        if packed:
            records.unpack(record.view(np.uint32), *_views(record), pick, block.numpy(), low, high)
        elif record.dtype == np.float16:
            records.widen(record.view(np.uint16), _HALVES, pick, block.numpy())
        else:
            records.copy_rows(record, pick, block.numpy(), low)

    def locate(self, slab: Slab, offset: int, nodes: np.ndarray) -> None:
        records.locate(slab.memory.view(np.uint32), offset // 4, nodes, slab.columns, slab.packed, slab.where)

    def aggregate(
        self, strip: Strip, nodes: np.ndarray, slab: Slab, scaling: Scaling, with_loops: bool, block: Tensor, low: int
    ) -> None:
        gathering.aggregate(
            *edges_of(strip, nodes),
            *(nodes, scaling.source, scaling.target, scaling.loops, with_loops),
            *(slab.where, *_views(slab.memory), slab.columns, slab.packed),
            *(block.numpy(), low),
        )

    def activate(
        self, source: Tensor, bias: Tensor | None, relu: bool, dropout: float, key: int, names: np.ndarray, out: Tensor
    ) -> None:
        shift = _NO_BIAS if bias is None else bias.numpy()
        elementwise.activate(source.numpy(), shift, relu, dropout, key, names, out.numpy())

    def mask_gradient(self, gradient: Tensor, activation: Tensor, scale: float, out: Tensor) -> None:
        elementwise.mask_gradient(gradient.numpy(), activation.numpy(), scale, out.numpy())

    def cross_entropy(self, logits: Tensor, labels: np.ndarray, scale: float, gradient: Tensor) -> float:
        torch.log_softmax(logits, 1, out=gradient)
        at_labels = np.arange(len(labels)), labels
        loss = -float(gradient.numpy()[at_labels].sum(dtype=np.float64))
        gradient.exp_().numpy()[at_labels] -= 1
        gradient.mul_(scale)
        return loss * scale

    def count_correct(self, logits: Tensor, labels: np.ndarray) -> float:
        values = logits.numpy()
        return float(np.count_nonzero(values.argmax(1) == labels)) if np.isfinite(values.max()) else np.nan

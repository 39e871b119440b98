"""Where a pair op gets its pairs: from lists, or from groups whose negatives are drawn as they are needed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.memory.transfers import Buffer, Transfer
from outcrop.pipeline.memory.windows import Window
from outcrop.stages.graph.pair_groups import FIRST, KNOWN_HIGH, KNOWN_LOW, PairGroups
from outcrop.stages.kernels.cpu.device import CpuKernels
from outcrop.stages.kernels.device import Device, Draw
from outcrop.stages.runtime.program.block import Run
from outcrop.stages.runtime.program.pairs import PairShape
from outcrop.stages.runtime.scan.storage import Staging

NEGATIVES = 1 << 40  # among a run's random streams


@dataclass(frozen=True)
class Chunk:
    first: int
    count: int
    spans: list[tuple[int, int, int]]  # the number of one of the source's arrays, and a range of its rows


@dataclass(frozen=True)
class EndVectors:
    """The vectors of the two node types, on the device."""

    ingest_rows: Buffer  # of src's type, by position
    positions: tuple[Buffer, Buffer]  # of each, by ingest row
    one_type: bool


class PairSource:
    def __init__(self, shape: PairShape, arrays: Sequence[DiskArray]) -> None:
        self.shape, self._arrays = shape, arrays
        self._kept: list[Window] = []
        self._chunks: dict[int, list[Chunk]] = {}

    def keep(self, device: Device) -> None:
        self._kept = self._kept or [
            Window(each).load(device.allocate, device.transfers.read_rows) for each in self._arrays
        ]

    def chunks(self, size: int) -> list[Chunk]:
        """Cut the pairs into chunks of at most `size`, which is a number of whole groups."""
        if size not in self._chunks:
            self._chunks[size] = self._cut(size)
        return self._chunks[size]

    def _cut(self, size: int) -> list[Chunk]:
        raise NotImplementedError

    def fetch(self, chunk: Chunk, staging: Staging, device: Device) -> tuple[list[Buffer], list[Transfer]]:
        """Return the bytes of each span, and the reads to wait for before using them."""
        views, reads = [], []
        for number, low, high in chunk.spans:
            array = self._arrays[number]
            if self._kept:
                views.append(self._kept[number].rows(low, high))
            else:
                buffer = staging.take(array.buffer_bytes(low, high))
                reads.append(device.transfers.read_rows(array, low, high, buffer))
                views.append(buffer[array.place(low, high)])
        return views, reads

    def fill(
        self, device: Device, run: Run, ends: EndVectors, chunk: Chunk, views: list[Buffer], low: int, out: Tensor
    ) -> Tensor | None:
        """Write a chunk's pairs from `low` on, by position. Return their TARGETS."""
        raise NotImplementedError


class ListedPairs(PairSource):
    """Lists of pairs, one after another. See `graph.pairs`; a pair whose `src` is −1 is a gap, and scores −∞."""

    def __init__(self, name: str, lists: Sequence[DiskArray], group: int = 1, targets: DiskArray | None = None) -> None:
        """`targets` has a row of float32 for each pair."""
        shape = PairShape(name, sum(map(len, lists)), group, 0 if targets is None else targets.row_bytes // 4)
        super().__init__(shape, [*lists, *([] if targets is None else [targets])])
        self._lists = lists

    def _cut(self, size: int) -> list[Chunk]:
        chunks, first = [], 0
        for number, pairs in enumerate(self._lists):
            for low, high in ranges(0, len(pairs), size):
                targets = [(len(self._lists), first + low, first + high)] * bool(self.shape.targets)
                chunks.append(Chunk(first + low, high - low, [(number, low, high), *targets]))
            first += len(pairs)
        return chunks

    def fill(
        self, device: Device, run: Run, ends: EndVectors, chunk: Chunk, views: list[Buffer], low: int, out: Tensor
    ) -> Tensor | None:
        device.place_pairs(device.block(views[0][12 * low :], len(out), 3).view(torch.int32), *ends.positions, out)
        width = self.shape.targets
        return device.block(views[1][4 * width * low :], len(out), width) if width else None


class DrawnPairs(PairSource):
    """Each pair of some groups, followed by negatives that depend on the run's seed and epoch.

    The groups' anchors are by position, and their other ends by ingest row.
    """

    def __init__(self, name: str, groups: PairGroups, negatives: int, nodes: int) -> None:
        count, known = len(groups.others) * (1 + negatives), len(groups.known)
        shape = PairShape(name, count, 1 + negatives, known=known, nodes=nodes, anchors=len(groups.groups))
        super().__init__(shape, [groups.groups, groups.others, groups.known])
        self._tags = groups.tags

    def _cut(self, size: int) -> list[Chunk]:
        (groups, others, _), shape, chunks, group, first = self._arrays, self.shape, [], 0, 0
        while first < len(others):
            window = groups.read(group, min(group + shape.most_groups(size) + 1, len(groups)))
            low = int(window[0, KNOWN_LOW])
            fitting = np.searchsorted(window[:-1, KNOWN_HIGH], low + shape.most_known(size), "right")
            stop = min(first + size // shape.group, int(window[fitting, FIRST]))
            used = int(np.searchsorted(window[:, FIRST], stop))
            spans = [(0, group, group + used + 1), (1, first, stop), (2, low, int(window[used - 1, KNOWN_HIGH]))]
            chunks.append(Chunk(first * shape.group, (stop - first) * shape.group, spans))
            group, first = group + used - int(window[used, FIRST] > stop), stop
        return chunks

    def _draw(self, key: int, ends: EndVectors, chunk: Chunk, views: list[Buffer], low: int) -> Draw:
        skipped, (_, (_, first, _), (_, first_known, _)) = low // self.shape.group, chunk.spans
        spans = views[0], views[1][4 * skipped :], views[2], first + skipped, first_known
        return Draw(*spans, self._tags, self.shape.nodes, ends.one_type, key, ends.ingest_rows, ends.positions[1])

    def fill(
        self, device: Device, run: Run, ends: EndVectors, chunk: Chunk, views: list[Buffer], low: int, out: Tensor
    ) -> None:
        draw = self._draw(run.random_key(NEGATIVES), ends, chunk, views, low)
        device.draw_pairs(draw, out.view(-1, self.shape.group, 3))

    def on_host(self, size: int, key: int, one_type: bool) -> Iterator[np.ndarray]:
        """Yield batches of (pairs, 1 + negatives, 3) ingest rows, from groups whose anchors are ingest rows too.

        With the key `stream(seed, epoch, NEGATIVES)`, they are those that training draws.
        """
        ends = EndVectors(none := np.empty(0, np.int32), (none, none), one_type)
        for chunk in self.chunks(size):
            views = [
                self._arrays[number].read(low, high).reshape(-1).view(np.uint8) for number, low, high in chunk.spans
            ]
            out = np.empty((chunk.count // self.shape.group, self.shape.group, 3), np.int32)
            CpuKernels().draw_pairs(self._draw(key, ends, chunk, views, 0), torch.from_numpy(out))
            yield out

"""Where an activation lives between sweeps: in memory, in the store, in scratch, or with the caller."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from torch import Tensor

from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.memory.extents import Extents
from outcrop.pipeline.memory.prefetch import Transfers, wait_all
from outcrop.pipeline.memory.scratch import ScratchFile
from outcrop.pipeline.sizes import round_up
from outcrop.stages.graph.device import Device
from outcrop.stages.graph.rows import most_record_bytes, packed_row_bytes

Columns = tuple[int, int]


@dataclass(frozen=True)
class Record:
    """Some columns of one block: a matrix, or the bytes of its packed form."""

    data: np.ndarray
    columns: Columns
    packed: bool = False


@dataclass(frozen=True)
class Residence:
    """The records of one slab that are in memory together."""

    memory: np.ndarray
    offsets: dict[int, int]  # block -> byte
    columns: Columns
    packed: bool
    last: bool  # no more of the activation follows


class Staging:
    """Hands out whole pages of one of a slot's buffers, from its start."""

    def __init__(self, buffer: np.ndarray) -> None:
        self.rest = buffer

    def take(self, count: int) -> np.ndarray:
        size = round_up(count)
        assert size <= len(self.rest), "slots are sized for the largest records"
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken


@dataclass(frozen=True)
class Encoded:
    """A block's records, one for each slab, each starting on a page of `buffer`."""

    buffer: np.ndarray
    sizes: list[int]


class Stored:
    """`firsts[b]` is the number of rows before block b."""

    def __init__(self, width: int, hops: int, firsts: np.ndarray) -> None:
        self.width, self.hops, self.firsts = width, hops, firsts.tolist()

    def rows(self, block: int) -> int:
        return int(self.firsts[block + 1] - self.firsts[block])

    def fetch(self, block: int, staging: Staging) -> tuple[list[Record], list[Future[Any]]]:
        """Return a block's records, and the reads to wait for before using them."""
        raise NotImplementedError

    def home(self, block: int) -> np.ndarray | None:
        """Return the bytes that a step can compute straight into, if there are such."""
        return None

    def encode(self, device: Device, block: Tensor, staging: Staging) -> Encoded:
        """Lay a computed block out for `commit`."""
        return Encoded(staging.take(0), [])

    def commit(self, block: int, encoded: Encoded) -> list[Future[Any]]:
        return []

    def residences(self) -> Iterator[Residence]:
        """Bring all of the activation through memory, in as few parts as fit. Each is valid until the next."""
        raise NotImplementedError

    def release(self) -> None:
        pass


class Kept(Stored):
    def __init__(self, width: int, hops: int, firsts: np.ndarray, memory: np.ndarray) -> None:
        super().__init__(width, hops, firsts)
        self._memory = memory[: self.firsts[-1] * width * 4]
        self.matrix = self._memory.view(np.float32).reshape(-1, width)

    def fetch(self, block: int, staging: Staging) -> tuple[list[Record], list[Future[Any]]]:
        return [Record(self.matrix[self.firsts[block] : self.firsts[block + 1]], (0, self.width))], []

    def home(self, block: int) -> np.ndarray:
        return self._memory[self.firsts[block] * self.width * 4 :]

    def residences(self) -> Iterator[Residence]:
        offsets = {block: first * self.width * 4 for block, first in enumerate(self.firsts[:-1]) if self.rows(block)}
        yield Residence(self._memory, offsets, (0, self.width), packed=False, last=True)


class Streamed(Stored):
    """An array of the store, with a row for every node."""

    def __init__(self, array: DiskArray, hops: int, firsts: np.ndarray, transfers: Transfers) -> None:
        super().__init__(array.shape[1], hops, firsts)
        self._array, self._transfers = array, transfers

    def fetch(self, block: int, staging: Staging) -> tuple[list[Record], list[Future[Any]]]:
        span = self.firsts[block], self.firsts[block + 1]
        buffer = staging.take(self._array.buffer_bytes(*span))
        read = self._transfers.read(len(buffer), self._array.read_into, *span, buffer)
        return [Record(self._array.view(*span, buffer), (0, self.width))], [read]


class Handed(Stored):
    """A program's result, given to `receive` a block at a time, in order."""

    def __init__(self, width: int, hops: int, firsts: np.ndarray, receive: Callable[[np.ndarray], None]) -> None:
        super().__init__(width, hops, firsts)
        self._receive = receive

    def encode(self, device: Device, block: Tensor, staging: Staging) -> Encoded:
        buffer = staging.take(len(block) * self.width * 4)
        return Encoded(buffer, [device.encode(block, 0, self.width, False, buffer)])

    def commit(self, block: int, encoded: Encoded) -> list[Future[Any]]:
        self._receive(encoded.buffer[: encoded.sizes[0]].view(np.float32).reshape(-1, self.width))
        return []


@dataclass(frozen=True)
class SpillSpace:
    file: ScratchFile
    transfers: Transfers
    arena: np.ndarray
    free: Extents  # of the arena


class Spilled(Stored):
    """Slabs of records in scratch. With `hold`, those of the first slab stay in the arena while it has room.

    They are then written only with `write_through`, which is for an activation that will be read after its aggregation.
    """

    def __init__(
        self,
        hops: int,
        firsts: np.ndarray,
        slabs: list[Columns],
        space: SpillSpace,
        *,
        packed: bool = False,
        hold: bool = False,
        write_through: bool = True,
    ) -> None:
        super().__init__(sum(high - low for low, high in slabs), hops, firsts)
        self.slabs, self.packed = slabs, packed
        self._space, self._hold, self._write_through = space, hold, write_through
        shape = len(slabs), len(firsts) - 1
        self._sizes, self._on_disk = np.zeros(shape, np.int64), np.full(shape, -1)
        self._held_slab, self._held = 0, dict[int, int]()

    def density(self) -> float:
        """Return the share of non-zeros that was packed."""
        rows = max(1, self.firsts[-1])
        empty = sum(packed_row_bytes(high - low, 0) for low, high in self.slabs)
        return (int(self._sizes.sum()) / rows - empty) / (4 * self.width)

    def encode(self, device: Device, block: Tensor, staging: Staging) -> Encoded:
        start, sizes = staging.rest, []
        for low, high in self.slabs:
            assert most_record_bytes(len(block), high - low, self.packed) <= len(staging.rest)
            sizes.append(device.encode(block, low, high, self.packed, staging.rest))
            staging.take(sizes[-1])
        return Encoded(start[: len(start) - len(staging.rest)], sizes)

    def commit(self, block: int, encoded: Encoded) -> list[Future[Any]]:
        """A block's records lie side by side in the file, so that one transfer moves them all."""
        space, buffer, first = self._space, encoded.buffer, 0
        self._sizes[:, block] = sizes = encoded.sizes
        if self._hold and (held := space.free.take(sizes[0])) is not None:
            self._held[block] = held
            space.arena[held : held + sizes[0]] = buffer[: sizes[0]]
            if not self._write_through:
                buffer, first = buffer[round_up(sizes[0]) :], 1
        if not len(buffer):
            return []
        offset = space.file.take(len(buffer))
        self._on_disk[first:, block] = list(accumulate(map(round_up, sizes[first:-1]), initial=offset))
        return [space.transfers.write(len(buffer), space.file.write, buffer, offset, len(buffer))]

    def _read(self, slab: int, block: int, buffer: np.ndarray) -> Future[Any]:
        """Fill `buffer` with a block's records from this slab on."""
        offset = int(self._on_disk[slab, block])
        assert offset >= 0, "a record that was dropped unwritten is never read"
        return self._space.transfers.read(len(buffer), self._space.file.read, buffer, offset, len(buffer))

    def fetch(self, block: int, staging: Staging) -> tuple[list[Record], list[Future[Any]]]:
        sizes = self._sizes[:, block].tolist()
        held = len(self.slabs) == 1 and block in self._held
        buffer = self._space.arena[self._held[block] :] if held else staging.take(sum(map(round_up, sizes)))
        reads = [self._read(0, block, buffer)] if sizes[0] and not held else []
        records = []
        for (low, high), size in zip(self.slabs, sizes, strict=True):
            packed = self.packed and size > 0
            data = buffer[:size] if packed else buffer[:size].view(np.float32).reshape(-1, high - low)
            records.append(Record(data, (low, high), packed))
            buffer = buffer[round_up(size) :]
        return records, reads

    def residences(self) -> Iterator[Residence]:
        for slab, columns in enumerate(self.slabs):
            self._held_slab = slab
            waiting = [block for block in np.flatnonzero(self._sizes[slab]).tolist() if block not in self._held][::-1]
            while True:
                reads = []
                while (
                    waiting
                    and (offset := self._space.free.take(size := int(self._sizes[slab, waiting[-1]]))) is not None
                ):
                    self._held[waiting[-1]] = offset
                    reads.append(self._read(slab, waiting.pop(), self._space.arena[offset : offset + round_up(size)]))
                wait_all(reads)
                assert self._held or not waiting, "the arena holds at least one record"
                last = not waiting and slab == len(self.slabs) - 1
                yield Residence(self._space.arena, self._held, columns, self.packed, last)
                self._drop_held()
                if not waiting:
                    break

    def _drop_held(self) -> None:
        for block, offset in self._held.items():
            self._space.free.give(offset, int(self._sizes[self._held_slab, block]))
        self._held = {}

    def release(self) -> None:
        self._drop_held()
        written = self._on_disk >= 0
        for offset, size in zip(self._on_disk[written].tolist(), self._sizes[written].tolist(), strict=True):
            self._space.file.give(offset, size)

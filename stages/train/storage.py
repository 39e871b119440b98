"""Where an activation lives between sweeps: in memory, in the store, in scratch, or with the caller."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.memory.extents import Extents
from outcrop.pipeline.memory.prefetch import Transfers, wait_all
from outcrop.pipeline.memory.scratch import ScratchFile
from outcrop.pipeline.sizes import round_up
from outcrop.stages.graph.device import Device
from outcrop.stages.graph.rows import entry_bytes, most_record_bytes, usual_row_bytes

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
        self._rest = buffer

    def take(self, count: int) -> np.ndarray:
        size = round_up(count)
        assert size <= len(self._rest), "slots are sized for the largest records"
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken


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

    def encode(self, device: Device, block: Tensor, staging: Staging) -> list[tuple[np.ndarray, int]]:
        """Lay a computed block out for `commit`: a buffer and its used bytes for each slab."""
        return []

    def commit(self, block: int, encoded: list[tuple[np.ndarray, int]]) -> list[Future[Any]]:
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

    def encode(self, device: Device, block: Tensor, staging: Staging) -> list[tuple[np.ndarray, int]]:
        buffer = staging.take(len(block) * self.width * 4)
        return [(buffer, device.encode(block, 0, self.width, False, buffer))]

    def commit(self, block: int, encoded: list[tuple[np.ndarray, int]]) -> list[Future[Any]]:
        ((buffer, size),) = encoded
        self._receive(buffer[:size].view(np.float32).reshape(-1, self.width))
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
        empty = sum(usual_row_bytes(high - low, 0) for low, high in self.slabs)
        full = sum((high - low) * entry_bytes(high - low) for low, high in self.slabs)
        return max(0.0, (int(self._sizes.sum()) / rows - empty) / full)

    def encode(self, device: Device, block: Tensor, staging: Staging) -> list[tuple[np.ndarray, int]]:
        encoded = []
        for low, high in self.slabs:
            buffer = staging.take(most_record_bytes(len(block), high - low, self.packed))
            encoded.append((buffer, device.encode(block, low, high, self.packed, buffer)))
        return encoded

    def commit(self, block: int, encoded: list[tuple[np.ndarray, int]]) -> list[Future[Any]]:
        space, writes = self._space, []
        for slab, (buffer, size) in enumerate(encoded):
            self._sizes[slab, block] = size
            held = space.free.take(size) if self._hold and slab == 0 else None
            if held is not None:
                self._held[block] = held
                space.arena[held : held + size] = buffer[:size]
            if held is None or self._write_through:
                self._on_disk[slab, block] = offset = space.file.take(size)
                writes.append(space.transfers.write(round_up(size), space.file.write, buffer, offset, size))
        return writes

    def _read(self, slab: int, block: int, buffer: np.ndarray) -> Future[Any]:
        size, offset = int(self._sizes[slab, block]), int(self._on_disk[slab, block])
        assert offset >= 0, "a record that was dropped unwritten is never read"
        return self._space.transfers.read(round_up(size), self._space.file.read, buffer, offset, size)

    def fetch(self, block: int, staging: Staging) -> tuple[list[Record], list[Future[Any]]]:
        records, reads = [], []
        for slab, (low, high) in enumerate(self.slabs):
            size = int(self._sizes[slab, block])
            if slab == self._held_slab and block in self._held:
                buffer = self._space.arena[self._held[block] :]
            else:
                buffer = staging.take(size)
                reads += [self._read(slab, block, buffer)] if size else []
            if self.packed and size:
                records.append(Record(buffer[:size], (low, high), packed=True))
            else:
                records.append(Record(buffer[:size].view(np.float32).reshape(-1, high - low), (low, high)))
        return records, reads

    def residences(self) -> Iterator[Residence]:
        for slab, columns in enumerate(self.slabs):
            self._held_slab = slab
            waiting = [block for block in np.flatnonzero(self._sizes[slab]).tolist() if block not in self._held][::-1]
            while True:
                reads = []
                while waiting and (offset := self._space.free.take(int(self._sizes[slab, waiting[-1]]))) is not None:
                    self._held[waiting[-1]] = offset
                    reads.append(self._read(slab, waiting.pop(), self._space.arena[offset:]))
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

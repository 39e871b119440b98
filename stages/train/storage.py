"""Where an activation lives between sweeps: in the device's memory, in the store, spilled, or with the caller."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from torch import Tensor

from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.memory.extents import Extents
from outcrop.pipeline.memory.transfers import Buffer, Transfer, Transfers, read_whole, wait_all
from outcrop.pipeline.sizes import PAGE, round_up
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.device import Device, Form, Record, SparseRows
from outcrop.stages.graph.rows import most_record_bytes, packed_row_bytes
from outcrop.stages.train.nodes import Subset

Columns = tuple[int, int]


@dataclass(frozen=True)
class Residence:
    """The records of one slab that are in memory together."""

    memory: Buffer
    offsets: dict[int, int]  # block -> byte
    columns: Columns
    packed: bool
    last: bool  # no more of the activation follows


class Staging:
    """Hands out whole pages of one of a slot's buffers, from its start."""

    def __init__(self, buffer: Buffer) -> None:
        self.rest = buffer

    def take(self, count: int) -> Buffer:
        size = round_up(count)
        assert size <= len(self.rest), "slots are sized for the largest records"
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken


@dataclass(frozen=True)
class Encoded:
    """A block's records, one for each slab, each starting on a page of `buffer`."""

    buffer: Buffer
    sizes: list[int]


class Stored:
    """An activation with a row for each node of `subset`."""

    def __init__(self, width: int, subset: Subset) -> None:
        self.width, self.subset = width, subset

    def fetch(self, block: int, staging: Staging) -> tuple[list[Record], list[Transfer]]:
        """Return a block's records, and the reads to wait for before using them."""
        raise NotImplementedError

    def in_memory(self) -> bool:
        """Tell whether all of it can be had without a read."""
        return False

    def staging_bytes(self) -> int:
        """Return the most that `fetch` takes for a block."""
        raise NotImplementedError

    def home(self, block: int) -> Buffer | None:
        """Return the bytes that a step can compute straight into, if there are such."""
        return None

    def encode(self, device: Device, block: Tensor, staging: Staging) -> Encoded:
        """Lay a computed block out for `commit`."""
        return Encoded(staging.take(0), [])

    def commit(self, block: int, encoded: Encoded) -> list[Transfer]:
        return []

    def residences(self) -> Iterator[Residence]:
        """Bring all of the activation through memory, in as few parts as fit. Each is valid until the next."""
        raise NotImplementedError

    def release(self) -> None:
        pass


class Kept(Stored):
    """Dense rows in memory, from block `first` on."""

    def __init__(self, width: int, subset: Subset, memory: Buffer, first: int = 0) -> None:
        super().__init__(width, subset)
        self._memory, self._skipped = memory[: len(subset) * width * 4], int(subset.firsts[first])

    def in_memory(self) -> bool:
        return True

    def _offset(self, block: int) -> int:
        return (int(self.subset.firsts[block]) - self._skipped) * self.width * 4

    def fetch(self, block: int, staging: Staging) -> tuple[list[Record], list[Transfer]]:
        return [Record(self.home(block), self.subset.rows(block), (0, self.width))], []

    def home(self, block: int) -> Buffer:
        return self._memory[self._offset(block) : self._offset(block + 1)]

    def residences(self) -> Iterator[Residence]:
        offsets = {block: self._offset(block) for block in self.subset.blocks()}
        yield Residence(self._memory, offsets, (0, self.width), packed=False, last=True)


class Streamed(Stored):
    """An array of the store, with a row for every node."""

    def __init__(self, array: DiskArray, subset: Subset, transfers: Transfers) -> None:
        super().__init__(array.shape[1], subset)
        self._array, self.arrays, self._transfers = array, [array], transfers

    def staging_bytes(self) -> int:
        return round_up(self.subset.most_rows * self._array.row_bytes) + PAGE

    def fetch(self, block: int, staging: Staging) -> tuple[list[Record], list[Transfer]]:
        rows = self.subset.rows(block)
        buffer = staging.take(self._array.buffer_bytes(rows.low, rows.high))
        form: Form = "float16" if self._array.dtype == np.float16 else "float32"
        record = Record(buffer[self._array.place(rows.low, rows.high)], rows, (0, self.width), form)
        return [record], [self._transfers.read_rows(self._array, rows.low, rows.high, buffer)]


class Sparse(Stored):
    """Sparse features, streamed from the store or kept whole."""

    def __init__(self, matrix: Adjacency, width: int, subset: Subset, device: Device) -> None:
        super().__init__(width, subset)
        offsets, self.arrays, self._device = matrix.offsets.read(), [*matrix.columns, *matrix.weights], device
        self._offsets, self._firsts = device.put(offsets), offsets[subset.firsts]
        self._kept: list[Buffer] = []

    def keep(self) -> None:
        self._kept = [read_whole(array, self._device.allocate, self._device.transfers) for array in self.arrays]

    def in_memory(self) -> bool:
        return bool(self._kept)

    def staging_bytes(self) -> int:
        return 2 * (round_up(4 * int(np.diff(self._firsts).max())) + PAGE)

    def fetch(self, block: int, staging: Staging) -> tuple[list[Record], list[Transfer]]:
        (low, high), reads = self._firsts[block : block + 2].tolist(), []
        parts = [kept[4 * low : 4 * high] for kept in self._kept]
        for array in () if parts else self.arrays:
            buffer = staging.take(array.buffer_bytes(low, high))
            reads.append(self._device.transfers.read_rows(array, low, high, buffer))
            parts.append(buffer[array.place(low, high)])
        rows = SparseRows(self._offsets, low, *parts)
        return [Record(rows.columns, self.subset.rows(block), (0, self.width), "sparse", rows)], reads


class Handed(Stored):
    """A program's result, given to `receive` a block at a time, in order."""

    def __init__(self, width: int, subset: Subset, device: Device, receive: Callable[[np.ndarray], None]) -> None:
        super().__init__(width, subset)
        self._device, self._receive = device, receive

    def encode(self, device: Device, block: Tensor, staging: Staging) -> Encoded:
        buffer = staging.take(len(block) * self.width * 4)
        return Encoded(buffer, [device.encode(block, 0, self.width, False, buffer)])

    def commit(self, block: int, encoded: Encoded) -> list[Transfer]:
        self._receive(self._device.get(encoded.buffer[: encoded.sizes[0]]).view(np.float32).reshape(-1, self.width))
        return []


class SpillSpace:
    """Where spills go, and the part of the device's memory that they are aggregated from."""

    def __init__(self, transfers: Transfers, arena: Buffer) -> None:
        self.transfers, self.arena, self.free = transfers, arena, Extents(len(arena))


class Spilled(Stored):
    """Slabs of records, spilled. With `hold`, those of the first slab stay in the arena while it has room.

    They are then written only with `write_through`, which is for an activation that will be read after its aggregation.
    """

    def __init__(
        self,
        subset: Subset,
        slabs: list[Columns],
        space: SpillSpace,
        *,
        packed: bool = False,
        hold: bool = False,
        write_through: bool = True,
    ) -> None:
        super().__init__(sum(high - low for low, high in slabs), subset)
        self.slabs, self.packed = slabs, packed
        self._space, self._hold, self._write_through = space, hold, write_through
        shape = len(slabs), len(subset.firsts) - 1
        self._sizes, self._addresses = np.zeros(shape, np.int64), np.full(shape, -1)
        self._held_slab, self._held = 0, dict[int, int]()

    def in_memory(self) -> bool:
        return len(self.slabs) == 1 and len(self._held) == np.count_nonzero(self._sizes)

    def staging_bytes(self) -> int:
        return max(PAGE, int((-(-self._sizes // PAGE)).sum(0).max()) * PAGE)

    def density(self) -> float:
        """Return the share of non-zeros that was packed."""
        rows = max(1, len(self.subset))
        empty = sum(packed_row_bytes(high - low, 0) for low, high in self.slabs)
        return (int(self._sizes.sum()) / rows - empty) / (4 * self.width)

    def encode(self, device: Device, block: Tensor, staging: Staging) -> Encoded:
        start, sizes = staging.rest, []
        for low, high in self.slabs:
            assert most_record_bytes(len(block), high - low, self.packed) <= len(staging.rest)
            sizes.append(device.encode(block, low, high, self.packed, staging.rest))
            staging.take(sizes[-1])
        return Encoded(start[: len(start) - len(staging.rest)], sizes)

    def commit(self, block: int, encoded: Encoded) -> list[Transfer]:
        """A block's records lie side by side, so that one transfer moves them all."""
        space, buffer, first, copies = self._space, encoded.buffer, 0, []
        self._sizes[:, block] = sizes = encoded.sizes
        if self._hold and (held := space.free.take(sizes[0])) is not None:
            self._held[block] = held
            copies = space.transfers.copy(buffer[: sizes[0]], space.arena[held : held + sizes[0]])
            if not self._write_through:
                buffer, first = buffer[round_up(sizes[0]) :], 1
        if not len(buffer):
            return copies
        address = space.transfers.take(len(buffer))
        self._addresses[first:, block] = list(accumulate(map(round_up, sizes[first:-1]), initial=address))
        return [*copies, space.transfers.write(address, buffer)]

    def _read(self, slab: int, block: int, buffer: Buffer) -> Transfer:
        """Fill `buffer` with a block's records from this slab on."""
        address = int(self._addresses[slab, block])
        assert address >= 0, "a record that was dropped unwritten is never read"
        return self._space.transfers.read(address, buffer)

    def fetch(self, block: int, staging: Staging) -> tuple[list[Record], list[Transfer]]:
        sizes, rows = self._sizes[:, block].tolist(), self.subset.rows(block)
        held = len(self.slabs) == 1 and block in self._held
        buffer = self._space.arena[self._held[block] :] if held else staging.take(sum(map(round_up, sizes)))
        reads = [self._read(0, block, buffer)] if sizes[0] and not held else []
        records = []
        for columns, size in zip(self.slabs, sizes, strict=True):
            records.append(Record(buffer[:size], rows, columns, "packed" if self.packed else "float32"))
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
        written = self._addresses >= 0
        for address, size in zip(self._addresses[written].tolist(), self._sizes[written].tolist(), strict=True):
            self._space.transfers.give(address, size)

"""Where an activation lives between scans: in the device's memory, in the store, or with the caller."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
from torch import Tensor

from outcrop.pipeline.base.sizes import PAGE, round_up
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.memory.transfers import Buffer, Transfer, Transfers
from outcrop.pipeline.memory.windows import Window
from outcrop.stages.kernels.device import Device, Form, Record, form_of
from outcrop.stages.kernels.record_sizes import most_record_bytes, packed_record_bytes
from outcrop.stages.runtime.scan.nodes import Subset

Columns = tuple[int, int]


@dataclass(frozen=True)
class ResidentPart:
    """The records of one slab that are in memory together."""

    memory: Buffer
    offsets: dict[int, int]  # block -> byte
    columns: Columns
    packed: bool
    last: bool  # no more of the activation follows
    half: bool = False
    ends_slab: bool = True


class Staging:
    """Hands out whole pages of a buffer, from its start."""

    def __init__(self, buffer: Buffer) -> None:
        self.rest = buffer

    def has(self, *counts: int) -> bool:
        return sum(map(round_up, counts)) <= len(self.rest)

    def take(self, count: int) -> Buffer:
        size = round_up(count)
        assert size <= len(self.rest), "the ring is sized for the largest records"
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken


class LateStaging(Staging):
    """Asks for its buffer when it first needs it."""

    def __init__(self, ask: Callable[[], Buffer]) -> None:
        self._ask = ask

    @cached_property
    def rest(self) -> Buffer:
        return self._ask()


@dataclass(frozen=True)
class Encoded:
    """A block's records, one for each slab, each starting on a page of `buffer`."""

    buffer: Buffer
    sizes: list[int]  # as `Device.encode` gave them

    @property
    def starts(self) -> list[int]:
        return list(accumulate(map(round_up, self.sizes[:-1]), initial=0))


def packed_bytes(transfers: Transfers, record: Buffer, rows: int) -> int:
    """Read the size of a packed record from the device."""
    return packed_record_bytes(int(transfers.peek(record[4 * rows : 4 * rows + 4]).view(np.uint32)[0]))


class Stored:
    """An activation that outlasts a scan, with a row for each node of `subset`. Each subclass keeps it in another
    place.
    """

    stages_blocks = False  # its record is the block as it stands, so an op can compute it in the outbound buffer
    spills = packed = half = False

    def __init__(self, width: int, subset: Subset) -> None:
        self.width, self.subset, self.slabs = width, subset, [(0, width)]

    def records(self, block: int, encoded: Encoded | None) -> list[Record]:
        """Return those of a block that was just computed: as it was encoded, or else in its home."""
        rows, form = self.subset.rows(block), form_of(self.packed, self.half)
        if encoded is None:
            return [Record(self.home(block), rows, self.slabs[0])]
        pieces = zip(encoded.starts, encoded.sizes, self.slabs, strict=True)
        return [Record(encoded.buffer[start : start + size], rows, columns, form) for start, size, columns in pieces]

    def fetch(self, block: int, staging: Staging) -> tuple[list[Record], list[Transfer]]:
        """Return a block's records, and the reads to wait for before using them."""
        raise NotImplementedError

    def in_memory(self) -> bool:
        """Tell whether all of it can be had without a read."""
        return False

    def fits(self) -> bool:
        """Tell whether all of it can be resident at once, as one part."""
        return self.in_memory()

    def staging_bytes(self) -> int:
        """Return the most that `fetch` takes for a block, unless it is all in memory."""
        raise NotImplementedError

    def outbound_bytes(self) -> int:
        """Return the most that `encode` takes for a block."""
        rows = self.subset.most_rows
        return sum(round_up(most_record_bytes(rows, high - low, self.packed, self.half)) for low, high in self.slabs)

    def home(self, block: int) -> Buffer | None:
        """Return the bytes that an op can compute straight into, if there are such."""
        return None

    def encode(self, device: Device, block: Tensor, staging: Staging) -> Encoded:
        """Lay a computed block that has no home out for `commit`."""
        start, sizes = staging.rest, []
        for low, high in self.slabs:
            assert most_record_bytes(block.shape[0], high - low, self.packed, self.half) <= len(staging.rest)
            sizes.append(device.encode(block, low, high, self.packed, staging.rest, self.half))
            staging.take(sizes[-1])
        return Encoded(start[: len(start) - len(staging.rest)], sizes)

    def commit(self, block: int, encoded: Encoded) -> list[Transfer]:
        raise NotImplementedError

    def resident_parts(self) -> Iterator[ResidentPart]:
        """Bring all of the activation through memory, in as few parts as fit. Each is valid until the next."""
        raise NotImplementedError

    def keep(self) -> None:
        """Read all of it into memory, in the form that the store has it."""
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

    def outbound_bytes(self) -> int:
        return 0

    def matrix(self, device: Device) -> Tensor:
        return device.block(self._memory, len(self.subset), self.width)

    def _offset(self, block: int) -> int:
        return (int(self.subset.firsts[block]) - self._skipped) * self.width * 4

    def fetch(self, block: int, staging: Staging) -> tuple[list[Record], list[Transfer]]:
        return [Record(self.home(block), self.subset.rows(block), (0, self.width))], []

    def home(self, block: int) -> Buffer:
        return self._memory[self._offset(block) : self._offset(block + 1)]

    def resident_parts(self) -> Iterator[ResidentPart]:
        offsets = {block: self._offset(block) for block in self.subset.blocks()}
        yield ResidentPart(self._memory, offsets, (0, self.width), packed=False, last=True)


class KeptRecords(Stored):
    """Packed or bfloat16 records in memory, each with room for its densest."""

    def __init__(
        self, width: int, subset: Subset, memory: Buffer, transfers: Transfers, packed: bool, half: bool
    ) -> None:
        super().__init__(width, subset)
        self._memory, self._transfers, self.packed, self.half = memory, transfers, packed, half
        self._offsets = np.cumsum([0, *(most_record_bytes(n, width, packed, half) for n in np.diff(subset.firsts))])

    def in_memory(self) -> bool:
        return True

    def _record(self, block: int) -> Buffer:
        return self._memory[self._offsets[block] : self._offsets[block + 1]]

    def fetch(self, block: int, staging: Staging) -> tuple[list[Record], list[Transfer]]:
        form = form_of(self.packed, self.half)
        return [Record(self._record(block), self.subset.rows(block), (0, self.width), form)], []

    def commit(self, block: int, encoded: Encoded) -> list[Transfer]:
        (size,) = encoded.sizes
        return self._transfers.copy(encoded.buffer[:size], self._record(block)[:size])

    def resident_parts(self) -> Iterator[ResidentPart]:
        offsets = {block: int(self._offsets[block]) for block in self.subset.blocks()}
        yield ResidentPart(self._memory, offsets, (0, self.width), self.packed, last=True, half=self.half)


class Streamed(Stored):
    """An array of the store, with a row for every node."""

    def __init__(self, array: DiskArray, subset: Subset, transfers: Transfers) -> None:
        super().__init__(array.shape[1], subset)
        self._array, self._transfers = array, transfers

    def windows(self) -> list[Window]:
        """Return those on the store's arrays that have this rank's rows."""
        low, high = self.subset.starts[[self.subset.own.start, self.subset.own.stop]].tolist()
        return [Window(self._array, [(low, high)])]

    def staging_bytes(self) -> int:
        return round_up(self.subset.most_rows * self._array.row_bytes) + PAGE

    def fetch(self, block: int, staging: Staging) -> tuple[list[Record], list[Transfer]]:
        rows = self.subset.rows(block)
        buffer = staging.take(self._array.buffer_bytes(rows.low, rows.high))
        form: Form = "float16" if self._array.dtype == np.float16 else "float32"
        record = Record(buffer[self._array.place(rows.low, rows.high)], rows, (0, self.width), form)
        return [record], [self._transfers.read_rows(self._array, rows.low, rows.high, buffer)]


class Returned(Stored):
    """A program's result, given to `receive` a block at a time, in order."""

    stages_blocks = True

    def __init__(self, width: int, subset: Subset, device: Device, receive: Callable[[np.ndarray], None]) -> None:
        super().__init__(width, subset)
        self._device, self._receive = device, receive

    def commit(self, block: int, encoded: Encoded) -> list[Transfer]:
        self._receive(self._device.get(encoded.buffer[: encoded.sizes[0]]).view(np.float32).reshape(-1, self.width))
        return []

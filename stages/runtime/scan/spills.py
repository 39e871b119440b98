"""Activations that spill, and the arena in which their slabs are aggregated."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from outcrop.pipeline.base.sizes import PAGE, round_up
from outcrop.pipeline.memory.extents import UNBOUNDED, Extents
from outcrop.pipeline.memory.transfers import Buffer, Transfer, Transfers
from outcrop.stages.kernels.device import Record, form_of
from outcrop.stages.kernels.record_sizes import packed_row_bytes
from outcrop.stages.runtime.scan.nodes import Subset
from outcrop.stages.runtime.scan.storage import Columns, Encoded, ResidentPart, Staging, Stored, packed_bytes


class SpillSpace:
    """Where spills go, and the part of the device's memory that they are aggregated from."""

    def __init__(self, transfers: Transfers, arena: Buffer) -> None:
        self.transfers, self.arena, self.free = transfers, arena, Extents(len(arena))


class Spilled(Stored):
    """An activation that is written to scratch, as one record for each block and slab.

    With `hold`, the records of the first slab stay in the arena while it has room, so that the next scan need not read
    them. They are then written only for the blocks in `write_through`, which a later scan reads too.
    """

    spills = True

    def __init__(
        self,
        subset: Subset,
        slabs: list[Columns],
        space: SpillSpace,
        *,
        packed: bool = False,
        half: bool = False,
        hold: bool = False,
        write_through: range = range(UNBOUNDED),
    ) -> None:
        super().__init__(sum(high - low for low, high in slabs), subset)
        self.slabs, self.packed, self.half = slabs, packed, half
        self.stages_blocks = len(slabs) == 1 and not (packed or half)
        self._space, self._hold, self._write_through = space, hold, write_through
        shape = len(slabs), len(subset.firsts) - 1
        self._sizes, self._addresses = np.zeros(shape, np.int64), np.full(shape, -1)
        self._held_slab, self._held = 0, dict[int, int]()

    def move_to(self, space: SpillSpace) -> None:
        """Let one that outlives a program be aggregated from the next program's arena."""
        self._space, self._held = space, {}

    def in_memory(self) -> bool:
        return len(self.slabs) == 1 and len(self._held) == np.count_nonzero(self._sizes)

    def fits(self) -> bool:
        pages = int((-(-self._sizes // PAGE)).sum())
        return self.in_memory() or (len(self.slabs) == 1 and not self._held and pages * PAGE <= len(self._space.arena))

    def staging_bytes(self) -> int:
        return max(PAGE, int((-(-self._sizes // PAGE)).sum(0).max()) * PAGE)

    def density(self) -> float:
        """Return the share of non-zeros that was packed."""
        rows = max(1, len(self.subset))
        empty = sum(packed_row_bytes(high - low, 0, self.half) for low, high in self.slabs)
        return (int(self._sizes.sum()) / rows - empty) / ((4 >> self.half) * self.width)

    def commit(self, block: int, encoded: Encoded) -> list[Transfer]:
        """A block's records are spilled side by side, so that one transfer reads them all."""
        space, first, moves, sizes, starts = self._space, 0, [], encoded.sizes, encoded.starts
        if self.packed:
            sizes = [
                packed_bytes(space.transfers, encoded.buffer[start:], self.subset.rows(block).count) for start in starts
            ]
        self._sizes[:, block] = sizes
        if self._hold and (held := space.free.take(sizes[0])) is not None:
            self._held[block], first = held, int(block not in self._write_through)
            moves += space.transfers.copy(encoded.buffer[: sizes[0]], space.arena[held : held + sizes[0]])
        if first == len(sizes):
            return moves
        pages = [round_up(size) for size in sizes[first:]]
        old = int(self._addresses[first, block])  # a table's block is written over itself
        addresses = list(accumulate(pages[:-1], initial=space.transfers.take(sum(pages)) if old < 0 else old))
        self._addresses[first:, block], pieces = addresses, list(zip(addresses, starts[first:], pages, strict=True))
        if starts[-1] - starts[first] == sum(pages[:-1]):  # only a GPU leaves gaps, after packed records
            pieces = [(addresses[0], starts[first], sum(pages))]
        return moves + [space.transfers.write(to, encoded.buffer[start : start + size]) for to, start, size in pieces]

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
            records.append(Record(buffer[:size], rows, columns, form_of(self.packed, self.half)))
            buffer = buffer[round_up(size) :]
        return records, reads

    def resident_parts(self) -> Iterator[ResidentPart]:
        for slab, columns in enumerate(self.slabs):
            self._held_slab = slab
            waiting = [block for block in np.flatnonzero(self._sizes[slab]).tolist() if block not in self._held][::-1]
            while True:
                self._fill_arena(slab, waiting)
                assert self._held or not waiting, "the arena holds at least one record"
                last = not waiting and slab == len(self.slabs) - 1
                yield ResidentPart(self._space.arena, self._held, columns, self.packed, last, self.half, not waiting)
                self._drop_held()
                if not waiting:
                    break

    def _fill_arena(self, slab: int, waiting: list[int]) -> None:
        """Read blocks from the end of `waiting`, while they fit."""
        space, reads = self._space, []
        with space.transfers.after(space.transfers.queued()):
            while waiting and (offset := space.free.take(size := int(self._sizes[slab, waiting[-1]]))) is not None:
                self._held[waiting[-1]] = offset
                reads.append(self._read(slab, waiting.pop(), space.arena[offset : offset + round_up(size)]))
        space.transfers.before_kernels(reads)

    def _drop_held(self) -> None:
        for block, offset in self._held.items():
            self._space.free.give(offset, int(self._sizes[self._held_slab, block]))
        self._held = {}

    def release(self) -> None:
        self._drop_held()
        written = self._addresses >= 0
        for address, size in zip(self._addresses[written].tolist(), self._sizes[written].tolist(), strict=True):
            self._space.transfers.give(address, size)


class SideBySide(Stored):
    """Dense slabs of an activation that are spilled apart, so that each can be read or written without the others."""

    spills = True

    def __init__(self, subset: Subset, slabs: list[Columns], space: SpillSpace) -> None:
        super().__init__(slabs[-1][1], subset)
        self.slabs, self.parts = slabs, [Spilled(subset, [columns], space) for columns in slabs]

    def fetch(self, block: int, staging: Staging) -> tuple[list[Record], list[Transfer]]:
        fetched = [part.fetch(block, staging) for part in self.parts]
        return [each for records, _ in fetched for each in records], [each for _, reads in fetched for each in reads]

    def staging_bytes(self) -> int:
        return sum(part.staging_bytes() for part in self.parts)

    def commit(self, block: int, encoded: Encoded) -> list[Transfer]:
        take, parts = Staging(encoded.buffer).take, zip(self.parts, encoded.sizes, strict=True)
        return [write for part, size in parts for write in part.commit(block, Encoded(take(size), [size]))]

    def release(self) -> None:
        for part in self.parts:
            part.release()

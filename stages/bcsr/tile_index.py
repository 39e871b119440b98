"""Index sorted entries: find the bits, ranks and starts of their tiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numba import int64, uint32, uint64

from outcrop.pipeline.memory.disk import DiskArray, Spool, spill
from outcrop.pipeline.stage import InputError
from outcrop.pipeline.store.arrays import ColdArray, RawArray
from outcrop.stages.graph.edge_sets import Sheet
from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.graph.sort.external_sort import Segment, SortedEntries

MAX_TILE_EDGES = (1 << 32) - 1


@dataclass(frozen=True)
class Indexed:
    """Some tiles, by the names of the arrays that these spills go to."""

    arrays: dict[str, DiskArray]
    sizes: DiskArray  # (tiles, 3): the words, starts and edges of each


def index_band(segments: list[Segment], first: int, stored_bounds: ColdArray, folder: Path, room: int) -> Indexed:
    """`first` is the band's first row among the sorted entries."""
    bounds = stored_bounds.load()
    nodes, parts = int(bounds[-1]), len(bounds) - 1
    offsets = SortedEntries(segments).offsets(first, first + nodes, room)
    words = int(((np.diff(bounds) + 63) // 64).sum())
    bits, rank, starts = np.zeros(words, np.uint64), np.empty(words, np.uint32), np.empty(nodes + parts, np.uint32)
    sizes = np.empty((parts, 3), np.int64)
    _index_tiles(offsets, bounds, bits, rank, starts, sizes)
    if sizes[:, 2].max() > MAX_TILE_EDGES:
        raise InputError(f"a tile would hold over {MAX_TILE_EDGES:,} edges, the limit. Raise `parts` or `bands`.")
    arrays: dict[str, np.ndarray] = {"bits": bits, "rank": rank, "starts": starts[: sizes[:, 1].sum()]}
    return Indexed(
        {name: spill(folder, each, room // 2) for name, each in arrays.items()}, spill(folder, sizes, room // 2)
    )


def index_listed(segments: list[Segment], sheets: Sequence[Sheet], folder: Path, room: int) -> Indexed:
    """The work follows the sheets' edges, and not their rows. One sheet's rows take less than a band's offsets."""
    spools, sizes = {name: Spool(folder, np.uint32, room // 8) for name in ("rows", "starts")}, []
    for sheet in sheets:
        ends = sheet.first_row, sheet.first_row + sheet.rows
        spans = [(each, each.rows.search(ends[0]), each.rows.search(ends[1])) for each in segments]
        rows = np.concatenate([*(each.rows.read(low, high) for each, low, high in spans), ends[1:]]) - ends[0]
        starts = np.concatenate([[0], *(each.counts.read(low, high) for each, low, high in spans)]).cumsum()
        fresh = np.append(True, rows[1:] != rows[:-1])  # a row may be counted in pieces
        spools["rows"].append(rows[fresh].astype(np.uint32))
        spools["starts"].append(starts[fresh].astype(np.uint32))
        sizes.append((0, fresh.sum(), starts[-1]))
    return Indexed({name: spool.close() for name, spool in spools.items()}, spill(folder, np.array(sizes), room // 2))


@kernel(given(int64), given(int64), uint64[::1], uint32[::1], uint32[::1], int64[:, ::1])
def _index_tiles(
    offsets: np.ndarray, bounds: np.ndarray, bits: np.ndarray, rank: np.ndarray, starts: np.ndarray, sizes: np.ndarray
) -> None:
    """Turn one band's CSR offsets into the bits, ranks and starts of its tiles."""
    word = slot = 0
    for part in range(len(bounds) - 1):
        low, high, filled = bounds[part], bounds[part + 1], 0
        for row in range(high - low):
            if row & 63 == 0:
                rank[word + (row >> 6)] = filled
            if offsets[low + row + 1] > offsets[low + row]:
                bits[word + (row >> 6)] |= np.uint64(1) << np.uint64(row & 63)
                starts[slot + filled] = offsets[low + row] - offsets[low]
                filled += 1
        if high > low:
            starts[slot + filled] = offsets[high] - offsets[low]
            filled += 1
        sizes[part, 0], sizes[part, 1], sizes[part, 2] = (high - low + 63) >> 6, filled, offsets[high] - offsets[low]
        word, slot = word + sizes[part, 0], slot + filled


def write_directory(indexed: list[Indexed], target: RawArray, room: int) -> None:
    sizes = np.concatenate([np.zeros((1, 3), np.int64), *(each.sizes.read() for each in indexed)])
    target.write(0, len(target), [np.cumsum(sizes, axis=0, out=sizes)])

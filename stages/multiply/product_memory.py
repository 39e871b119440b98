"""How one product shares out its memory. The plan and the run both ask here."""

from dataclasses import dataclass

from outcrop.pipeline.base.sizes import KIB, MIB

BYTES_PER_NODE = 42  # as the least below has it, which also covers sizing and normalising
LEAST_BLOCK, USEFUL_BLOCK = 96 * KIB, 3 * MIB
USEFUL_GPU_BLOCK = 64 * MIB  # thousands of rows, so that they fill a GPU, and several chunks to write at once
LEAST_CACHE = 256 * KIB
BLOCKS_PER_LANE = 3  # one being made, one waiting, and one being written
GPU_BLOCKS = BLOCKS_PER_LANE + 2  # those are pinned; the next is read beside them, and its rows' sizes are found


@dataclass(frozen=True)
class Shares:
    size: int
    lanes: int
    block: int  # bytes of a block's input and bounded output
    cache: int  # entries of the right factor; 0 if it is held whole


def least_bytes(nodes: int) -> int:
    return nodes * BYTES_PER_NODE + LEAST_CACHE + BLOCKS_PER_LANE * LEAST_BLOCK


def share(size: int, threads: int, nodes: int, entries: int, entry_bytes: int, on_gpu: bool) -> Shares:
    """The right factor has offsets, and places if it is cached. A lane has sums, and two vectors for a long row."""
    size, whole, lane = max(size, least_bytes(nodes)), entries * entry_bytes + 16 * KIB, 24 * nodes + nodes // 4
    least_lane = lane + BLOCKS_PER_LANE * LEAST_BLOCK
    held = 8 * nodes + whole if 8 * nodes + whole + least_lane <= size else 0
    room = size - held if held else max(least_lane, (size - 17 * nodes) // 2)
    lanes = 1 if on_gpu else min(threads, room // least_lane)
    blocks, useful = (GPU_BLOCKS, USEFUL_GPU_BLOCK) if on_gpu else (BLOCKS_PER_LANE, USEFUL_BLOCK)
    block = min(useful, (room // lanes - lane) // blocks)
    work = lanes * (lane + blocks * block)
    if held:
        return Shares(held + work, lanes, block, 0)
    return Shares(size, lanes, block, (size - 17 * nodes - work) // entry_bytes)

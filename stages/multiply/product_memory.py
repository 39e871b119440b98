"""How a product divides its memory. The estimate and the run use the same figures."""

from dataclasses import dataclass

from outcrop.pipeline.base.sizes import KIB, MIB

BYTES_PER_NODE = 42  # the least that `share` needs, which also covers sizing and normalising
LEAST_BLOCK, USEFUL_BLOCK = 96 * KIB, 3 * MIB
USEFUL_GPU_BLOCK = 64 * MIB  # thousands of rows, so that they fill a GPU, and several chunks to write at once
LEAST_CACHE = 256 * KIB
BLOCKS_PER_THREAD = 3  # one being made, one waiting, and one being written
GPU_BLOCKS = BLOCKS_PER_THREAD + 2  # three are pinned, one is being read, and one is room to size its rows


@dataclass(frozen=True)
class Shares:
    size: int
    threads: int
    block: int  # bytes of a block's input and bounded output
    cache: int  # entries of the right factor; 0 if it is held whole


def least_bytes(nodes: int) -> int:
    return nodes * BYTES_PER_NODE + LEAST_CACHE + BLOCKS_PER_THREAD * LEAST_BLOCK


def share(size: int, threads: int, nodes: int, entries: int, entry_bytes: int, on_gpu: bool) -> Shares:
    """The right factor holds offsets, and starts too if cached. A thread has sums, and two vectors for a long row."""
    size, whole, own = max(size, least_bytes(nodes)), entries * entry_bytes + 16 * KIB, 24 * nodes + nodes // 4
    least_each = own + BLOCKS_PER_THREAD * LEAST_BLOCK
    held = 8 * nodes + whole if 8 * nodes + whole + least_each <= size else 0
    room = size - held if held else max(least_each, (size - 17 * nodes) // 2)
    threads = 1 if on_gpu else min(threads, room // least_each)
    blocks, useful = (GPU_BLOCKS, USEFUL_GPU_BLOCK) if on_gpu else (BLOCKS_PER_THREAD, USEFUL_BLOCK)
    block = min(useful, (room // threads - own) // blocks)
    work = threads * (own + blocks * block)
    if held:
        return Shares(held + work, threads, block, 0)
    return Shares(size, threads, block, (size - 17 * nodes - work) // entry_bytes)

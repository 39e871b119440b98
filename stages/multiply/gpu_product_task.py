"""Make a range of one product's rows on a GPU. One thread reads and queues the blocks, and others write them."""

from contextlib import ExitStack

import numpy as np

from outcrop.pipeline.base.sizes import KIB, PAGE, ranges
from outcrop.pipeline.memory.transfers import Transfer, wait_all
from outcrop.stages.graph.parallel_spool import ParallelSpool
from outcrop.stages.kernels.cuda.launcher import task_gpu
from outcrop.stages.kernels.hardware import Hardware
from outcrop.stages.multiply import product_task
from outcrop.stages.multiply.row_kernels import Rows
from outcrop.stages.multiply.product_task import BYTES_PER_ROW, Part, Product
from outcrop.stages.multiply.gpu_rows import BUFFERS, KERNELS, TABLES, GpuRows, row_bytes
from outcrop.stages.multiply.product_memory import LEAST_CACHE
from outcrop.stages.multiply.right_factor import Right

LEAST_BLOCK = 32 * KIB


def run_on_gpu(product: Product, low: int, high: int, room: int) -> Part:
    with ExitStack() as stack:
        gpu, hardware = stack.enter_context(task_gpu(product.resources, product.folder, KERNELS))
        block, cache = _fit(product, hardware)
        right = Right(product.right, cache, product.shares.block // 16)
        device = GpuRows(gpu, right.held, min(block, _whole_bytes(product, low, high)), product.pruning)
        spools = [
            stack.enter_context(ParallelSpool(product.folder, dtype, room // share, product_task.CHUNK_ENTRIES))
            for dtype, share in ((np.int32, 8), (np.int32, 3), (np.float32, 3))
        ]

        def write(rows: Rows) -> list[Transfer]:
            return [each for spool, array in zip(spools, rows, strict=True) for each in spool.append(array)]

        count = 0
        for spans in product.waves(device, right, low, high):
            uploaded = False
            for span in spans:
                count += 1
                if span.long:
                    device.flush()
                    wait_all(write(product.make(device, right, span)))  # the host has room for one such row
                    continue
                if not uploaded:
                    device.upload_right()
                    uploaded = True
                device.send(product.read(span), write)
            device.flush()
        lengths, columns, weights = (spool.finish() for spool in spools)
        return Part(lengths, columns, weights, count, gpu.peak_bytes())


def _fit(product: Product, hardware: Hardware) -> tuple[int, int]:
    """Return the bytes of a block, and the entries of the right factor that both sides can hold, or 0 for all."""
    right, cache, copies = product.right, product.shares.cache, BUFFERS + TABLES
    fixed, entry_bytes, least = 16 * right.nodes + 16 * KIB, 4 + 4 * bool(right.weights), copies * LEAST_BLOCK
    hardware.least_buffers(fixed + LEAST_CACHE + least, 0)
    room = max(hardware.memory - fixed, LEAST_CACHE + least)
    most = min(room * 3 // 4, room - least) // entry_bytes
    if (cache or right.edges) > most:
        cache = most
    return min(product.shares.block, (room - (cache or right.edges) * entry_bytes) // copies), cache


def _whole_bytes(product: Product, low: int, high: int) -> int:
    """Return what these rows would take as one block, or more than a block may take. Pinning more would waste time."""
    left = product.left
    total = PAGE + 8 * int(left.offsets.read(high, high + 1)[0] - left.offsets.read(low, low + 1)[0])
    for span in ranges(low, high, product.shares.block // (2 * BYTES_PER_ROW)):
        if total < product.shares.block:
            total += int((row_bytes(product.bounds.read(*span), left.nodes, product.pruning) + BYTES_PER_ROW).sum())
    return total

"""Compute a range of one product's rows on a GPU. One thread reads and queues the blocks, and others write them."""

from contextlib import ExitStack

from outcrop.pipeline.base.sizes import KIB, PAGE, ranges
from outcrop.pipeline.memory.transfers import wait_all
from outcrop.stages.kernels.cuda.launcher import task_gpu
from outcrop.stages.kernels.hardware import Hardware
from outcrop.stages.multiply import product_task
from outcrop.stages.multiply.gpu_rows import BUFFERS, KERNELS, TABLES, GpuRows, row_bytes
from outcrop.stages.multiply.product_memory import LEAST_CACHE
from outcrop.stages.multiply.product_task import BYTES_PER_ROW, Output, Part, Product
from outcrop.stages.multiply.right_factor import Right

LEAST_BLOCK = 32 * KIB


def run_on_gpu(product: Product, low: int, high: int, room: int) -> Part:
    with ExitStack() as stack:
        gpu, hardware = stack.enter_context(task_gpu(product.resources, product.folder, KERNELS))
        block, cache = _fit(product, hardware)
        right = Right(product.right, cache, product.shares.block // 16)
        device = GpuRows(gpu, right.held, min(block, _whole_bytes(product, low, high)), product.pruning)
        rooms = room // 8, room // 3, room // 3
        output = stack.enter_context(Output(product.folder, rooms, product_task.CHUNK_ENTRIES))
        count = 0
        for spans in product.waves(device, right, low, high):
            uploaded = False
            for span in spans:
                count += 1
                if span.oversized:
                    device.flush()
                    wait_all(output.write(product.make(device, right, span)))  # the host has room for one such row
                    continue
                if not uploaded:
                    device.upload_right()
                    uploaded = True
                device.send(product.read(span), output.write)
            device.flush()
        return output.finish(count, gpu.peak_bytes())


def _fit(product: Product, hardware: Hardware) -> tuple[int, int]:
    """Return a block's bytes, and the entries of the right factor that both host and GPU can hold, or 0 for all."""
    right, cache, copies = product.right, product.shares.cache, BUFFERS + TABLES
    fixed, entry_bytes, least = 16 * right.nodes + 16 * KIB, right.entry_bytes, copies * LEAST_BLOCK
    hardware.least_buffers(fixed + LEAST_CACHE + least, 0)
    room = max(hardware.memory - fixed, LEAST_CACHE + least)
    most = min(room * 3 // 4, room - least) // entry_bytes
    if (cache or right.edges) > most:
        cache = most
    return min(product.shares.block, (room - (cache or right.edges) * entry_bytes) // copies), cache


def _whole_bytes(product: Product, low: int, high: int) -> int:
    """Return what these rows would take as one block, or more than a block may take. Pinning more would waste time."""
    left = product.left
    total = PAGE + 8 * (left.offset(high) - left.offset(low))
    for span in ranges(low, high, product.shares.block // (2 * BYTES_PER_ROW)):
        if total < product.shares.block:
            total += int((row_bytes(product.bounds.read(*span), left.nodes, product.pruning) + BYTES_PER_ROW).sum())
    return total

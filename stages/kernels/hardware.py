"""What the planner knows of a device: how much each tier of memory holds, and roughly what things cost."""

from bisect import bisect_left
from dataclasses import dataclass

from outcrop.pipeline.base.errors import BudgetError
from outcrop.pipeline.base.sizes import KIB, MIB, format_bytes
from outcrop.pipeline.memory.budget import too_small
from outcrop.pipeline.memory.devices import Gpu
from outcrop.pipeline.stage import Resources

GPU_SHARE = 0.9  # of its free memory, at most


@dataclass(frozen=True)
class Traits:
    """The costs only rank plans. The GPU's come from a profile of GCN on an H100, which `docs/benchmarks.md` gives."""

    most_rows: int  # in a block
    parallel_rows: int  # smaller blocks are mostly Python, which threads cannot share
    most_strip: int
    most_heap: int  # for a user's layer to allocate from
    most_chunk: int  # of that, for one call of it
    disk_byte_seconds: float
    transfer_seconds: float
    block_seconds: float  # Python's work on a block, and the launches for it
    value_seconds: float  # to compute one value
    host_byte_seconds: float = 0.0
    model_byte_seconds: float = 0.0  # for each block whose gradients are found and added up, however few its rows
    aggregation_seconds: float = 0.0  # that each one leaves most of the device idle, while its longest rows end
    packing_seconds: float = 0.0  # to launch the packing and unpacking of a record, and to read its size
    density_growth: float = 1.0  # plans leave room for this many times the non-zeros that a new model has
    late_growth: float = 1.5  # and keep nothing in memory at the cost of room for this many, which training may bring
    shallow_delay: float = 0.1  # the share by which transfers take longer in a ring that has one slot for each thread


CPU = Traits(4096, 512, 8 * MIB, 256 * MIB, 64 * MIB, 1e-9, 1e-4, 2e-4, 5e-9, model_byte_seconds=3e-10)
GPU = Traits(
    most_rows=1 << 18,
    parallel_rows=512,
    most_strip=128 * MIB,
    most_heap=4096 * MIB,
    most_chunk=4096 * MIB,
    disk_byte_seconds=5e-10,
    transfer_seconds=3e-5,
    block_seconds=2.5e-4,
    value_seconds=1.5e-11,
    host_byte_seconds=1 / 46.5e9,
    aggregation_seconds=1.4e-4,
    packing_seconds=1.2e-4,
    density_growth=1.3,
    late_growth=1.3,
    shallow_delay=0.0,
)
CPU_SLOTS_AHEAD = 3  # of the threads


def blas_workspace(limit: int) -> int:
    """Return what a thread lends cuBLAS: the 32 MiB that torch gives it on Hopper, or less of a small budget."""
    return min(32 * MIB, max(128 * KIB, limit // 32 // KIB * KIB))


@dataclass(frozen=True)
class Hardware:
    resources: Resources
    buffers: int  # for graph data on the host
    gpu: Gpu | None = None
    gpu_free: int = 0
    model_bytes: int = 0  # where the device computes
    ranks: int = 1  # that share the work, each with all of the above
    most_sharers: int = 1  # the most of those that any GPU has

    @property
    def traits(self) -> Traits:
        return GPU if self.gpu else CPU

    @property
    def threads(self) -> int:
        """Return the threads that compute. One drives a GPU."""
        return 1 if self.gpu else self.resources.thread_count()

    @property
    def sharers(self) -> int:
        return max(self.most_sharers, self.resources.gpu_sharers)

    @property
    def gpu_limit(self) -> int:
        usable, cap = int(self.gpu_free * GPU_SHARE), self.resources.device_memory
        return (usable if cap is None else min(usable, int(cap))) // self.sharers

    def gpu_overhead(self, limit: int) -> int:
        """Return the model, cuBLAS's workspace, and what torch's allocator loses to rounding."""
        return self.model_bytes + blas_workspace(limit) + min(limit // 8, 96 * MIB)

    @property
    def buffers_bound_gpu(self) -> bool:
        """`buffers` exists to force the out-of-core path, so it caps a GPU that has no cap of its own."""
        return self.resources.buffers is not None and self.resources.device_memory is None

    @property
    def memory(self) -> int:
        """Return the room for graph data where the device computes."""
        if not self.gpu:
            return self.buffers
        room = self.gpu_limit - self.gpu_overhead(self.gpu_limit)
        return min(room, int(self.resources.buffers or 0)) if self.buffers_bound_gpu else room

    def least_buffers(self, memory: int, host: int) -> int:
        """Return the `buffers` that a need for device and host memory comes to. Refuse it if the GPU is too small."""
        if not self.gpu:
            return memory
        if memory > self.gpu_limit - self.gpu_overhead(self.gpu_limit):
            least = MIB * bisect_left(range(1 << 30), memory, key=lambda n: n * MIB - self.gpu_overhead(n * MIB))
            if (least := least * self.sharers) <= self.gpu_free * GPU_SHARE:
                raise BudgetError(too_small("device_memory", self.gpu_limit * self.sharers, least))
            raise BudgetError(
                f"this stage needs a minimum of {format_bytes(least / GPU_SHARE)} free on {self.gpu}, which has "
                f"{format_bytes(self.gpu_free)}. Name another GPU in `resources.device`, or set `device: cpu`."
            )
        return max(memory, host) if self.buffers_bound_gpu else host

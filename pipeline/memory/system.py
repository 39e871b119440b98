"""What the operating system allows this process, and what it holds."""

import ctypes
import gc
import os
import resource
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

from outcrop.pipeline.base.sizes import KIB, MIB
from outcrop.pipeline.base.threads import start_daemon

SAMPLE_SECONDS = 0.05
HEAP_LIMITS = {-1: 8 * MIB, -3: 4 * MIB}  # glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD
MOST_HEAP_LIMITS = {-1: 1024 * MIB, -3: 32 * MIB}

companions: list[psutil.Process] = []  # processes whose memory `PeakMemory` counts with this one's


def allowed_memory() -> int:
    """Return the least of the machine's, the container's and the SLURM job's memory."""
    limits = [_machine_memory()]
    if per_node := int(os.environ.get("SLURM_MEM_PER_NODE", 0)):
        limits.append(per_node * MIB)
    if per_cpu := int(os.environ.get("SLURM_MEM_PER_CPU", 0)):
        limits.append(per_cpu * MIB * int(os.environ.get("SLURM_CPUS_ON_NODE", 1)))
    return min(limits)


@cache
def _machine_memory() -> int:
    return int(min([psutil.virtual_memory().total, *_cgroup_limits()]))


def _cgroup_limits(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> list[int]:
    """Read the limits of this process's control group and those above it, in version 1 or 2."""
    files = []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        folders = [Path(group[1:]), *Path(group[1:]).parents]
        if not controllers:
            # Above `memory.high` the kernel slows a process to a crawl, and above `memory.max` it ends it.
            files += [mount / folder / name for folder in folders for name in ("memory.max", "memory.high")]
        elif "memory" in controllers.split(","):
            files += [mount / "memory" / folder / "memory.limit_in_bytes" for folder in folders]
    return [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]


def allowed_cores() -> int:
    from dask.system import cpu_count

    return int(cpu_count())


def resident() -> int:
    return int(psutil.Process().memory_info().rss)


def release_freed_memory() -> None:
    """Hand back pages that allocators keep after a free; they would count as resident.

    Left to tune itself, glibc keeps up to 64 MiB at the top of each thread's heap, out of `malloc_trim`'s reach.
    """
    if "pyarrow" in sys.modules:
        sys.modules["pyarrow"].default_memory_pool().release_unused()
    if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        for setting, limit in HEAP_LIMITS.items():
            libc.mallopt(setting, limit)
        libc.malloc_trim(0)


@contextmanager
def reusing_heap(count: int) -> Iterator[None]:
    """Let glibc keep this many freed bytes for later allocations, which would otherwise fault in every page again."""
    if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        for setting, limit in HEAP_LIMITS.items():
            libc.mallopt(setting, max(limit, min(count, MOST_HEAP_LIMITS[setting])))
    try:
        yield
    finally:
        if count > min(HEAP_LIMITS.values()):
            release_freed_memory()


@contextmanager
def importing() -> Iterator[None]:
    """Collect garbage seldom meanwhile: large libraries make many objects, and few of them die."""
    usual = gc.get_threshold()
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _high_water_mark() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * KIB


class PeakMemory:
    """Peak resident memory within a `with` block: the kernel's own mark where that rose, and samples otherwise."""

    def __enter__(self) -> "PeakMemory":
        self.peak = resident()
        self._mark = _high_water_mark()
        self._done = threading.Event()
        self._join = start_daemon("monitor", self._sample)
        return self

    def _sample(self) -> None:
        process = psutil.Process()
        while not self._done.wait(SAMPLE_SECONDS):
            with suppress(psutil.Error):  # a companion has just ended
                self.peak = max(self.peak, sum(each.memory_info().rss for each in (process, *companions)))

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._join()
        if (mark := _high_water_mark()) > self._mark:
            self.peak = max(self.peak, mark)

"""The budget: how many bytes of graph data a stage may hold, and how many it does."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

from outcrop.pipeline.errors import BudgetError
from outcrop.pipeline.memory import system
from outcrop.pipeline.resources import Resources
from outcrop.pipeline.sizes import MIB, ceil_div, format_bytes

LEAST_ROOM = 1 * MIB  # for one task's batches
MOST_ROOM = 96 * MIB  # larger batches are no faster

# Resident memory that a library adds. numba's covers Zarr and Dask. cupy's is a guess that covers CUDA, cuBLAS, kvikio
# and the rest of a CUDA build of torch; a run measures them all.
LIBRARY_BYTES = {
    "numba": 165 * MIB,
    "compiler": 85 * MIB,  # what compiling the kernels leaves behind, on a first run
    "pyarrow": 55 * MIB,
    "pandas": 40 * MIB,
    "distributed": 30 * MIB,
    "torch": 190 * MIB,
    "torch_geometric": 200 * MIB,  # with torch's compiler, which it imports, and the probe
    "tensorboard": 20 * MIB,
    "cupy": 1280 * MIB,
    "nvrtc": 128 * MIB,  # as it compiles a sampler
}
# What libraries allocate as they work: heaps that do not shrink at once, stacks, code paged in, BLAS buffers.
SLACK, SLACK_PER_THREAD = 32 * MIB, 8 * MIB
# That grows with the buffers that they work on, so a share of `memory` is kept back as well.
USABLE_SHARE = 0.98
# Overhead differs a little between runs, and a minimum that we name must hold in the next one.
MARGIN = 16 * MIB


def measured_overhead(threads: int) -> int:
    return system.resident() + SLACK + SLACK_PER_THREAD * threads


def projected_overhead(libraries: set[str], threads: int) -> int:
    if "pyarrow" in libraries and find_spec("pandas"):  # Arrow imports it wherever it is installed
        libraries = libraries | {"pandas"}
    return measured_overhead(threads) + sum(LIBRARY_BYTES[name] for name in libraries if name not in sys.modules)


def _usable(resources: Resources) -> int:
    return int(resources.memory_limit() * USABLE_SHARE)


def check_all(resources: Resources, needs: Sequence[tuple[str, int, int]]) -> None:
    """Refuse unless every stage's overhead and least buffers fit, naming figures that suit them all."""
    problems = []
    name, _, buffers = max(needs, key=lambda need: need[2])
    if resources.buffers is not None and resources.buffers < buffers:
        problems.append(too_small("buffers", resources.buffers, buffers, name))
    name, overhead, buffers = max(needs, key=lambda need: need[1] + need[2])
    if _usable(resources) < overhead + buffers:
        least = int((overhead + buffers + MARGIN) / USABLE_SHARE)
        problems.append(too_small("memory", resources.memory_limit(), least, name))
    if problems:
        raise BudgetError(" ".join(problems))


def too_small(key: str, given: int, needed: int, stage: str = "") -> str:
    who, least = f"stage {stage}" if stage else "this stage", f"{ceil_div(needed, MIB)}MiB"
    return f"{who} needs a minimum of {least} of `resources.{key}`, and has {format_bytes(given)}. Raise it."


class Budget:
    """One stage's buffers. Only the thread that runs the stage takes from it."""

    def __init__(self, resources: Resources, overhead: int) -> None:
        self._resources = resources
        self._overhead = overhead
        self.held = 0
        self.peak = 0

    @property
    def limit(self) -> int:
        left = max(0, _usable(self._resources) - self._overhead)
        return left if self._resources.buffers is None else min(left, int(self._resources.buffers))

    @property
    def free(self) -> int:
        return self.limit - self.held

    def set_aside(self, count: int) -> None:
        """Count memory that is not graph data against `memory` alone."""
        self._overhead += count

    def expect(self, *libraries: str) -> None:
        """Set aside what these libraries will take, where a task imports them after the budget was measured."""
        self.set_aside(sum(LIBRARY_BYTES[name] for name in libraries if name not in sys.modules))

    def require(self, count: int) -> None:
        """Refuse unless `count` more bytes fit."""
        check_all(self._resources, [("", self._overhead, self.held + count)])

    @contextmanager
    def hold(self, count: int) -> Iterator[None]:
        self.require(count)
        self.held += count
        self.peak = max(self.peak, self.held)
        try:
            yield
        finally:
            self.held -= count

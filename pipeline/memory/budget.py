"""The budget: how many bytes of graph data a stage may hold, and how many it does."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from importlib.util import find_spec
from typing import NamedTuple

from outcrop.pipeline.base.compile_cache import compile_imported, compiled, uncompiled
from outcrop.pipeline.base.errors import BudgetError
from outcrop.pipeline.base.sizes import GIB, KIB, MIB, ceil_div, format_bytes, round_up
from outcrop.pipeline.memory import system
from outcrop.pipeline.memory.devices import torch_cuda
from outcrop.pipeline.memory.resources import Resources

LEAST_ROOM = 1 * MIB  # for one task's batches
MOST_ROOM = 96 * MIB  # larger batches are no faster, but see `most_room`
PLENTY = 1 * GIB  # of buffers, beside which the memory for compiling hardly counts

# Resident memory that a library adds. numba's covers Zarr and Dask. cupy's is a guess that covers CUDA, cuBLAS and
# kvikio. A run measures them all.
LIBRARY_BYTES = {
    "numba": 165 * MIB,
    "compiler": 85 * MIB,  # what compiling the kernels that a recipe calls leaves behind, on a first run
    "pyarrow": 55 * MIB,
    "pandas": 40 * MIB,
    "distributed": 30 * MIB,
    "torch": 190 * MIB,
    "torch_geometric": 200 * MIB,  # with torch's compiler, which it imports, and the probe
    "tensorboard": 20 * MIB,
    "cupy": 960 * MIB,
    "nvrtc": 128 * MIB,  # as it compiles a sampler
}
# What they add beyond that with a CUDA build of torch, even on a CPU. PyG then imports Triton.
CUDA_BUILD_BYTES = {"torch": 320 * MIB, "torch_geometric": 70 * MIB}
# Of the compiler's bytes, each kernel that has been compiled has already taken this many, and the rest stay free.
SPENT_PER_KERNEL, MOST_SPENT = 1536 * KIB, 48 * MIB
ALL_KERNELS = 128 * MIB  # a recipe with less to spare compiles no kernel that it does not call
COMPILING_PROCESS = 320 * MIB  # the most that a second process takes, which compiles kernels ahead
# What libraries allocate as they work: heaps that do not shrink at once, stacks, code paged in, BLAS buffers.
SLACK, SLACK_PER_THREAD = 32 * MIB, 8 * MIB
# That grows with the buffers that they work on, so a share of `memory` is kept back as well.
USABLE_SHARE = 0.98
# Overhead differs a little between runs, and a minimum that we name must hold in the next one.
MARGIN = 16 * MIB
# Earlier stages leave some slack resident. Projections and the minimum that a refusal names count it, and no budget.
LEFT_BEHIND = 32 * MIB


def most_room(data: int) -> int:
    """Return the room in which a task can sort its share of `data` bytes, and still read each run by the megabyte."""
    return max(MOST_ROOM, math.isqrt(data * MIB))


def _library_bytes(name: str) -> int:
    return LIBRARY_BYTES[name] + (CUDA_BUILD_BYTES[name] if name in CUDA_BUILD_BYTES and torch_cuda() else 0)


class Footprint(NamedTuple):
    """What the process holds at one time."""

    resident: int
    libraries: set[str]
    coming: Set[str] = frozenset()  # the libraries that will be loaded, whatever the stages name
    spent: int = 0  # of the compiler's bytes

    @classmethod
    def now(cls) -> "Footprint":
        coming, spent = {"compiler"} if uncompiled else set(), min(len(compiled) * SPENT_PER_KERNEL, MOST_SPENT)
        return cls(system.resident(), LIBRARY_BYTES.keys() & sys.modules.keys(), coming, spent)

    def overhead(self, threads: int, libraries: Set[str] = frozenset()) -> int:
        """Return the resident bytes other than buffers, once these libraries are loaded too."""
        libraries = libraries | self.coming
        if "pyarrow" in libraries and find_spec("pandas"):  # Arrow imports it wherever it is installed
            libraries = libraries | {"pandas"}
        added = sum(map(_library_bytes, libraries - self.libraries)) - self.spent * ("compiler" in libraries)
        return self.resident + added + SLACK + SLACK_PER_THREAD * threads


def measured_overhead(threads: int, resources: Resources | None = None, wanted: int = PLENTY) -> int:
    """Return the resident bytes other than buffers. They count the compiler while a kernel waits for its first call.

    Some kernels are never called, so later runs would go on paying for that. If `resources` are given, and do not
    easily leave the buffers that are `wanted`, all are therefore compiled now.
    """
    if uncompiled and resources:
        left = usable_memory(resources) - Footprint.now().overhead(threads)
        if left < min(wanted, resources.buffers or wanted) + LIBRARY_BYTES["compiler"]:
            compile_imported()
            system.release_freed_memory()
    return Footprint.now().overhead(threads)


class Need(NamedTuple):
    """The minimum memory of a stage: its libraries and slack, and its buffers."""

    stage: str
    overhead: int
    buffers: int

    @property
    def memory(self) -> int:
        return self.overhead + self.buffers


class ShortageError(BudgetError):
    """A running stage has found that it needs more. `need` is for all ranks of a machine. `remark` ends the message."""

    need: Need
    remark: str


def usable_memory(resources: Resources) -> int:
    return int(resources.memory_limit() * USABLE_SHARE)


def shortfalls(resources: Resources, needs: Sequence[Need], margin: int = 0) -> dict[str, tuple[int, str]]:
    """Return, for each key of `resources` that is too small, a value that suits all needs and who needs the most."""
    found = {}
    most = max(needs, key=lambda need: need.buffers)
    if resources.buffers is not None and resources.buffers < most.buffers:
        found["buffers"] = round_up(most.buffers, MIB), most.stage
    most = max(needs, key=lambda need: need.memory)
    if usable_memory(resources) < most.memory + margin:
        found["memory"] = round_up(int((most.memory + max(margin, MARGIN)) / USABLE_SHARE) + 1, MIB), most.stage
    return found


def name_shortfalls(resources: Resources, found: Mapping[str, tuple[int, str]]) -> str:
    given = {"buffers": resources.whole.buffers or 0, "memory": resources.whole.memory_limit()}
    named = (
        (key, given[key], resources.for_recipe(key, least), stage) for key, (least, stage) in sorted(found.items())
    )
    return " ".join(too_small(*each) for each in named)


def too_small(key: str, given: int, needed: int, stage: str = "") -> str:
    who, least = f"stage {stage}" if stage else "this stage", f"{ceil_div(needed, MIB)}MiB"
    return f"{who} needs a minimum of {least} of `resources.{key}`, and has {format_bytes(given)}. Raise it."


class Budget:
    """One stage's buffers. Only the thread that runs the stage takes from it."""

    def __init__(self, resources: Resources, overhead: int) -> None:
        self._resources = resources
        self._usable = usable_memory(resources)
        self._overhead = overhead
        self.held = 0
        self.peak = 0

    @property
    def limit(self) -> int:
        left = max(0, self._usable - self._overhead)
        return left if self._resources.buffers is None else min(left, int(self._resources.buffers))

    @property
    def free(self) -> int:
        return self.limit - self.held

    def set_aside(self, count: int) -> None:
        """Count memory that is not graph data against `memory` alone."""
        self._overhead += count

    def expect(self, *libraries: str) -> None:
        """Set aside what these libraries will take, where a task imports them after the budget was measured."""
        self.set_aside(sum(_library_bytes(name) for name in libraries if name not in sys.modules))

    def require(self, count: int, remark: str = "") -> None:
        """Refuse unless `count` more bytes fit."""
        need = Need("", self._overhead, self.held + count)
        if found := shortfalls(self._resources, [need]):
            error = ShortageError(name_shortfalls(self._resources, found) + remark)
            whole = self._resources.for_recipe
            error.need = Need("", whole("memory", need.overhead), whole("buffers", need.buffers))
            error.remark = remark
            raise error

    @contextmanager
    def hold(self, count: int) -> Iterator[None]:
        self.require(count)
        self.held += count
        self.peak = max(self.peak, self.held)
        try:
            yield
        finally:
            self.held -= count

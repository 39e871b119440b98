"""What a run may use. Nothing here is part of a result's key."""

import re
import sys
from contextlib import suppress
from typing import Annotated

from pydantic import ByteSize, Field, field_validator

from outcrop.pipeline.base.parameters import Count, Location, Number, Parameters
from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory import system

DEFAULT_SHARE = 0.7
MEMORY_PER_THREAD = 128 * MIB  # each thread has a stack, a heap and BLAS buffers that the budget cannot see


class Resources(Parameters):
    memory: ByteSize | None = None
    """Peak resident memory, libraries included. By default, 70% of what the machine, container or SLURM job allows."""
    buffers: ByteSize | None = None
    """The most graph data that is held in memory at once. By default, what `memory` leaves."""
    threads: Count | None = None
    """By default the cores allowed, and at most one for each 128 MiB of `memory`."""
    device: str = "auto"
    """`auto` takes a GPU if one can be used. Or name `cpu`, `cuda` or `cuda:1`. See [On a GPU](gpu.md)."""
    device_memory: ByteSize | None = None
    """The most that a stage allocates on the GPU. By default, 90% of what is free."""
    trainers: Annotated[Count, Field(le=1024)] = 1
    """How many processes [share](trainers.md) `train` and `predict`, each with a GPU if there are such."""
    scratch: Location | None = None
    """The folder for spills. By default, inside the store."""
    checkpoint_seconds: Annotated[Number, Field(ge=0)] = 120
    """The time between [checkpoints](recovery.md#checkpoints) of `train`."""
    cluster: str | None = None
    """A [Dask scheduler](clusters.md), as `tcp://host:8786`. By default the active `Client`, or else embedded."""

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
            raise ValueError(f"expected auto, cpu, cuda or cuda:N, got {device!r}")
        return device

    def has_cluster(self) -> bool:
        """Tell whether there is an address, or a `distributed.Client` that the calling program made."""
        if self.cluster is None and "distributed" in sys.modules:
            with suppress(ValueError):
                return bool(sys.modules["distributed"].default_client())
        return self.cluster is not None

    def memory_limit(self) -> int:
        return int(system.allowed_memory() * DEFAULT_SHARE) if self.memory is None else int(self.memory)

    @property
    def names_gpu(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def whole(self) -> "Resources":
        """Return the recipe's resources. This and the next two differ only in one rank's `Share` of them."""
        return self

    @property
    def gpu_sharers(self) -> int:
        """Return how many ranks have equal parts of the GPU's free memory, and of `device_memory`."""
        return 1

    def for_recipe(self, key: str, count: int) -> int:
        """Return the value of a key in the recipe that gives this process `count` bytes."""
        return count

    def thread_count(self) -> int:
        return self.threads or max(1, min(system.allowed_cores(), self.memory_limit() // MEMORY_PER_THREAD))

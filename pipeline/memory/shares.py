"""How the ranks of a stage share the `resources` of their machines."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from outcrop.pipeline.base.errors import BudgetError
from outcrop.pipeline.base.sizes import MIB, format_bytes
from outcrop.pipeline.memory.budget import Need, ShortageError, shortfalls
from outcrop.pipeline.memory.devices import Gpu, choose_device, visible_gpus
from outcrop.pipeline.memory.resources import Resources

SUPERVISING = 8 * MIB  # by which the process that watches the ranks may grow


class Share(Resources):
    """One rank's resources. Its `device_memory` is still that of the whole GPU; see `gpu_sharers`."""

    recipe: Resources
    neighbours: int  # the ranks on its machine, itself among them
    outside: int  # what the machine holds of `memory` beside its ranks
    on_gpu: int = 1  # the ranks on its GPU
    by_worker: bool = False  # its `memory` is what its worker has, and less than the recipe allows

    @property
    def whole(self) -> Resources:
        return self.recipe

    @property
    def gpu_sharers(self) -> int:
        return self.on_gpu

    def for_recipe(self, key: str, count: int) -> int:
        return (
            count * self.on_gpu
            if key == "device_memory"
            else count * self.neighbours + self.outside * (key == "memory")
        )

    @contextmanager
    def naming_worker(self) -> Iterator[None]:
        """Raising the recipe's `memory` is no fix where a worker has too little."""
        try:
            yield
        except ShortageError as error:
            need = Need("", error.need.overhead // self.neighbours, error.need.buffers // self.neighbours)
            if not (self.by_worker and (found := shortfalls(self, [need]).get("memory"))):
                raise
            raise BudgetError(
                f"a rank needs {format_bytes(found[0])}, and its worker leaves it {format_bytes(self.memory_limit())}. "
                f"Give the workers more memory.{error.remark}"
            ) from None


class Seat(NamedTuple):
    """Where a rank will run."""

    machine: str
    gpus: Sequence[Gpu]  # that it may take
    memory: int = 0  # that a worker can give it; with 0, only the recipe counts
    threads: int = 0


def usable_gpus(resources: Resources) -> list[Gpu]:
    """List the GPUs of this machine that `device` allows. Refuse a named one that is not there."""
    gpu = choose_device(resources).gpu
    return [] if not gpu else [gpu] if ":" in resources.device else list(visible_gpus())


def local_shares(resources: Resources, held: int) -> list[Share]:
    """Return the resources of each rank on this machine, while the process that starts them holds `held` bytes."""
    count, outside = resources.trainers, held + SUPERVISING
    totals = resources.model_copy(update={"memory": resources.memory_limit(), "threads": resources.thread_count()})
    gpus = usable_gpus(resources.model_copy(update={"memory": (resources.memory_limit() - outside) // count}))
    return share_out(totals, [Seat("", gpus)] * count, outside)


def share_out(resources: Resources, seats: Sequence[Seat], outside: int = 0) -> list[Share]:
    """A rank gets an even part of each total that `resources` sets, and at most what its seat has.

    It takes the GPU that has the fewest ranks so far. If any seat has no GPU, all ranks compute on the CPU.
    """
    machines, taken, gpus = Counter(seat.machine for seat in seats), Counter[tuple[str, str]](), list[Gpu]()
    for seat in seats if all(seat.gpus for seat in seats) else ():
        gpus.append(min(seat.gpus, key=lambda gpu: taken[seat.machine, gpu.identity]))
        taken[seat.machine, gpus[-1].identity] += 1
    shares = []
    for rank, seat in enumerate(seats):
        count, own = machines[seat.machine], dict(resources)
        for key, less, most in (("memory", outside, seat.memory), ("buffers", 0, 0), ("threads", 0, seat.threads)):
            part = None if own[key] is None else max(1, (own[key] - less) // count)
            own[key] = min(filter(None, [part, most]), default=None)
        own["by_worker"] = own["memory"] == seat.memory
        if gpus:
            own |= {"device": str(gpus[rank]), "on_gpu": taken[seat.machine, gpus[rank].identity]}
        elif any(each.gpus for each in seats):
            own["device"] = "cpu"
        shares.append(Share.model_construct(**own, recipe=resources, neighbours=count, outside=outside))
    return shares

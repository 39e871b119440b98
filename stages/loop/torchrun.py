"""Find the other processes that `torchrun` started, and share the machines' resources with them."""

import os
import socket
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from typing import Any, NamedTuple

from torch import distributed

from outcrop.pipeline.base.errors import ClusterError
from outcrop.pipeline.memory.devices import Gpu
from outcrop.pipeline.memory.shares import Seat, share_out, usable_gpus
from outcrop.pipeline.ranks.gloo import Group
from outcrop.pipeline.ranks.group import Ranks
from outcrop.pipeline.stage import InputError, Resources

QUIET_SECONDS, MOST_SECONDS = 20, 1800  # of waiting for the others to open their sessions
ALONE_ADVICE = "Open it in every process, or give `trainers=1` to work alone."


class Place(NamedTuple):
    """That of this process among all that were started, and among those of its node."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def find(cls) -> "Place":
        if not all(map(os.environ.get, ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))):
            return cls()
        local = os.environ.get("LOCAL_RANK", 0), os.environ.get("LOCAL_WORLD_SIZE", 1)
        return cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), *map(int, local))

    def trainers(self, resources: Resources) -> int:
        """Return how many processes share a session that was given these resources."""
        asked = resources.trainers if "trainers" in resources.model_fields_set else self.size
        if asked not in (1, self.size):
            started = f"torchrun started {self.size}" if self.size > 1 else "a Session starts none"
            raise InputError(
                f"Session: `trainers` asks for {asked} processes, and {started}. Start the script with "
                f"`torchrun --nproc-per-node {asked} script.py`, or leave `trainers` out."
            )
        return asked


@cache
def _store() -> Any:
    """It is torchrun's own, which `init_process_group` may use too."""
    store, *_ = next(distributed.rendezvous("env://"))
    return distributed.PrefixStore(f"outcrop, start {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _host(place: Place) -> str | None:
    """Return where to listen: on loopback if all are on one node, and else on the way to the first node."""
    if place.local_size == place.size:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        return "127.0.0.1"
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return None
    found = socket.getaddrinfo(os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"], type=socket.SOCK_DGRAM)
    family, kind, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # which sends nothing
        return str(probe.getsockname()[0])


def join(place: Place, say: Callable[[str], None]) -> Group:
    """Return a new group of all the processes. Each one's n-th call meets the others' n-th."""
    store = distributed.PrefixStore(f"group {_store().add(f'groups of {place.rank}', 1)}", _store())
    store.set(str(place.rank), "")
    start = time.monotonic()
    while not store.check([str(rank) for rank in range(place.size)]):
        if (waited := time.monotonic() - start) > MOST_SECONDS:
            raise ClusterError(f"not all of torchrun's processes have opened this Session. {ALONE_ADVICE}")
        if waited > QUIET_SECONDS:
            say(f"waiting for torchrun's other processes to open this Session. {ALONE_ADVICE}")
        time.sleep(min(0.5, 0.005 + waited / 10))
    return Group(store, place.rank, place.size, _host(place))


def _gpus(resources: Resources, neighbours: int) -> list[Gpu]:
    return usable_gpus(resources.model_copy(update={"memory": resources.memory_limit() // neighbours}))


def share_of(resources: Resources, ranks: Ranks) -> Resources:
    """Return this rank's part of its machine's totals."""
    machines = ranks.gather(socket.gethostname())
    gpus = ranks.gather(list(map(asdict, _gpus(resources, machines.count(machines[ranks.rank])))))
    seats = [Seat(machine, [Gpu(**each) for each in own]) for machine, own in zip(machines, gpus, strict=True)]
    totals = {"memory": resources.memory_limit(), "threads": resources.thread_count(), "trainers": ranks.size}
    return share_out(resources.model_copy(update=totals), seats)[ranks.rank]


def own_resources(resources: Resources, place: Place) -> Resources:
    """A process that works alone has all that it names. Where it names nothing, it leaves the others their parts."""
    if (count := place.local_size) == 1:
        return resources
    parts = {"memory": resources.memory_limit() // count, "threads": max(1, resources.thread_count() // count)}
    own = resources.model_copy(update={key: part for key, part in parts.items() if getattr(resources, key) is None})
    gpus = usable_gpus(own)
    return own.model_copy(update={"device": str(gpus[place.local_rank % len(gpus)])}) if gpus else own

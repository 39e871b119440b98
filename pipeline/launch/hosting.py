"""What a Dask worker does for a rank: it runs it as a child process, and passes messages to and from the supervisor."""

import asyncio
import pickle
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import distributed
from distributed.comm import get_address_host

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.launch.launcher import LOOPBACK
from outcrop.pipeline.launch.messages import Command, Gone, Message
from outcrop.pipeline.launch.process import RankProcess
from outcrop.pipeline.memory import system
from outcrop.pipeline.memory.resources import DEFAULT_SHARE, Resources
from outcrop.pipeline.memory.shares import Seat, usable_gpus

HOST_SHARE = 0.9  # of a worker's memory limit, for itself and its rank
LEASE_SECONDS = 30.0  # without a word from the supervisor, before a rank is killed
POLL_SECONDS, QUIET_POLLS = 0.05, 10
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")  # which containers share with their machine


class Offer(NamedTuple):
    seat: Seat
    host: str
    limited: bool  # if not, its `memory` is that of the whole machine
    obstacle: str  # why it can take no rank now


@dataclass
class _Guest:
    name: str
    process: RankProcess
    outbox: SimpleQueue[Message]
    heard_at: float = field(default_factory=time.monotonic)
    delivered: bool = False  # the supervisor has been told that it is gone


_guests: dict[str, _Guest] = {}  # by the address of the worker, since one process may hold several


def _offer(resources: Resources, worker: Any) -> Offer:
    system.release_freed_memory()
    limit, obstacle, gpus = worker.memory_manager.memory_limit, "it runs a rank of another run", []
    memory = (
        max(1, int(limit * HOST_SHARE) - system.resident()) if limit else int(system.allowed_memory() * DEFAULT_SHARE)
    )
    if worker.address not in _guests:
        try:
            obstacle, gpus = (
                "",
                usable_gpus(resources.model_copy(update={"memory": min(memory, resources.memory or memory)})),
            )
        except InputError as error:
            obstacle = str(error).removesuffix(".")
    seat = Seat(BOOT_ID.read_text() if BOOT_ID.exists() else socket.gethostname(), gpus, memory, worker.state.nthreads)
    host = LOOPBACK if worker.address.startswith("inproc") else get_address_host(worker.address)
    return Offer(seat, host, bool(limit), obstacle)


async def offer(resources: Resources, dask_worker: Any) -> Offer:
    return await asyncio.to_thread(_offer, resources, dask_worker)


def host(name: str, orders: bytes) -> None:
    """The task `name`. It lasts as long as its rank, and Dask cancels it when the command that submitted it dies."""
    worker, outbox = distributed.get_worker(), SimpleQueue[Message]()
    if worker.address in _guests:
        raise InputError(f"another run has just taken the worker {worker.address}. Run again when it has ended.")
    _guests[worker.address] = guest = _Guest(name, RankProcess(pickle.loads(orders), outbox.put), outbox)

    def is_wanted() -> bool:
        cancelled = getattr(worker.state.tasks.get(name), "state", "cancelled") == "cancelled"
        return not (cancelled or worker.status.name.startswith(("closing", "closed", "failed")))

    try:
        while not guest.delivered and is_wanted() and time.monotonic() - guest.heard_at < LEASE_SECONDS:
            time.sleep(POLL_SECONDS)
    finally:
        guest.process.kill()
        guest.process.wait()
        del _guests[worker.address]


async def exchange(name: str, commands: Sequence[Command | None], dask_worker: Any) -> bytes | None:
    """Pass commands on, where None means a kill. Return the rank's pickled messages, or None if it is not here."""
    if not (guest := _guests.get(dask_worker.address)) or guest.name != name:
        await asyncio.sleep(POLL_SECONDS)
        return None
    guest.heard_at = time.monotonic()
    for command in commands:
        guest.process.tell(command) if command else guest.process.kill()
    for _ in range(QUIET_POLLS):
        await asyncio.sleep(POLL_SECONDS)
        if not guest.outbox.empty():
            break
    messages = [guest.outbox.get() for _ in range(guest.outbox.qsize())]
    guest.delivered |= any(isinstance(each, Gone) for each in messages)
    return pickle.dumps(messages)

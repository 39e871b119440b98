"""One rank on each of some workers of a Dask cluster."""

import asyncio
import pickle
import shutil
import time
from collections import Counter, deque
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

from outcrop.pipeline.base.errors import ClusterError, OutcropError
from outcrop.pipeline.base.progress import Progress
from outcrop.pipeline.base.sizes import format_bytes
from outcrop.pipeline.base.sources import find_sources
from outcrop.pipeline.launch import hosting, process
from outcrop.pipeline.launch.launcher import Launcher
from outcrop.pipeline.launch.messages import Command, Gone, Hear
from outcrop.pipeline.launch.orders import Orders
from outcrop.pipeline.launch.supervisor import GO_ON
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.memory.shares import Share, share_out
from outcrop.pipeline.stage.assignment import Assignment
from outcrop.pipeline.store.locks import discard
from outcrop.pipeline.tasks import cluster
from outcrop.pipeline.tasks.journal import code_version, package_of
from outcrop.pipeline.tasks.worker_checks import Requirements, check, noting

T = TypeVar("T")
ANSWER_SECONDS = 15.0  # for a worker to say what it has
PRIORITY = 1 << 20  # of a rank's task, over the tasks that wait for its worker


def _on_loop(client: Any, call: Coroutine[Any, Any, T]) -> Future[T]:
    """The client's blocking calls have no time limit. On its own loop they are coroutines, which can be given up."""
    return asyncio.run_coroutine_threadsafe(call, client.loop.asyncio_loop)


async def _scheduler_answers(client: Any) -> bool:
    with suppress(Exception):
        await asyncio.wait_for(client.nthreads(), cluster.POLL_SECONDS)
        return True
    return False


class _RemoteRank:
    """A `Handle` that speaks through the scheduler, and so opens no port."""

    def __init__(self, client: Any, address: str, orders: Orders, hear: Hear) -> None:
        self._client, self._address, self._orders, self._hear = client, address, orders, hear
        self._name, self.place = f"rank-{uuid4().hex}", f"on the worker {address}"
        self._commands, self._ending_at = deque[Command | None](), 0.0
        self._task = client.submit(
            hosting.host, self._name, pickle.dumps(orders), key=self._name, workers=[address], priority=PRIORITY
        )
        self._relay = _on_loop(client, self._pass_messages())

    async def _pass_messages(self) -> None:
        begun, how = False, "was ended by its worker"
        try:
            while self._task.status == "pending" or begun:
                sent = list(self._commands)
                answers = await self._client.run(hosting.exchange, self._name, sent, workers=[self._address])
                if (answer := answers[self._address]) is None:
                    if begun or None in sent:
                        break
                    continue
                begun = True
                for _ in sent:
                    self._commands.popleft()
                for message in pickle.loads(answer):
                    self._hear(message)
                    if isinstance(message, Gone):
                        return
            if self._task.status == "error":
                how = f"could not start: {str(await self._task.exception()).removesuffix('.')}"
        except Exception:
            how = "was lost with its worker"
        self._hear(Gone(how if await _scheduler_answers(self._client) else "was lost with the scheduler"))

    def tell(self, command: Command) -> None:
        self._commands.append(command)
        self._ending_at = time.monotonic()

    def kill(self) -> None:
        self._commands.append(None)
        self._ending_at = time.monotonic()

    def wait(self) -> None:
        """A worker that cannot be reached kills its rank by itself."""
        wait([self._relay], max(0.0, self._ending_at + process.EXIT_SECONDS - time.monotonic()))
        self._relay.cancel()
        self._task.release()
        for folder in filter(Path.exists, self._orders.folders):
            discard(folder)


class ClusterLauncher(Launcher):
    def __init__(self, resources: Resources, client: Any) -> None:
        super().__init__(resources)
        self._client, self._addresses = client, list[str]()

    async def _offers(self, needed: Requirements) -> dict[str, hosting.Offer]:
        """A worker that has just died, or does not answer, does not count."""

        async def ask(address: str) -> Any:
            asking = self._client.run(hosting.offer, self.resources, workers=[address], on_error="return")
            with suppress(OSError):
                return (await asyncio.wait_for(asking, ANSWER_SECONDS))[address]

        addresses = sorted(await asyncio.wait_for(self._client.nthreads(), ANSWER_SECONDS))
        answers = dict(zip(addresses, await asyncio.gather(*map(ask, addresses)), strict=True))
        cluster.raise_refusals(answers, needed)
        return {address: each for address, each in answers.items() if isinstance(each, hosting.Offer)}

    def _wait_for_workers(self, needed: Requirements, progress: Progress) -> dict[str, hosting.Offer]:
        count, start, said = self.resources.trainers, time.monotonic(), False
        while True:
            offers = _on_loop(self._client, self._offers(needed)).result()
            if len(free := {address: each for address, each in offers.items() if not each.obstacle}) >= count:
                return free
            if time.monotonic() - start > cluster.WORKER_SECONDS:
                others = (f" {address} cannot: {each.obstacle}." for address, each in offers.items() if each.obstacle)
                raise OutcropError(
                    f"`resources.trainers` is {count}, and after {cluster.WORKER_SECONDS} s the cluster has "
                    f"{len(free)} worker(s) that can take a rank.{next(others, '')} Start more with `dask worker`, or "
                    "lower it."
                )
            if not said:
                said = True
                progress.say(f"waiting for {count} workers, one for each rank; {len(free)} can take one so far")
            time.sleep(cluster.POLL_SECONDS / 4)

    def _choose(self, offers: dict[str, hosting.Offer]) -> dict[str, hosting.Offer]:
        """Take those with a GPU first, and as few of each machine as can be."""
        earlier, order = Counter[str](), {}
        for address, each in sorted(offers.items(), key=lambda pair: -pair[1].seat.memory):
            order[address] = not each.seat.gpus, earlier[each.seat.machine]
            earlier[each.seat.machine] += 1
        return {address: offers[address] for address in sorted(order, key=order.__getitem__)[: self.resources.trainers]}

    def place(self, assignment: Assignment, folder: Path, progress: Progress) -> list[Share]:
        stage = assignment.stage
        module = type(stage).__module__
        package = package_of(module if module.startswith("outcrop.") else __name__)
        shutil.copymode(folder.parent, folder)  # the workers may be another user's
        sources = [source for _, source in find_sources(stage)]
        needed = noting(Requirements(package, code_version(package), ()), [folder], sources, assignment.files())
        try:
            offers = self._choose(self._wait_for_workers(needed, progress))
            cluster.raise_refusals(self._client.run(check, needed, workers=list(offers), on_error="return"), needed)
        except OSError as error:
            raise ClusterError(f"the scheduler was lost. Start it. {GO_ON}") from error
        self._addresses, self.hosts = list(offers), [each.host for each in offers.values()]
        self.machines = [each.seat.machine for each in offers.values()]
        seats = [
            seat if limited else seat._replace(memory=seat.memory // self.machines.count(seat.machine))
            for seat, _, limited, _ in offers.values()
        ]
        shares = share_out(self.resources, seats)
        least = format_bytes(min(each.memory_limit() for each in shares))
        progress.say(f"on {len(shares)} workers of {len(set(self.machines))} machine(s), at least {least} for each")
        return shares

    def start(self, orders: Orders, hear: Hear) -> process.Handle:
        return _RemoteRank(self._client, self._addresses[orders.rank], orders, hear)

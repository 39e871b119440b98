"""Tasks on a dask.distributed cluster whose workers share the store's file system."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, NamedTuple
from uuid import uuid4

import distributed

from outcrop.pipeline.building import Work, package_of
from outcrop.pipeline.crew import Call, Crew, Finished
from outcrop.pipeline.errors import BudgetError, ClusterError, InputError, OutcropError
from outcrop.pipeline.journal import code_version
from outcrop.pipeline.memory import system
from outcrop.pipeline.memory.budget import Budget, measured_overhead
from outcrop.pipeline.resources import Resources
from outcrop.pipeline.sizes import format_bytes

CONNECT_SECONDS, POLL_SECONDS = 8, 2
WORKER_SECONDS = 60  # without any worker, before giving up
WORKER_SHARE = 0.75  # of a worker's memory limit; at 0.8 Dask pauses it


@contextmanager
def connected(address: str | None) -> Iterator[Any]:
    """Yield a client of the scheduler at `address`, or else the active one."""
    if address is None:
        yield distributed.default_client()
        return
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"cannot reach a Dask scheduler at {address} ({error}). Start one with `dask scheduler`, or mend or "
            "remove `resources.cluster`."
        ) from error
    with client:
        yield client


class _Worker(NamedTuple):
    code: str
    threads: int
    buffers: int  # for each thread


def _inspect(package: str, modules: list[str], dask_worker: Any) -> _Worker:
    """On a worker: load the stages, and then see what is left."""
    for module in modules:
        import_module(module)
    system.release_freed_memory()
    threads, limit = dask_worker.state.nthreads, dask_worker.memory_manager.memory_limit or system.allowed_memory()
    each = (int(limit * WORKER_SHARE) - measured_overhead(threads)) // threads
    return _Worker(code_version(package), threads, each)


async def _inspect_in_thread(package: str, modules: list[str], dask_worker: Any) -> Any:
    """Loading may compile kernels for longer than a worker can leave its scheduler unanswered."""
    return await asyncio.to_thread(_inspect, package, modules, dask_worker)


def _unseen(paths: Sequence[Path]) -> list[Path]:
    return [path for path in paths if not path.exists()]


def _on_worker(call: Call) -> Any:
    try:
        return call()
    finally:
        system.release_freed_memory()


class Cluster(Crew):
    """`threads` counts those of all workers, and a budget is what any one of them may hold."""

    def __init__(self, client: Any, works: Sequence[Work], resources: Resources) -> None:
        """Check that every worker runs this code."""
        try:
            client.wait_for_workers(1, timeout=WORKER_SECONDS)
        except TimeoutError as error:
            raise OutcropError(
                f"the cluster has no worker after {WORKER_SECONDS} s. Start some with `dask worker`."
            ) from error
        code = code_version(package := package_of(works[0]))
        answers = client.run(_inspect_in_thread, package, [work.__module__ for work in works], on_error="return")
        for address, answer in answers.items():
            if isinstance(answer, Exception) or answer.code != code:
                found = f"fails with {answer!r}" if isinstance(answer, Exception) else f"has Outcrop {answer.code}"
                raise InputError(f"the worker {address} {found}. Give it this Outcrop, {code}, and restart it.")
        super().__init__(resources, sum(answer.threads for answer in answers.values()), 0)
        self._each = min(answer.buffers for answer in answers.values())
        self._client, self._workers = client, len(answers)

    def __str__(self) -> str:
        return (
            f"on {self._workers} worker(s) with {self.threads} thread(s), {format_bytes(self.budget().limit)} for each"
        )

    def budget(self) -> Budget:
        return _ThreadBudget(self._resources, self._each)

    @property
    def sharing(self) -> int:
        return 1

    def check_sees(self, paths: Sequence[Path]) -> None:
        for address, unseen in self._client.run(_unseen, paths, on_error="ignore").items():
            if unseen:
                raise InputError(
                    f"the worker {address} cannot see {unseen[0]}. Put the store, the scratch folder and the "
                    "inputs on a file system that every worker has at the same path."
                )

    def compute(self, label: str, calls: Sequence[Call], at_once: int, each: int, finished: Finished) -> None:
        name, ended = label.replace(" ", "-"), SimpleQueue[Any]()
        pending = {
            self._client.submit(_on_worker, call, key=f"{name}-{uuid4().hex}"): at for at, call in enumerate(calls)
        }
        failure: Exception | None = None
        try:
            for future in pending:
                future.add_done_callback(ended.put)
            # After a failure the rest still end, so that none writes into a folder that is being removed.
            while pending:
                future = self._next(ended)
                try:
                    finished(pending[future], future.result())
                except Exception as error:
                    failure = failure or error
                del pending[future]
                future.release()
        finally:
            for future in pending:
                future.release()
        if isinstance(failure, distributed.KilledWorker):
            raise ClusterError(
                f"several workers died while {label}. See their logs; they may need more memory."
            ) from failure
        if isinstance(failure, CancelledError):
            raise ClusterError(f"the scheduler was lost while {label}. Start it, and run again.") from failure
        if failure:
            raise failure

    def _next(self, ended: SimpleQueue[Any]) -> Any:
        """A task may take any time, as long as there are workers."""
        staffed = monotonic()
        while monotonic() - staffed < WORKER_SECONDS:
            if self.stopping.is_set():
                raise KeyboardInterrupt
            with suppress(Empty):
                return ended.get(timeout=POLL_SECONDS)
            with suppress(OSError):
                staffed = monotonic() if self._client.nthreads() else staffed
        raise ClusterError(f"the cluster has had no worker for {WORKER_SECONDS} s. Start some, and run again.")


class _ThreadBudget(Budget):
    """The buffers of one thread of a worker."""

    def __init__(self, resources: Resources, each: int) -> None:
        super().__init__(resources, 0)
        self._each = each

    @property
    def limit(self) -> int:
        left = max(0, self._each - self._overhead)
        return left if self._resources.buffers is None else min(left, int(self._resources.buffers))

    def require(self, count: int) -> None:
        if count > self.free:
            raise BudgetError(
                f"a task needs {format_bytes(self.held + count)}, and a thread has {format_bytes(self.limit)}. "
                "Give the workers more memory or fewer threads, or raise `resources.buffers` if it is set."
            )

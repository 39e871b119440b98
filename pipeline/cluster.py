"""Tasks on a dask.distributed cluster whose workers share the store's file system."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, NamedTuple
from uuid import uuid4

import distributed

from outcrop.pipeline.errors import BudgetError, InputError, OutcropError
from outcrop.pipeline.memory import system
from outcrop.pipeline.memory.budget import LEAST_ROOM, MOST_ROOM, Budget, measured_overhead
from outcrop.pipeline.progress import Advance, Progress
from outcrop.pipeline.resources import Resources
from outcrop.pipeline.sizes import format_bytes
from outcrop.pipeline.store.files import checksum
from outcrop.pipeline.store.keys import digest
from outcrop.pipeline.tasks import Tasks

CONNECT_SECONDS = 8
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


@cache
def _code(package: str) -> str:
    """Two checkouts of one version can differ, so the source counts too."""
    folders = [Path(import_module(name).__path__[0]) for name in (__package__, package)]
    files = [checksum(path) for folder in folders for path in sorted(folder.rglob("*.py"))]
    return f"{version('outcrop')} ({digest(files)[:8]})"


class _Worker(NamedTuple):
    code: str
    unseen: list[Path]
    threads: int
    buffers: int  # for each thread


def _inspect(package: str, work: str, paths: list[Path], dask_worker: Any) -> _Worker:
    """On a worker: load the stage, and then see what is left."""
    import_module(work)
    system.release_freed_memory()
    threads, limit = dask_worker.state.nthreads, dask_worker.memory_manager.memory_limit or system.allowed_memory()
    each = (int(limit * WORKER_SHARE) - measured_overhead(threads)) // threads
    return _Worker(_code(package), [path for path in paths if not path.exists()], threads, each)


async def _inspect_in_thread(package: str, work: str, paths: list[Path], dask_worker: Any) -> Any:
    """Loading may compile kernels for longer than a worker can leave its scheduler unanswered."""
    return await asyncio.to_thread(_inspect, package, work, paths, dask_worker)


def _on_worker(call: Callable[[], Any]) -> Any:
    try:
        return call()
    finally:
        system.release_freed_memory()


@dataclass(frozen=True)
class ClusterTasks(Tasks):
    """`threads` counts those of all workers, and `budget` is what any one of them may hold."""

    client: Any = None

    @classmethod
    def start(
        cls,
        client: Any,
        work: Callable[..., Any],
        paths: list[Path],
        resources: Resources,
        scratch: Path,
        progress: Progress,
    ) -> "ClusterTasks":
        """Check that every worker runs this code and sees these paths."""
        try:
            client.wait_for_workers(1, timeout=WORKER_SECONDS)
        except TimeoutError as error:
            raise OutcropError(
                f"the cluster has no worker after {WORKER_SECONDS} s. Start some with `dask worker`."
            ) from error
        package = ".".join(work.__module__.split(".")[:2])
        answers = client.run(_inspect_in_thread, package, work.__module__, paths, on_error="return")
        for address, answer in answers.items():
            if isinstance(answer, Exception) or answer.code != _code(package):
                found = f"fails with {answer!r}" if isinstance(answer, Exception) else f"has Outcrop {answer.code}"
                raise InputError(
                    f"the worker {address} {found}. Give it this Outcrop, {_code(package)}, and restart it."
                )
            if answer.unseen:
                raise InputError(
                    f"the worker {address} cannot see {answer.unseen[0]}. Put the store, the scratch folder and the "
                    "inputs on a file system that every worker has at the same path."
                )
        threads = sum(answer.threads for answer in answers.values())
        each = max(0, min(answer.buffers for answer in answers.values()))
        each = each if resources.buffers is None else min(each, int(resources.buffers))
        progress.say(f"on {len(answers)} worker(s) with {threads} thread(s), {format_bytes(each)} for each")
        return cls(_ThreadBudget(resources, each), threads, scratch, progress, client=client)

    def share(self, count: int, fixed: int = 0) -> tuple[int, int]:
        self.budget.require(fixed + LEAST_ROOM)
        return 1, min(self.budget.free - fixed, MOST_ROOM)

    def _compute(self, label: str, calls: Sequence[Callable[[], Any]], workers: int, advance: Advance) -> list[Any]:
        name, ended = label.replace(" ", "-"), SimpleQueue[Any]()
        pending = {
            self.client.submit(_on_worker, call, key=f"{name}-{uuid4().hex}"): at for at, call in enumerate(calls)
        }
        results: list[Any] = [None] * len(calls)
        failure: Exception | None = None
        try:
            for future in pending:
                future.add_done_callback(ended.put)
            # After a failure the rest still end, so that none writes into a folder that is being removed.
            while pending:
                future = self._next(ended)
                try:
                    results[pending[future]] = future.result()
                except Exception as error:
                    failure = failure or error
                del pending[future]
                future.release()
                advance("")
        finally:
            for future in pending:
                future.release()
        if isinstance(failure, distributed.KilledWorker):
            raise OutcropError(
                f"several workers died while {label}. See their logs; they may need more memory."
            ) from failure
        if isinstance(failure, CancelledError):
            raise OutcropError(f"the scheduler was lost while {label}. Start it, and run again.") from failure
        if failure:
            raise failure
        return results

    def _next(self, ended: SimpleQueue[Any]) -> Any:
        """A task may take any time, as long as there are workers."""
        staffed = monotonic()
        while monotonic() - staffed < WORKER_SECONDS:
            with suppress(Empty):
                return ended.get(timeout=WORKER_SECONDS / 10)
            with suppress(OSError):
                staffed = monotonic() if self.client.nthreads() else staffed
        raise OutcropError(f"the cluster has had no worker for {WORKER_SECONDS} s. Start some, and run again.")


class _ThreadBudget(Budget):
    """The buffers of one thread of a worker."""

    def __init__(self, resources: Resources, each: int) -> None:
        super().__init__(resources, 0)
        self._each = each

    @property
    def limit(self) -> int:
        return self._each

    def require(self, count: int) -> None:
        if count > self.free:
            raise BudgetError(
                f"a task needs {format_bytes(self.held + count)}, and a thread has {format_bytes(self._each)}. "
                "Give the workers more memory or fewer threads, or raise `resources.buffers` if it is set."
            )

"""Tasks on a dask.distributed cluster whose workers share the store's file system."""

import logging
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, Self

import distributed

from outcrop.pipeline.base.errors import BudgetError, ClusterError, InputError, OutcropError, WorkerError
from outcrop.pipeline.base.sizes import format_bytes
from outcrop.pipeline.base.sources import Source
from outcrop.pipeline.memory.budget import Budget
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.store.keys import Keyed
from outcrop.pipeline.tasks.journal import code_version, package_of
from outcrop.pipeline.tasks.task_graph import Job, dask_graph
from outcrop.pipeline.tasks.worker_checks import Requirements, Size, inspect, noting, run_task
from outcrop.pipeline.tasks.workers import Finished, Workers

CONNECT_SECONDS, POLL_SECONDS = 8, 2
WORKER_SECONDS = 60  # without any worker, before giving up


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
    try:
        yield client
    finally:
        # If the scheduler was lost, closing logs a traceback beside the one message that says so.
        (logger := logging.getLogger("distributed.client")).addFilter(silence := logging.Filter("nothing"))
        try:
            client.close()
        finally:
            logger.removeFilter(silence)


def raise_refusals(answers: Mapping[str, Any], needed: Requirements) -> None:
    """Look through what the workers have answered. One that has just died does not count."""
    for address, answer in answers.items():
        if isinstance(answer, WorkerError):
            raise answer
        if isinstance(answer, Exception) and not isinstance(answer, OSError):
            raise WorkerError(
                f"the worker {address} fails with {answer!r}. Give it this Outcrop, {needed.code}, and restart it."
            )


def _pickled(call: Callable[..., Any]) -> Callable[..., Any]:
    """Unpickle a call inside its task. A worker that fails to unpickle it then raises an error, and does not die."""
    data = distributed.protocol.pickle.dumps(call)
    return lambda *taken: pickle.loads(data)(*taken)


class Cluster(Workers):
    """Here `threads` counts the threads of all workers, and each thread has a budget to itself."""

    def __init__(self, client: Any, modules: Sequence[str], resources: Resources) -> None:
        """Check that every worker runs this code, and can import the stages' `modules`."""
        try:
            client.wait_for_workers(1, timeout=WORKER_SECONDS)
        except TimeoutError as error:
            raise OutcropError(
                f"the cluster has no worker after {WORKER_SECONDS} s. Start some with `dask worker`."
            ) from error
        package = package_of(modules[0])
        self._client = client
        self._needed = Requirements(package, code_version(package), tuple(modules))
        sizes = self._inspect()
        super().__init__(resources, sum(size.threads for size in sizes), 0)
        self.sharing = 1
        self._each, self._workers = min(size.buffers for size in sizes), len(sizes)
        self._needed = replace(self._needed, overhead=min(size.overhead for size in sizes))

    def _inspect(self) -> list[Size]:
        """Check the workers that are there now."""
        answers = self._client.run(inspect, self._needed, on_error="return")
        raise_refusals(answers, self._needed)
        if not (sizes := [answer for answer in answers.values() if isinstance(answer, Size)]):
            raise ClusterError("no worker of the cluster answers. See their logs, and run again.")
        return sizes

    def __str__(self) -> str:
        each = format_bytes(self.budget().limit)
        return f"on {self._workers} worker(s) with {self.threads} thread(s), {each} for each"

    def budget(self) -> Budget:
        return _ThreadBudget(self._resources, self._each)

    def seeing(self, folders: Sequence[Path], sources: Sequence[Source], files: Keyed) -> Self:
        workers = copy(self)
        workers._needed = noting(self._needed, folders, sources, files)
        workers._inspect()
        return workers

    def compute(self, label: str, jobs: Mapping[str, Job], at_once: int, limit: int, finished: Finished) -> None:
        """Each task fits the memory of one worker's thread, so the scheduler may run any of them together."""
        taken, ended = {name for job in jobs.values() for name in job.takes}, SimpleQueue[Any]()
        calls = {name: partial(run_task, self._needed, job, name * (name in taken)) for name, job in jobs.items()}
        graph = dask_graph({name: job._replace(call=_pickled(calls[name])) for name, job in jobs.items()})
        pending = dict(zip(jobs, self._client.get(graph, list(graph), sync=False), strict=True))
        failure: Exception | None = None

        def record(name: str) -> None:
            """Record a task after those whose results it took, though the client may hear of it first."""
            nonlocal failure
            for earlier in filter(pending.__contains__, jobs[name].takes):
                record(earlier)
            try:
                finished(name, pending[name].result())
            except Exception as error:
                failure = failure or error
            pending.pop(name).release()

        try:
            for future in pending.values():
                future.add_done_callback(ended.put)
            # After a failure the rest still end, so that none writes into a folder that is being removed.
            while pending:
                if (name := self._next(ended).key[1]) in pending:
                    record(name)
        finally:
            for future in pending.values():
                future.release()
        if isinstance(failure, distributed.KilledWorker):
            raise ClusterError(
                f"several workers died while {label}. See their logs; they may need more memory."
            ) from failure
        if isinstance(failure, CancelledError):
            raise ClusterError(f"the scheduler was lost while {label}. Start it, and run again.") from failure
        if failure and not isinstance(failure, OutcropError):
            self._inspect()  # a worker with another Outcrop may have joined, and been unable to load its task
        if failure:
            raise failure

    def _next(self, ended: SimpleQueue[Any]) -> Any:
        """Wait for the next future to end. That may take any time, as long as there are workers."""
        last_seen = monotonic()
        while monotonic() - last_seen < WORKER_SECONDS:
            if self.stopping.is_set():
                raise KeyboardInterrupt
            with suppress(Empty):
                return ended.get(timeout=POLL_SECONDS)
            with suppress(OSError):
                last_seen = monotonic() if self._client.nthreads() else last_seen
        raise ClusterError(f"the cluster has had no worker for {WORKER_SECONDS} s. Start some, and run again.")


class _ThreadBudget(Budget):
    """The buffers of one thread of a worker."""

    def __init__(self, resources: Resources, each: int) -> None:
        super().__init__(resources, 0)
        self._usable = each

    def require(self, count: int, remark: str = "") -> None:
        if count > self.free:
            raise BudgetError(
                f"a task needs {format_bytes(self.held + count)}, and a thread has {format_bytes(self.limit)}. "
                "Give the workers more memory or fewer threads, or raise `resources.buffers` if it is set." + remark
            )

"""The threads that run tasks in this process. Stages that run side by side share them, and the budget."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import dask.local

from outcrop.pipeline.base.sources import Source
from outcrop.pipeline.base.threads import Threads
from outcrop.pipeline.memory import system
from outcrop.pipeline.memory.budget import Budget
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.store.keys import Keyed
from outcrop.pipeline.tasks.journal import Done
from outcrop.pipeline.tasks.task_graph import Job, dask_graph

Finished = Callable[[str, Done], None]  # is told of each task after those that it takes, on the stage's thread


class _Gate:
    """Lets threads in while the bytes that they hold add up to at most `limit`. One that needs more goes in alone."""

    def __init__(self, limit: Callable[[], int]) -> None:
        self.limit, self._held, self._turn, self._freed = limit, 0, threading.Lock(), threading.Condition()

    @contextmanager
    def holding(self, count: int) -> Iterator[None]:
        with self._turn, self._freed:  # in turn, so that small tasks cannot starve a large one
            self._freed.wait_for(lambda: not self._held or self._held + count <= self.limit())
            self._held += count
        try:
            yield
        finally:
            with self._freed:
                self._held -= count
                self._freed.notify_all()


class Workers(ExitStack):
    """Each stage sizes its tasks as if it were alone. A task then waits until the bytes that it will hold are free.

    A task waits only once its inputs exist: first for its stage's bytes, then for the process's. So none can deadlock.
    """

    def __init__(self, resources: Resources, threads: int, overhead: int, shared: bool = False) -> None:
        super().__init__()
        self.threads, self._resources, self._overhead, self._shared = threads, resources, overhead, shared
        self.sharing = threads  # how many tasks can draw on one budget at once
        self.stopping = threading.Event()  # once set, no task starts
        self._pool = self.enter_context(Threads(threads, "task"))
        self._budgets = [Budget(resources, overhead)]
        # A stage may set memory aside for a library that it imports late. The other stages must leave that free too.
        self._gate = _Gate(lambda: min(budget.limit for budget in self._budgets))

    def budget(self) -> Budget:
        """Return a new budget, for one stage."""
        self._budgets.append(budget := Budget(self._resources, self._overhead))
        return budget

    def seeing(self, folders: Sequence[Path], sources: Sequence[Source], files: Keyed) -> Self:
        """Return the workers for one stage, whose tasks write in `folders` and read `files` as they were keyed."""
        return self

    def compute(self, label: str, jobs: Mapping[str, Job], at_once: int, limit: int, finished: Finished) -> None:
        """Run a graph on Dask's local scheduler. At most `at_once` of its tasks run together, within `limit` bytes."""
        gate, ended, started = _Gate(lambda: limit), threading.Event(), list[Future[Any]]()
        sizes = Counter(job.label for job in jobs.values())
        ranks = {name: (sizes[job.label], at) for at, (name, job) in enumerate(jobs.items())}

        def admitted(job: Job, taken: list[Done]) -> Done:
            with gate.holding(job.holds), self._gate.holding(job.holds):
                if self.stopping.is_set() or ended.is_set():
                    raise KeyboardInterrupt
                try:
                    return job.call(taken)
                finally:
                    if self._shared or len(sizes) > 1:  # another kind of task would not reuse what this one freed
                        system.release_freed_memory()

        def submit(*arguments: Any) -> Future[Any]:
            started.append(self._pool.submit(*arguments))
            return started[-1]

        def prioritise(_: Any, state: Any) -> None:
            """A phase of few tasks starts first, and the others fill the threads that it leaves idle."""
            state["ready"].sort(key=lambda key: ranks[key[1]], reverse=True)  # Dask takes from the end

        graph = dask_graph({name: job._replace(call=partial(admitted, job)) for name, job in jobs.items()})
        hooks = None, prioritise, None, lambda key, done, *_: finished(key[1], done), None  # the fourth follows a task
        try:
            dask.local.get_async(submit, at_once, graph, list(graph), callbacks=[hooks])
        finally:
            ended.set()
            wait(started)  # so that no task outlives a failure, and writes into a folder that is being removed
        system.release_freed_memory()

    def alone(self) -> AbstractContextManager[None]:
        """Wait for the tasks that are running, and start no other meanwhile."""
        return self._gate.holding(self._gate.limit() + 1)

"""The threads that run tasks in this process. Stages that run side by side share them, and the budget."""

import threading
from collections.abc import Callable, Iterator, Sequence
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

Call = Callable[[], Any]
Finished = Callable[[int, Any], None]  # takes a call's number and its result, on the thread that asked


class Workers(ExitStack):
    """Each stage sizes its tasks as if it were alone. A task then waits until the bytes that it will hold are free."""

    def __init__(self, resources: Resources, threads: int, overhead: int, shared: bool = False) -> None:
        super().__init__()
        self.threads, self._resources, self._overhead, self._shared = threads, resources, overhead, shared
        self.stopping = threading.Event()  # once set, no task starts
        self._pool = self.enter_context(Threads(threads, "task"))
        self._turn, self._freed, self._held = threading.Lock(), threading.Condition(), 0

    def budget(self) -> Budget:
        """Return a new one, for one stage."""
        return Budget(self._resources, self._overhead)

    @property
    def sharing(self) -> int:
        """Return how many tasks can draw on one budget at once."""
        return self.threads

    def seeing(self, folders: Sequence[Path], sources: Sequence[Source], files: Keyed) -> Self:
        """Return the workers for one stage, whose tasks write in `folders` and read `files` as they were keyed."""
        return self

    def compute(self, label: str, calls: Sequence[Call], at_once: int, each: int, finished: Finished) -> None:
        """Make calls that each hold `each` bytes."""
        graph = {(label, index): (partial(self._admitted, call, each),) for index, call in enumerate(calls)}
        started: list[Future[Any]] = []

        def submit(*arguments: Any) -> Future[Any]:
            started.append(self._pool.submit(*arguments))
            return started[-1]

        hooks = None, None, None, lambda key, result, *_: finished(key[1], result), None  # the fourth follows a task
        try:
            dask.local.get_async(submit, at_once, graph, list(graph), callbacks=[hooks])
        finally:
            wait(started)  # so that no task outlives a failure, and writes into a folder that is being removed
        system.release_freed_memory()

    def alone(self) -> AbstractContextManager[None]:
        """Wait for the tasks that are running, and start no other meanwhile."""
        return self._holding(self.budget().limit + 1)

    def _admitted(self, call: Call, count: int) -> Any:
        with self._holding(count):
            if self.stopping.is_set():
                raise KeyboardInterrupt
            return call()

    @contextmanager
    def _holding(self, count: int) -> Iterator[None]:
        limit = self.budget().limit
        with self._turn, self._freed:  # in turn, so that small tasks cannot starve a large one
            self._freed.wait_for(lambda: not self._held or self._held + count <= limit)
            self._held += count
        try:
            yield
        finally:
            if self._shared:  # another kind of task is next, and would not reuse what this one freed
                system.release_freed_memory()
            with self._freed:
                self._held -= count
                self._freed.notify_all()

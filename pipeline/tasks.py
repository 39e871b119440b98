"""Dask tasks that fit the budget.

A task is a picklable function that takes the bytes it may hold, its room, and sizes its batches to that. It exchanges
only files and small values, and names its spills afresh, so that it is safe to repeat.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import dask.threaded

from outcrop.pipeline.memory import system
from outcrop.pipeline.memory.budget import LEAST_ROOM, MOST_ROOM, Budget
from outcrop.pipeline.progress import Advance, Progress, taking_notes

T = TypeVar("T")


def _call(task: Callable[[int], T], room: int) -> tuple[T, list[str]]:
    with taking_notes() as noted:
        return task(room), noted


@dataclass(frozen=True)
class Tasks:
    budget: Budget
    threads: int
    scratch: Path  # this stage's own folder, removed when it ends
    progress: Progress
    said: set[str] = field(default_factory=set)

    def share(self, count: int, fixed: int = 0) -> tuple[int, int]:
        """Return how many of `count` tasks share the budget, and the room of each beyond the `fixed` bytes it needs."""
        self.budget.require(fixed + LEAST_ROOM)
        workers = max(1, min(self.threads, count, self.budget.free // (fixed + LEAST_ROOM)))
        return workers, min(self.budget.free // workers - fixed, MOST_ROOM)

    def run(
        self, label: str, tasks: Sequence[Callable[[int], T]], *, fixed: int = 0, useful: int = MOST_ROOM
    ) -> list[T]:
        """Run independent tasks. Each holds `fixed` bytes, and has no use for more than `useful` bytes of room."""
        workers, room = self.share(len(tasks), fixed)
        room = min(room, max(useful, LEAST_ROOM))
        with self.budget.hold(workers * (fixed + room)), self.progress.track(label, len(tasks)) as advance:
            outcomes = self._compute(label, [partial(_call, task, room) for task in tasks], workers, advance)
        system.release_freed_memory()
        for text in (text for _, noted in outcomes for text in noted if text not in self.said):
            self.said.add(text)
            self.progress.say(text)
        return [result for result, _ in outcomes]

    def _compute(self, label: str, calls: Sequence[Callable[[], Any]], workers: int, advance: Advance) -> list[Any]:
        graph = {(label, index): (call,) for index, call in enumerate(calls)}
        # Leaving the pool waits for tasks that outlive a failure, so none writes into a folder being removed.
        with ThreadPoolExecutor(workers) as pool:
            hooks = (None, None, None, lambda *_: advance(""), None)  # the fourth runs after each task
            return list(dask.threaded.get(graph, list(graph), pool=pool, callbacks=[hooks]))

    def run_one(self, label: str, task: Callable[[int], T], *, fixed: int = 0, useful: int = MOST_ROOM) -> T:
        return self.run(label, [task], fixed=fixed, useful=useful)[0]

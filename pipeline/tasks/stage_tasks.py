"""One stage's Dask tasks, sized to fit the budget.

A task is a picklable function that takes the bytes it may hold, its room, and sizes its batches to that. It exchanges
only files and small values, and names its spills afresh, so that it is safe to repeat.

So that a stage can go on from its journal, its own code reads no spill, and cuts its work by `width` and `even_room`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from outcrop.pipeline.base.files import listing_writes
from outcrop.pipeline.base.progress import Progress, taking_notes
from outcrop.pipeline.memory.budget import LEAST_ROOM, MOST_ROOM
from outcrop.pipeline.tasks.journal import Done, Journal
from outcrop.pipeline.tasks.workers import Workers

T = TypeVar("T")


def _call(task: Callable[[int], T], room: int) -> Done:
    with taking_notes() as noted, listing_writes() as written:
        return Done(task(room), noted, written)


class Tasks:
    def __init__(self, workers: Workers, scratch: Path, progress: Progress, journal: Journal) -> None:
        self._crew, self._progress, self._journal, self._said = workers, progress, journal, set[str]()
        self.budget = workers.budget()
        self.scratch = scratch  # this stage's own folder, removed when it ends
        self.width = journal.settle("width", lambda: workers.threads)  # how many tasks keep every thread busy
        self.threads_each = workers.sharing  # for a task that is run `alone`, and has threads of its own
        self.processes = journal.settle(
            "processes", lambda: workers.threads // workers.sharing
        )  # how many of those can run

    def _share(self, count: int, fixed: int, least: int = LEAST_ROOM) -> tuple[int, int]:
        """Return how many of `count` tasks share the budget, and the room of each beyond the `fixed` bytes it needs."""
        self.budget.require(fixed + least)
        workers = max(1, min(self._crew.sharing, count, self.budget.free // (fixed + least)))
        return workers, min(self.budget.free // workers - fixed, MOST_ROOM)

    def even_room(self, fixed: int = 0) -> int:
        """Return the room of each of `width` tasks."""
        return self._journal.settle("room", lambda: self._share(self.width, fixed)[1])

    def run(
        self,
        label: str,
        tasks: Sequence[Callable[[int], T]],
        *,
        fixed: int = 0,
        least: int = 0,
        useful: int = MOST_ROOM,
        alone: bool = False,
    ) -> list[T]:
        """Run independent tasks. Each holds `fixed` bytes, needs `least` of room, and has no use for over `useful`.

        A task that is run `alone` may take more, up to what the budget has free.
        """
        journal, places = self._journal, self._journal.places(label, len(tasks))
        if left := [index for index, place in enumerate(places) if not journal.find(place)]:
            least = max(least, LEAST_ROOM)
            workers, room = self._share(1 if alone else len(left), fixed, least)
            room = min(room, max(useful, least))
            calls, each = [partial(_call, tasks[index], room) for index in left], fixed + room
            with (
                self.budget.hold(workers * each),
                self._progress.track(label, len(tasks), len(tasks) - len(left)) as advance,
            ):

                def finished(number: int, done: Done) -> None:
                    journal.add(places[left[number]], done)
                    advance("")

                self._crew.compute(label, calls, workers, self.budget.limit if alone else each, finished)
        outcomes = [done for place in places if (done := journal.find(place))]
        for text in (text for done in outcomes for text in done.notes if text not in self._said):
            self._said.add(text)
            self._progress.say(text)
        return [done.result for done in outcomes]

    def run_one(
        self, label: str, task: Callable[[int], T], *, fixed: int = 0, useful: int = MOST_ROOM, alone: bool = False
    ) -> T:
        return self.run(label, [task], fixed=fixed, useful=useful, alone=alone)[0]

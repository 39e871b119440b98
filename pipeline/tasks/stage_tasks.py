"""One stage's tasks: declared by name, sized to fit the budget, and handed to Dask as a graph.

A task is a picklable function. Its last argument is its room: the bytes that it may use for batches. It exchanges only
files and small values, and gives its spills new names each time, so that it is safe to repeat.

So that a stage can go on from its journal, its own code reads no spill, and cuts its work by `width` and `even_room`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.files import listing_writes
from outcrop.pipeline.base.progress import Progress, taking_notes, worded
from outcrop.pipeline.memory.budget import LEAST_ROOM, MOST_ROOM
from outcrop.pipeline.tasks.journal import Done, Journal
from outcrop.pipeline.tasks.task_graph import Delayed, Job, Task, resolve
from outcrop.pipeline.tasks.workers import Workers

T = TypeVar("T")


class _Phase(NamedTuple):
    """The tasks of one call of `Tasks.add`, by name."""

    label: str
    calls: dict[str, Delayed[Any]]
    fixed: int
    least: int
    useful: int
    most: int
    alone: bool
    frees: Sequence[Any]


def _call(
    call: Delayed[Any], name: str, room: int, known: dict[str, Done], takes: list[str], taken: list[Done]
) -> Done:
    done = known | dict(zip(takes, taken, strict=True))
    with taking_notes() as noted, listing_writes() as written:
        try:
            return Done(call.function(*(resolve(each, done) for each in call.arguments), room), noted, written)
        except InputError as error:
            error.task = name
            raise


def _before(phases: list[_Phase], task: str) -> list[_Phase]:
    """Return what was declared before a task; or with no task, before the last phase."""
    for at, phase in enumerate(phases):
        if task in phase.calls:
            calls = dict(takewhile(lambda item: item[0] != task, phase.calls.items()))
            return [*phases[:at], phase._replace(calls=calls, frees=())]
    return phases[:-1]


class Tasks:
    def __init__(self, workers: Workers, scratch: Path, progress: Progress, journal: Journal) -> None:
        self._workers, self._progress, self._journal, self._said = workers, progress, journal, set[str]()
        self._declared: list[_Phase] = []
        self.budget = workers.budget()
        self.scratch = scratch  # this stage's own folder, removed when it ends
        self.scope = journal.scope  # as in `with tasks.scope("level 3")`, around labels that a loop repeats
        self.width = journal.settle("width", lambda: workers.threads)  # how many tasks keep every thread busy
        self.threads_each = workers.sharing  # for a task that is run `alone`, and has threads of its own
        self.processes = journal.settle("processes", lambda: workers.threads // workers.sharing)  # such tasks at once

    def _share(self, count: int, fixed: int, least: int = LEAST_ROOM, most: int = MOST_ROOM) -> tuple[int, int]:
        """Return how many of `count` tasks share the budget, and the room of each beyond the `fixed` bytes it needs."""
        self.budget.require(fixed + least)
        at_once = max(1, min(self._workers.sharing, count, self.budget.free // (fixed + least)))
        return at_once, min(self.budget.free // at_once - fixed, most)

    def even_room(self, label: str, fixed: int = 0) -> int:
        """Return the room of each of `width` tasks. A resumed run gets the same answer for the same label."""
        return self._journal.settle(f"room for {label}", lambda: self._share(self.width, fixed)[1])

    def add(
        self,
        label: str,
        functions: Sequence[Callable[[int], T] | Delayed[T]],
        *,
        fixed: int = 0,
        least: int = 0,
        useful: int = MOST_ROOM,
        most: int = MOST_ROOM,
        alone: bool = False,
        frees: Sequence[Any] = (),
    ) -> list[Task[T]]:
        """Declare a phase of tasks, which run at the next `wait`. A label may be used once in a scope.

        Each task holds `fixed` bytes, needs `least` of room, and has no use for over `useful` or `most`. One that is
        run `alone` may take all that the budget has free. The spills in `frees`, or those that its tasks return, are
        deleted once the journal has the whole phase.
        """
        phase, calls = self._journal.declare(label), {}
        for index, each in enumerate(functions):
            calls[f"{phase} #{index} of {len(functions)}"] = each if isinstance(each, Delayed) else Delayed(each)
        self._declared.append(_Phase(label, calls, fixed, max(least, LEAST_ROOM), useful, most, alone, frees))
        return [Task(name) for name in calls]

    def wait(self, wanted: Sequence[Task[T]] = ()) -> list[T]:
        """Run all declared tasks that the journal lacks, as one graph. Return the results of those `wanted`."""
        phases, self._declared, done = self._declared, [], self._journal.done
        replayed = [phase for phase in phases if phase.calls.keys() <= done.keys()]
        fault, due = None, phases
        while due:  # of several faults in the input, name the first, whichever task was the quickest to meet one
            try:
                self._compute(due)
                break
            except InputError as error:
                fault, due = error, _before(due, error.task)
        if fault:
            raise fault
        for phase in replayed:
            self._free(phase)
        for text in worded(each for phase in phases for name in phase.calls for each in done[name].notes):
            if text not in self._said:
                self._said.add(text)
                self._progress.say(text)
        return [resolve(task, done) for task in wanted]

    def _compute(self, phases: list[_Phase]) -> None:
        """Each phase is sized as if it ran by itself. The workers start a task only when its bytes are free."""
        done, jobs, largest = self._journal.done, dict[str, Job](), list[int]()
        if not (due := [(phase, left) for phase in phases if (left := phase.calls.keys() - done.keys())]):
            return
        for phase, left in due:
            at_once, room = self._share(1 if phase.alone else len(left), phase.fixed, phase.least, phase.most)
            room = max(min(room, phase.useful), phase.least)
            largest += [phase.fixed + room] * at_once
            holds = self.budget.limit if phase.alone else phase.fixed + room
            for name, call in ((name, call) for name, call in phase.calls.items() if name in left):
                known = {each: done[each] for each in call.takes() if each in done}
                takes = [each for each in call.takes() if each not in done]
                jobs[name] = Job(phase.label, partial(_call, call, name, room, known, takes), takes, holds)
        largest = sorted(largest)[-self._workers.sharing :]
        limit, total = min(sum(largest), self.budget.free), sum(len(phase.calls) for phase, _ in due)
        label = ", ".join(dict.fromkeys(phase.label for phase, _ in due))
        with self.budget.hold(limit), self._progress.track(label, total, total - len(jobs)) as advance:

            def finished(name: str, outcome: Done) -> None:
                self._journal.add(name, outcome)
                phase, left = next((phase, left) for phase, left in due if name in left)
                left.remove(name)
                if not left:
                    self._free(phase)
                advance("")

            self._workers.compute(label, jobs, len(largest), limit, finished)

    def _free(self, phase: _Phase) -> None:
        for spill in phase.frees:
            resolve(spill, self._journal.done).delete()

    def run(self, label: str, functions: Sequence[Callable[[int], T] | Delayed[T]], **options: Any) -> list[T]:
        """Declare a phase with the options of `add`, and wait for its results."""
        return self.wait(self.add(label, functions, **options))

    def run_ahead(self, label: str, functions: Sequence[Callable[[int], T]], **options: Any) -> list[T]:
        """Like `run`, for a short phase. The tasks that were declared before it are left for the next `wait`."""
        declared, self._declared = self._declared, []
        try:
            return self.run(label, functions, **options)
        finally:
            self._declared = declared

    def run_one(self, label: str, function: Callable[[int], T] | Delayed[T], **options: Any) -> T:
        return self.run(label, [function], **options)[0]

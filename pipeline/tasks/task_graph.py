"""Named tasks, the edges between them, and the Dask graph that they make."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar
from uuid import uuid4

from outcrop.pipeline.tasks.journal import Done

T = TypeVar("T", covariant=True)


@dataclass(frozen=True)
class Task(Generic[T]):
    """Stands for the result of a declared task, or for one attribute of that result."""

    name: str
    attribute: str = ""

    def part(self, attribute: str) -> "Task[Any]":
        return Task(self.name, attribute)


def _tasks_in(value: Any) -> list[Task[Any]]:
    listed = value if isinstance(value, list) else [value]
    return listed if listed and isinstance(listed[0], Task) else []


def resolve(value: Any, done: Mapping[str, Done]) -> Any:
    """Return the result of a task, or the results of a list of tasks. Any other value stands for itself."""
    if isinstance(value, Task):
        return getattr(done[value.name].result, value.attribute) if value.attribute else done[value.name].result
    return [resolve(each, done) for each in value] if _tasks_in(value) else value


class Delayed(Generic[T]):
    """Like `partial`, but an argument may be a task or a list of tasks. The function waits for their results."""

    def __init__(self, function: Callable[..., T], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments

    def takes(self) -> list[str]:
        return list(dict.fromkeys(task.name for each in self.arguments for task in _tasks_in(each)))


class Job(NamedTuple):
    """A task that has been sized, and is ready for a scheduler."""

    label: str
    call: Callable[[list[Done]], Done]  # is given what the tasks of `takes` returned
    takes: list[str]
    holds: int  # bytes


def dask_graph(jobs: Mapping[str, Job]) -> dict[tuple[str, str], Any]:
    """A key is (label and token, name). The dashboard groups by label, and the token keeps runs and stages apart."""
    token = uuid4().hex  # after the only dash, since Dask takes a word such as "-features" for a token too
    keys = {name: (f"{job.label.replace(' ', '_')}-{token}", name) for name, job in jobs.items()}
    return {keys[name]: (job.call, [keys[each] for each in job.takes]) for name, job in jobs.items()}

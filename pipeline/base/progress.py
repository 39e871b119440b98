"""Progress on standard error: bars on a terminal, plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

Advance = Callable[[str], None]  # counts one step as done, with a remark to show

SECONDS_BETWEEN_LINES = 5.0
MOST_LINES_NAMED = 5
WAITING = "waiting for another stage or run, which is doing the same work"


@dataclass(frozen=True)
class OnLines:
    """A note of what was done on some lines of a file. Those of the tasks that share the file are said as one."""

    path: str
    what: str
    lines: list[int]

    def __str__(self) -> str:
        named, more = ", ".join(map(str, self.lines[:MOST_LINES_NAMED])), len(self.lines) > MOST_LINES_NAMED
        return f"{Path(self.path).name}: {self.what} on line(s) {named}{' and more' * more}"


Note = str | OnLines

_notes: ContextVar[list[Note]] = ContextVar("notes")


def note(text: Note) -> None:
    """Tell the user something from inside a task, wherever that runs. It is said once, when the task's graph ends."""
    _notes.get([]).append(text)


@contextmanager
def taking_notes() -> Iterator[list[Note]]:
    token = _notes.set([])
    try:
        yield _notes.get()
    finally:
        _notes.reset(token)


def worded(notes: Iterable[Note]) -> list[str]:
    merged: dict[object, Note] = {}
    for each in notes:
        if isinstance(each, str):
            merged[each] = each
        else:
            earlier = getattr(merged.get(key := (each.path, each.what)), "lines", [])
            merged[key] = OnLines(*key, sorted({*earlier, *each.lines}))
    return list(map(str, merged.values()))


class Progress:
    def __init__(self, title: str, bars: bool = True) -> None:
        self.title, self._bars = title, bars  # those of several stages would draw over each other

    def say(self, text: str) -> None:
        print(f"{self.title}: {text}\n", end="", file=sys.stderr, flush=True)  # in one write, as threads share it

    def track(self, label: str, total: int, done: int = 0) -> AbstractContextManager[Advance]:
        return (self._bar if self._bars and sys.stderr.isatty() else self._lines)(label, total, done)

    @contextmanager
    def _bar(self, label: str, total: int, done: int) -> Iterator[Advance]:
        from rich import progress
        from rich.console import Console

        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.fields[remark]}", markup=False),
        )
        with progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
            task = bars.add_task(f"{self.title}: {label}", total=total, completed=done, remark="")
            yield lambda remark: bars.update(task, advance=1, remark=remark)

    @contextmanager
    def _lines(self, label: str, total: int, done: int) -> Iterator[Advance]:
        first, shown_at = done + 1, time.monotonic()

        def advance(remark: str) -> None:
            nonlocal done, shown_at
            done += 1
            if time.monotonic() - shown_at >= SECONDS_BETWEEN_LINES or (remark and done in (first, total)):
                shown_at = time.monotonic()
                self.say(f"{label} {done}/{total} {remark}".rstrip())

        yield advance

"""A stage's finished tasks, so that after a crash the same stage goes on from them.

The stage's code simply runs again from its start. Given the same results it asks for the same tasks in the same order,
so a task is known by its place. A line of the journal has a task's result and the checksum of each file that it wrote.
Nothing is synced: what a power cut loses fails its checksum.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from outcrop.pipeline.base.files import Written, checksum, digest
from outcrop.pipeline.store.locks import JOURNAL, OWNER
from outcrop.pipeline.tasks.json_values import from_json_value, to_json_value

T = TypeVar("T")


class Done(NamedTuple):
    result: Any
    notes: list[str]
    written: Written


def package_of(module: str) -> str:
    return ".".join(module.split(".")[:2])


@cache
def code_version(package: str) -> str:
    """Two checkouts of one version can differ, so the source counts too."""
    folders = [Path(import_module(name).__path__[0]) for name in ("outcrop.pipeline", package)]
    files = [checksum(path) for folder in folders for path in sorted(folder.rglob("*.py"))]
    return f"{version('outcrop')} ({digest(files)[:8]})"


class Journal:
    """`folder` and `scratch` are the stage's own. Lines count under one `setting`. Without, none is written."""

    def __init__(self, folder: Path, scratch: Path, setting: Any = None) -> None:
        self._roots, self._path, self._setting = (folder, scratch), folder / JOURNAL, setting
        self._done: dict[str, Done] = {}
        self._scope, self._counts = "", Counter[str]()

    def recover(self) -> int:
        """Take in the lines up to the first damaged one, remove every other file, and count the finished tasks."""
        lines: list[str] = []
        with suppress(FileNotFoundError, ValueError, TypeError, LookupError), self._path.open(encoding="ascii") as file:
            for line in file:
                seal, place, plain = json.loads(line)
                if seal != digest([self._setting, place, plain]):
                    break
                result, notes, written = from_json_value(plain, self._roots)
                if not all(self._is_whole(*each) for each in written):
                    break
                self._done[place] = Done(result, notes, dict(written))
                lines.append(f"{line.rstrip()}\n")
        kept = {*self.written(), *(root / OWNER for root in self._roots)}
        for path in [path for root in self._roots for path in root.rglob("*") if path not in kept][::-1]:
            with suppress(OSError):  # a folder that has something kept in it
                path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()
        self._path.write_text("".join(lines))
        return sum("#" in place for place in self._done)

    def _is_whole(self, path: Path, entry: list[Any]) -> bool:
        """A spill that is gone was probably freed. If not, reading it fails."""
        if not path.exists():
            return path.is_relative_to(self._roots[1])
        return [path.stat().st_size, checksum(path)] == entry

    def written(self) -> Written:
        return {path: entry for done in self._done.values() for path, entry in done.written.items()}

    @contextmanager
    def scope(self, name: str) -> Iterator[bool]:
        """Number the steps of a part that a run may leave out. Yield whether an earlier run began it."""
        self._scope = name
        try:
            yield any(place.startswith(f"{name}/") for place in self._done)
        finally:
            self._scope = ""

    def _next(self, label: str) -> str:
        self._counts[self._scope] += 1
        return f"{self._scope}/{self._counts[self._scope]} {label}"

    def places(self, label: str, count: int) -> list[str]:
        """Name the tasks of the next phase."""
        phase = self._next(label)
        return [f"{phase} #{index} of {count}" for index in range(count)]

    def find(self, place: str) -> Done | None:
        return self._done.get(place)

    def add(self, place: str, done: Done) -> None:
        self._done[place] = done
        if self._setting is not None:
            plain = to_json_value([done.result, done.notes, list(done.written.items())], self._roots)
            with self._path.open("a") as file:
                file.write(json.dumps([digest([self._setting, place, plain]), place, plain]) + "\n")

    def settle(self, label: str, decide: Callable[[], T]) -> T:
        """Decide something that shapes the tasks, unless an earlier run with other resources did."""
        if (place := self._next(label)) not in self._done:
            self.add(place, Done(decide(), [], {}))
        return self._done[place].result

"""A stage's finished tasks, so that after a crash the same stage goes on from them.

The stage's code runs again from its start, and skips each task whose name is here. A name is the task's scopes, label
and number, as in "tiles/in/sorting tiles #0 of 2". A line has that name, the result, and each written file's checksum.
Nothing is synced: what a power cut loses fails its checksum.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from outcrop.pipeline.base.files import Written, checksum, digest
from outcrop.pipeline.base.progress import Note
from outcrop.pipeline.store.locks import JOURNAL, OWNER
from outcrop.pipeline.tasks.json_values import from_json_value, to_json_value

T = TypeVar("T")


class Done(NamedTuple):
    result: Any
    notes: list[Note]
    written: Written

    def to_json(self, roots: Sequence[Path]) -> Any:
        return to_json_value([self.result, self.notes, list(self.written.items())], roots)

    @classmethod
    def from_json(cls, value: Any, roots: Sequence[Path]) -> "Done":
        result, notes, written = from_json_value(value, roots)
        return cls(result, notes, dict(written))


def package_of(module: str) -> str:
    return ".".join(module.split(".")[:2])


@cache
def code_version(package: str) -> str:
    """Return Outcrop's version and a hash of the source, since two checkouts of one version can differ."""
    folders = [Path(import_module(name).__path__[0]) for name in ("outcrop.pipeline", package)]
    files = [checksum(path) for folder in folders for path in sorted(folder.rglob("*.py"))]
    return f"{version('outcrop')} ({digest(files)[:8]})"


class Journal:
    """The journal of the stage that owns `folder` and `scratch`.

    `setting` describes its code and inputs: lines written under another are ignored. Without one, nothing is written.
    """

    def __init__(self, folder: Path, scratch: Path, setting: Any = None) -> None:
        self._roots, self._path, self._setting = (folder, scratch), folder / JOURNAL, setting
        self.done: dict[str, Done] = {}
        self._scope, self._labels = "", set[str]()

    def recover(self) -> int:
        """Take in the lines up to the first damaged one, remove every other file, and count the finished tasks."""
        lines: list[str] = []
        with suppress(FileNotFoundError, ValueError, TypeError, LookupError), self._path.open(encoding="ascii") as file:
            for line in file:
                signature, name, value = json.loads(line)
                if signature != digest([self._setting, name, value]):
                    break
                done = Done.from_json(value, self._roots)
                if not all(self._is_whole(*each) for each in done.written.items()):
                    break
                self.done[name] = done
                lines.append(f"{line.rstrip()}\n")
        kept = {*self.written(), *(root / OWNER for root in self._roots)}
        for path in [path for root in self._roots for path in root.rglob("*") if path not in kept][::-1]:
            with suppress(OSError):  # a folder that has something kept in it
                path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()
        self._path.write_text("".join(lines))
        return sum(not name.endswith("?") for name in self.done)

    def _is_whole(self, path: Path, entry: list[Any]) -> bool:
        """A spill that is gone was probably freed. If not, reading it fails."""
        if not path.exists():
            return path.is_relative_to(self._roots[1])
        return [path.stat().st_size, checksum(path)] == entry

    def written(self) -> Written:
        return {path: entry for done in self.done.values() for path, entry in done.written.items()}

    @contextmanager
    def scope(self, name: str) -> Iterator[bool]:
        """Put `name` before the names that are given inside. Yield whether the journal has any of them already."""
        outer, self._scope = self._scope, f"{self._scope}{name}/"
        try:
            yield any(each.startswith(self._scope) for each in self.done)
        finally:
            self._scope = outer

    def declare(self, label: str) -> str:
        """Return the label with its scopes before it."""
        if (name := self._scope + label) in self._labels:
            raise ValueError(f"{name!r} is declared twice. Give each a label or a `tasks.scope` of its own.")
        self._labels.add(name)
        return name

    def add(self, name: str, done: Done) -> None:
        self.done[name] = done
        if self._setting is not None:
            value = done.to_json(self._roots)
            with self._path.open("a") as file:
                file.write(json.dumps([digest([self._setting, name, value]), name, value]) + "\n")

    def settle(self, label: str, decide: Callable[[], T]) -> T:
        """Return a value that shapes the tasks. A resumed run gets the recorded one, though its resources differ."""
        if (name := self.declare(f"{label}?")) not in self.done:
            self.add(name, Done(decide(), [], {}))
        return self.done[name].result

"""A store's folder: its results, and the small indexes beside them."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from outcrop.pipeline.errors import InputError
from outcrop.pipeline.store.files import read_json, write_json
from outcrop.pipeline.store.result import FORMAT, LINKS, Result, check_format, locate

MARKER = "outcrop.json"


class Store:
    """A store that may not exist yet. Only `create` and the methods that say so write to it."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        if (self.path / MARKER).is_file():
            check_format(read_json(self.path / MARKER)["format"], self.path)
        elif self.path.is_file() or any(not entry.name.startswith(".") for entry in self.path.glob("*")):
            raise InputError(f"{path} exists and is not an Outcrop store. Name a store, or a new or empty folder.")

    @classmethod
    def existing(cls, path: Path) -> "Store":
        if not (path / MARKER).is_file():
            raise InputError(f"{path} is not an Outcrop store. Give the folder that a recipe names in `store`.")
        return cls(path)

    def create(self) -> None:
        if not (self.path / MARKER).is_file():
            self.path.mkdir(parents=True, exist_ok=True)
            write_json(self.path / MARKER, {"format": FORMAT})

    def folder(self, key: str) -> Path:
        return self.path / "results" / key

    def find(self, key: str) -> Result | None:
        return Result(self.folder(key)) if self.folder(key).is_dir() else None

    def named(self, name: str) -> Result | None:
        """Return the result that a stage of this name last led to."""
        key = self.read_index("names").get(name)
        return Result(folder) if key and (folder := locate(self.path, key)).is_dir() else None

    def names(self) -> list[str]:
        links = self.read_index(LINKS)
        return [name for name, key in self.read_index("names").items() if key in links or self.folder(key).is_dir()]

    def results(self, use: str = "*") -> Iterator[Result]:
        return (Result(path) for path in sorted(self.path.glob(f"results/{use}-*")))

    def name(self, name: str, result: Result) -> None:
        """Record that a stage name now leads to `result`, and where its arrays lie if that is in another store."""
        if result.store != self.path:
            stores = {key: locate(result.store, key).parents[1] for key in (result.key, *result.references.values())}
            self.update_index(LINKS, {key: self.relative(store) for key, store in stores.items()})
        self.update_index("names", {name: result.key})

    def read_index(self, index: str) -> dict[str, Any]:
        path = self.path / f"{index}.json"
        return read_json(path) if path.exists() else {}

    def update_index(self, index: str, entries: dict[str, Any]) -> None:
        old = self.read_index(index)
        if old | entries != old:
            write_json(self.path / f"{index}.json", old | entries)

    def relative(self, path: Path) -> str:
        """Name an outside file as the indexes do, so that a store moves together with its recipe."""
        return os.path.relpath(path.resolve(), self.path)

    def new_unfinished(self) -> Path:
        """Make a folder in which to build a result."""
        path = self.path / "unfinished" / os.urandom(8).hex()
        path.mkdir(parents=True)
        return path

    def new_scratch(self, parent: Path | None) -> Path:
        """Make a folder for one stage's spills."""
        parent = parent or self.path / "scratch"
        try:
            parent.mkdir(parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix="outcrop-", dir=parent))
        except OSError as error:
            raise InputError(f"cannot spill to {parent}: {error.strerror}. Set `resources.scratch`.") from error

"""A store's folder: its results, and the small indexes beside them."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from outcrop.pipeline.base.errors import InputError, StoreError
from outcrop.pipeline.base.files import digest, read_json, write_json
from outcrop.pipeline.base.parameters import local_path
from outcrop.pipeline.base.urls import Url
from outcrop.pipeline.store.locks import WORK_NAME, claimed, discard, locked, work_folders
from outcrop.pipeline.store.result import CACHES, FORMAT, LINKS, Result, check_format, locate

MARKER = "outcrop.json"  # which is never replaced, so it is the store's lock too
INDEX_LOCK = ".index-lock"
RECIPES = "recipes"  # the index of what each recipe leads to
INDEXES = ("names", "sources", "exports", "costs", LINKS, RECIPES)
OBJECTS = "objects"  # how the folder begins that holds a program's tables and arrays during one run
WORK = ("unfinished", "scratch", "checkpoints")


def cache_folder(parent: Path, url: Url) -> Path:
    """Return the folder of the local store that mirrors a remote one."""
    return parent.resolve() / CACHES / f"store-{digest(str(url.at(*url.parts)))}"


class Store:
    """A store that may not exist yet. Only `create` and the methods that say so write to it."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        filled = self.path.is_file() or any(not entry.name.startswith(".") for entry in self.path.glob("*"))
        if (self.path / MARKER).is_file():
            marker = read_json(self.path / MARKER)
            if not isinstance(marker, dict) or not isinstance(marker.get("format"), int):
                raise StoreError(f"{self.path / MARKER} is damaged. Restore it.")
            check_format(marker["format"], self.path)
        elif filled:
            raise InputError(f"{path} exists and is not an Outcrop store. Name a store, or a new or empty folder.")

    @classmethod
    def existing(cls, path: Path) -> "Store":
        if not (local_path(path, "the store") / MARKER).is_file():
            raise InputError(f"{path} is not an Outcrop store. Give the folder that a recipe names in `store`.")
        return cls(path)

    def create(self) -> None:
        if not (self.path / MARKER).is_file():
            self.path.mkdir(parents=True, exist_ok=True)
            with locked(self.path / INDEX_LOCK):
                if not (self.path / MARKER).is_file():
                    write_json(self.path / MARKER, {"format": FORMAT})

    def in_use(self) -> AbstractContextManager[None]:
        """Keep `gc` away. Any number of runs can hold this at once."""
        return locked(self.path / MARKER, shared=True)

    def folder(self, key: str) -> Path:
        return self.path / "results" / key

    def find(self, key: str) -> Result | None:
        return Result(self.folder(key)) if self.folder(key).is_dir() else None

    def named(self, name: str) -> Result | None:
        """Return the result that a stage of this name last led to."""
        key = self.read_index("names").get(name)
        return Result(folder) if key and (folder := locate(self.path, key)).is_dir() else None

    def names(self) -> list[str]:
        links = {key for key, store in self.read_index(LINKS).items() if store != "."}
        return [name for name, key in self.read_index("names").items() if key in links or self.folder(key).is_dir()]

    def folders(self, use: str = "*") -> list[Path]:
        found = sorted(self.path.glob(f"results/{use}-*"))
        return [path for path in found if WORK_NAME.fullmatch(path.name) and path.is_dir() and not path.is_symlink()]

    def caches(self) -> list["Store"]:
        return [Store(marker.parent) for marker in sorted(self.path.glob(f"{CACHES}/store-*/{MARKER}"))]

    def results(self, use: str = "*") -> Iterator[Result]:
        """Yield those whose manifests are whole."""
        for folder in self.folders(use):
            with suppress(StoreError):
                yield Result(folder)

    def name(self, name: str, result: Result) -> None:
        """Record that a stage name now leads to `result`, and where its arrays lie if that is in another store."""
        if result.store != self.path:
            stores = {key: locate(result.store, key).parents[1] for key in (result.key, *result.references.values())}
            self.update_index(LINKS, {key: self.relative(store) for key, store in stores.items()})
        elif result.key in self.read_index(LINKS):
            self.update_index(LINKS, {result.key: "."})
        self.update_index("names", {name: result.key})

    def read_index(self, index: str) -> dict[str, Any]:
        path = self.path / f"{index}.json"
        return read_json(path) if path.exists() else {}

    def update_index(self, index: str, entries: dict[str, Any]) -> None:
        self.revise_index(index, lambda old: old | entries)

    def revise_index(self, index: str, revise: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        if revise(old := self.read_index(index)) != old:
            with locked(self.path / INDEX_LOCK):
                write_json(self.path / f"{index}.json", revise(self.read_index(index)))

    def relative(self, path: Path | Url) -> str:
        """Name an outside file as the indexes do, so that a store moves together with its recipe."""
        return str(path) if isinstance(path, Url) else os.path.relpath(path.resolve(), self.path)

    def work_on(self, key: str, when_held: Callable[[], object], lasting: bool = False) -> AbstractContextManager[Path]:
        """Own the folder in which something is built, so that two runs do not both build it."""
        return claimed(self.path / "unfinished" / key, when_held, lasting)

    def has_begun(self, key: str) -> bool:
        return (self.path / "unfinished" / key).is_dir()

    def _scratch_name(self, key: str) -> str:
        """Several stores may spill to one folder."""
        return f"outcrop-{digest([str(self.path), key])}"

    def scratch_of(self, key: str, parent: Path | None) -> Path:
        """Return the folder for the spills of the stage that builds a result, or for a download."""
        return (parent or self.path / "scratch") / self._scratch_name(key)

    def scratch_for(self, key: str, parent: Path | None) -> Path:
        """Like `scratch_of`, and make its parent."""
        parent = (folder := self.scratch_of(key, parent)).parent
        try:
            parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot spill to {parent}: {error.strerror}. Set `resources.scratch`.") from error
        return folder

    def work_names(self, keys: Collection[str]) -> set[str]:
        """Name the folders in which some results are built, and those of their spills."""
        return {*keys, *map(self._scratch_name, keys)}

    def remove_abandoned(self, scratch: Path | None, wanted: Collection[str]) -> None:
        """Remove what dead runs left, except their work on the results that are `wanted`."""
        spared = self.work_names(wanted)
        for parent in filter(None, [self.path / "unfinished", self.path / "scratch", scratch]):
            for folder in work_folders(parent):
                if folder.name not in spared:
                    discard(folder)

"""A finished result: a Zarr v3 group whose `outcrop` attribute is its manifest."""

from __future__ import annotations

import copy
import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from outcrop.pipeline.base.errors import InputError, StoreError
from outcrop.pipeline.base.files import checksum, digest, read_json, to_json

if TYPE_CHECKING:
    from outcrop.pipeline.store.arrays import ColdArray, RawArray

FORMAT = 2
LINKS = "links"  # the index of results that other stores hold
MANIFEST = "zarr.json"
CACHES = "cache"  # a store's folder of the stores that mirror remote ones


def check_format(found: int, path: object) -> None:
    if found > FORMAT:
        raise InputError(f"{path} has store format {found}, and this Outcrop reads up to {FORMAT}. Upgrade Outcrop.")


def locate(store: Path, key: str) -> Path:
    """Return a result's folder: in the store that it was opened from, or else in this one."""
    own, index = store / "results" / key, store / f"{LINKS}.json"
    links = read_json(index) if index.exists() else {}
    if links.get(key, ".") == ".":
        return own
    if (folder := (store / links[key]).resolve() / "results" / key).is_dir():
        return folder
    if not own.is_dir():
        raise StoreError(f"{store} uses {folder}, which is gone. Point its `open` stage at that store, and run again.")
    return own


@dataclass
class Guard:
    """Checks a result's files against its manifest, each at its first use. Zarr would read a lost chunk as zeros."""

    folder: Path
    files: dict[str, list[Any]]  # relative path -> size and checksum
    stage: str
    checked: set[Path] = field(default_factory=set)

    def check(self, path: Path) -> None:
        if path in self.checked:
            return
        size, expected = self.files[path.relative_to(self.folder).as_posix()]
        if not path.is_file() or path.stat().st_size != size or checksum(path) != expected:
            raise self.damaged(path)
        self.checked.add(path)

    def damaged(self, path: Path) -> StoreError:
        if self.folder.parents[1].match(f"{CACHES}/store-*"):
            return StoreError(f"{path} is missing or damaged. Delete it, and the next run downloads it again.")
        return StoreError(f"{path} is missing or damaged. Make it again with `--force {self.stage}`.")


def manifest_checksum(manifest: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(to_json({key: manifest[key] for key in manifest if key != "checksum"}).encode())


def parse_manifest(group: bytes, place: object) -> dict[str, Any] | None:
    """Take the manifest out of the text of a result's group, unless it is damaged."""
    with suppress(KeyError, TypeError, ValueError):
        manifest: dict[str, Any] = json.loads(group)["attributes"]["outcrop"]
        check_format(manifest["format"], place)
        if manifest["checksum"] == manifest_checksum(manifest):
            return manifest
    return None


def _read_manifest(folder: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError):
        if manifest := parse_manifest((folder / MANIFEST).read_bytes(), folder):
            return manifest
    raise StoreError(f"{folder / 'zarr.json'} is missing or damaged. Restore it, or delete its folder and run again.")


class Result:
    """A result that is made again keeps its key, and gets a new `edition`. It records those that it was built on.

    Outcrop 0.1 recorded no editions. The time at which it made a result stands in for one.
    """

    def __init__(self, path: Path, remote_manifest: dict[str, Any] | None = None) -> None:
        manifest = remote_manifest or _read_manifest(path)
        self._written = None if remote_manifest else (path / MANIFEST).stat().st_mtime_ns
        self.path = path
        self.key = path.name
        self.identity: dict[str, Any] = manifest["identity"]
        self.use: str = self.identity["use"]
        self.kinds: list[str] = manifest["kinds"]
        self.created: float = manifest["created"]
        self.revision: int = manifest.get("revision", 0)  # of its stage
        self.edition: str | float = manifest.get("edition", self.created)
        self.built_on: dict[str, str | float] = manifest.get("built_on", {})  # key -> edition, of inputs and theirs
        self.other_modules: dict[str, str] | None = manifest.get("other_modules")  # a user's, outside the key
        self.origin: dict[str, Any] = manifest["origin"]  # recipe, stage, and perhaps `files`: names by their hashes
        self.facts: dict[str, Any] = manifest["facts"]
        self.metrics: dict[str, Any] = manifest["metrics"]
        self.user_files: list[str] = manifest["user_files"]
        self.pieces: dict[str, dict[str, Any]] = manifest["pieces"]  # name -> its key, arrays and facts
        self.references: dict[str, str] = manifest["references"]  # array -> key of the result that holds it
        self.guard = Guard(path, manifest["files"], self.origin["stage"])
        self.suffix = ""  # see `member`

    def member(self, name: str, facts: dict[str, Any]) -> Result:
        """Return the arrays and pieces that are called `ANY/name` as a result of their own, which calls them `ANY`."""
        view = copy.copy(self)
        view.suffix, view.facts = (suffix := f"/{name}"), facts
        view.pieces = {key.removesuffix(suffix): piece for key, piece in self.pieces.items() if key.endswith(suffix)}
        return view

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.guard.files.values())

    @cached_property
    def arrays(self) -> list[str]:
        """Name the arrays that this result holds itself."""
        named = [name.removesuffix("/zarr.json") for name in self.guard.files if name.endswith("/zarr.json")]
        groups = {name.rpartition("/")[0] for name in named}
        return [name for name in named if name not in groups]

    @property
    def store(self) -> Path:
        return self.path.parents[1]

    def has(self, array: str) -> bool:
        return self._has(array + self.suffix)

    def _has(self, array: str) -> bool:
        return array in self.references or array in self.arrays

    def contents(self, piece: str) -> str:
        """Hash a piece, by what it was made from and by its files, to key what is made from it in turn."""
        files: dict[str, list[Any]] = {}
        for array in filter(self._has, self.pieces[piece]["arrays"]):
            held = self._holder(array).guard.files
            files |= {name: entry for name, entry in held.items() if name.startswith(f"{array}/")}
        return digest([self.pieces[piece]["key"], files])

    def inputs(self) -> Iterator[Result]:
        """Yield the results that now have its inputs' keys, as far as they can be read."""
        for key in self.identity["inputs"].values():
            with suppress(StoreError):
                yield Result(locate(self.store, key))

    def predates(self, source: Result, by_time: bool = True) -> bool:
        """Tell whether a result that this one was built on has been replaced since."""
        if source.key in self.built_on:
            return self.built_on[source.key] != source.edition
        return source.made_after(self.created if by_time else math.inf)

    def made_after(self, time: float) -> bool:
        """Tell whether this result is newer than a file of Outcrop 0.1, which has only its `time` to compare."""
        return isinstance(self.edition, str) or self.edition > time

    def replaced_source(self) -> Result | None:
        """Return a result that has taken the place of one that this was built on, directly or not.

        Times alone do not count here, so that a store of Outcrop 0.1 opens as it did until its recipe is run.
        """
        for source in self.inputs():
            if found := source if self.predates(source, by_time=False) else source.replaced_source():
                return found
        return None

    def check_current(self) -> None:
        if source := self.replaced_source():
            raise StoreError(self.outdated_by(source, self.store))

    def outdated_by(self, source: Result, store: object) -> str:
        return (
            f"{self.origin['stage']!r} in {store} is out of date: it was built on {source.origin['stage']!r}, "
            f"which has been made again since. Run {self.origin['recipe']} again."
        )

    def check_in_place(self) -> None:
        """Refuse to go on with a result whose folder now holds another edition."""
        manifest = self.path / "zarr.json"
        if manifest.exists() and manifest.stat().st_mtime_ns == self._written:
            return
        if Result(self.path).edition != self.edition:
            raise StoreError(f"{self.path} was made again while it was in use. Open it, or run the recipe, again.")

    def file(self, name: str) -> Path:
        self.check_in_place()
        self.guard.check(self.path / name)
        return self.path / name

    def raw(self, array: str) -> RawArray:
        from outcrop.pipeline.store.arrays import RawArray

        return RawArray.open(*self._locate(array))

    def cold(self, array: str) -> ColdArray:
        from outcrop.pipeline.store.arrays import ColdArray

        return ColdArray(*self._locate(array))

    def _holder(self, array: str) -> Result:
        if array not in self.references:
            return self
        holder = Result(locate(self.store, self.references[array]))
        if self.predates(holder, by_time=False):
            raise StoreError(self.outdated_by(holder, self.store))
        return holder

    def _locate(self, array: str) -> tuple[Path, Guard]:
        holder = self._holder(array := array + self.suffix)
        return holder.file(f"{array}/zarr.json").parent, holder.guard

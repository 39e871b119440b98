"""A finished result: a Zarr v3 group whose `outcrop` attribute is its manifest."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from outcrop.pipeline.errors import InputError, StoreError
from outcrop.pipeline.store.files import checksum, read_json, to_json

if TYPE_CHECKING:
    from outcrop.pipeline.store.arrays import ColdArray, RawArray

FORMAT = 1
LINKS = "links"  # the index of results that other stores hold


def check_format(found: int, path: Path) -> None:
    if found > FORMAT:
        raise InputError(f"{path} has store format {found}, and this Outcrop reads up to {FORMAT}. Upgrade Outcrop.")


def locate(store: Path, key: str) -> Path:
    """Return a result's folder: in this store, or in the one that it was opened from."""
    own, index = store / "results" / key, store / f"{LINKS}.json"
    links = read_json(index) if index.exists() and not own.is_dir() else {}
    if key not in links:
        return own
    if not (folder := (store / links[key]).resolve() / "results" / key).is_dir():
        raise StoreError(f"{store} uses {folder}, which is gone. Point its `open` stage at that store, and run again.")
    return folder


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
            raise StoreError(f"{path} is missing or damaged. Make it again with `--force {self.stage}`.")
        self.checked.add(path)


def manifest_checksum(manifest: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(to_json({key: manifest[key] for key in manifest if key != "checksum"}).encode())


def _read_manifest(folder: Path) -> dict[str, Any]:
    with suppress(StoreError, KeyError, TypeError, ValueError):
        manifest: dict[str, Any] = read_json(folder / "zarr.json")["attributes"]["outcrop"]
        check_format(manifest["format"], folder)
        if manifest["checksum"] == manifest_checksum(manifest):
            return manifest
    raise StoreError(f"{folder / 'zarr.json'} is missing or damaged. Restore it, or delete its folder and run again.")


class Result:
    def __init__(self, path: Path) -> None:
        manifest = _read_manifest(path)
        self.path = path
        self.key = path.name
        self.identity: dict[str, Any] = manifest["identity"]
        self.use: str = self.identity["use"]
        self.kinds: list[str] = manifest["kinds"]
        self.created: float = manifest["created"]
        self.origin: dict[str, str] = manifest["origin"]
        self.facts: dict[str, Any] = manifest["facts"]
        self.metrics: dict[str, Any] = manifest["metrics"]
        self.user_files: list[str] = manifest["user_files"]
        self.pieces: dict[str, dict[str, Any]] = manifest["pieces"]  # name -> its key, arrays and facts
        self.references: dict[str, str] = manifest["references"]  # array -> key of the result that holds it
        self.guard = Guard(path, manifest["files"], self.origin["stage"])

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.guard.files.values())

    @property
    def arrays(self) -> list[str]:
        """Name the arrays that this result holds itself."""
        return [name.removesuffix("/zarr.json") for name in self.guard.files if name.endswith("/zarr.json")]

    @property
    def store(self) -> Path:
        return self.path.parents[1]

    def has(self, array: str) -> bool:
        return array in self.references or f"{array}/zarr.json" in self.guard.files

    def file(self, name: str) -> Path:
        self.guard.check(self.path / name)
        return self.path / name

    def raw(self, array: str) -> RawArray:
        from outcrop.pipeline.store.arrays import RawArray

        return RawArray.open(*self._locate(array))

    def cold(self, array: str) -> ColdArray:
        from outcrop.pipeline.store.arrays import ColdArray

        return ColdArray(*self._locate(array))

    def _locate(self, array: str) -> tuple[Path, Guard]:
        holder = Result(locate(self.store, self.references[array])) if array in self.references else self
        return holder.file(f"{array}/zarr.json").parent, holder.guard

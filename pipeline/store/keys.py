"""Content keys, and the remembered hashes of input files."""

import os
import time
from collections.abc import Iterable, Set
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.files import checksum, digest
from outcrop.pipeline.base.parameters import Parameters
from outcrop.pipeline.base.sources import Source, find_sources
from outcrop.pipeline.base.urls import Url
from outcrop.pipeline.remote.inputs import RemoteInput
from outcrop.pipeline.store.locks import WORK_NAME
from outcrop.pipeline.store.store import OBJECTS, Store

# A file system's clock ticks coarsely, so a file this fresh could change again and keep its times.
SETTLED_NANOSECONDS = 100_000_000

Keyed = dict[Path, tuple[list[int], str]]  # each file's stamp and checksum


def stamp(path: Path) -> list[int]:
    # The change time catches an edit that puts the modification time back, as `cp -p` and rsync do.
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _is_temporary(path: Path) -> bool:
    return path.parent.name.startswith(f"{OBJECTS}-") and bool(WORK_NAME.fullmatch(path.parent.name))


def _name(place: Path | Url, folder: Path) -> str:
    """Leave out credentials and absolute paths, since a store may be handed on."""
    if isinstance(place, Url):
        return str(replace(place, inside=None)) + (f"::{_name(place.inside, folder)}" if place.inside else "")
    return f"{place.name.split('.', 2)[-1]} from Python" if _is_temporary(place) else os.path.relpath(place, folder)


class Fingerprints:
    """Hashes of input files, remembered by size and times so that a run with nothing to do reads nothing."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._remembered = store.read_index("sources")
        self._seen: Keyed = {}
        self._listed: dict[str, list[Path]] = {}
        self._remote: dict[object, RemoteInput] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A rank is given local copies of remote inputs, and needs no listings of them."""
        return vars(self) | {"_remote": {}}

    def remote(self, source: Source) -> RemoteInput:
        """List a remote input. It is listed once, and that is the version which the run keys and reads."""
        if (key := (repr(source), source.url)) not in self._remote:
            self._remote[key] = RemoteInput.listed(source)
        return self._remote[key]

    def identify(self, parameters: Parameters, exclude: Set[str] = frozenset()) -> dict[str, Any]:
        """Return parameters as JSON, with each file's contents in the place of its path.

        Defaults are left out, so that a key which a later version adds does not orphan stored results.
        """
        values = parameters.model_dump(mode="json", exclude=set(exclude), exclude_defaults=True, by_alias=True)
        for place, source in find_sources(parameters):
            mapping: Any = values
            for key in place:
                mapping = mapping[int(key)] if isinstance(mapping, list) else mapping.setdefault(key, {})
            mapping["path"] = self.contents(source)
        return values

    def contents(self, source: Source) -> str:
        """Hash an input. Inside a folder, names count too: they can say what a file is."""
        if source.url:
            return self.remote(source).contents
        files = source.files()
        self._listed.setdefault(repr(source), files)
        if files == [source.path]:
            return self._hash(source.path) + source.path.suffix.lower()
        root = source.root
        return digest([[os.path.relpath(file, root), self._hash(file)] for file in files])

    def names(self, sources: Iterable[Source], folder: Path) -> dict[str, str]:
        """Return what a recipe in this folder calls some inputs, by the hashes that stand for them in keys."""
        return {self.contents(source): _name(source.url or source.path, folder) for source in sources}

    def _hash(self, path: Path) -> str:
        if path not in self._seen:
            if not path.is_file():
                raise InputError(f"{path} is missing, or is not a plain file. Restore it.")
            name, now = self._store.relative(path), stamp(path)
            settled = time.time_ns() - now[2] > SETTLED_NANOSECONDS
            *old_stamp, value = self._remembered.get(name, [""])
            if old_stamp != now:
                try:
                    value = checksum(path)
                except OSError as error:
                    raise InputError(f"cannot read {path}: {error.strerror}. Check its permissions.") from error
                if settled and not _is_temporary(path):
                    self._remembered[name] = [*now, value]
            self._seen[path] = now, value
        return self._seen[path][1]

    def files(self, parameters: Parameters) -> Keyed:
        return {file: self._seen[file] for _, source in find_sources(parameters) for file in self._listed[repr(source)]}

    def check_unchanged(self, parameters: Parameters) -> None:
        """Refuse to store a result under the key of contents that it may not have read."""
        for _, source in find_sources(parameters):
            files = self._listed[repr(source)]
            same = all(file.exists() and stamp(file) == self._seen[file][0] for file in files)
            if not same or source.files() != files:
                raise InputError(f"{source.path} changed during the run. Run again once it is complete.")

    def save(self) -> None:
        with suppress(OSError):  # they only save time, and a read-only store can still be reused
            self._store.update_index("sources", self._remembered)

"""The stores that results are copied to. A result appears in one whole or not at all, and a stopped copy goes on."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from outcrop.pipeline.base.errors import InputError, StoreError
from outcrop.pipeline.base.files import checksum, digest, sync, to_json
from outcrop.pipeline.base.progress import WAITING, Progress
from outcrop.pipeline.base.threads import Threads
from outcrop.pipeline.base.urls import Url
from outcrop.pipeline.remote.files import AT_ONCE
from outcrop.pipeline.remote.transfers import check_free, for_each_file
from outcrop.pipeline.store.locks import clear
from outcrop.pipeline.store.origins import LocalOrigin, Origin, RemoteStore
from outcrop.pipeline.store.result import FORMAT, LINKS, MANIFEST, Result
from outcrop.pipeline.store.store import MARKER, Store

Sizes = dict[str, int]  # of files, by name


def _is_whole(path: Path, result: Result, name: str) -> bool:
    size, expected = result.guard.files[name]
    return path.is_file() and path.stat().st_size == size and checksum(path) == expected


def _obtain(origin: Origin, result: Result, name: str, path: Path) -> bool:
    """Leave a checked copy of a file at `path`, and tell whether any of it had to be fetched."""
    if _is_whole(path, result, name):
        return False
    begun = path.exists()
    origin.fetch(result, name, path)
    if _is_whole(path, result, name):
        return True
    path.unlink()
    if begun:
        return _obtain(origin, result, name, path)
    raise origin.damaged(result, name)


def _serves_for(held: Result | None, result: Result) -> bool:
    """A result can gain arrays and keep its edition."""
    return bool(held and held.edition == result.edition and result.guard.files.items() <= held.guard.files.items())


def _sizes(result: Result) -> Sizes:
    return {name: size for name, (size, _) in result.guard.files.items()}


class LocalDestination:
    """Unless it is `thorough`, it reads only those files of a result that have changed since they were last checked."""

    def __init__(self, path: Path, thorough: bool = True) -> None:
        self.place, self.store, self._thorough = path, Store(path), thorough

    def create(self) -> None:
        self.store.create()

    def read_index(self, index: str) -> dict[str, Any]:
        return self.store.read_index(index)

    def held(self, key: str) -> Result | None:
        with suppress(StoreError):
            return self.store.find(key)
        return None

    def absent_bytes(self, result: Result) -> int:
        if _serves_for(self.held(result.key), result):
            return 0
        begun = filter(Path.is_file, self.store.path.glob(f"unfinished/{result.key}/copy-*/**/*"))
        return max(0, result.size - sum(path.stat().st_size for path in begun))

    def check_room(self, results: Sequence[Result]) -> None:
        check_free(self.store.path, sum(map(self.absent_bytes, results)), "the copy")

    def _due(self, result: Result) -> tuple[bool, Sizes]:
        """Tell whether the store has this result, and which of its files it lacks."""
        folder, sizes = self.store.folder(result.key), _sizes(result)
        if not _serves_for(self.held(result.key), result):
            return False, sizes
        checked = 0 if self._thorough else (folder / MANIFEST).stat().st_mtime_ns
        doubted = [
            name for name in sizes if not (folder / name).exists() or (folder / name).stat().st_ctime_ns >= checked
        ]
        with Threads(AT_ONCE, "io") as pool:
            whole = list(pool.map(lambda name: _is_whole(folder / name, result, name), doubted))
        if doubted and all(whole) and not self._thorough:
            with suppress(OSError):  # it only saves time, and a read-only store can still be reused
                os.utime(folder / MANIFEST)
        return True, {name: sizes[name] for name, good in zip(doubted, whole, strict=True) if not good}

    def receive(self, origin: Origin, result: Result, progress: Progress) -> Sizes:
        """Add, replace or mend a result. Return the files that were fetched."""
        if self._due(result) == (True, {}):
            return {}
        target, fetched = self.store.folder(result.key), Sizes()
        with self.store.work_on(result.key, partial(progress.say, WAITING), lasting=True) as work:
            (held, due), draft = self._due(result), work / f"copy-{digest(result.guard.files)}"

            def fetch(name: str) -> None:
                if _obtain(origin, result, name, draft / name):
                    fetched[name] = due[name]
                if held:
                    (target / name).parent.mkdir(parents=True, exist_ok=True)
                    (draft / name).replace(target / name)

            for_each_file(fetch, due, origin.at_once, progress)
            if not held:
                draft.mkdir(exist_ok=True)
                (draft / MANIFEST).write_bytes(origin.manifest(result))
                for path in (draft / MANIFEST, *filter(Path.is_dir, draft.rglob("*")), draft):
                    sync(path)
                target.parent.mkdir(exist_ok=True)
                if target.exists():
                    shutil.rmtree(work / "replaced", ignore_errors=True)
                    target.rename(work / "replaced")
                draft.rename(target)
                sync(target.parent)
            clear(work)
        return fetched

    def record(self, names: dict[str, str], costs: dict[str, Any], keys: Sequence[str]) -> None:
        self.store.update_index(LINKS, dict.fromkeys(self.read_index(LINKS).keys() & keys, "."))
        self.store.revise_index("costs", lambda old: costs | old)
        self.store.update_index("names", names)


class RemoteDestination:
    """For each result, `copies/KEY.json` says whose files are being uploaded, and afterwards what versions they got."""

    def __init__(self, url: Url) -> None:
        self.place, self._store = url, RemoteStore(url)
        self._remote, self.read_index = self._store.remote, self._store.read_index
        self._remote.check_writable()
        own = None if self._store.exists else self._remote.stat()
        if own and (not own.is_folder or any(not name.startswith(".") for name in self._remote.children())):
            raise InputError(f"{url} exists and is not an Outcrop store. Name a store, or a new or empty folder.")

    def create(self) -> None:
        if not self._store.exists:
            self._write(MARKER, to_json({"format": FORMAT}).encode())

    def held(self, key: str) -> Result | None:
        with suppress(StoreError):
            return self._store.find(key)
        return None

    def check_room(self, results: Sequence[Result]) -> None:
        """No file system says how much room it has."""

    def _write(self, name: str, text: bytes) -> None:
        with tempfile.NamedTemporaryFile() as file:
            file.write(text)
            file.flush()
            self._remote.put(name, Path(file.name))

    def _listing(self, result: Result) -> dict[str, list[Any]]:
        folder = f"results/{result.key}"
        return {name[len(folder) + 1 :]: [*entry[:2]] for name, entry in self._remote.files(folder).items()}

    def receive(self, origin: Origin, result: Result, progress: Progress) -> Sizes:
        """Add, replace or mend a result. Return the files that were uploaded."""
        folder, note_name, note = f"results/{result.key}/", f"copies/{result.key}.json", {}
        with suppress(StoreError):
            note = self._store.read_json(note_name) or {}
        old, there, files = self.held(result.key), self._listing(result), digest(result.guard.files)
        held, versions = _serves_for(old, result), note.get("versions", {}) if note.get("files") == files else {}
        if not held and (MANIFEST in there or note.get("files") != files):
            if MANIFEST in there:
                self._remote.remove(folder + MANIFEST)
            stale = dict.fromkeys(there.keys() & {*result.guard.files, *(old.guard.files if old else ())}, 0)
            for_each_file(lambda name: self._remote.remove(folder + name), stale, self._remote.at_once, progress)
            self._write(note_name, to_json({"files": files}).encode())
            there, versions = {}, {}
        due = {
            name: size
            for name, size in _sizes(result).items()
            if name not in there or there[name][0] != size or versions.get(name, there[name]) != there[name]
        }
        at_once = min(origin.at_once, self._remote.at_once)
        for_each_file(lambda name: self._upload(origin, result, name), due, at_once, progress)
        if due or not held:
            there = self._listing(result)
            if wrong := [name for name, size in _sizes(result).items() if there.get(name, [None])[0] != size]:
                raise StoreError(f"{self._remote.url_of(folder + wrong[0])} did not arrive whole. Copy again.")
            self._write(note_name, to_json({"files": files, "versions": there}).encode())
        if not held:
            self._write(folder + MANIFEST, origin.manifest(result))
        return due

    def _upload(self, origin: Origin, result: Result, name: str) -> None:
        if isinstance(origin, LocalOrigin):
            return self._remote.put(f"results/{result.key}/{name}", result.file(name))
        with tempfile.TemporaryDirectory(prefix="outcrop-") as folder:
            _obtain(origin, result, name, path := Path(folder, "file"))
            self._remote.put(f"results/{result.key}/{name}", path)

    def record(self, names: dict[str, str], costs: dict[str, Any], keys: Sequence[str]) -> None:
        for index, entries in (("costs", costs), ("names", names)):
            if (old := self.read_index(index)) | entries != old:
                self._write(f"{index}.json", to_json(old | entries).encode())

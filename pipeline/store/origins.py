"""The stores that results are copied from: one on a disk, or one at a URL. What a remote one says is not trusted."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from outcrop.pipeline.base.errors import InputError, StoreError, suggest
from outcrop.pipeline.base.files import sync
from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.base.urls import Url
from outcrop.pipeline.remote.failures import ChangedError, MissingError
from outcrop.pipeline.remote.files import AT_ONCE, Entry, Remote
from outcrop.pipeline.remote.transfers import check_name, download
from outcrop.pipeline.store.locks import WORK_NAME
from outcrop.pipeline.store.result import MANIFEST, Result, check_format, locate, parse_manifest
from outcrop.pipeline.store.store import MARKER, Store

MOST_JSON_BYTES = 64 * MIB


class OutdatedError(StoreError):
    """A result was built on one that has been made again since."""


class Origin:
    place: Path | Url
    at_once = AT_ONCE

    def read_index(self, index: str) -> dict[str, Any]:
        raise NotImplementedError

    def find(self, key: str, user: Result | None = None) -> Result | None:
        """`user` is the result that names the key."""
        raise NotImplementedError

    def manifest(self, result: Result) -> bytes:
        raise NotImplementedError

    def fetch(self, result: Result, name: str, path: Path) -> None:
        """Complete the copy of one of a result's files. The caller checks it."""
        raise NotImplementedError

    def damaged(self, result: Result, name: str) -> StoreError:
        raise NotImplementedError

    def names(self) -> list[str]:
        return [name for name, key in self.read_index("names").items() if self.find(key)]

    def named(self, name: str) -> Result:
        if (key := self.read_index("names").get(name)) and (result := self.find(key)):
            return result
        raise InputError(f"{self.place} has no result named {name!r}. {suggest(name, self.names())}")

    def with_needs(self, result: Result) -> list[Result]:
        """Return a result after all that it was built on. Only those whose arrays it uses have to be there."""
        found: dict[str, Result | None] = {}

        def visit(user: Result) -> None:
            found[user.key] = None
            for key in dict.fromkeys([*user.identity["inputs"].values(), *user.references.values()]):
                if not (source := self.find(key, user)):
                    if key in user.references.values():
                        raise StoreError(f"{self.place} lacks {key}, whose arrays {user.key} uses. Restore it there.")
                elif user.predates(source, by_time=False):
                    raise OutdatedError(user.outdated_by(source, self.place))
                elif key not in found:
                    visit(source)
            del found[user.key]
            found[user.key] = user

        visit(result)
        return list(filter(None, found.values()))


class LocalOrigin(Origin):
    def __init__(self, path: Path) -> None:
        self.place, self.store = path, Store.existing(path)

    def read_index(self, index: str) -> dict[str, Any]:
        return self.store.read_index(index)

    def find(self, key: str, user: Result | None = None) -> Result | None:
        folder = locate(user.store if user else self.store.path, key)
        return _checked(Result(folder), folder) if WORK_NAME.fullmatch(key) and folder.is_dir() else None

    def manifest(self, result: Result) -> bytes:
        text = (result.path / MANIFEST).read_bytes()
        result.check_in_place()
        return text

    def fetch(self, result: Result, name: str, path: Path) -> None:
        if not (result.path / name).is_file():
            raise self.damaged(result, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        sync(shutil.copyfile(result.path / name, path))

    def damaged(self, result: Result, name: str) -> StoreError:
        return result.guard.damaged(result.path / name)


class RemoteStore(Origin):
    """It is laid out as a store on a disk. A result is there once its manifest is.

    Its results hold only their manifests. Their paths are those that they would have in the store `cache`.
    """

    def __init__(self, url: Url, cache: Path = Path()) -> None:
        self.place, self.remote, self.cache = url, Remote(url), cache
        self.at_once = self.remote.at_once
        self._found: dict[str, tuple[Result, bytes] | None] = {}
        if (marker := self.read_json(MARKER)) is not None:
            if not isinstance(marker.get("format"), int):
                raise StoreError(f"{url / MARKER} is damaged. Restore it.")
            check_format(marker["format"], url)
        self.exists = marker is not None

    @classmethod
    def existing(cls, url: Url, cache: Path = Path()) -> "RemoteStore":
        if not (store := cls(url, cache)).exists:
            raise InputError(f"{url} is not an Outcrop store. Give a URL that `outcrop copy` has written to.")
        return store

    def read_json(self, name: str) -> dict[str, Any] | None:
        if (text := self.remote.read(name, MOST_JSON_BYTES)) is None:
            return None
        with suppress(ValueError):
            if isinstance(value := json.loads(text), dict):
                return value
        raise StoreError(f"{self.remote.url_of(name)} is damaged. Restore it, or delete it and copy there again.")

    def read_index(self, index: str) -> dict[str, Any]:
        return self.read_json(f"{index}.json") or {}

    def find(self, key: str, user: Result | None = None) -> Result | None:
        if not (isinstance(key, str) and WORK_NAME.fullmatch(key)):
            raise StoreError(f"{self.place} names the result {key!r}, which is no key. Copy there again.")
        if key not in self._found:
            url = self.remote.url_of(name := f"results/{key}/{MANIFEST}")
            text = self.remote.read(name, MOST_JSON_BYTES)
            self._found[key] = None if text is None else (self._parse(key, text, url), text)
        return found[0] if (found := self._found[key]) else None

    def results(self) -> list[Result]:
        keys = (name.removeprefix("results/") for name in self.remote.children("results"))
        return list(filter(None, map(self.find, filter(WORK_NAME.fullmatch, keys))))

    def _parse(self, key: str, text: bytes, url: Url) -> Result:
        with suppress(KeyError, TypeError, ValueError, AttributeError):
            if manifest := parse_manifest(text, url):
                return _checked(Result(self.cache / "results" / key, manifest), url)
        raise StoreError(f"{url} is damaged. Copy the result there again.")

    def manifest(self, result: Result) -> bytes:
        found = self._found[result.key]
        assert found, "it came from `find`"
        return found[1]

    def fetch(self, result: Result, name: str, path: Path) -> None:
        try:
            download(self.remote, f"results/{result.key}/{name}", Entry(result.guard.files[name][0], None), path)
        except (MissingError, ChangedError):
            raise self.damaged(result, name) from None

    def damaged(self, result: Result, name: str) -> StoreError:
        return StoreError(
            f"{self.remote.url_of(f'results/{result.key}/{name}')} is missing or damaged, or was replaced just now. "
            "Try again; if it fails again, copy the result there again."
        )


def _checked(result: Result, place: Path | Url) -> Result:
    for name in result.guard.files:
        check_name(name, place)
    return result

"""List, read and write the files at and below a URL."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

import xxhash

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.files import digest
from outcrop.pipeline.base.sizes import MIB, ceil_div, round_up
from outcrop.pipeline.base.urls import Url
from outcrop.pipeline.remote.failures import ChangedError, MissingError, TransferError, explained
from outcrop.pipeline.remote.file_systems import BLOCK, BUCKETS, connect

MOST_PARTS = 10_000  # of an upload to S3
AT_ONCE = 4
TRIES = 3  # in a row that bring no byte
MD5 = re.compile(r"(?!0+\b)[0-9a-f]{32}(-\d+)?")  # of a file, or of its parts


class Entry(NamedTuple):
    size: int | None  # a web server may not say
    version: str | None  # it changes whenever the contents do. Times do not count: they are coarse, and can be set
    is_folder: bool = False


class Remote:
    """Names are relative to the URL, and "" is the URL itself."""

    def __init__(self, url: Url) -> None:
        self.url, self.is_bucket = url, url.protocol in BUCKETS and not url.inside
        archive = Remote(url.inside).stat() if isinstance(url.inside, Url) else None
        self._archive_version = archive and archive.version
        with explained(url):
            self._system, self._path = connect(url)
        self.at_once = AT_ONCE if self._system.async_impl else 1  # the others may share one connection

    def url_of(self, name: str) -> Url:
        return self.url / (quote(name, "/=") if self.url.is_http else name)

    def _path_of(self, name: str) -> str:
        if self.url.is_http:
            return self.url_of(name).text
        return f"{self._path.rstrip('/')}{'/' * bool(self._path)}{name}" if name else self._path

    def _entry(self, name: str, info: dict[str, Any]) -> Entry:
        if info["type"] == "directory" or (self.url.is_http and urlsplit(info["url"]).path.endswith("/")):
            return Entry(0, None, True)
        tag = str(info.get("ETag") or info.get("etag") or "").strip('"')
        if self.url.inside:
            version = self._archive_version and digest([self._archive_version, self.url_of(name).place])
        elif self.is_bucket and (MD5.fullmatch(tag) or info.get("md5Hash")):
            version = info.get("md5Hash") or tag
        elif re.fullmatch(r"(0{32}(-1)?)?", tag) or tag.startswith("W/") or (self.url.query and not MD5.fullmatch(tag)):
            version = None
        else:  # such a tag only tells the versions of one URL apart
            version = digest([str(self.url_of(name)), tag])
        return Entry(info["size"], version)

    def stat(self, name: str = "") -> Entry | None:
        with suppress(MissingError), explained(self.url_of(name)):
            return self._entry(name, self._system.info(self._path_of(name)))
        return None

    def children(self, folder: str = "") -> dict[str, Entry]:
        if not self.url.is_http:
            return self._listed(folder, self._system.ls)
        start = self.url_of(folder).text.rstrip("/") + "/"  # fsspec takes the links of a page
        with suppress(MissingError), explained(self.url_of(folder)):
            names = {unquote(link.removeprefix(start).rstrip("/")) for link in self._system.ls(start, detail=False)}
            own = (f"{folder}/{name}".lstrip("/") for name in names if re.fullmatch(r"(?!\.+$)[^/?#]+", name))
            return {name: entry for name in own if (entry := self.stat(name))}
        return {}

    def files(self, folder: str = "") -> dict[str, Entry]:
        """Return all files below a folder."""
        if not self.url.is_http:
            return self._listed(folder, lambda path, detail: self._system.find(path, detail=detail).values())
        found = self.children(folder).items()
        return {
            k: v for name, entry in found for k, v in (self.files(name) if entry.is_folder else {name: entry}).items()
        }

    def _listed(self, folder: str, call: Any) -> dict[str, Entry]:
        start, found = len(self._path_of("x")) - 1, {}
        with suppress(MissingError), explained(self.url_of(folder), "list"):
            for info in call(self._path_of(folder), detail=True):
                name = info["name"][start:].rstrip("/" if info["type"] == "directory" else "")
                if name != folder and name and not name.endswith(("/", "_$folder$")):  # those only mark a folder
                    found[name] = self._entry(name, info)
        return found

    def blocks(self, name: str, entry: Entry, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        """Yield a file's bytes, going on after a dropped connection. A bucket gives only the entry's version."""
        stop, failures = entry.size if stop is None else stop, 0
        while stop is None or start < stop:
            try:
                for block in self._read_on(name, entry, start, stop):
                    start, failures = start + len(block), 0
                    yield block
                if stop is None or start == stop:
                    return
                raise ChangedError.of(self.url_of(name))
            except TransferError:
                if (failures := failures + 1) == TRIES:
                    raise

    def _read_on(self, name: str, entry: Entry, start: int, stop: int | None) -> Iterator[bytes]:
        with explained(self.url_of(name)), self._open(name, start) as file:
            # s3fs sends the ETag that it saw here with each request.
            found = self._entry(name, file.details) if self.is_bucket else entry
            if found.size != entry.size or entry.version not in (None, found.version):
                raise ChangedError.of(self.url_of(name))
            while file.tell() < start and file.read(min(BLOCK, start - file.tell())):
                pass
            while start != stop and (block := file.read(BLOCK if stop is None else min(BLOCK, stop - start))):
                start += len(block)
                yield block

    def _open(self, name: str, start: int) -> Any:
        """Return a file that stands at `start`; or at 0, from a web server that serves no ranges."""
        path = self._path_of(name)
        if not self.url.is_http:
            file = self._system.open(path, **{"cache_type": "none"} if self.is_bucket else {})
            file.seek(start)
            return file
        if start:
            with suppress(ValueError):
                file = self._system.open(path, cache_type="none")
                file.seek(start)
                file.read(1)
                file.seek(start)
                return file
        return self._system.open(path, block_size=0)

    def read(self, name: str, most: int) -> bytes | None:
        """Return a small file, or None if there is none."""
        if not (entry := self.stat(name)) or entry.is_folder:
            return None
        found = bytearray()
        for block in self.blocks(name, entry):
            if len(found := found + block) > most:
                raise InputError(f"{self.url_of(name)} is too large to be a file of Outcrop's. Check the URL.")
        return bytes(found)

    def identify(self, name: str, entry: Entry) -> tuple[int, str]:
        """Return a file's size and version. One that has no version is read, for its checksum."""
        if entry.version and entry.size is not None:
            return entry.size, entry.version
        size, running = 0, xxhash.xxh3_128()
        for block in self.blocks(name, entry):
            size += len(block)
            running.update(block)
        return size, running.hexdigest()

    def check_writable(self) -> None:
        if self.url.is_http or self.url.inside:
            raise InputError(f"{self.url} can only be read. Name a path, or a URL such as s3://bucket/name.")

    def put(self, name: str, file: Path) -> None:
        """Upload a file, which appears whole or not at all."""
        system, path = self._system, self._path_of(name)
        with explained(self.url_of(name), "write"):
            if self.is_bucket:  # where making a folder would make the bucket
                part = max(BLOCK, round_up(ceil_div(file.stat().st_size, MOST_PARTS), MIB))
                system.put_file(str(file), path, chunksize=part)
            else:
                folder, _, last = path.rpartition("/")
                system.makedirs(folder, exist_ok=True)
                system.put_file(str(file), partial := f"{folder}/.partial.{last}")
                system.mv(partial, path)

    def remove(self, name: str) -> None:
        with suppress(MissingError), explained(self.url_of(name), "remove"):
            self._system.rm_file(self._path_of(name))

"""URLs that a user gives. Only `Url.text` has the credentials that may be written in one."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

# With one slash, as `Path` leaves it; or after other protocols, as in fsspec's `simplecache::s3://`.
URL = re.compile(r"\s*(?:\w+::)*([a-z][a-z0-9+.-]+):/", re.IGNORECASE)
# `user:password@`, where a password may have slashes, as a key of AWS does, but `host:8080/a@b` has none.
LOGIN = re.compile(r"(?<=:/)(/?)((?:(?:[A-Z0-9]{16,}:|[^/\s:]*:(?!\d+/|:))\S*?)?[^/\s]*)@(?![^/\s]*@)")
# Outside HTTP, a `?` that starts no `name=` is a wildcard.
QUERY = re.compile(r"((?i:https?):/[^\s?#]*|:/\S*?(?=\?[\w.%-]+=))[?#](\S*?)(?=::[a-z]|['\",.\]}]*(?:\s|$))")
LINK = re.compile(r"::(?![0-9a-f:]*\])")  # between the links of a chain, and not in an IPv6 address
LOCAL = re.compile(r"(?:file|local)://(?:localhost(?=/))?", re.IGNORECASE)
CACHES = ("simplecache", "filecache", "blockcache", "cached")
ALIASES = {"s3a": "s3", "gcs": "gs"}


def redacted(text: str) -> str:
    """Take the passwords and queries out of any URLs in a text."""
    return QUERY.sub(r"\1", LOGIN.sub(r"\1", text))


@dataclass(frozen=True, repr=False)
class Url:
    """It prints without credentials. In a chain such as `zip://edges.csv::s3://b/a.zip`, the first link is the path."""

    protocol: str
    place: str  # the host or bucket, and the path
    login: str = ""
    query: str = ""
    inside: "Url | Path | None" = None  # the archive that holds it

    def __repr__(self) -> str:
        return f"{self.protocol}://{self.place}" + f"::{self.inside}" * bool(self.inside)

    @property
    def text(self) -> str:
        own = f"{self.protocol}://{self.login}{'@' * bool(self.login)}{self.place}{'?' * bool(self.query)}{self.query}"
        return own + f"::{self.inside.text if isinstance(self.inside, Url) else self.inside}" * bool(self.inside)

    @property
    def is_http(self) -> bool:
        return self.protocol in ("http", "https")

    @property
    def parts(self) -> list[str]:
        return self.place.rstrip("/").split("/")

    @property
    def name(self) -> str:
        return unquote(self.parts[-1]) if self.is_http else self.parts[-1]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    def at(self, *parts: str) -> "Url":
        return Url(self.protocol, "/".join(parts), self.login, self.query, self.inside)

    def __truediv__(self, name: str) -> "Url":
        return self.at(*self.parts * bool(self.place), name) if name else self

    def with_stem(self, stem: str) -> "Url":
        return self.at(*self.parts[:-1], stem + self.suffix)

    def secrets(self) -> list[str]:
        """List what a library's message must not repeat, the longest first."""
        values = (pair.partition("=")[2] for pair in self.query.split("&"))
        found = [self.login, self.login.partition(":")[2], self.query, *(each for each in values if len(each) > 7)]
        found += self.inside.secrets() if isinstance(self.inside, Url) else []
        return sorted({*found, *map(unquote, found)} - {""}, key=len, reverse=True)


def parse_url(value: Any, folder: Path) -> Any:
    """Return a URL as a `Url`, a `file://` URL as its path, and any other value as it is.

    fsspec's caches are left out of a chain: they could serve an old version, and Outcrop keeps its own copy.
    """
    if not isinstance(value, str | os.PathLike) or not URL.match(text := os.fspath(value).strip()):
        return value
    found: Url | Path | None = None
    for link in reversed(LINK.split(text)):
        if link.partition(":")[0] in CACHES:
            continue
        link = re.sub(r"^([\w+.-]+):/(?!/)", lambda start: f"{start[1]}://" + "/" * (start[1] == "file"), link)
        if found is None and (LOCAL.match(link) or "://" not in link):
            found = folder / os.path.expanduser(_local_part(link))
        else:
            found = _parse_link(link, found)
    return found


def _local_part(link: str) -> str:
    """fsspec takes such a path as it is written, and `Path.as_uri` quotes it."""
    path = LOCAL.sub("", link, 1)
    return path if os.path.lexists(path) else unquote(path)


def _parse_link(link: str, inside: Url | Path | None) -> Url:
    protocol, _, place = link.partition("://")
    protocol, login, query = ALIASES.get(protocol.lower(), protocol.lower()), "", ""
    if start := re.search(r"\?" if protocol in ("http", "https") else r"\?(?=[\w.%-]+=)", place):
        place, query = place[: start.start()], place[start.end() :]
    if not inside and (found := LOGIN.match(f"://{place}", 2)):
        login, place = found[2], f"://{place}"[found.end() :]
    return Url(protocol, place, login, query, inside)

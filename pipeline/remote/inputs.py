"""A remote input: the files that it stands for, which key it, and a local copy of just those versions."""

import os
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path, PurePosixPath

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.files import checksum, digest
from outcrop.pipeline.base.progress import Progress
from outcrop.pipeline.base.sources import WILDCARD, Source, check_glob, natural_order
from outcrop.pipeline.base.threads import Threads
from outcrop.pipeline.base.urls import Url
from outcrop.pipeline.remote.failures import ChangedError, MissingError
from outcrop.pipeline.remote.files import Entry, Remote
from outcrop.pipeline.remote.previews import download_headers, make_sparse
from outcrop.pipeline.remote.transfers import check_name, download, for_each_file

DOWNLOAD = "download"  # how the key of a local copy begins
FEW_FILES = 16  # as in a data set, where each is a table of its own
FINISHED = 1_000_000_000  # the modification time of a whole download, which any edit moves


def _below(remote: Remote, pattern: list[str]) -> dict[str, Entry]:
    """List a folder. A glob such as `s3://bucket/*.csv` must not go through the whole bucket."""
    if not pattern or pattern[0] == "**":
        return remote.files()
    found = {name: entry for name, entry in remote.children().items() if fnmatchcase(name, pattern[0])}
    with Threads(remote.at_once, "io") as pool:
        inner = pool.map(remote.files, [name for name in found if found[name].is_folder])
        return {name: entry for each in (found, *inner) for name, entry in each.items() if not entry.is_folder}


def _list(source: Source, url: Url) -> tuple[Remote, dict[str, Entry], list[str]]:
    """Return a file or a folder, the input's files by their names in it, and the rest of the input's path."""
    own, pattern, rest = (remote := Remote(url)).stat(), list[str](), list[str]()
    if own and source.reaches_above() and len(url.parts) > 1:
        remote, rest = Remote(url.at(*url.parts[:-1])), [url.name]
    elif own and not own.is_folder:
        return remote, {"": own}, []
    elif not own:
        if (first := next((at for at, part in enumerate(url.parts) if WILDCARD.search(part)), None)) is None:
            raise MissingError(f"{url} does not exist. Check the URL.")
        check_glob(url, pattern := url.parts[first:])
        remote, rest = Remote(url.at(*url.parts[:first])), pattern
    found = _below(remote, pattern)
    folders = {str(parent) for name in found for parent in PurePosixPath(name).parents}
    names = sorted(source.choose({name for name in found if found[name].size or name not in folders}, pattern))
    for name in names:
        check_name(name, url)
        if name in folders:
            raise InputError(f"{remote.url_of(name)} is both a file and a folder. Remove or rename one.")
    if not names:
        raise InputError(f"{url} has no files. Check the URL.")
    return remote, {name: found[name] for name in names}, rest


@dataclass(frozen=True)
class RemoteInput:
    source: Source
    url: Url
    remote: Remote
    entries: dict[str, Entry]
    rest: list[str]
    identities: dict[str, tuple[int, str]]  # each file's size, and its version or checksum

    @classmethod
    def listed(cls, source: Source) -> "RemoteInput":
        assert source.url, "it is remote"
        remote, entries, rest = _list(source, source.url)
        with Threads(remote.at_once, "io") as pool:
            found = pool.in_order(lambda name: remote.identify(name, entries[name]), entries, 2 * remote.at_once)
            identities = dict(zip(entries, found, strict=True))
        return cls(source, source.url, remote, entries, rest, identities)

    @property
    def contents(self) -> str:
        """Stand for its contents in a key. As on a disk, only the names inside a folder and a file's suffix count."""
        if self.source.reaches_above():  # its own name says which of the files to start from
            return digest([self.identities, self.rest])
        return digest(self.identities) + self.url.suffix.lower() * ("" in self.entries)

    @cached_property
    def key(self) -> str:
        """Name its local copy, which inputs with the same files share."""
        return f"{DOWNLOAD}-{digest([self.identities, str(self.remote.url)])}"

    def root(self, folder: Path) -> Path:
        """Return the copy of the remote file or folder. It keeps its name, which readers and messages go by."""
        name = self.remote.url.name.replace("/", "_")
        return folder / "whole" / (name if name.strip(".") else "files")

    def missing(self, folder: Path) -> dict[str, int]:
        """Return the sizes of the files that are still to be downloaded."""
        root, sizes = self.root(folder), {name: size for name, (size, _) in self.identities.items()}
        found = {name: (root / name).stat() for name in sizes if (root / name).is_file()}
        whole = {name for name, each in found.items() if (each.st_size, each.st_mtime) == (sizes[name], FINISHED)}
        return {name: size for name, size in sizes.items() if name not in whole}

    def missing_bytes(self, folder: Path) -> int:
        return sum(self.missing(folder).values()) - sum(path.stat().st_size for path in folder.glob("partial/*"))

    def download(self, folder: Path, progress: Progress) -> None:
        """Complete the copy in a folder that the caller owns."""

        def fetch(name: str) -> None:
            entry, partial, path = self.entries[name], folder / "partial" / digest(name), self.root(folder) / name
            download(self.remote, name, entry, partial, progress)
            if not (entry.version and entry.size is not None) and checksum(partial) != self.identities[name][1]:
                raise ChangedError.of(self.remote.url_of(name))
            os.utime(partial, (FINISHED, FINISHED))
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.replace(path)

        try:
            for_each_file(fetch, self.missing(folder), self.remote.at_once, progress)
            if _list(self.source, self.url)[1] != self.entries:
                raise ChangedError.of(self.url)
        except MissingError:
            raise ChangedError.of(self.url) from None

    def preview(self, folder: Path, progress: Progress, sample: bool) -> None:
        """Make files of the right names and sizes that hold only their headers; with `sample`, the first rows too."""
        first = min(self.entries, key=natural_order)
        for name, (size, _) in self.identities.items():
            make_sparse(self.root(folder) / name, size)

        def fetch(name: str) -> None:
            deep = sample and (name == first or len(self.entries) <= FEW_FILES)
            download_headers(self.remote, name, self.entries[name], self.root(folder) / name, deep)

        for_each_file(fetch, dict.fromkeys(self.source.with_headers(self.entries), 0), self.remote.at_once, progress)

    def local(self, source: Source, folder: Path) -> Source:
        """Return an input of these files, with the path of their copy."""
        copy = source.copied_to((root := self.root(folder)).joinpath(*self.rest))
        if outside := next((each for each in copy.files() if not each.resolve().is_relative_to(root.resolve())), None):
            raise InputError(f"{self.url} names {outside}, which is no part of it. Move that file into its folder.")
        return copy

"""The inputs that a recipe names: a file, a folder or a glob, on a disk or at a URL."""

import operator
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from heapq import heappop, heappush
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import PrivateAttr, ValidationInfo, model_validator

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.parameters import Location, Parameters, recipe_folder
from outcrop.pipeline.base.urls import Url, parse_url

T = TypeVar("T")

HIDDEN = (".", "_")  # as Spark and Hadoop mark what is not data: `_SUCCESS`, `_temporary`, `.part-0.crc`
WILDCARD = re.compile(r"[*?[]")


def matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Tell whether `_find_files` would take a file, from its path below the root alone."""
    if not (parts and pattern):
        return not pattern and not any(part.startswith(HIDDEN) for part in parts)
    if parts[0].startswith(HIDDEN):
        return False
    if pattern[0] == "**":
        return matches(parts, pattern[1:]) or matches(parts[1:], pattern)
    return fnmatchcase(parts[0], pattern[0]) and matches(parts[1:], pattern[1:])


def natural_order(file: Path | str) -> tuple[str, Path]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(24), str(file)), Path(file)


def check_glob(path: Path | Url, pattern: Sequence[str]) -> None:
    if any("**" in part and part != "**" for part in pattern):
        raise InputError(f"{path} is not a valid glob: `**` stands for folders, as in `**/*.csv`. Mend it.")


def _find_files(root: Path, pattern: tuple[str, ...]) -> list[Path]:
    """Return the files that a glob matches, and those in the folders that it matches.

    Links are followed, unless they lead back to a folder above. What can be reached in several ways is taken once, by
    the way with the fewest links.
    """
    top = root.resolve()
    queue = [(0, root, top, pattern)]  # the links crossed, a path, where it really is, and what is left to match
    seen: set[tuple[Path, tuple[str, ...]]] = set()
    files: dict[Path, Path] = {}
    while queue:
        links, path, real, left = heappop(queue)
        if (real, left) in seen:
            continue
        seen.add((real, left))
        if not os.path.isdir(path):
            if not left:
                files[real] = path
            continue
        part, rest = (left[0], left[1:]) if left else ("*", ())
        if part == "**":
            heappush(queue, (links, path, real, rest))
            part, rest = "*", left
        for entry in _entries(path):
            if fnmatchcase(entry.name, part) and not entry.name.startswith(HIDDEN):
                linked = entry.is_symlink()
                target = Path(os.path.realpath(entry)) if linked else real / entry.name
                if not (linked and (real.is_relative_to(target) or top.is_relative_to(target))):
                    heappush(queue, (links + linked, path / entry.name, target, rest))
    return list(files.values())


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}. Check its permissions.") from error


class Source(Parameters):
    """An input, written as a path or as a mapping with `path`. Its contents, not its name, key a result.

    If it has a `url`, its `path` only tells its name. A stage that estimates or runs is given a local copy instead.
    """

    path: Location

    _url: Url | None = PrivateAttr(default=None)

    @model_validator(mode="wrap")
    @classmethod
    def _from_path(cls, value: Any, validate: Callable[[Any], Self], info: ValidationInfo) -> Self:
        if isinstance(value, Source):
            return validate(value)
        keys = value if isinstance(value, dict) else {"path": value}
        if not isinstance(path := parse_url(keys.get("path"), recipe_folder(info)), Url):
            return validate(keys | {"path": path} if "path" in keys else keys)
        source = validate(keys | {"path": Path(os.devnull, path.name)})  # where no file can be
        source._url = path
        return source

    @property
    def url(self) -> Url | None:
        return self._url

    def copied_to(self, path: Path) -> Self:
        copy = self.model_copy(update={"path": path})
        copy._url = None
        return copy

    def reaches_above(self) -> bool:
        """Tell whether it also reads files that lie beside its path."""
        return False

    def choose(self, names: Collection[str], pattern: Sequence[str]) -> list[str]:
        """Do for the listing of a remote folder what `files` does on a disk. These files are keyed and downloaded."""
        return [name for name in names if matches(name.split("/"), pattern)]

    def with_headers(self, names: Collection[str]) -> Collection[str]:
        """Return those of the chosen files that an estimate looks into."""
        return names

    @property
    def root(self) -> Path:
        """Return the folder below which the files lie."""
        return next(path for path in (self.path, *self.path.parents) if path.is_dir())

    def files(self) -> list[Path]:
        """Return the files that it stands for, in order, with `part-2` before `part-10`."""
        if self.path.is_file():
            return [self.path]
        root = self.root
        pattern = self.path.relative_to(root).parts
        if pattern and not WILDCARD.search("".join(pattern)):
            raise InputError(f"{self.path} does not exist. Check the path; paths are relative to the recipe.")
        check_glob(self.path, pattern)
        files = _find_files(root, pattern)
        if not files:
            raise InputError(f"{self.path} has no files. Check the path; paths are relative to the recipe.")
        return sorted(files, key=natural_order)

    def takes_in_url(self, url: Url) -> bool:
        """Tell whether a remote file would be among its files once written."""
        if not self.url or (self.url.protocol, self.url.inside) != (url.protocol, url.inside):
            return False
        own = self.url.parts[: -1 if self.reaches_above() else None]
        fixed = next((at for at, part in enumerate(own) if WILDCARD.search(part)), len(own))
        return url.parts == own or (url.parts[:fixed] == own[:fixed] and matches(url.parts[fixed:], own[fixed:]))

    def takes_in(self, file: Path) -> bool:
        """Tell whether a file is among its files, or would be once written."""
        if self.url:
            return False
        with suppress(InputError):
            if file.resolve() in map(Path.resolve, self.files()):
                return True
        return not self.path.is_file() and (file.is_relative_to(self.path) or file.match(str(self.path)))


def find_sources(parameters: Parameters) -> Iterator[tuple[tuple[str, ...], Source]]:
    """Yield every input under `parameters`, with the keys that lead to it."""
    if isinstance(parameters, Source):
        yield (), parameters
    for key, value in (*parameters, *parameters.implied_sources()):
        if isinstance(value, Parameters):
            yield from (((key, *place), source) for place, source in find_sources(value))
        elif isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            inner = (each for each in items if isinstance(each[1], Parameters))
            yield from (((key, str(at), *place), source) for at, item in inner for place, source in find_sources(item))


def with_sources(value: T, replace: Callable[[Source], Source]) -> T:
    """Return parameters in which each input is replaced. What has no replaced input in it stays the same object."""
    if isinstance(value, list | tuple):
        items = [with_sources(item, replace) for item in value]
        return value if all(map(operator.is_, items, value)) else type(value)(items)
    if isinstance(value, dict):
        old = list(value.values())
        return value if (new := with_sources(old, replace)) is old else type(value)(zip(value, new, strict=True))
    if not isinstance(value, Parameters):
        return value
    changed = {key: new for key, old in value if (new := with_sources(old, replace)) is not old}
    copy = value.model_copy(update=changed) if changed else value
    return replace(copy) if isinstance(copy, Source) else copy  # type: ignore[return-value]

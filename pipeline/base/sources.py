"""The inputs that a recipe names: a file, a folder or a glob."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from heapq import heappop, heappush
from pathlib import Path
from typing import Any

from pydantic import model_validator

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.parameters import Location, Parameters

HIDDEN = (".", "_")  # as Spark and Hadoop mark what is not data: `_SUCCESS`, `_temporary`, `.part-0.crc`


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
    """An input, written as a path or as a mapping with `path`. Its contents, not its name, key a result."""

    path: Location

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Source) else {"path": value}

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
        if pattern and not re.search(r"[*?[]", "".join(pattern)):
            raise InputError(f"{self.path} does not exist. Check the path; paths are relative to the recipe.")
        if any("**" in part and part != "**" for part in pattern):
            raise InputError(f"{self.path} is not a valid glob: `**` stands for folders, as in `**/*.csv`. Mend it.")
        files = _find_files(root, pattern)
        if not files:
            raise InputError(f"{self.path} has no files. Check the path; paths are relative to the recipe.")
        return sorted(files, key=lambda file: (re.sub(r"\d+", lambda digits: digits[0].zfill(24), str(file)), file))

    def takes_in(self, file: Path) -> bool:
        """Tell whether a file is among its files, or would be once written."""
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
        elif isinstance(value, list | tuple):
            inner = (each for each in enumerate(value) if isinstance(each[1], Parameters))
            yield from (((key, str(at), *place), source) for at, item in inner for place, source in find_sources(item))

"""The inputs that a recipe names: a file, a folder or a glob."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import model_validator

from outcrop.pipeline.errors import InputError
from outcrop.pipeline.parameters import Location, Parameters

HIDDEN = (".", "_")  # as Spark and Hadoop mark what is not data: `_SUCCESS`, `_temporary`, `.part-0.crc`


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
        pattern = self.path.relative_to(root).as_posix()
        if root != self.path and not re.search(r"[*?[]", pattern):
            raise InputError(f"{self.path} does not exist. Check the path; paths are relative to the recipe.")
        try:
            matches = [root] if root == self.path else list(root.glob(pattern))
        except ValueError as error:
            raise InputError(f"{self.path} is not a valid glob ({error}). Mend it.") from error
        found = {file for match in matches for file in (match, *match.rglob("*")) if not file.is_dir()}
        files = [file for file in found if not any(part.startswith(HIDDEN) for part in file.relative_to(root).parts)]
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

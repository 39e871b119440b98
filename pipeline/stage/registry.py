"""What `use` can name: an installed stage type, or a class in a user's module."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from outcrop.pipeline.base.errors import InputError, suggest
from outcrop.pipeline.base.files import changed_file, checksum
from outcrop.pipeline.stage.protocol import Stage
from outcrop.pipeline.stage.user_imports import beside, found_by_running, import_named
from outcrop.pipeline.stage.user_modules import module_files


@cache
def stage_types() -> dict[str, EntryPoint]:
    """Return every installed stage type, by the name that `use` gives it."""
    return {entry.name: entry for entry in entry_points(group="outcrop.stages")}


def own_types() -> dict[str, type[Stage]]:
    """Load the types that come with Outcrop. Another package's code runs only when a recipe asks for it."""
    return {name: entry.load() for name, entry in stage_types().items() if entry.module.startswith("outcrop.")}


@dataclass(frozen=True)
class Use:
    name: str
    type: type[Stage]
    folder: Path  # the recipe's
    modules: dict[str, Path] = field(default_factory=dict)  # a user's, which are part of the key
    checksums: dict[Path, str] = field(default_factory=dict)  # of the files that `type` was imported from

    @property
    def prefix(self) -> str:
        """Return how its results' folders begin."""
        return re.sub(r"[^\w.]", "_", self.name)

    def check_unchanged(self) -> None:
        """Refuse to run a class that was imported before an edit, as at a later point of a sweep."""
        if file := changed_file(self.checksums):
            raise InputError(f"{file} changed during the run. Run again; finished stages are kept.")

    def importable(self) -> AbstractContextManager[None]:
        self.check_unchanged()
        return beside(self.folder, self.modules, afresh=False) if self.modules else nullcontext()


@contextmanager
def _importing(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"importing {name} failed ({type(error).__name__}: {error}). Mend or reinstall it.") from error


def find_use(name: str, folder: Path) -> Use:
    modules, checksums = dict[str, Path](), dict[Path, str]()
    if name in stage_types():
        with _importing(name):
            found = stage_types()[name].load()
    elif ":" in name:
        try:
            modules = module_files(name, folder)
        except ValueError as error:
            raise InputError(f"{error}.") from None
        with _importing(name), beside(folder, modules):
            checksums = {file: checksum(file) for file in modules.values()}
            found = import_named(name, modules)
            checksums |= found_by_running(folder, modules)
    else:
        raise InputError(f"unknown stage type {name!r}. {suggest(name, stage_types())}")
    if not (isinstance(found, type) and issubclass(found, Stage)):
        raise InputError(f"{name} is not a stage. Name a subclass of outcrop.pipeline.Stage.")
    return Use(name, found, folder, modules, checksums)

"""The tables, arrays, classes and functions in a recipe that a program wrote.

Stages see none of them. A table or an array becomes the path of a file that lasts as long as the run, and a class or
a function becomes a name.
"""

import inspect
import secrets
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from outcrop.pipeline.base.errors import OutcropError, placed, writing_to
from outcrop.pipeline.base.sources import find_sources
from outcrop.pipeline.recipe.yaml_document import Place
from outcrop.pipeline.stage.given_code import giving, name_of
from outcrop.pipeline.stage.protocol import Stage
from outcrop.pipeline.store.locks import claimed
from outcrop.pipeline.store.store import OBJECTS, Store

DATA_PROTOCOLS = ("__array__", "__arrow_c_stream__", "tocsr")
NO_DATA_HERE = "this key takes no table or array. Give plain values, as `tolist()` makes them."


def _is_code(value: Any, place: Place) -> bool:
    if place[2:] == ("model", "class"):  # a model that is already built can be called too
        return inspect.isclass(value) or inspect.isroutine(value) or isinstance(value, partial)
    return place[2:] == ("loss",) and callable(value)


def _paths(stages: Iterable[Stage]) -> set[Path]:
    return {source.path for stage in stages for _, source in find_sources(stage)}


class PythonObjects(ExitStack):
    """Enter it around the loading and the running of one recipe."""

    def __init__(self) -> None:
        super().__init__()
        self._folder = Path(f"{OBJECTS}-{secrets.token_hex(12)}")
        self._data: dict[Path, tuple[Place, Any]] = {}
        self._codes: dict[str, Any] = {}

    def __enter__(self) -> "PythonObjects":
        self.enter_context(self._naming_keys())
        self.enter_context(giving(self._codes))
        return self

    def stand_ins(self, stages: dict[str, Any], scratch: Path) -> dict[str, Any]:
        """Return the stages with paths and names in the place of objects. The files will lie under `scratch`."""
        self._folder = scratch / self._folder.name
        return self._replaced(stages, ("stages",))

    def _replaced(self, value: Any, place: Place) -> Any:
        if isinstance(value, dict):
            return {key: self._replaced(item, (*place, str(key))) for key, item in value.items()}
        if isinstance(value, list):
            return [self._replaced(item, (*place, str(at))) for at, item in enumerate(value)]
        if _is_code(value, place):
            self._codes[name := name_of(value)] = value
            return name
        if not any(hasattr(type(value), each) for each in DATA_PROTOCOLS):
            return value
        from outcrop.pipeline.recipe.object_files import is_sparse

        # Messages call a file by its name, so that is the key. Readers tell the format by the first bytes.
        name = ".".join(place).removesuffix(".path").replace("%", "%25").replace("/", "%2F")
        self._data[path := self._folder / (name + ".npz" * is_sparse(value))] = place, value
        return path

    def holds(self, value: Any) -> bool:
        return isinstance(value, Path) and value in self._data

    def misplaced(self, stages: Iterable[Stage]) -> Place | None:
        """Find a table or an array under a key that takes a path, but reads no file there."""
        read = _paths(stages)
        return next((place for path, (place, _) in self._data.items() if path not in read), None)

    def write(self, store: Path, stages: Iterable[Stage]) -> None:
        """Write the files that these stages read."""
        read = _paths(stages)
        if not (paths := [path for path in self._data if path in read]):
            return
        from outcrop.pipeline.recipe.object_files import write_object

        with writing_to(store):
            Store(store).create()
            self.enter_context(claimed(self._folder))
            for path in paths:
                with placed(path.name):
                    write_object(self._data[path][1], path)

    @contextmanager
    def _naming_keys(self) -> Iterator[None]:
        try:
            yield
        except OutcropError as error:
            message = str(error).replace(f"{self._folder}/", "")
            for path in self._data:
                message = message.replace(path.name, path.name.removesuffix(".npz"))
            error.args = (message,)
            raise

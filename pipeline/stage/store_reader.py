"""Read a store's results from Python."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from outcrop.pipeline.stage.registry import own_types
from outcrop.pipeline.store.result import Result
from outcrop.pipeline.store.store import Store


def opened(result: Result) -> Any:
    """Return a graph as a graph, and any other result as itself. No module that a manifest names is imported."""
    stage = own_types().get(result.use)
    return stage.open(result) if stage else result


class _Results(Mapping[str, Any]):
    def __init__(self, store: Store) -> None:
        self._store = store

    def __getitem__(self, name: str) -> Any:
        result = self._store.named(name)
        if result is None:
            raise KeyError(f"{self._store.path} has no result named {name!r}; it has {list(self)}")
        result.check_current()
        return opened(result)

    def __contains__(self, name: object) -> bool:
        return name in self._store.names()

    def __iter__(self) -> Iterator[str]:
        return iter(self._store.names())

    def __len__(self) -> int:
        return len(self._store.names())


def open_store(path: str | os.PathLike[str]) -> Mapping[str, Any]:
    """Return a store's results, each under the stage name that last led to it."""
    return _Results(Store.existing(Path(path)))

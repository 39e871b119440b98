"""Read a store's results from Python."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from outcrop.pipeline.stage import stage_types
from outcrop.pipeline.store.store import Store


class _Results(Mapping[str, Any]):
    def __init__(self, store: Store) -> None:
        self._store = store

    def __getitem__(self, name: str) -> Any:
        result = self._store.named(name)
        if result is None:
            raise KeyError(f"{self._store.path} has no result named {name!r}; it has {list(self)}")
        return stage_types()[result.use].load().open(result)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._store.read_index("names") if self._store.named(name))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def open_store(path: str | os.PathLike[str]) -> Mapping[str, Any]:
    """Return a store's results, each under the stage name that last led to it."""
    return _Results(Store.existing(Path(path)))

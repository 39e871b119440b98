"""Read a store's results from Python."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from outcrop.pipeline.base.parameters import path_or_url
from outcrop.pipeline.stage.registry import own_types
from outcrop.pipeline.store.result import Result
from outcrop.pipeline.store.store import Store, cache_folder

if TYPE_CHECKING:
    from outcrop.pipeline.store.origins import RemoteStore


def opened(result: Result) -> Any:
    """Return a graph as a graph, and any other result as itself. No module that a manifest names is imported."""
    stage = own_types().get(result.use)
    return stage.open(result) if stage else result


class _Results(Mapping[str, Any]):
    def __init__(self, store: "Store | RemoteStore") -> None:
        self._store = store

    def __getitem__(self, name: str) -> Any:
        if isinstance(store := self._store, Store):
            place, result = str(store.path), store.named(name)
        else:
            from outcrop.pipeline.store.copying import RemoteResult

            place, result = str(store.place), RemoteResult(store, name).cached() if name in self else None
        if result is None:
            raise KeyError(f"{place} has no result named {name!r}; it has {list(self)}")
        result.check_current()
        return opened(result)

    def __contains__(self, name: object) -> bool:
        return name in self._store.names()

    def __iter__(self) -> Iterator[str]:
        return iter(self._store.names())

    def __len__(self) -> int:
        return len(self._store.names())


def open_store(path: str | os.PathLike[str]) -> Mapping[str, Any]:
    """Return a store's results, each under the stage name that last led to it. Those at a URL are cached as used."""
    if isinstance(place := path_or_url(path), Path):
        return _Results(Store.existing(place))
    from outcrop.pipeline.store.origins import RemoteStore

    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "outcrop")
    return _Results(RemoteStore.existing(place, cache_folder(home, place)))

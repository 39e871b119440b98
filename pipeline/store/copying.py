"""Copy results, with all that they need, from one store to another."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from outcrop.pipeline.base.errors import InputError, writing_to
from outcrop.pipeline.base.progress import Progress
from outcrop.pipeline.base.sizes import format_bytes
from outcrop.pipeline.base.urls import Url
from outcrop.pipeline.store.destinations import LocalDestination, RemoteDestination
from outcrop.pipeline.store.origins import LocalOrigin, Origin, OutdatedError, RemoteStore
from outcrop.pipeline.store.result import Result

Destination = LocalDestination | RemoteDestination


def _select(origin: Origin, names: Sequence[str]) -> tuple[dict[str, str], dict[str, Result], list[str]]:
    """Return the key of each name, the results in the order to copy them, and the names that are out of date."""
    keys, results, outdated = dict[str, str](), dict[str, Result](), list[str]()
    for name in names or origin.names():
        try:
            needed = origin.with_needs(origin.named(name))
        except OutdatedError as error:
            if names:
                raise
            Progress(name).say(f"left out, since {error}")
            outdated.append(name)
            continue
        keys[name] = needed[-1].key
        for result in needed:
            if results.setdefault(result.key, result).edition != result.edition:
                raise InputError(
                    f"{name!r} needs another edition of {result.key} than the other names do, and a store holds only "
                    "one. Copy it to a store of its own."
                )
    return keys, results, outdated


def _check_nothing_is_lost(destination: Destination, keys: dict[str, str], results: dict[str, Result]) -> None:
    """A result of another edition is replaced, which must not leave a named one of the target out of date."""
    held = {key: destination.held(key) for key in results}
    if not (replaced := {key: old for key, old in held.items() if old and old.edition != results[key].edition}):
        return
    for name, key in destination.read_index("names").items():
        if name not in keys and key not in results and (kept := destination.held(key)):
            for old in replaced.values():
                if kept.built_on.get(old.key) == old.edition or old.key in kept.references.values():
                    raise InputError(
                        f"{destination.place} has another edition of {old.origin['stage']!r}, on which its {name!r} "
                        f"was built, so nothing was copied. Copy a new {name!r} with it, or copy to another store."
                    )


def copy(source: Path | Url, target: Path | Url, names: Sequence[str]) -> dict[str, Any]:
    """Copy the named results; all by default. The names come last, so the target has all of them or none."""
    origin = RemoteStore.existing(source) if isinstance(source, Url) else LocalOrigin(source)
    with ExitStack() as stack:
        if isinstance(origin, LocalOrigin):
            stack.enter_context(origin.store.in_use())
        keys, results, outdated = _select(origin, names)
        destination: Destination = RemoteDestination(target) if isinstance(target, Url) else LocalDestination(target)
        _check_nothing_is_lost(destination, keys, results)
        destination.check_room(list(results.values()))
        if isinstance(target, Path):
            stack.enter_context(writing_to(target))
        destination.create()
        if isinstance(destination, LocalDestination):
            stack.enter_context(destination.store.in_use())
        sent = [size for result in results.values() for size in _receive(destination, origin, result)]
        costs = {key: cost for key, cost in origin.read_index("costs").items() if key in results}
        destination.record(keys, costs, list(results))
    return {"names": keys, "outdated": outdated, "results": len(results), "files": len(sent), "bytes": sum(sent)}


def _receive(destination: Destination, origin: Origin, result: Result) -> list[int]:
    sizes = list(destination.receive(origin, result, progress := Progress(result.origin["stage"])).values())
    if sizes:
        progress.say(f"copied {len(sizes):,} file(s), {format_bytes(sum(sizes))}")
    return sizes


class RemoteResult:
    """A named result of a remote store, which is used from a cache: a store on the local disk that mirrors it."""

    def __init__(self, store: RemoteStore, name: str) -> None:
        self.store, self.result = store, store.named(name)
        self._needed = store.with_needs(self.result)

    def absent_bytes(self) -> dict[Path, int]:
        """Return what is still to be downloaded, by each result's folder."""
        cache = LocalDestination(self.store.cache)
        return {each.path: cache.absent_bytes(each) for each in self._needed}

    def cached(self, thorough: bool = False) -> Result:
        """Download what the cache lacks, or has in another edition or damaged."""
        cache = LocalDestination(self.store.cache, thorough)
        cache.check_room(self._needed)
        with writing_to(cache.store.path):
            cache.create()
            for result in self._needed:
                _receive(cache, self.store, result)
        return Result(self.result.path)

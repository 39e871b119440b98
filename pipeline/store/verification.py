"""Check every byte of a store."""

from collections.abc import Iterator

from outcrop.pipeline.base.errors import StoreError
from outcrop.pipeline.base.threads import Threads
from outcrop.pipeline.store.result import Result, locate
from outcrop.pipeline.store.store import INDEXES, Store

READERS = 4


def _damage_in(result: Result, pool: Threads) -> Iterator[str]:
    def problem(name: str) -> str:
        try:
            result.file(name)
        except StoreError as error:
            return str(error)
        return ""

    yield from filter(None, pool.map(problem, result.guard.files))
    for holder in sorted(set(result.references.values())):
        if not (folder := locate(result.store, holder)).is_dir():
            yield f"{result.path} uses arrays of {folder}, which is missing. Run its recipe again."


def verify(store: Store) -> tuple[int, int, list[str]]:
    """Return the results and bytes that were checked, and a message for each thing that is damaged."""
    damage: list[str] = []
    size = 0
    with store.in_use(), Threads(READERS, "io") as pool:
        for index in INDEXES:
            try:
                store.read_index(index)
            except StoreError as error:
                damage.append(str(error))
        folders = store.folders()
        for folder in folders:
            try:
                result = Result(folder)
                damage += _damage_in(result, pool)
                size += result.size
            except StoreError as error:
                damage.append(str(error))
    return len(folders), size, damage

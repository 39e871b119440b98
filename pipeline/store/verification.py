"""Check every byte of a store."""

from collections.abc import Callable
from functools import partial

from outcrop.pipeline.base.errors import StoreError
from outcrop.pipeline.base.threads import Threads
from outcrop.pipeline.store.result import Result, locate
from outcrop.pipeline.store.store import INDEXES, Store

READERS = 4


def _problem(read: Callable[[str], object], name: str) -> str:
    try:
        read(name)
    except StoreError as error:
        return str(error)
    return ""


def verify(store: Store) -> tuple[int, int, list[str]]:
    """Return the results and bytes that were checked, and a message for each thing that is damaged."""
    with store.in_use(), Threads(READERS, "io") as pool:
        damage = [_problem(store.read_index, index) for index in INDEXES]
        folders, size = [folder for each in (store, *store.caches()) for folder in each.folders()], 0
        for folder in folders:
            try:
                result = Result(folder)
                damage += pool.map(partial(_problem, result.file), result.guard.files)
                for key in sorted(set(result.references.values())):
                    if not (holder := locate(result.store, key)).is_dir():
                        damage.append(f"{folder} uses arrays of {holder}, which is missing. Run its recipe again.")
                size += result.size
            except StoreError as error:
                damage.append(str(error))
    return len(folders), size, list(filter(None, damage))

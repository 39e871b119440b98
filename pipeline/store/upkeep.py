"""Check every byte of a store, and remove what it no longer needs."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from outcrop.pipeline.errors import OutcropError, StoreError
from outcrop.pipeline.store.locks import claimed, folder_bytes, locked, sweep
from outcrop.pipeline.store.result import Result, locate
from outcrop.pipeline.store.store import INDEXES, MARKER, WORK, Store

READERS = 4


def _damage_in(result: Result, pool: ThreadPoolExecutor) -> Iterator[str]:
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
    with store.in_use(), ThreadPoolExecutor(READERS) as pool:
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


def _unused(store: Store) -> list[Result]:
    """Return the results that no name leads to, and whose arrays no result with a name uses."""
    results = {folder.name: Result(folder) for folder in store.folders()}
    named = set(store.read_index("names").values())
    used = named.union(*(results[key].references.values() for key in named if key in results))
    # A result goes before those whose arrays it uses, so that a crash leaves every other one whole.
    return sorted((each for key, each in results.items() if key not in used), key=lambda each: -len(each.references))


def _foreign_files(result: Result) -> list[Path]:
    files = (path for path in result.path.rglob("*") if path.is_symlink() or not path.is_dir())
    own = {*result.guard.files, "zarr.json"}
    return [path for path in files if path.relative_to(result.path).as_posix() not in own]


def collect(store: Store, unused: bool) -> tuple[dict[Path, int], list[str]]:
    """Remove unfinished work, and if asked the unused results. Return the bytes freed by folder, and any remarks."""

    def refuse() -> None:
        raise OutcropError(f"{store.path} is in use by a run, and nothing was removed. Try again once that has ended.")

    freed: dict[Path, int] = {}
    remarks: list[str] = []
    with locked(store.path / MARKER, when_held=refuse):
        doomed, needed = _unused(store) if unused else [], set[str]()
        for name in WORK:
            freed |= sweep(store.path / name)
        for result in doomed:
            if foreign := _foreign_files(result):
                remarks.append(f"kept {result.path}: Outcrop did not write {foreign[0].name} in it")
            if foreign or result.key in needed:
                needed.update(result.references.values())
                continue
            with claimed(store.path / "unfinished" / result.key) as work:
                freed[result.path] = folder_bytes(result.path)
                result.path.rename(work / "result")
    return freed, remarks

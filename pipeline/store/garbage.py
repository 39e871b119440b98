"""Remove what no recipe leads to, and what no run can go on from."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from outcrop.pipeline.base.errors import InputError, OutcropError, StoreError, suggest
from outcrop.pipeline.base.files import digest, read_json
from outcrop.pipeline.base.sizes import format_bytes
from outcrop.pipeline.remote.inputs import DOWNLOAD
from outcrop.pipeline.store import claims
from outcrop.pipeline.store.locks import JOURNAL, PROVENANCE, claimed, contents, discard, locked, work_folders
from outcrop.pipeline.store.result import Result
from outcrop.pipeline.store.store import MARKER, RECIPES, WORK, Store


@dataclass(frozen=True)
class Garbage:
    folders: list[Path]
    size: int
    remarks: list[str]  # on what was kept


def _freed_bytes(folders: Iterable[Path]) -> int:
    """Count the files that have no link outside these folders."""
    found = (path.lstat() for folder in folders for path in folder.rglob("*") if not path.is_dir())
    seen = Counter((status.st_ino, status.st_nlink, status.st_size) for status in found)
    return sum(size for (_, links, size), count in seen.items() if count == links)


def _resumable(store: Store, work: Sequence[Path]) -> list[Path]:
    """Return the checkpoints, and the unfinished results that have finished tasks, with their spills; and downloads."""
    journals = (path for path in store.path.glob(f"unfinished/*/{JOURNAL}") if path.stat().st_size)
    downloads = (key for key in claims.begun(store) if key.startswith(f"{DOWNLOAD}-"))
    names = store.work_names([*(path.parent.name for path in journals), *downloads])
    return [each for each in work if (contents(each) if each.parent.name == "checkpoints" else each.name in names)]


def _with_sources(keys: Iterable[str], results: dict[str, Result]) -> set[str]:
    reached, waiting = set[str](), list(keys)
    while waiting:
        if (key := waiting.pop()) in results and key not in reached:
            reached.add(key)
            waiting += [*results[key].identity["inputs"].values(), *results[key].references.values()]
    return reached


def _foreign_file(result: Result) -> Path | None:
    files = (path for path in result.path.rglob("*") if path.is_symlink() or not path.is_dir())
    own = {*result.guard.files, "zarr.json"}
    return next((path for path in files if path.relative_to(result.path).as_posix() not in own), None)


def _unused(store: Store, resumable: Sequence[Path], forgotten: Collection[Path], remarks: list[str]) -> list[Result]:
    every = [Result(folder) for each in (*store.caches(), store) for folder in each.folders()]
    results = {result.key: result for result in every}
    index, origins = claims.current(store, forgotten), {each.origin["recipe"] for each in results.values()}
    for recipe in forgotten:
        if store.relative(recipe) not in index and recipe.name not in origins:
            known = [str((store.path / name).resolve()) for name in index]
            raise InputError(f"--forget {recipe}: no such recipe has run on this store. {suggest(str(recipe), known)}")
    kept = {*store.read_index("names").values(), *claims.claimed_keys(index)}
    for folder in resumable:
        with suppress(StoreError):
            kept.update(read_json(folder / PROVENANCE)["built_on"])
    kept = _with_sources(kept, results)
    unknown, released = Counter[str](), {recipe.name for recipe in forgotten}
    for result in (results[key] for key in sorted(results.keys() - kept)):
        if foreign := _foreign_file(result):
            remarks.append(f"kept {result.path}: Outcrop did not write {foreign.name} in it")
            kept.add(result.key)
        elif isinstance(result.edition, float) and result.origin["recipe"] not in released:  # of Outcrop 0.1
            unknown[result.origin["recipe"]] += 1
            kept.add(result.key)
    remarks += [
        f"kept {count:,} result(s) of {name} from Outcrop 0.1, which did not record what a recipe leads to. To remove "
        f"them, run each recipe of this store, and then add `--forget {name}`"
        for name, count in unknown.items()
    ]
    kept = _with_sources(kept, results)
    # A result goes before those whose arrays it uses, so that a crash leaves every other one whole.
    return sorted((each for each in every if each.key not in kept), key=lambda each: -len(each.references))


def collect(
    store: Store, unused: bool, checkpoints: bool = False, forgotten: Collection[Path] = (), dry_run: bool = False
) -> Garbage:
    """Remove the work that nothing can go on from; if asked, also the rest of it, and the unused results."""

    def refuse() -> None:
        raise OutcropError(f"{store.path} is in use by a run, and nothing was removed. Try again once that has ended.")

    with locked(store.path / MARKER, when_held=refuse):
        work = [each for root in (store, *store.caches()) for name in WORK for each in work_folders(root.path / name)]
        resumable = [] if checkpoints else _resumable(store, work)
        remarks = [
            f"kept {folder} ({format_bytes(_freed_bytes([folder]))}), for a stopped run to go on from. "
            "`--checkpoints` removes it"
            for folder in resumable
        ]
        dead = [folder for folder in work if folder not in resumable]
        results = [each.path for each in _unused(store, resumable, forgotten, remarks)] if unused or forgotten else []
        size = _freed_bytes([*dead, *results])
        if not dry_run:
            dead = list(filter(discard, dead))
            for path in results:
                with claimed(store.path / "unfinished" / f"removed-{digest(path.name)}") as folder:
                    path.rename(folder / "result")
            if forgotten:
                store.revise_index(RECIPES, lambda _: claims.current(store, forgotten))
    return Garbage([*dead, *results], size, remarks)

"""Keep the file that a stage names in `to` in step with its result, and replace no file of another kind."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from outcrop.pipeline.base.errors import FULL, InputError, OutcropError
from outcrop.pipeline.base.files import digest, replacing
from outcrop.pipeline.base.urls import Url
from outcrop.pipeline.memory import system
from outcrop.pipeline.memory.budget import Budget, Footprint
from outcrop.pipeline.recipe.recipe_file import Recipe
from outcrop.pipeline.remote.files import Remote
from outcrop.pipeline.remote.previews import download_headers, make_sparse
from outcrop.pipeline.stage.protocol import Export, Stage
from outcrop.pipeline.store.keys import stamp
from outcrop.pipeline.store.result import Result
from outcrop.pipeline.store.store import Store

EXPORT_LIBRARIES = frozenset({"numba", "pyarrow"})


def check_replaceable(path: Path, key: str, objection: Callable[[], str | None]) -> None:
    """Refuse a path that the user named in `key`, unless nothing is lost there but an earlier output.

    `objection` is asked only of a plain file that holds something. It says why that is no such output.
    """
    try:
        nearest = next(each for each in (path, *path.absolute().parents) if each.exists())
        if nearest != path:
            cause = None if nearest.is_dir() else f"would lie inside the file {nearest}"
        elif path.is_file():
            cause = objection() if path.stat().st_size else None
        else:
            cause = "is a folder" if path.is_dir() else "is not a plain file"
    except OSError as error:
        cause = f"cannot be read ({error.strerror})"
    _refuse(path, key, cause)


def _refuse(path: Path | Url, key: str, cause: str | None) -> None:
    if cause:
        raise InputError(f"{path} {cause}, so it is left as it is. Change `{key}`, or move what is in the way.")


@contextmanager
def writing_file(path: Path, key: str, writer: str = "") -> Iterator[Path]:
    """Replace a file that the user named in `key`, whole or not at all."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, writer) as temporary:
            yield temporary
    except OSError as error:
        kind = OutcropError if error.errno in FULL else InputError
        cause = os.strerror(error.errno) if error.errno else error
        raise kind(f"cannot write {path}: {cause}. Make room, or change `{key}`; the result is kept.") from error


def check_targets(recipe: Recipe, names: Iterable[str], store: Store) -> None:
    """Refuse a stage's `to` if writing it would destroy anything but an earlier output of such a stage."""
    for name in names:
        if path := recipe.target(name):
            with recipe.document.blaming("stages", name, "to"):
                objection = partial(_objection, recipe, name, path, store)
                if isinstance(path, Path):
                    check_replaceable(path, "to", objection)
                    continue
                (remote := Remote(path)).check_writable()
                if entry := remote.stat():
                    _refuse(path, "to", "is a folder" if entry.is_folder else objection() if entry.size else None)


def _stamp(path: Path | Url) -> list[Any]:
    """Return a file's size and its time or version, or nothing if there is none."""
    if isinstance(path, Path):
        return stamp(path)[:2] if path.exists() else []
    entry = (remote := Remote(path)).stat()
    return list(remote.identify("", entry)) if entry and not entry.is_folder else []


def _has_form(stage: Stage, path: Path | Url) -> bool:
    if isinstance(path, Path):
        return stage.has_form(path)
    with tempfile.TemporaryDirectory(prefix="outcrop-") as folder:
        if entry := (remote := Remote(path)).stat():
            make_sparse(copy := Path(folder, path.name), entry.size or 0)
            download_headers(remote, "", entry, copy)
        return not entry or stage.has_form(copy)


def _objection(recipe: Recipe, name: str, path: Path | Url, store: Store) -> str | None:
    use, (key, *recorded) = recipe.uses[name], store.read_index("exports").get(store.relative(path), [""])
    untouched = key.startswith(f"{use.prefix}-") and recorded[:2] == _stamp(path)
    return None if untouched or _has_form(recipe.stages[name], path) else f"is not what {use.name} writes"


def is_current(path: Path | Url, result: Result, store: Store) -> bool:
    """Tell whether the file still is what this result gave."""
    recorded = store.read_index("exports").get(store.relative(path))
    return bool(recorded) and recorded == _record(path, result)


@contextmanager
def _uploading(url: Url, scratch: Path) -> Iterator[Path]:
    yield (file := scratch / f"table{url.suffix}")
    Remote(url).put("", file)


def export(recipe: Recipe, name: str, result: Result, store: Store, *, again: bool) -> Path | Url | None:
    """Write a stage's `to` unless it is current, and return its path if written. It may take all that is free."""
    path, resources = recipe.target(name), recipe.resources
    if not path or (not again and is_current(path, result, store)):
        return None
    writer = digest([str(store.path), store.relative(path)])
    with store.work_on(f"export-{writer}", lambda: None) as scratch:
        check_targets(recipe, [name], store)  # a file may have come while the stage ran
        system.release_freed_memory()
        room = Budget(resources, Footprint.now().overhead(resources.thread_count(), EXPORT_LIBRARIES)).free
        writing = _uploading(path, scratch) if isinstance(path, Url) else writing_file(path, "to", f"-{writer[:8]}")
        with writing as temporary:
            recipe.stages[name].export(result, Export(temporary, scratch, room))
            system.release_freed_memory()
        store.update_index("exports", {store.relative(path): _record(path, result)})
    return path


def _record(path: Path | Url, result: Result) -> list[Any]:
    found = _stamp(path)
    time = path.stat().st_mtime if isinstance(path, Path) and found else 0
    return [result.key, *found, *[result.edition] * result.made_after(time)]

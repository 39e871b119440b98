"""Keep the file that a stage names in `to` in step with its result."""

import os
from pathlib import Path

from outcrop.pipeline.errors import FULL, InputError, OutcropError
from outcrop.pipeline.stage import Stage
from outcrop.pipeline.store.files import digest, replacing
from outcrop.pipeline.store.result import Result
from outcrop.pipeline.store.store import Store


def export(stage: Stage, result: Result, store: Store, *, again: bool) -> Path | None:
    """Write the file unless it still is what this result gave, and return its path if written."""
    path = stage.target()
    if path is None:
        return None
    name = store.relative(path)
    if not again and path.exists() and store.read_index("exports").get(name) == _stamp(path, result):
        return None
    writer = digest([str(store.path), name])
    with store.work_on(f"export-{writer}", lambda: None):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path, f"-{writer[:8]}") as temporary:
                stage.export(result, temporary)
        except OSError as error:
            kind = OutcropError if error.errno in FULL else InputError
            cause = os.strerror(error.errno) if error.errno else error
            raise kind(f"cannot write {path}: {cause}. Make room, or change `to`; the result is kept.") from error
        store.update_index("exports", {name: _stamp(path, result)})
    return path


def _stamp(path: Path, result: Result) -> list[str | int]:
    status = path.stat()
    return [result.key, status.st_size, status.st_mtime_ns]

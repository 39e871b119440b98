"""Keep the file that a stage names in `to` in step with its result."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from outcrop.pipeline.errors import FULL, InputError, OutcropError
from outcrop.pipeline.stage import Stage
from outcrop.pipeline.store.files import digest, replacing
from outcrop.pipeline.store.result import Result
from outcrop.pipeline.store.store import Store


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


def export(stage: Stage, result: Result, path: Path, store: Store, *, again: bool) -> Path | None:
    """Write the file unless it still is what this result gave, and return its path if written."""
    name = store.relative(path)
    if not again and path.exists() and store.read_index("exports").get(name) == _stamp(path, result):
        return None
    writer = digest([str(store.path), name])
    with store.work_on(f"export-{writer}", lambda: None):
        with writing_file(path, "to", f"-{writer[:8]}") as temporary:
            stage.export(result, temporary)
        store.update_index("exports", {name: _stamp(path, result)})
    return path


def _stamp(path: Path, result: Result) -> list[str | float]:
    status = path.stat()
    return [result.key, status.st_size, status.st_mtime_ns, *[result.edition] * result.made_after(status.st_mtime)]

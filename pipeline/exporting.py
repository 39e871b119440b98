"""Keep the file that a stage names in `to` in step with its result."""

from pathlib import Path

from outcrop.pipeline.errors import InputError
from outcrop.pipeline.stage import Stage
from outcrop.pipeline.store.files import replacing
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
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            stage.export(result, temporary)
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Change `to`; the result is kept.") from error
    store.update_index("exports", {name: _stamp(path, result)})
    return path


def _stamp(path: Path, result: Result) -> list[str | int]:
    status = path.stat()
    return [result.key, status.st_size, status.st_mtime_ns]

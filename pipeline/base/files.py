"""Checksums and durable writes of single files."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import xxhash

from outcrop.pipeline.base.errors import StoreError

Written = dict[Path, list[Any]]  # each file's size and checksum

_written: ContextVar[Written] = ContextVar("written")


def checksum(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def changed_file(checksums: Mapping[Path, str]) -> Path | None:
    """Return the first of some small files that is gone, or no longer has its checksum."""
    return next((path for path, value in checksums.items() if not path.is_file() or checksum(path) != value), None)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def wrote(path: Path, known_checksum: str = "") -> None:
    """Put a finished file down to the task that is running, if any. After a crash, no other file is kept."""
    if (written := _written.get(None)) is not None:
        written[path] = [path.stat().st_size, known_checksum or checksum(path)]


@contextmanager
def listing_writes() -> Iterator[Written]:
    token = _written.set({})
    try:
        yield _written.get()
    finally:
        _written.reset(token)


def sync(path: Path) -> None:
    """Put a file, or a folder's entries, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, writer: str = "") -> Iterator[Path]:
    """Yield a path to write, which then takes the place of `path` whole or not at all.

    The caller is the only `writer` at the time. Its name is the same each time, so a crash leaves no litter for long.
    """
    temporary = path.with_name(f".partial{writer}.{path.name}")
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def to_json(value: Any) -> str:
    return json.dumps(value, allow_nan=False, default=lambda array: array.tolist())


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as temporary:
        temporary.write_text(to_json(value))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, FileNotFoundError) as error:
        raise StoreError(f"{path} is missing or damaged. Restore it, or delete it and run again.") from error

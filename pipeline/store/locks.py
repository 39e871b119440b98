"""Locks, and folders of work that belong to whoever holds theirs. The kernel frees a lock when its process dies."""

import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from outcrop.pipeline.base.errors import OutcropError

OWNER = ".outcrop-owner"
PROVENANCE = ".outcrop-basis"  # what the work in a folder was made from
JOURNAL = "journal"  # the finished tasks of an unfinished result
WORK_NAME = re.compile(r"[\w.]+-[0-9a-f]{24}")  # of every result, and of every folder of work

awaited: list[Path] = []  # the locks that this process is waiting for


def _take(descriptor: int, path: Path, kind: int, when_held: Callable[[], object]) -> None:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        when_held()
        awaited.append(path)
        try:
            fcntl.flock(descriptor, kind)
        finally:
            awaited.remove(path)
    except OSError as error:
        raise OutcropError(f"cannot lock {path}: {error.strerror}. Use a file system that has flock.") from error


@contextmanager
def locked(path: Path, shared: bool = False, when_held: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Wait for the lock, after calling `when_held` if another has it. A shared lock needs no right to write."""
    descriptor = os.open(path, os.O_RDONLY if shared else os.O_RDWR | os.O_CREAT, 0o666)
    try:
        _take(descriptor, path, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, when_held)
        yield
    finally:
        os.close(descriptor)


def _own(folder: Path, when_held: Callable[[], object]) -> int:
    """Lock a folder, and return the descriptor. Its last owner may have removed the lock's file; if so, try again."""
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            descriptor = os.open(folder / OWNER, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                _take(descriptor, folder, fcntl.LOCK_EX, when_held)
                if os.path.samestat(os.fstat(descriptor), os.stat(folder / OWNER)):
                    return os.dup(descriptor)
            finally:
                os.close(descriptor)


def contents(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.name not in (OWNER, PROVENANCE)]


def clear(*folders: Path) -> None:
    """Empty folders that the caller owns."""
    for path in [path for folder in folders for path in contents(folder)]:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


@contextmanager
def claimed(folder: Path, when_held: Callable[[], object] = lambda: None, lasting: bool = False) -> Iterator[Path]:
    """Own a folder. It starts empty and is removed afterwards, unless it is `lasting` and holds something."""
    descriptor = _own(folder, when_held)
    try:
        if not lasting:
            clear(folder)
        yield folder
    finally:
        with suppress(OSError):
            if not lasting:
                clear(folder)
            if not contents(folder):
                (folder / PROVENANCE).unlink(missing_ok=True)
                (folder / OWNER).unlink()
                folder.rmdir()
        os.close(descriptor)


def work_folders(parent: Path) -> list[Path]:
    """List the folders of work that Outcrop made. One is empty if its maker died before it took the lock."""
    named = (path for path in sorted(parent.glob("*")) if WORK_NAME.fullmatch(path.name) and not path.is_symlink())
    return [path for path in named if os.path.isfile(path / OWNER) or (path.is_dir() and not any(path.glob("*")))]


def discard(folder: Path) -> bool:
    """Remove a folder of work unless somebody owns it, and tell whether it was removed."""

    def refuse() -> None:
        raise BlockingIOError

    with suppress(OSError), claimed(folder, refuse):
        return True
    return False

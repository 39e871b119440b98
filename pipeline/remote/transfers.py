"""Move many files in bounded memory, several at a time."""

import os
import shutil
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path

from outcrop.pipeline.base.errors import BudgetError, InputError
from outcrop.pipeline.base.files import sync
from outcrop.pipeline.base.progress import Progress
from outcrop.pipeline.base.sizes import KIB, format_bytes, ranges
from outcrop.pipeline.base.threads import Threads
from outcrop.pipeline.remote.files import AT_ONCE, BLOCK, Entry, Remote

LARGE = AT_ONCE * BLOCK  # a larger file goes by itself, several blocks at a time
END_BYTES = 256 * KIB


def check_name(name: str, place: object) -> None:
    """Refuse a name from a listing or a manifest that would not stay below a folder."""
    if {"", ".", ".."} & set(name.split("/")) or "\0" in name:
        raise InputError(f"{place} names the file {name!r}, which is no plain path below it. Remove or rename that.")


def check_free(folder: Path, size: int, what: str) -> None:
    if size > (free := shutil.disk_usage(next(filter(Path.exists, (folder, *folder.parents)))).free):
        raise BudgetError(
            f"{format_bytes(size)} of disk is needed for {what}, and {folder} has {format_bytes(free)} free. Free "
            "space, or use another disk."
        )


def for_each_file(move: Callable[[str], object], sizes: Mapping[str, int], at_once: int, progress: Progress) -> None:
    small, large = ([name for name in sizes if (sizes[name] > LARGE) == which] for which in (False, True))
    if sizes:
        with progress.track("files", len(sizes)) as advance, Threads(at_once, "io") as pool:
            for _ in chain(pool.in_order(move, small, 2 * at_once), map(move, large)):
                advance("")


def _blocks(remote: Remote, name: str, entry: Entry, start: int) -> Iterator[bytes]:
    if not (remote.is_bucket and entry.size and entry.size > LARGE):
        yield from remote.blocks(name, entry, start)
        return
    with Threads(AT_ONCE, "io") as pool:
        spans = ranges(start, entry.size, BLOCK)
        yield from pool.in_order(lambda span: b"".join(remote.blocks(name, entry, *span)), spans, AT_ONCE)


def download(remote: Remote, name: str, entry: Entry, path: Path) -> None:
    """Append to `path` what it still lacks of a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        if entry.size is None or file.tell() > entry.size:
            file.seek(file.truncate(0))
        file.writelines(_blocks(remote, name, entry, file.tell()))
    sync(path)


def make_sparse(path: Path, size: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.truncate(size)


def download_ends(remote: Remote, name: str, entry: Entry, path: Path) -> None:
    """Fill in the places of a sparse file at which formats describe themselves."""
    size = path.stat().st_size

    def fill(start: int, stop: int) -> None:
        file.seek(start := max(0, start))
        file.writelines(remote.blocks(name, entry, start, min(stop, size)))
        file.flush()

    with path.open("r+b") as file:
        fill(0, size if size <= 2 * END_BYTES else END_BYTES)
        if size <= 2 * END_BYTES:
            return
        start = os.pread(file.fileno(), 4, 0)
        if start in (b"PAR1", b"PK\3\4"):
            fill(size - END_BYTES, size)
        if start == b"PAR1":  # Parquet ends with the length of its footer
            fill(size - 8 - int.from_bytes(os.pread(file.fileno(), 4, size - 8), "little"), size - END_BYTES)
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                fill(member.header_offset, member.header_offset + END_BYTES // 4)

"""Move many files in bounded memory, several at a time."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from outcrop.pipeline.base.errors import BudgetError, InputError
from outcrop.pipeline.base.files import sync
from outcrop.pipeline.base.progress import Progress
from outcrop.pipeline.base.sizes import ceil_div, format_bytes, ranges
from outcrop.pipeline.base.threads import Threads
from outcrop.pipeline.remote.file_systems import BLOCK
from outcrop.pipeline.remote.files import AT_ONCE, Entry, Remote

LARGE = AT_ONCE * BLOCK  # a larger file goes by itself, several blocks at a time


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
    if small:
        with progress.track("files", len(small)) as advance, Threads(at_once, "io") as pool:
            for _ in pool.in_order(move, small, 2 * at_once):
                advance("")
    for name in large:
        move(name)


def _blocks(remote: Remote, name: str, entry: Entry, start: int) -> Iterator[bytes]:
    if not (remote.is_bucket and entry.size and entry.size > LARGE):
        yield from remote.blocks(name, entry, start)
        return
    with Threads(AT_ONCE, "io") as pool:
        spans = ranges(start, entry.size, BLOCK)
        yield from pool.in_order(lambda span: b"".join(remote.blocks(name, entry, *span)), spans, AT_ONCE)


def download(remote: Remote, name: str, entry: Entry, path: Path, progress: Progress | None = None) -> None:
    """Append to `path` what it still lacks of a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        if entry.size is None or file.tell() > entry.size:
            file.seek(file.truncate(0))
        blocks = _blocks(remote, name, entry, file.tell())
        if progress and entry.size and entry.size > LARGE:
            label = f"{remote.url_of(name).name}, blocks of {format_bytes(BLOCK)}"
            with progress.track(label, ceil_div(entry.size, BLOCK), file.tell() // BLOCK) as advance:
                for block in blocks:
                    file.write(block)
                    for _ in range((file.tell() - len(block)) // BLOCK, file.tell() // BLOCK):
                        advance("")
        else:
            file.writelines(blocks)
    sync(path)

"""What a cluster's worker must have: this Outcrop, the client's own folders, and inputs with the keyed contents."""

import asyncio
import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import distributed

from outcrop.pipeline.base.compile_cache import compile_imported
from outcrop.pipeline.base.errors import InputError, WorkerError
from outcrop.pipeline.base.files import checksum, digest, read_json, replacing, to_json
from outcrop.pipeline.base.sizes import format_bytes
from outcrop.pipeline.base.sources import Source
from outcrop.pipeline.memory import system
from outcrop.pipeline.memory.budget import measured_overhead
from outcrop.pipeline.store.keys import Keyed, stamp
from outcrop.pipeline.tasks.journal import Done, code_version
from outcrop.pipeline.tasks.task_graph import Job

WORKER_SHARE = 0.75  # of a worker's memory limit; at 0.8 Dask pauses it
SHARE_FILES = (
    "Put the store, the scratch folder and the inputs on a file system that every worker has at the same path."
)

_checking = threading.Lock()


class Size(NamedTuple):
    threads: int
    memory: int  # that Outcrop may use
    overhead: int

    @property
    def buffers(self) -> int:
        """Return the bytes of graph data that each thread may hold."""
        return (self.memory - self.overhead) // self.threads


@dataclass(frozen=True)
class Requirements:
    """These are sent with each task, so that a worker which joins late is checked before its first."""

    package: str
    code: str  # its `code_version`
    modules: tuple[str, ...]
    overhead: int = 0  # the least that a worker's libraries took at the start
    notes: tuple[Path, ...] = ()  # new files in the stage's folder and its scratch; the first lists the inputs
    sources: tuple[Source, ...] = ()

    def __hash__(self) -> int:
        return hash((self.code, self.notes))


def noting(needed: Requirements, folders: Sequence[Path], sources: Sequence[Source], files: Keyed) -> Requirements:
    """Require also that a worker sees these folders, and the files as they were keyed."""
    notes = tuple(folder / f"inputs-{uuid4().hex}.json" for folder in folders)
    for note in notes:
        note.write_text(to_json({str(path): entry for path, entry in files.items()}))
    return replace(needed, notes=notes, sources=tuple(sources))


def _check_files(needed: Requirements) -> None:
    """A file with the client's size and times is the client's file. Any other is read, since a true copy will do."""
    for note in needed.notes:
        if not note.exists():
            raise InputError(f"cannot see {note.parent}, or sees another folder there. {SHARE_FILES}")
    files = {Path(name): entry for name, entry in read_json(needed.notes[0]).items()} if needed.notes else {}
    for path, (times, value) in files.items():
        if not path.is_file():
            raise InputError(f"cannot see {path}. {SHARE_FILES}")
        if stamp(path) != times and checksum(path) != value:
            raise InputError(f"sees other contents at {path}: another copy, or a later edit. {SHARE_FILES}")
    for source in needed.sources:
        if extra := next((path for path in source.files() if path not in files), None):
            raise InputError(f"sees {extra}, which is not among the inputs here. {SHARE_FILES}")


@lru_cache(maxsize=64)
def _check(needed: Requirements, address: str) -> None:
    try:
        if (code := code_version(needed.package)) != needed.code:
            raise InputError(f"has Outcrop {code}. Give it this Outcrop, {needed.code}, and restart it.")
        for module in needed.modules:
            import_module(module)
        compile_imported()
        _check_files(needed)
    except (InputError, OSError) as error:
        problem = error if isinstance(error, InputError) else f"fails with {error!r}. {SHARE_FILES}"
        raise WorkerError(f"the worker {address} {problem}") from error


def _checked_size(needed: Requirements, worker: Any) -> Size:
    with _checking:
        _check(needed, worker.address)
    limit = worker.memory_manager.memory_limit or system.allowed_memory()
    return Size(worker.state.nthreads, int(limit * WORKER_SHARE), needed.overhead)


async def check(needed: Requirements, dask_worker: Any) -> Size:
    """Compiling kernels, or reading an input, may take longer than a worker can leave its scheduler unanswered."""
    return await asyncio.to_thread(_checked_size, needed, dask_worker)


async def inspect(needed: Requirements, dask_worker: Any) -> Size:
    """Check a worker and load the stages, and then see what is left of its memory."""
    size = await check(needed, dask_worker)
    system.release_freed_memory()
    return size._replace(overhead=measured_overhead(size.threads))


def run_task(needed: Requirements, job: Job, kept_as: str, taken: list[Done]) -> Done:
    """Run a task on a worker. If other tasks take its result, keep that in the scratch folder under a name.

    Dask runs such a task again when the worker with its result dies. By then its inputs may have been freed, and the
    journal has its first spills, so it must give the first result.
    """
    worker = distributed.get_worker()
    if job.holds > (buffers := _checked_size(needed, worker).buffers):
        raise WorkerError(
            f"the worker {worker.address} joined with {format_bytes(max(0, buffers))} for each thread, and the tasks "
            f"were sized for {format_bytes(job.holds)}. Run again, to go on with tasks that fit it."
        )
    roots = [note.parent for note in needed.notes]
    kept = roots[1] / f"result-{digest(kept_as)}"
    if kept_as and kept.exists():
        return Done.from_json(read_json(kept), roots)
    try:
        done = job.call(taken)
    finally:
        system.release_freed_memory()
    if kept_as:
        with replacing(kept, digest(worker.address)) as temporary:
            temporary.write_text(json.dumps(done.to_json(roots)))
    return done

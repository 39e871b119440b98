"""Which kernels are still to be compiled. Planning asks, so this looks at numba's cache without importing numba.

A wrong answer costs only time or accuracy of the plan: a run goes by what numba itself finds.
"""

import hashlib
import os
import re
import sys
from functools import cache
from pathlib import Path

from outcrop.pipeline.base.compile_cache import can_write

STAGES = Path(__file__).parents[2]
CUDA_LIBRARIES = "torch", "cupy"
DECLARED = re.compile(r"^@kernel\b.*?^def (\w+)", re.DOTALL | re.MULTILINE)

_compiled: set[str] = set()  # the folders whose kernels were all found in the cache


def _cache_of(folder: Path) -> Path | None:
    """Return where numba keeps the kernels of a folder of sources. It does not read a cache that it cannot write to."""
    own = f"{folder.name}_{hashlib.sha1(os.path.abspath(folder).encode(), usedforsecurity=False).hexdigest()}"
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "numba", own)
    named = [Path(given, own)] if (given := os.environ.get("NUMBA_CACHE_DIR")) else []
    return next(filter(can_write, [*named, folder / "__pycache__", home]), None)


def _is_current(index: Path, source: Path) -> bool:
    """An index holds its source's time, or from some release of numba on, its digest."""
    newer = index.stat().st_mtime >= source.stat().st_mtime
    return newer or hashlib.sha256(source.read_bytes()).digest() in index.read_bytes()


@cache
def _declared(folder: Path) -> dict[Path, list[str]]:
    found = {path: DECLARED.findall(path.read_text("utf-8")) for path in sorted(folder.rglob("*.py"))}
    return {path: names for path, names in found.items() if names}


def _missing(folder: str) -> list[tuple[Path, str]]:
    missing, ending = [], f".py{sys.version_info[0]}{sys.version_info[1]}.nbi"
    for source, names in () if folder in _compiled else _declared(STAGES / folder).items():
        kept = _cache_of(source.parent)
        indexes = kept.glob(f"{source.stem}.*{ending}") if kept else ()
        cached = {index.name.partition("-")[0] for index in indexes if _is_current(index, source)}
        missing += [(source, name) for name in names if f"{source.stem}.{name}" not in cached]
    if not missing:
        _compiled.add(folder)
    return missing


def kernel_libraries(folder: str) -> set[str]:
    """Count on compiling, unless numba's cache has every kernel under this folder of `stages`."""
    return {"numba", "compiler"} if _missing(folder) else {"numba"}


def missing_kernels(folder: str) -> list[str]:
    """Name each kernel under this folder of `stages` that the cache lacks and could keep, as `module:name`."""
    return [
        f"outcrop.stages.{'.'.join(source.relative_to(STAGES).with_suffix('').parts)}:{name}"
        for source, name in _missing(folder)
        if _cache_of(source.parent)
    ]

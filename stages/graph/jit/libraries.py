"""What loading a stage's kernels adds to the process. Planning asks, so this does not import numba."""

import os
import sys
from functools import cache
from pathlib import Path

from outcrop.pipeline.base.compile_cache import can_write

STAGES = Path(__file__).parents[2]
CUDA_LIBRARIES = "torch", "cupy"

_compiled: set[str] = set()  # the folders whose kernels were all found in the cache


def _is_cached(source: Path) -> bool:
    folder, ending = source.parent / "__pycache__", f".py{sys.version_info[0]}{sys.version_info[1]}.nbi"
    names = os.listdir(folder) if folder.is_dir() else ()
    indexes = (folder / name for name in names if name.startswith(f"{source.stem}.") and name.endswith(ending))
    return any(index.stat().st_mtime >= source.stat().st_mtime for index in indexes)


@cache
def _kernel_sources(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*.py") if b"\n@kernel" in path.read_bytes()]


def kernel_libraries(folder: str) -> set[str]:
    """Count on compiling, unless numba's cache lies beside each source of kernels under this folder of `stages`.

    numba does not read a cache that it cannot write to.
    """
    beside = not os.environ.get("NUMBA_CACHE_DIR") and can_write(STAGES / folder / "__pycache__")
    if beside and (folder in _compiled or all(map(_is_cached, _kernel_sources(STAGES / folder)))):
        _compiled.add(folder)
        return {"numba"}
    return {"numba", "compiler"}

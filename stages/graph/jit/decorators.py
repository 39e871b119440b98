"""How kernels are declared.

A kernel with a signature compiles, or loads from the disk cache, when its module is imported. That is before the budget
is measured, so the compiler's memory is counted. numba's cache does not see edits to other files: after changing an
`inline` helper or an intrinsic, delete the `__pycache__` folders.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
from numba import types
from numba.core.caching import FunctionCache

from outcrop.pipeline.base.progress import Progress


@cache
def _announce_compiling(kept: bool) -> None:
    Progress("outcrop").say(
        "compiling kernels, which a stage does the first time that it runs after installing"
        if kept
        else "compiling kernels, as every run must while the install and the home folder are read-only. "
        "To keep them, name a folder of your own in NUMBA_CACHE_DIR"
    )


def can_cache(function: Callable[..., Any]) -> bool:
    """Tell whether numba finds a folder to write to: NUMBA_CACHE_DIR, one beside the source, or one in the home."""
    try:
        FunctionCache(function)
    except RuntimeError:
        return False
    return True


def kernel(
    *arguments: Any, fast: bool = False, reorder: bool = False, slices: bool = False
) -> Callable[[Callable[..., Any]], Any]:
    """Declare a kernel that releases the GIL. `fast` lets it fuse a multiply and an add, and `reorder` a sum too.

    With `slices` it allocates nothing and counts no references, so that slicing an array is free.
    """
    fastmath = {"contract", "reassoc"} if reorder else {"contract"} if fast else False
    options = {"nogil": True, "error_model": "numpy", "fastmath": fastmath, "_nrt": not slices}

    def declare(function: Callable[..., Any]) -> Any:
        kept = can_cache(function)
        if (built := numba.njit(arguments, cache=kept, **options)(function)).stats.cache_misses:
            _announce_compiling(kept)
        return built

    return declare


def inline(function: Callable[..., Any]) -> Any:
    return numba.njit(inline="always", error_model="numpy")(function)


def helper(function: Callable[..., Any]) -> Any:
    """Declare a part of a kernel that is too large to inline. It allocates nothing, so it counts no references."""
    return numba.njit(error_model="numpy", _nrt=False)(function)


def given(dtype: Any, dimensions: int = 1) -> Any:
    """Return the type of a C-contiguous array that a kernel only reads."""
    return types.Array(dtype, dimensions, "C", readonly=True)

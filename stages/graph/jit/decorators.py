"""How kernels are declared.

A kernel that is in numba's disk cache is loaded when its module is imported. Any other is compiled when it is first
called, or sooner if the budget cannot spare the compiler's memory: see `measured_overhead`. numba's cache does not see
edits to other files: after changing an `inline` helper or an intrinsic, delete the `__pycache__` folders.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, update_wrapper
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from llvmlite.binding import FunctionPassManager, ModulePassManager, ffi
from numba import types
from numba.core.caching import FunctionCache
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock

from outcrop.pipeline.base.compile_cache import compiled, uncompiled
from outcrop.pipeline.base.progress import Progress
from outcrop.pipeline.memory import system


@cache
def _announce_compiling(kept: bool) -> None:
    Progress("outcrop").say(
        "compiling kernels, each the first time that it is needed after installing"
        if kept
        else "compiling kernels, as every run must while the install and the home folder are read-only. "
        "To keep them, name a folder of your own in NUMBA_CACHE_DIR"
    )


@cache
def _free_pass_managers() -> None:
    """Have llvmlite free LLVM's optimising passes after use. They are half of the memory that compiling leaves behind.

    In its later releases the method that frees them is hidden by the empty one of their first base class.
    """
    for manager in (FunctionPassManager, ModulePassManager):
        bases = (each for each in manager.__mro__ if each is not ffi.ObjectRef and "_dispose" in vars(each))
        manager._dispose = next(bases)._dispose


def can_cache(function: Callable[..., Any]) -> bool:
    """Tell whether numba finds a folder to write to: NUMBA_CACHE_DIR, one beside the source, or one in the home."""
    try:
        FunctionCache(function)
    except RuntimeError:
        return False
    return True


class _NotCachedError(Exception):
    pass


class _CacheOnly(Compiler):
    """numba makes its compiler only when it has found nothing in its cache."""

    def __init__(self, *_: Any) -> None:
        raise _NotCachedError


class _RememberedTyping:
    """numba's typing context, for one function. numba asks it the same things many times, and each search is slow."""

    def __init__(self, context: Any) -> None:
        self._context, self.resolve_setitem = context, cache(context.resolve_setitem)
        self._resolve = cache(lambda function, arguments: context.resolve_function_type(function, arguments, {}))

    def resolve_function_type(self, function: Any, arguments: Any, named: Any) -> Any:
        if named:
            return self._context.resolve_function_type(function, arguments, named)
        return self._resolve(function, tuple(arguments))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


class _QuickCompiler(Compiler):
    def __init__(self, typing_context: Any, *others: Any) -> None:
        super().__init__(_RememberedTyping(typing_context), *others)


def _remove_outdated(function: Any, folder: Path) -> None:
    """numba writes a kernel's index before its code. If it is stopped between the two, no old code may be there."""
    source = Path(function.__code__.co_filename)
    for code in folder.glob(f"{source.stem}.{function.__qualname__}-*.nbc"):
        with suppress(OSError):
            if code.stat().st_mtime < max(source.stat().st_mtime, Path(numba.__file__).stat().st_mtime):
                code.unlink()


class _Deferred:
    """Stands for a kernel that was not in the cache, both for Python and for the kernels that call it."""

    def __init__(self, function: Any, arguments: tuple[Any, ...], jit: Callable[..., Any]) -> None:
        # numba takes globals for constants. What a program sets them to later must not get into the cache.
        copy = FunctionType(
            function.__code__, {**function.__globals__}, None, function.__defaults__, function.__closure__
        )
        self.py_func, self._arguments, self._ready = function, arguments, False
        self._dispatcher = jit(pipeline_class=_QuickCompiler)(update_wrapper(copy, function))
        update_wrapper(self, function)
        uncompiled[self._compile] = f"{function.__module__}:{function.__qualname__}"

    def _compile(self) -> Any:
        with global_compiler_lock, system.importing():
            if not self._ready:
                if folder := self._dispatcher.stats.cache_path:
                    _remove_outdated(self.py_func, Path(folder))
                _announce_compiling(kept=bool(folder))
                _free_pass_managers()
                self._dispatcher.compile(self._arguments)  # another process may have put it in the cache by now
                self._dispatcher.disable_compile()
                self._ready = True
                name = uncompiled.pop(self._compile)
                if self._dispatcher.stats.cache_misses:
                    compiled.append(name)
        return self._dispatcher

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return (self._dispatcher if self._ready else self._compile())(*arguments, **named)

    @property
    def _numba_type_(self) -> Any:
        return numba.typeof(self._compile())

    def __reduce__(self) -> str:
        return self.py_func.__qualname__


def kernel(
    *arguments: Any, fast: bool = False, reorder: bool = False, slices: bool = False
) -> Callable[[Callable[..., Any]], Any]:
    """Declare a kernel that releases the GIL. `fast` lets it fuse a multiply and an add, and `reorder` a sum too.

    With `slices` it allocates nothing and counts no references, so that slicing an array is free.
    """
    fastmath = {"contract", "reassoc"} if reorder else {"contract"} if fast else False
    options = {"nogil": True, "error_model": "numpy", "fastmath": fastmath, "_nrt": not slices}

    def declare(function: Callable[..., Any]) -> Any:
        jit = partial(numba.njit, cache=can_cache(function), no_cfunc_wrapper=True, **options)
        with suppress(_NotCachedError):
            return jit(arguments, pipeline_class=_CacheOnly)(function)
        return _Deferred(function, arguments, jit)

    return declare


def inline(function: Callable[..., Any]) -> Any:
    return numba.njit(inline="always", error_model="numpy")(function)


def helper(function: Callable[..., Any]) -> Any:
    """Declare a part of a kernel that is too large to inline. It allocates nothing, so it counts no references."""
    return numba.njit(error_model="numpy", _nrt=False, no_cfunc_wrapper=True, pipeline_class=_QuickCompiler)(function)


def given(dtype: Any, dimensions: int = 1) -> Any:
    """Return the type of a C-contiguous array that a kernel only reads."""
    return types.Array(dtype, dimensions, "C", readonly=True)

"""Classes and functions that a program puts in a recipe. Each goes by a name with its hash: "__main__:Net@1f0c..."."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.progress import Progress
from outcrop.pipeline.stage.code_digest import code_digest, is_library, loaded

_given: dict[int, Mapping[str, Any]] = {}  # for each run under way
_found: set[str] = set()  # in their modules


def name_of(code: Any) -> str:
    """A library's own class or function gets its plain "module:Name", by which any later run can import it."""
    named = code if hasattr(code, "__qualname__") and getattr(code, "__module__", None) else type(code)
    path = f"{named.__module__}:{named.__qualname__}"
    if loaded(path) is code and is_library(named.__module__) and hasattr(sys.modules[named.__module__], "__file__"):
        return path
    digest, unreadable = code_digest(code)
    if unreadable:
        Progress(named.__qualname__).say(f"cannot be hashed ({unreadable}), so its results are not reused")
    return f"{named.__module__}:{named.__name__}@{digest}"


@contextmanager
def giving(codes: Mapping[str, Any]) -> Iterator[None]:
    """Let `find_given` find these, by their `name_of`."""
    _given[id(codes)] = codes
    try:
        yield
    finally:
        del _given[id(codes)]


def all_given() -> dict[str, Any]:
    """Return what another process needs for `find_given` to answer as it has here."""
    found = {path: code for path in list(_found) if (code := loaded(path.rpartition("@")[0])) is not None}
    found = {path: code for path, code in found.items() if path.endswith(code_digest(code)[0])}
    return found | {path: code for codes in list(_given.values()) for path, code in codes.items()}


def find_given(path: str) -> Any:
    """Look among what the recipe holds, and then for an equal definition in the module that it came from."""
    for codes in list(_given.values()):
        if path in codes:
            return codes[path]
    place, _, digest = path.rpartition("@")
    if (found := loaded(place)) is not None and code_digest(found)[0] == digest:
        _found.add(path)
        return found
    module, _, name = place.partition(":")
    state = "is not defined here" if found is None else "has changed since, or something that it uses has"
    raise InputError(
        f"{name} of {module} was given from Python, and a store keeps no code. It {state}. Call `outcrop.run` with the "
        'stage that names it and the same definition; or put it in a module, name it as "module:Name", and run again.'
    )

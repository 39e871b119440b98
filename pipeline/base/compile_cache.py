"""What is still to be compiled, and where libraries keep it when the install and the home may both be read-only."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

# For each kernel that was imported and is not compiled: what compiles it and takes it from here, and its `module:name`.
uncompiled: dict[Callable[[], object], str] = {}
compiled: list[str] = []  # those that this process then had to compile


def compile_imported() -> None:
    for compile_kernel in list(uncompiled):
        compile_kernel()


def can_write(folder: Path) -> bool:
    """Tell whether files can be made in a folder, which may itself have to be made first."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.exists(each))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def provide_cache(variable: str, usual: str) -> None:
    """Point a library's variable at a temporary folder, unless its cache can be written where it is.

    A cache holds code. So the folder is this process's alone, and not one that another user could have filled.
    """
    if not can_write(Path(os.environ.get(variable) or os.path.expanduser(usual))):
        os.environ[variable] = folder = tempfile.mkdtemp(prefix="outcrop-cache-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)

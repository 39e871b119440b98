"""Import a user's modules from their source as it is now, whatever this process or a `.pyc` file holds.

A notebook's own copies of them are set aside while Outcrop works, and put back afterwards.
"""

import importlib
import os
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.files import changed_file
from outcrop.pipeline.stage.given_code import find_given
from outcrop.pipeline.stage.user_modules import GENERATED, FromSource, added_paths, is_beside, is_given, is_own


def _file_of(module: ModuleType | None) -> Path | None:
    file = getattr(module, "__dict__", {}).get("__file__")  # not by getattr, which wakes a lazy module
    return Path(file) if isinstance(file, str) else None


class _Importer:
    """A finder for `sys.meta_path`. It holds what one `module_files` has imported, and the checksum of each file."""

    def __init__(self, folder: Path, files: Mapping[str, Path]) -> None:
        self.folder, self.files = folder, files
        self.modules: dict[str, ModuleType] = {}
        self.checksums: dict[Path, str] = {}
        self._tops = {name.partition(".")[0] for name, file in files.items() if is_own(name, file, folder)}

    def covers(self, name: str, file: Path | None) -> bool:
        """Tell whether a module lies beside the recipe or in a package of `files`. A namespace has no file."""
        near = name.partition(".")[0] in self._tops
        if not file:
            return near and name not in sys.builtin_module_names
        return file.suffix == ".py" and (near or is_beside(name, file, self.folder)) and is_own(name, file, self.folder)

    def rivals(self) -> list[str]:
        """Name the loaded modules that it would otherwise import, or has imported itself."""
        tops = {name.partition(".")[0] for name in (*self._tops, *self.modules, *os.listdir(self.folder))}
        loaded = ((name, each) for name, each in sys.modules.copy().items() if name.partition(".")[0] in tops)
        return [name for name, each in loaded if name in self.modules or self.covers(name, _file_of(each))]

    def _asked_by_user(self) -> bool:
        """Tell whether the user's code is importing, and not a library, as when torch loads code that it generated."""
        callers = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
        return Path(next(each for each in callers if each != __file__ and "importlib" not in each)) in self.checksums

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        others = (each for each in sys.meta_path if hasattr(each, "find_spec") and not isinstance(each, _Importer))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if not spec and name in self.files:
            spec = spec_from_file_location(name, self.files[name])
        if not (spec and spec.origin and spec.origin.endswith(".py")):
            return None
        file = Path(spec.origin).absolute()
        if not (self.covers(name, file) or (is_own(name, file, self.folder) and self._asked_by_user())):
            return None
        spec.loader = FromSource(name, str(file), self.checksums)
        return spec

    def renew(self, afresh: bool) -> None:
        """Forget modules, so that they run again. Installed packages stay if unchanged, as some cannot run twice."""
        if changed_file(self.checksums) or (afresh and self.checksums.keys() - set(self.files.values())):
            self.modules.clear()
            self.checksums.clear()
        for name, module in list(self.modules.items()) if afresh else ():
            if any(is_beside(name, each, self.folder) for each in _places(module)):
                del self.modules[name]


def _places(module: ModuleType) -> list[Path]:
    file = _file_of(module)
    return [file] if file else [Path(each) for each in vars(module).get("__path__", ())]


_importers: dict[tuple[Path, frozenset[tuple[str, Path]]], _Importer] = {}
_lock = threading.RLock()
_placed: dict[str, ModuleType] = {}  # what the last importer left in `sys.modules`
_set_aside: dict[str, ModuleType] = {}  # the program's own copies
_holders = 0  # of `keeping_aside`


def _remove(names: Sequence[str]) -> dict[str, ModuleType]:
    prefixes = tuple(f"{name}_" for name in names)
    for name in [name for name in list(sys.modules) if name.endswith(GENERATED) and name.startswith(prefixes)]:
        del sys.modules[name]
    return {name: sys.modules.pop(name) for name in names if name in sys.modules}


def _withdraw() -> None:
    _remove([name for name, module in _placed.items() if sys.modules.get(name) is module])
    _placed.clear()


def _put_back() -> None:
    _withdraw()
    sys.modules.update(_set_aside)
    _set_aside.clear()


@contextmanager
def keeping_aside() -> Iterator[None]:
    """Put the program's modules back only at the end, so that an import inside a layer does not get them either."""
    global _holders
    with _lock:
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if _set_aside and not _holders:
                _put_back()


@contextmanager
def beside(folder: Path, files: Mapping[str, Path], afresh: bool = True) -> Iterator[None]:
    """Let imports find modules in `folder`, and read the user's from source. `afresh`, those in `folder` run again.

    With no `files`, the code is the program's own, and so are the modules that it finds.
    """
    with _lock, keeping_aside():
        if not files:
            _put_back()
            yield
            return
        importer = _importers.setdefault((folder, frozenset(files.items())), _Importer(folder, files))
        for each in list(_importers.values()) if afresh else [importer]:
            each.renew(afresh and each is importer)
        if importer.modules != _placed:
            _withdraw()
        theirs = [name for name in importer.rivals() if sys.modules[name] is not _placed.get(name)]
        _set_aside.update(_remove(theirs) | _set_aside)
        sys.modules.update(importer.modules)
        sys.path.insert(0, str(folder))
        sys.meta_path.insert(0, importer)
        before, path = set(sys.modules), set(sys.path)
        try:
            yield
        finally:
            sys.meta_path.remove(importer)
            sys.path.remove(str(folder))
            added_paths.update(set(sys.path) - path)
            for name in set(sys.modules) - before:
                file = _file_of(module := sys.modules[name])
                if (file and file.absolute() in importer.checksums) or (not file and importer.covers(name, None)):
                    importer.modules[name] = module
            _placed.update(importer.modules)


def import_named(path: str, files: Mapping[str, Path]) -> Any:
    """Return what "module:Name" names, given its `module_files`."""
    if is_given(path):
        return find_given(path)
    module, _, name = path.partition(":")
    imported = importlib.import_module(module)
    if module in files and (not (file := _file_of(imported)) or file.absolute() != files[module]):
        raise InputError(f"the name {module!r} is taken by a module that is already loaded. Rename {files[module]}.")
    return reduce(getattr, name.split("."), imported)


def found_by_running(folder: Path, files: Mapping[str, Path]) -> dict[Path, str]:
    """Return the checksums of the user's modules that `files` have imported, though no `import` statement shows them.

    They come by `importlib`, or from a folder that the code itself puts on `sys.path`.
    """
    ran: dict[Path, str] = {}
    for importer in list(_importers.values()):
        if importer.folder == folder and importer.files.items() <= files.items():
            ran |= importer.checksums
    return {file: value for file, value in ran.items() if file not in files.values()}

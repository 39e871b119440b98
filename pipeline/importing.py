"""Find and import a user's module, beside the recipe or installed."""

import ast
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from outcrop.pipeline.errors import InputError

_imported: set[str] = set()  # from beside a recipe


def _specs(name: str, folder: Path, installed: bool) -> Iterator[ModuleSpec]:
    """Yield a module's packages and then the module, as far as they exist, without running any of them."""
    top, *rest = name.split(".")
    spec = PathFinder.find_spec(top, [str(folder)])
    if installed and not (spec and spec.origin) and top not in _imported:
        spec = find_spec(top) or spec
    while spec:
        yield spec
        if not rest:
            return
        places = list(spec.submodule_search_locations or ())
        spec = PathFinder.find_spec(rest.pop(0), places)


def _imports(file: Path, package: str) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError as error:
        raise ValueError(f"{file}, line {error.lineno}: {error.msg}. Mend it") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= package.count(".") + bool(package):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def module_files(path: str, folder: Path) -> dict[str, Path]:
    """Return, by name, the files of the module in "module:Name" and of all that it imports from `folder`."""
    name, _, inner = path.partition(":")
    if not all(part.isidentifier() for part in (*name.split("."), *inner.split("."))):
        raise ValueError(f'got {path!r}. Write it as "module:Name", such as "nets:Net" for nets.py')
    importlib.invalidate_caches()
    if len(list(_specs(name, folder, installed=True))) <= name.count("."):
        file = folder / f"{name.replace('.', '/')}.py"
        raise ValueError(f"there is no module {name!r}. Put it at {file}, or install it")
    files: dict[str, Path] = {}
    waiting = [name]
    while waiting:
        parts = waiting.pop().split(".")
        for depth, spec in enumerate(_specs(".".join(parts), folder, installed=not files), 1):
            module = ".".join(parts[:depth])
            if spec.has_location and spec.origin and module not in files:
                files[module] = file = Path(spec.origin)
                if file.suffix == ".py" and file.is_relative_to(folder) and "site-packages" not in file.parts:
                    waiting += _imports(file, module if spec.submodule_search_locations else module.rpartition(".")[0])
    return files


def import_named(path: str, files: dict[str, Path]) -> Any:
    """Return what "module:Name" names, given its `module_files`."""
    module, _, name = path.partition(":")
    imported = importlib.import_module(module)
    if module in files and getattr(imported, "__file__", None) != str(files[module]):
        raise InputError(f"the name {module!r} is taken by a module that is already loaded. Rename {files[module]}.")
    return reduce(getattr, name.split("."), imported)


def _forget_imported() -> None:
    # PyG generates a module for each layer class, under a name that starts with that of the class's module.
    for name in list(sys.modules):
        generated = name.startswith(tuple(_imported)) and name.endswith(("_propagate", "_edge_updater"))
        if generated or name.partition(".")[0] in _imported:
            del sys.modules[name]
    _imported.clear()


@contextmanager
def beside(folder: Path, afresh: bool = True) -> Iterator[None]:
    """Let imports find modules in `folder`; `afresh`, as they are now and not as this process saw them earlier."""
    if afresh:
        _forget_imported()
    before, writing = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True  # bytecode goes by the second, and would hide a quick edit
    try:
        yield
    finally:
        sys.dont_write_bytecode = writing
        sys.path.remove(str(folder))
        for name in set(sys.modules) - before:
            top, file = name.partition(".")[0], getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if file and Path(file).with_suffix("").is_relative_to(folder / top):
                _imported.add(top)

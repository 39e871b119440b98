"""Find the files of a user's module and of the user's other modules that it imports, without running any."""

import ast
import importlib
import linecache
import re
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache, lru_cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType

import xxhash

# Outcrop runs on these, and a process cannot hold two copies of them, even if they are installed as editable.
SHARED = {"outcrop", "torch", "torch_geometric", "numpy", "scipy", "numba", "pyarrow", "zarr", "dask", "pydantic"}

GENERATED = ("_propagate", "_edge_updater")  # how the modules end that PyG generates for each class of layers

added_paths: set[str] = set()  # what users' modules put on `sys.path`, which a new process would not have there


class FromSource(SourceFileLoader):
    """Notes the checksum of what it runs. It uses no bytecode, which goes by the second and would hide a quick edit."""

    def __init__(self, name: str, path: str, checksums: dict[Path, str]) -> None:
        super().__init__(name, path)
        self._checksums = checksums

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        self._checksums[Path(self.path)] = xxhash.xxh3_128_hexdigest(source)
        linecache.cache.pop(self.path, None)  # PyG reads a layer's source through it
        return compile(source, self.path, "exec", dont_inherit=True)


def is_beside(name: str, file: Path, folder: Path) -> bool:
    return file.with_suffix("").is_relative_to(folder / name.partition(".")[0])


@cache
def _installed_in(root: Path) -> frozenset[str]:
    """List the files that pip put in a folder, as with `--target`."""
    lines = (line for record in root.glob("*.dist-info/RECORD") for line in record.read_text().splitlines())
    return frozenset(line.partition(",")[0] for line in lines)


def is_own(name: str, file: Path, folder: Path) -> bool:
    """Tell whether a module is the user's, rather than part of Python or of an installed library."""
    if name.partition(".")[0] in {*SHARED, "__main__"}:
        return False
    if is_beside(name, file, folder):
        return True
    real = file.resolve()
    standard = real.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    if standard or {"site-packages", "dist-packages"} & set(real.parts):
        return False
    roots = real.parents[name.count(".") : name.count(".") + 2]  # the second is that of a package's `__init__.py`
    return not any(real.relative_to(root).as_posix() in _installed_in(root) for root in roots)


def _find_top(name: str, folder: Path) -> ModuleSpec | None:
    """Look beside the recipe, and then where `import` would if the module were not loaded yet."""
    near = PathFinder.find_spec(name, [str(folder)])
    if near and near.origin:
        return near
    path = [str(folder), *(entry for entry in sys.path if entry not in added_paths)]
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path if finder is PathFinder else None)):
            return spec
    loaded: ModuleSpec | None = getattr(sys.modules.get(name), "__spec__", None)  # by a program, from its file
    return None if loaded and isinstance(loaded.loader, FromSource) else loaded


def _specs(name: str, folder: Path) -> Iterator[tuple[str, ModuleSpec]]:
    """Yield a module's packages and then the module, each with its name, as far as they exist."""
    found, *rest = name.split(".")
    spec = _find_top(found, folder)
    while spec:
        yield found, spec
        if not rest:
            return
        found = f"{found}.{rest[0]}"
        spec = PathFinder.find_spec(rest.pop(0), list(spec.submodule_search_locations or ()))


@lru_cache(64)
def _import_statements(source: bytes) -> list[ast.AST]:
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]


def _imports(file: Path, package: str) -> Iterator[str]:
    for node in _import_statements(file.read_bytes()):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= package.count(".") + bool(package):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def is_given(path: str) -> bool:
    """Tell whether a "module:Name" stands for a class or a function that a program put in a recipe."""
    return bool(re.search(r"@[0-9a-f]{24}$", path))


def module_files(path: str, folder: Path) -> dict[str, Path]:
    """Return, by name, the files of the module in "module:Name" and of all the user's modules that it imports.

    Code that a program gave has none: its name holds its hash.
    """
    if is_given(path):
        return {}
    name, _, inner = path.partition(":")
    if not all(part.isidentifier() for part in (*name.split("."), *inner.split("."))):
        raise ValueError(f'got {path!r}. Write it as "module:Name", such as "nets:Net" for nets.py')
    importlib.invalidate_caches()
    if name not in dict(_specs(name, folder)):
        file = folder / f"{name.replace('.', '/')}.py"
        raise ValueError(f"there is no module {name!r}. Put it at {file}, or install it")
    files: dict[str, Path] = {}
    wanted = [name]
    for each in wanted:
        for module, spec in _specs(each, folder):
            if not (spec.has_location and spec.origin) or module in files:
                continue
            own = is_own(module, file := Path(spec.origin).absolute(), folder)
            if not own and each != name:
                break
            files[module] = file
            if own and file.suffix == ".py":
                package = module if spec.submodule_search_locations else module.rpartition(".")[0]
                try:
                    wanted += [other for other in dict.fromkeys(_imports(file, package)) if other not in wanted]
                except SyntaxError as error:
                    if is_beside(module, file, folder):  # elsewhere, it may be a module that is never imported
                        raise ValueError(f"{file}, line {error.lineno}: {error.msg}. Mend it") from None
    return files

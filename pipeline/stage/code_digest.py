"""Hash a class or a function as this process holds it, with all of the user's that it refers to.

Its source would not do: a notebook has none, and a file may have been edited since it was imported. A library's
classes and functions count by their names. Line numbers, comments and file names do not count.
"""

import copyreg
import dis
import io
import pickle
import secrets
import sys
import threading
from collections.abc import Iterator, Set
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import xxhash

from outcrop.pipeline.stage.user_modules import GENERATED, is_own

PLAIN = (type(None), bool, int, float, complex, str, bytes, type(...))
WITHOUT_CONTENTS = (io.IOBase, type(threading.Lock()), type(threading.RLock()))
# What Python, and PyG when it first builds a layer, put on a class by themselves.
BOOKKEEPING = {
    *("__annotations__", "__dict__", "__doc__", "__firstlineno__", "__slotnames__", "__weakref__", "_abc_impl"),
    *(f"_{kind}_{name}" for kind in ("orig", "jinja") for name in ("propagate", "edge_updater")),
}
BY_COMPUTED_NAME = {"getattr", "vars", "__dict__", "globals", "eval", "exec", "modules"}


def code_digest(value: Any) -> tuple[str, list[str]]:
    """Return the hash, and the types of any values that could not be read. With those, the hash is new each time."""
    reader = _Reader()
    reader.add(value)
    return secrets.token_hex(12) if reader.unreadable else reader.hash.hexdigest()[:24], reader.unreadable


def is_library(module: str | None) -> bool:
    """A notebook's code, and code that was made by `exec`, is in no library."""
    name = module or "builtins"
    if name.partition(".")[0] in sys.stdlib_module_names and name != "__main__":
        return not _is_own_file(name, getattr(sys.modules.get(name), "__file__", None))
    attributes = getattr(sys.modules.get(name) or sys.modules.get(name.partition(".")[0]), "__dict__", {})
    file = attributes.get("__file__") or next(iter(attributes.get("__path__", ())), None)
    return name not in ("__main__", "__mp_main__") and bool(file) and not _is_own_file(name, file)


def _is_own_file(name: str, file: str | None) -> bool:
    return bool(file and is_own(name, Path(file).absolute(), Path.cwd()))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _own_imports(steps: list[dis.Instruction], package: str | None) -> Iterator[ModuleType]:
    """Yield the user's modules that a function imports when it runs."""
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    for level, listed, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError, ValueError):  # the function will say so itself, if it gets there
                name = resolve_name("." * level.argval + step.argval, package)
                spec = find_spec(top := name.partition(".")[0])
                places = (
                    [spec.origin if spec.has_location else None, *(spec.submodule_search_locations or ())]
                    if spec
                    else []
                )
                if any(_is_own_file(top, place) for place in places):
                    __import__(name, fromlist=listed.argval)
                    yield import_module(name)


class _Reader:
    def __init__(self) -> None:
        self.hash = xxhash.xxh3_128()
        self.unreadable: list[str] = []
        self._seen: dict[Any, tuple[int, Any]] = {}  # each value is held, so that no other gets its id
        self._libraries: dict[str | None, bool] = {}

    def _say(self, *words: object) -> None:
        self.hash.update(ascii(words).encode())

    def _is_library(self, module: str | None) -> bool:
        if module not in self._libraries:
            self._libraries[module] = is_library(module)
        return self._libraries[module]

    def add(self, value: Any, names: Set[str] | None = None) -> None:
        """`names` are those that the code at hand mentions. Of a user's module, only they count."""
        kind = type(value)
        if kind in PLAIN:
            return self._say(value)
        if kind is tuple:
            self._say("tuple", len(value))
            return self._add_all(*value)
        if kind in (set, frozenset):
            return self._add_set(value)
        if kind is CodeType:
            self._say(value.co_code, value.co_exceptiontable, value.co_flags, value.co_names, value.co_varnames)
            self._say(value.co_freevars, value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount)
            return self.add(value.co_consts)
        if isinstance(value, type) and self._is_library(value.__module__) and self._is_importable(value):
            return self._say(value.__module__, value.__qualname__)
        key = id(value), frozenset(names) if names and isinstance(value, ModuleType) else None
        if key in self._seen:
            return self._say("again", self._seen[key][0])
        self._seen[key] = len(self._seen), value
        if isinstance(value, ModuleType):
            self._add_module(value, names)
        elif isinstance(value, type):
            self._add_class(value)
        elif kind is FunctionType:
            self._add_function(value)
        else:
            self._add_instance(value)

    def _add_all(self, *values: Any) -> None:
        for value in values:
            self.add(value)

    def _add_set(self, values: Set[Any]) -> None:
        """A set's order differs from process to process."""
        outer, seen, digests = self.hash, self._seen, []
        for value in values:
            self.hash, self._seen = xxhash.xxh3_128(), dict(seen) if type(value) not in PLAIN else seen
            self.add(value)
            digests.append(self.hash.digest())
        self.hash, self._seen = outer, seen
        self._say("set", sorted(digests))

    @staticmethod
    def _is_importable(kind: type) -> bool:
        """A class that a user makes with `type` or `exec` may claim to be from `builtins` or `abc`."""
        is_pure = any(isinstance(each, FunctionType) for each in vars(kind).values())
        return (
            not is_pure
            or kind.__module__ not in ("builtins", "abc", "types")
            or kind in vars(sys.modules[kind.__module__]).values()
        )

    def _add_module(self, module: ModuleType, names: Set[str] | None) -> None:
        self._say("module", module.__name__)
        if not self._is_library(module.__name__):
            whole = names is None or not names.isdisjoint(BY_COMPUTED_NAME)
            for name, value in sorted(vars(module).items()):
                if not name.startswith("__") and (whole or name in (names or ())):
                    self._say(name)
                    self.add(value, names)

    def _add_class(self, kind: type) -> None:
        self._say("class", kind.__name__)
        self._add_all(type(kind), *kind.__bases__)
        for name, value in sorted(vars(kind).items()):
            generated = isinstance(value, FunctionType) and (value.__module__ or "").endswith(GENERATED)
            if name not in BOOKKEEPING and not generated:
                self._say(name)
                self.add(value)

    def _add_function(self, function: FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        names: Set[str] | None = None
        if scope.get("__name__") and self._is_library(scope["__name__"]):
            self._say(scope["__name__"], code.co_qualname)
            if "<locals>" not in code.co_qualname:  # any other may wrap the user's, as `torch.no_grad()` does
                return
        else:
            steps = list(_instructions(code))
            names = {step.argval for step in steps if step.opcode in dis.hasname}
            used = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
            if used & {"globals", "eval", "exec"}:
                reachable = (*PLAIN, type, FunctionType)
                used |= {name for name, each in scope.items() if isinstance(each, reachable) and name[0] != "_"}
            self._add_all(code, tuple(sorted(vars(function).items())))
            for name in sorted(used & scope.keys()):
                self._say(name)
                self.add(scope[name], names)
            for module in _own_imports(steps, scope.get("__package__")):
                self.add(module, names)
        self._add_all(function.__defaults__, function.__kwdefaults__)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it has no value yet
                self.add(cell.cell_contents, names)

    def _add_instance(self, value: Any) -> None:
        kind, torch = type(value), sys.modules.get("torch")
        self.add(kind)
        if kind is list:
            self._say(len(value))
            self._add_all(*value)
        elif kind in (dict, MappingProxyType):
            self.add(tuple(value.items()))
        elif kind is pickle.PickleBuffer:  # an array's own memory
            self.hash.update(value.raw())
        elif torch and isinstance(value, torch.Tensor):
            self._add_tensor(value.detach().as_subclass(torch.Tensor), torch)
            self._say(value.requires_grad)
        elif isinstance(value, property):
            self._add_all(value.fget, value.fset, value.fdel)
        elif isinstance(value, cached_property):
            self.add(value.func)
        elif isinstance(value, staticmethod | classmethod):
            self.add(value.__func__)
        elif not isinstance(value, WITHOUT_CONTENTS):
            self._add_pickled(value)

    def _add_tensor(self, tensor: Any, torch: Any) -> None:
        self._say(str(tensor.dtype), str(tensor.layout), tuple(tensor.shape))
        if tensor.layout != torch.strided:
            entries = tensor.to_sparse_coo().coalesce()
            return self._add_all(entries.indices(), entries.values())
        self.hash.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy())

    def _add_pickled(self, value: Any) -> None:
        """Read what pickle would save. Its bytes would not do, as they depend on which equal values are one object."""
        reduce = copyreg.dispatch_table.get(type(value))
        try:
            parts = reduce(value) if reduce else value.__reduce_ex__(5)
        except Exception:
            return self.unreadable.append(type(value).__name__)
        if isinstance(parts, str):  # it is saved by name, as a cached function is
            self._say(getattr(value, "__module__", None), parts)
            return self.add(getattr(value, "__wrapped__", None))
        if isinstance(value, MethodType):  # which is saved by name too
            self.add(value.__func__)
        self._add_all(*parts[:3], *(tuple(items or ()) for items in parts[3:5]))

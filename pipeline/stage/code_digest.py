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
from functools import cache, cached_property, reduce
from importlib import import_module
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType, GetSetDescriptorType, MappingProxyType, MethodType, ModuleType
from typing import Any

import xxhash

from outcrop.pipeline.base.sizes import MIB, ranges
from outcrop.pipeline.stage.user_modules import GENERATED, is_own

PLAIN = (type(None), bool, int, float, complex, str, bytes, type(...))
IMMUTABLE_TYPE = 1 << 8  # the flag of a class that is written in C
WITHOUT_CONTENTS = (io.IOBase, GetSetDescriptorType, type(threading.Lock()), type(threading.RLock()))
# What Python, pydantic, and PyG when it first builds a layer, put on a class by themselves.
BOOKKEEPING = {
    *("__annotations__", "__dict__", "__doc__", "__firstlineno__", "__slotnames__", "__weakref__", "_abc_impl"),
    *(f"__pydantic_{name}__" for name in ("core_schema", "decorators", "parent_namespace", "serializer", "validator")),
    *("__pydantic_setattr_handlers__", "__signature__"),
    *(f"_{kind}_{name}" for kind in ("orig", "jinja") for name in ("propagate", "edge_updater")),
}
# With these, code can reach what it does not name: any attribute of a module, any global, or any module.
ANY_ATTRIBUTE = {"getattr", "vars", "__dict__", "eval", "exec"}
ANY_GLOBAL = {"globals", "eval", "exec", "__name__"}  # the last as in `sys.modules[__name__]`
ANY_MODULE = {"import_module", "__import__"}


def code_digest(value: Any) -> tuple[str, str | None]:
    """Return the hash, and what could not be read, if anything. Then the hash is new each time."""
    try:
        return _Reader().digest(value), None
    except Exception as error:  # reading a user's object runs their code, and that of any library
        return secrets.token_hex(12), str(error)


def loaded(path: str) -> Any:
    """Return what "module:Name" names, or None. Nothing is imported."""
    module, _, name = path.partition(":")
    with suppress(KeyError, AttributeError):
        return reduce(getattr, name.split("."), sys.modules[module])
    return None


def is_library(name: str) -> bool:
    """A notebook's code, and code that was made by `exec`, is in no library."""
    top = name.partition(".")[0]
    attributes = getattr(sys.modules.get(name) or sys.modules.get(top), "__dict__", {})
    if place := attributes.get("__file__") or next(iter(attributes.get("__path__", ())), None):
        return top not in ("__main__", "__mp_main__") and not _is_own_place(name, place)
    return top in sys.stdlib_module_names


def _is_own_place(name: str, place: str) -> bool:
    return is_own(name, Path(place).absolute(), Path.cwd())


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _own_imports(steps: list[dis.Instruction], package: str | None) -> Iterator[ModuleType]:
    """Yield the user's modules that a function imports when it runs."""
    for level, listed, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError):  # the function will say so itself, if it gets there
                name = resolve_name("." * level.argval + step.argval, package)
                if _is_own_package(name.partition(".")[0]):
                    yield __import__(name, fromlist=listed.argval)
                    yield import_module(name)


def _is_own_package(name: str) -> bool:
    if name in sys.modules:
        return not is_library(name)
    spec = find_spec(name)
    places = [spec.origin] if spec and spec.has_location else spec and spec.submodule_search_locations
    return any(place and _is_own_place(name, place) for place in places or ())


class _Reader:
    def __init__(self) -> None:
        self._hash = xxhash.xxh3_128()
        self._seen: dict[int, tuple[int, Any]] = {}  # each value is held, so that no other gets its id
        self._modules: dict[str, ModuleType] = {}  # the user's
        self._names: set[str] = set()  # all that the user's code mentions
        self._is_library = cache(is_library)

    def digest(self, value: Any) -> str:
        self._add(value)
        # Of a module, only what some code mentions counts. That may be more code, which mentions more.
        done: set[tuple[str, str]] = set()
        while wanted := sorted(set(self._mentioned()) - done):
            done.update(wanted)
            self._add(*((module, name, vars(self._modules[module])[name]) for module, name in wanted))
        if dynamic := self._names & ANY_MODULE:
            raise ValueError(f"it calls {min(dynamic)}")
        return self._hash.hexdigest()[:24]

    def _mentioned(self) -> Iterator[tuple[str, str]]:
        whole = not self._names.isdisjoint(ANY_ATTRIBUTE)
        for title, module in self._modules.items():
            names = (name for name in vars(module) if not name.startswith("__"))
            yield from ((title, name) for name in names if whole or name in self._names)

    def _say(self, *words: object) -> None:
        self._hash.update(ascii(words).encode())

    def _add(self, *values: Any) -> None:
        for value in values:
            kind = type(value)
            if kind in PLAIN:
                self._say(value)
            elif kind is tuple:
                self._say("tuple", len(value))
                self._add(*value)
            elif kind in (set, frozenset):
                self._add_set(value)
            elif kind is CodeType:
                self._add_code(value)
            elif isinstance(value, ModuleType):
                self._say("module", value.__name__)
                self._modules |= {} if self._is_library(value.__name__) else {value.__name__: value}
            elif isinstance(value, type) and self._is_librarys_class(value):
                self._say(str(value.__module__), value.__qualname__)
            elif id(value) in self._seen:
                self._say("again", self._seen[id(value)][0])
            else:
                self._seen[id(value)] = len(self._seen), value
                self._add_object(value)

    def _add_set(self, values: Set[Any]) -> None:
        """A set's order differs from process to process."""
        outer, seen, digests = self._hash, self._seen, []
        for value in values:
            self._hash, self._seen = xxhash.xxh3_128(), seen if type(value) in PLAIN else dict(seen)
            self._add(value)
            digests.append(self._hash.digest())
        self._hash, self._seen = outer, seen
        self._say("set", sorted(digests))

    def _add_code(self, code: CodeType) -> None:
        self._say(code.co_code, code.co_exceptiontable, code.co_flags, code.co_names, code.co_varnames)
        self._say(code.co_freevars, code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount)
        self._add(code.co_consts)

    def _is_librarys_class(self, kind: type) -> bool:
        """A class that a library makes for the user, as `make_dataclass` does, cannot be found under its name."""
        if kind.__flags__ & IMMUTABLE_TYPE or not isinstance(kind.__module__, str):
            return True
        has_python = any(isinstance(each, FunctionType) for each in vars(kind).values())
        path = f"{kind.__module__}:{kind.__qualname__}"
        return self._is_library(kind.__module__) and (not has_python or loaded(path) is kind)

    def _add_class(self, kind: type) -> None:
        self._add("class", kind.__name__, type(kind), kind.__bases__)
        for name, value in sorted(vars(kind).items()):
            generated = isinstance(value, FunctionType) and (value.__module__ or "").endswith(GENERATED)
            if name not in BOOKKEEPING and not generated:
                self._add(name, value)

    def _add_function(self, function: FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        if self._is_library(scope.get("__name__", "")):
            self._say(scope["__name__"], code.co_qualname)
            if "<locals>" not in code.co_qualname:  # any other may wrap the user's, as `torch.no_grad()` does
                return
        else:
            steps = list(_instructions(code))
            self._names.update(step.argval for step in steps if step.opcode in dis.hasname)
            used = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
            if used & ANY_GLOBAL:
                reachable = (*PLAIN, type, FunctionType)
                used |= {name for name, each in scope.items() if isinstance(each, reachable) and name[0] != "_"}
            self._add(code, vars(function), *((name, scope[name]) for name in sorted(used & scope.keys())))
            self._add(*_own_imports(steps, scope.get("__package__")))
        self._add(function.__defaults__, function.__kwdefaults__)
        for cell in function.__closure__ or ():
            try:
                contents = cell.cell_contents
            except ValueError:  # it has no value yet
                contents = None
            self._add(contents)

    def _add_object(self, value: Any) -> None:
        kind, torch = type(value), sys.modules.get("torch")
        if isinstance(value, type):
            return self._add_class(value)
        self._add(kind)
        if kind is FunctionType:
            self._add_function(value)
        elif kind is list:
            self._add(tuple(value))
        elif kind in (dict, MappingProxyType):
            self._add(tuple(value.items()))
        elif kind is pickle.PickleBuffer:  # an array's own memory
            self._hash.update(value.raw())
        elif torch and isinstance(value, torch.Tensor):
            self._say(str(value.dtype), str(value.layout), tuple(value.shape), value.requires_grad)
            self._add_tensor(value.detach(), torch)
        elif isinstance(value, property):
            self._add(value.fget, value.fset, value.fdel)
        elif isinstance(value, cached_property):
            self._add(value.func)
        elif isinstance(value, staticmethod | classmethod):
            self._add(value.__func__)
        elif isinstance(value, MethodType):
            self._add(value.__func__, value.__self__)
        elif not isinstance(value, WITHOUT_CONTENTS):
            self._add_pickled(value)

    def _add_tensor(self, tensor: Any, torch: Any) -> None:
        if tensor.layout == torch.strided:
            flat = tensor.as_subclass(torch.Tensor).cpu().reshape(-1)
            for low, high in ranges(0, len(flat), MIB):  # a copy has the unit stride that a view as bytes needs
                batch = flat[low:high].clone(memory_format=torch.contiguous_format)
                self._hash.update(batch.view(torch.uint8).numpy())
        else:
            entries = tensor.to_sparse_coo().coalesce()
            self._add(entries.indices(), entries.values())

    def _add_pickled(self, value: Any) -> None:
        """Read what pickle would save. Its bytes would not do, as they depend on which equal values are one object."""
        special = copyreg.dispatch_table.get(type(value))
        parts = special(value) if special else value.__reduce_ex__(5)
        if isinstance(parts, str):  # it is saved by name, as a cached function is
            self._add(parts, getattr(value, "__module__", None), getattr(value, "__wrapped__", None))
        else:
            self._add(*parts[:3], *(tuple(items or ()) for items in parts[3:5]))

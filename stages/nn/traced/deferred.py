"""Build a user's model without filling its large tensors, such as an `nn.Embedding` over the nodes.

Such a tensor is untouched memory, with a list of the operations that would have filled it. Replaying them a batch at a
time gives torch's own numbers. Any operation that cannot be replayed so fills the tensor first.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from outcrop.pipeline.base.sizes import MIB, round_up
from outcrop.stages.nn.core.peak import Watching
from outcrop.stages.nn.core.state_files import batch_rows, untouched

LEAST_BYTES = 8 * MIB
SHOWN_ROWS = 1024  # have their values all along, since a probe takes its rows from them
GROUP = 16  # torch makes normal draws in groups of this many

DRAWS = "normal_", "uniform_"
FILLS = "zero_", "fill_", *DRAWS  # what came before these does not matter
ELEMENTWISE = "mul_", "div_", "add_", "sub_", "clamp_", "erfinv_"
FACTORIES = {"empty": "zero_", "zeros": "zero_", "randn": "normal_", "rand": "uniform_"}
READERS = Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.data_ptr, Tensor.untyped_storage, Tensor.__dlpack__


class _Change(NamedTuple):
    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    state: Tensor | None  # of the generator, before it drew


@dataclass
class Deferred:
    values: np.ndarray  # the tensor's memory
    changes: list[_Change]
    storage: Callable[[], object]  # a weak reference, which tells whether anything still has the tensor

    def _parts(self, rows: int) -> Iterator[Tensor]:
        """Cut the rows so that torch draws for the parts what it would draw for the whole."""
        (count, width), rows = self.values.shape, round_up(rows, GROUP)
        buffer = torch.empty(min(count, rows + GROUP), width, dtype=torch.float32)
        return (buffer[: high - low] for low, high in pairwise([*range(0, max(1, count - GROUP + 1), rows), count]))

    def change(self, method: str, arguments: Any, keywords: dict[str, Any]) -> None:
        state = None
        if method in DRAWS:  # the generator moves on, so that later weights are those of an ordinary build
            state = (keywords.get("generator") or torch.default_generator).get_state()
            for part in self._parts(batch_rows(self.values.shape)):
                getattr(part, method)(*arguments, **keywords)
        self.changes = [*self.changes * (method not in FILLS), _Change(method, tuple(arguments), keywords, state)]

    def batches(self, rows: int) -> Iterator[np.ndarray]:
        own = [
            {} if each.state is None else {"generator": torch.Generator().set_state(each.state)}
            for each in self.changes
        ]
        for part in self._parts(rows):
            for change, generator in zip(self.changes, own, strict=True):
                getattr(part, change.method)(*change.arguments, **change.keywords | generator)
            yield part.numpy()

    def fill(self, rows: int | None = None) -> None:
        """Give the tensor its values, or only its first rows."""
        rest = self.values[:rows]
        for batch in self.batches(batch_rows(self.values.shape)):
            rest[: len(batch)] = batch[: len(rest)]
            if not len(rest := rest[len(batch) :]):
                return


def _storage(tensor: Tensor) -> torch.UntypedStorage:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def _address(tensor: Any) -> int | None:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return _storage(tensor).data_ptr() if plain else None


class Deferrals(Watching):
    """The tensors that are not filled yet."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting: dict[int | None, Deferred] = {}

    def find(self, tensor: Any) -> Deferred | None:
        """Return what would fill a tensor, if it is the whole of one that waits."""
        found = self._waiting.get(_address(tensor))
        return found if found and tensor.shape == found.values.shape and tensor.is_contiguous() else None

    def fill(self, *tensors: Any) -> None:
        for tensor in tensors:
            if found := self._waiting.pop(_address(tensor), None):
                found.fill()

    def _new(self, shape: Any, changes: list[_Change]) -> Tensor:
        tensor = torch.from_numpy(values := untouched(shape))
        self._waiting[_address(tensor)] = Deferred(values, changes, weakref.ref(_storage(tensor)))
        return tensor

    def _changed(self, tensor: Tensor, method: str, arguments: Any, keywords: dict[str, Any]) -> Tensor:
        self._waiting[_address(tensor)].change(method, arguments, keywords)
        return tensor

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name, keywords, (first, *rest) = operation._opname, keywords or {}, arguments or [None]
        if name in FACTORIES and _is_large(first, keywords):
            drawing = {key: keywords[key] for key in keywords.keys() & {"generator"}}
            return self._changed(self._new(first, []), FACTORIES[name], (), drawing)
        alone = not any(isinstance(each, Tensor) for each in tree_leaves((rest, keywords)))
        if alone and (found := self.find(first)):
            if name in (*FILLS, *ELEMENTWISE):
                return self._changed(first, name, rest, keywords)
            if f"{name}_" in ELEMENTWISE:
                return self._changed(self._new(first.shape, found.changes), f"{name}_", rest, keywords)
            if name == "clone":
                return self._new(first.shape, found.changes)
        if not operation.is_view:
            self.fill(*tree_leaves((arguments, keywords)))
        return operation(*arguments, **keywords)

    def fill_all_but(self, kept: Iterable[Tensor]) -> None:
        spared = {_address(each) for each in kept if self.find(each)}
        for address, each in list(self._waiting.items()):
            if address in spared:
                each.fill(SHOWN_ROWS)
            elif self._waiting.pop(address).storage() is not None:
                each.fill()


def _is_large(shape: Any, keywords: dict[str, Any]) -> bool:
    usual = (keywords.get("dtype") or torch.get_default_dtype()) == torch.float32 and "out" not in keywords
    plain = str(keywords.get("device") or "cpu") == "cpu" and (keywords.get("layout") or torch.strided) == torch.strided
    return usual and plain and len(shape) == 2 and 4 * shape[0] * shape[1] >= LEAST_BYTES


class _Readers(TorchFunctionMode):
    """Sees the methods that reach a tensor's values without an operation."""

    def __init__(self, fill: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._fill = fill

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in READERS:
            with torch._C._DisableTorchDispatch():
                self._fill(arguments[0])
        return function(*arguments, **keywords or {})


@contextmanager
def deferring(deferrals: Deferrals) -> Iterator[None]:
    with deferrals, _Readers(deferrals.fill):
        yield

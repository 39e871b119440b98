"""Run a model on a probe without changing it: other tensors stand in for its own, and its attributes are put back."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

COUNTER = "num_batches_tracked"  # of a batch norm
TABLES = ("Embedding", "SparseLinear")

# What is taken to be of the graph's size, if it has as many rows as there are nodes or is that number.
Reach = Literal["tables", "all", "nothing"]


def _holders(module: nn.Module) -> tuple[dict[str, Any], ...]:
    return module._parameters, module._buffers, vars(module)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Return its parameters, buffers and other attributes that are tensors. A tied one comes under each name."""
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules(remove_duplicate=False)
        for holder in _holders(module)
        for name, value in holder.items()
        if isinstance(value, Tensor) and not name.startswith("_cached")
    }


def has_lazy_tensors(model: nn.Module, recurse: bool = True) -> bool:
    return any(map(is_lazy, [*model.parameters(recurse), *model.buffers(recurse)]))


def in_modes(model: nn.Module, modes: Iterable[bool]) -> dict[str, bool]:
    """Return what `swapped` takes to set `training` on each of its modules."""
    return {f"{path}.training".lstrip("."): mode for (path, _), mode in zip(model.named_modules(), modes, strict=False)}


@contextmanager
def swapped(model: nn.Module, values: Mapping[str, Any]) -> Iterator[None]:
    """Set these attributes, and afterwards put back the old ones."""
    undo = []
    for path, value in values.items():
        owner, _, name = path.rpartition(".")
        holder = next(each for each in _holders(model.get_submodule(owner)) if name in each)
        undo.append((holder, name, holder[name]))
        holder[name] = value
    try:
        yield
    finally:
        for holder, name, value in reversed(undo):
            holder[name] = value


@contextmanager
def _preserved(model: nn.Module) -> Iterator[None]:
    """Forget whatever the model assigns, such as a cache. Lazy modules keep the sizes that they learn."""
    lazy = {module for module in model.modules() if has_lazy_tensors(module, recurse=False)}
    before = [(holder, dict(holder)) for module in model.modules() if module not in lazy for holder in _holders(module)]
    try:
        yield
    finally:
        for holder, contents in before:
            holder.clear()
            holder.update(contents)
        for module in lazy:
            vars(module).pop("forward", None)


@dataclass(frozen=True)
class StandIns:
    model: nn.Module
    nodes: int  # of the real graph
    reach: Reach

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Return each of the model's tensors once, under its first name."""
        first = {id(tensor): name for name, tensor in reversed(tensors_of(self.model).items())}
        return {name: tensor for name, tensor in tensors_of(self.model).items() if first[id(tensor)] == name}

    @cached_property
    def registered(self) -> set[str]:
        """Name the parameters and buffers."""
        known = {id(tensor) for tensor in (*self.model.parameters(), *self.model.buffers())}
        return {name for name, tensor in self.tensors.items() if id(tensor) in known}

    def _reaches(self, path: str) -> bool:
        owner, _, name = path.rpartition(".")
        named = type(self.model.get_submodule(owner)).__name__ in TABLES or "node" in name
        return self.reach == "all" or (self.reach == "tables" and named)

    @cached_property
    def tables(self) -> set[str]:
        sized = (name for name, each in self.tensors.items() if not is_lazy(each) and each.shape[:1] == (self.nodes,))
        return set(filter(self._reaches, sized))

    @cached_property
    def counts(self) -> set[str]:
        """Name the attributes that hold the number of nodes."""
        sized = (path for path, value in self._attributes() if type(value) is int and value == self.nodes)
        return set(filter(self._reaches, sized))

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        for path, module in self.model.named_modules():
            yield from ((f"{path}.{name}".lstrip("."), value) for name, value in vars(module).items())

    def is_ids(self, name: str) -> bool:
        """Tell whether a table only numbers the nodes."""
        table = self.tensors[name]
        return table.dtype == torch.int64 and torch.equal(table.cpu(), torch.arange(self.nodes))

    def copies(self, nodes: int, disturbed: torch.Generator | None = None) -> dict[str, Tensor]:
        """Return stand-ins on the CPU, for a probe of so many nodes.

        Weights that start at zero would hide from a check whatever they multiply, so for one they are `disturbed`.
        """
        found = {}
        for name, tensor in self.tensors.items():
            if is_lazy(tensor) or (tensor.requires_grad and name not in self.registered):
                continue
            copy = tensor.detach()
            if name in self.tables:
                copy = torch.arange(nodes) if self.is_ids(name) else copy[torch.arange(nodes) % self.nodes]
            copy = copy.to("cpu", copy=True)
            if name.endswith(COUNTER):
                copy.zero_()
            if disturbed and tensor.requires_grad:
                spread = 0.1 if copy.dim() < 2 else 0.1 * copy.shape[-1] ** -0.5
                copy.add_(torch.randn(copy.shape, generator=disturbed), alpha=spread)
            found[name] = nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy
        return found

    @contextmanager
    def installed(self, copies: Mapping[str, Tensor], nodes: int) -> Iterator[None]:
        by_tensor = {id(self.tensors[name]): copy for name, copy in copies.items()}
        values: dict[str, Any] = {
            name: by_tensor[id(tensor)] for name, tensor in tensors_of(self.model).items() if id(tensor) in by_tensor
        }
        values |= {path: None for path, _ in self._attributes() if path.rpartition(".")[2].startswith("_cached")}
        with _preserved(self.model), swapped(self.model, values | dict.fromkeys(self.counts, nodes)):
            yield

"""Run a model on a probe without changing it: other tensors stand in for its own, and its attributes are put back."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from outcrop.pipeline.base.sizes import MIB
from outcrop.stages.nn.recording.equivalents import RELATIONAL, forwards

COUNTER = "num_batches_tracked"  # of a batch norm
TABLES = ("Embedding", "SparseLinear", "RGCNConv", "FastRGCNConv")  # the last two, if they are given no features
LARGE = 8 * MIB  # such a matrix is first tried as a table, since any other is copied whole
TORCHS_OWN = frozenset(vars(nn.Module()))  # the attributes that every module has, such as its hooks
LIBRARIES = ("torch.", "torch_geometric.")

# What is taken to be of the graph's size, if it has as many rows as there are nodes or is that number.
# With "own", that is also whatever the user's classes hold, as opposed to a library's layers.
Reach = Literal["tables", "own", "all", "nothing"]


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
    nodes: tuple[int, ...]  # of each type of the real graph
    names: tuple[str, ...]  # of the types
    reach: Reach
    picks: tuple[int, ...] = ()  # the type of each that is `unsure`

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

    def _axis(self, path: str) -> int:
        """With no features, a relational layer has a row for each node in each of its matrices."""
        owner, _, name = path.rpartition(".")
        return int(name == "weight" and isinstance(self.model.get_submodule(owner), RELATIONAL))

    def _reaches(self, path: str, tensor: Tensor | None) -> bool:
        owner, _, name = path.rpartition(".")
        kind = type(self.model.get_submodule(owner))
        is_table = tensor is not None and tensor.dim() > 1 and (name in self.names or tensor.nbytes >= LARGE)
        named = kind.__name__ in TABLES or "node" in name or is_table
        own = issubclass(kind, nn.ParameterDict | nn.ParameterList) or not kind.__module__.startswith(LIBRARIES)
        return {"all": True, "own": named or (own and len(self.nodes) > 1), "tables": named}.get(self.reach, False)

    @cached_property
    def _sized(self) -> dict[str, list[int]]:
        """Map each tensor or number that may be of a type's size to those types. One that it names comes first."""
        tensors = {name: each for name, each in self.tensors.items() if not is_lazy(each) and each.dim()}
        sizes = {name: each.shape[self._axis(name)] for name, each in tensors.items()}
        sizes |= {path: value for path, value in self._attributes() if type(value) is int}
        return {
            path: sorted(
                (at for at, nodes in enumerate(self.nodes) if nodes == size),
                key=lambda at: -len(self.names[at]) * (self.names[at].lower() in path.lower()),
            )
            for path, size in sizes.items()
            if size in self.nodes and self._reaches(path, tensors.get(path))
        }

    def _group(self, path: str) -> str:
        """The weight and the size of one embedding are of one type."""
        owner = path.rpartition(".")[0]
        return owner if type(self.model.get_submodule(owner)).__name__ in TABLES else path

    @cached_property
    def unsure(self) -> dict[str, list[int]]:
        """Return the choices where several types have the same number of nodes."""
        return {self._group(path): types for path, types in self._sized.items() if types[1:]}

    @cached_property
    def _types(self) -> dict[str, int]:
        picked = dict(zip(self.unsure, self.picks, strict=False))
        return {path: picked.get(self._group(path), types[0]) for path, types in self._sized.items()}

    @cached_property
    def tables(self) -> dict[str, int]:
        """Return the node type of each tensor that has a row for each node."""
        return {name: at for name, at in self._types.items() if name in self.tensors}

    @cached_property
    def counts(self) -> dict[str, int]:
        """Return that of each attribute that holds a number of nodes."""
        return {name: at for name, at in self._types.items() if name not in self.tensors}

    def _counts_by_type(self, nodes: Sequence[int]) -> dict[str, dict[str, int]]:
        """Return the attributes that map types to their numbers of nodes, with these numbers."""
        real, told = (dict(zip(self.names, each, strict=True)) for each in (self.nodes, nodes))
        return {
            path: {name: told[name] for name in value}
            for path, value in (self._attributes() if self.reach != "nothing" else ())
            if type(value) is dict
            and value
            and all(type(n) is int and real.get(name) == n for name, n in value.items())
        }

    @property
    def found(self) -> tuple[dict[str, int], ...]:
        """Return all that it takes to be of the graph's size."""
        return self.tables, self.counts, dict.fromkeys(self._counts_by_type(self.nodes), 0)

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        for path, module in self.model.named_modules():
            own = (each for each in vars(module).items() if each[0] not in TORCHS_OWN)
            yield from ((f"{path}.{name}".lstrip("."), value) for name, value in own)

    def is_ids(self, name: str) -> bool:
        """Tell whether a table only numbers the nodes."""
        table = self.tensors[name]
        return table.dtype == torch.int64 and torch.equal(table.cpu(), torch.arange(len(table)))

    def copies(self, nodes: Sequence[int], disturbed: torch.Generator | None = None) -> dict[str, Tensor]:
        """Return stand-ins on the CPU, for a probe of so many nodes of each type.

        Weights that start at zero would hide from a check whatever they multiply, so for one they are `disturbed`.
        """
        found = {}
        for name, tensor in self.tensors.items():
            if is_lazy(tensor) or (tensor.requires_grad and name not in self.registered):
                continue
            copy = tensor.detach()
            if name in self.tables:
                rows = torch.arange(nodes[self.tables[name]])
                copy = (
                    rows
                    if self.is_ids(name)
                    else copy.index_select(axis := self._axis(name), rows.to(copy.device) % copy.shape[axis])
                )
            copy = copy.to("cpu", copy=True)
            if name.endswith(COUNTER):
                copy.zero_()
            if disturbed and tensor.requires_grad:
                spread = 0.1 if copy.dim() < 2 else 0.1 * copy.shape[-1] ** -0.5
                copy.add_(torch.randn(copy.shape, generator=disturbed), alpha=spread)
            found[name] = nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy
        return found

    @contextmanager
    def installed(self, copies: Mapping[str, Tensor], nodes: Sequence[int], original: bool = False) -> Iterator[None]:
        """Unless the model is to be the `original`, some layers run in a form that can be followed."""
        by_tensor = {id(self.tensors[name]): copy for name, copy in copies.items()}
        values: dict[str, Any] = {
            name: by_tensor[id(tensor)] for name, tensor in tensors_of(self.model).items() if id(tensor) in by_tensor
        }
        values |= {path: None for path, _ in self._attributes() if path.rpartition(".")[2].startswith("_cached")}
        values |= {path: nodes[at] for path, at in self.counts.items()} | self._counts_by_type(nodes)
        with _preserved(self.model), swapped(self.model, values):
            for module, forward in forwards(self.model, original):
                vars(module)["forward"] = forward
            yield

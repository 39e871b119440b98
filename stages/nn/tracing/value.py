"""A value is a tensor that a model computes, described so that it can be computed for any part of any graph.

It has rows for a domain: the nodes of one type, the edges of one type, or those of either that a mask keeps. One
without a domain is small, like a weight or a sum over all rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import ClassVar, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from outcrop.pipeline.base.files import digest
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.nn.core.refusal import Origin, current_origin
from outcrop.stages.nn.lowering.step import in_order
from outcrop.stages.nn.recording.calls import Counts
from outcrop.stages.runtime.program.block import Block

Side = Literal["source", "target"]  # of an edge. A row that belongs to a node has that node on both.


def other(side: Side) -> Side:
    return "source" if side == "target" else "target"


@dataclass(frozen=True)
class Domain:
    source: int  # the node types at the ends of its rows
    target: int
    link: int | None = None  # the edge type, if its rows are edges
    parent: Domain | None = None
    mask: Value | None = None  # over the parent's rows
    tag: str = ""  # sets it apart from a parent that has the same rows

    def within(self, mask: Value | None, tag: str = "") -> Domain:
        return replace(self, parent=self, mask=mask, tag=tag)

    @property
    def on_edges(self) -> bool:
        return self.link is not None

    @property
    def is_nodes(self) -> bool:
        """Tell whether it is just the nodes of a type."""
        return not (self.on_edges or self.parent)

    @property
    def is_bipartite(self) -> bool:
        return self.source != self.target

    @property
    def whole(self) -> Domain:
        """Return all the nodes or edges of its type."""
        return Domain(self.source, self.target, self.link)

    def nodes(self, side: Side = "target") -> Domain:
        """Return the nodes of the type at one end."""
        return nodes_of(self.source if side == "source" else self.target)

    @property
    def loops(self) -> Domain:
        """Return one row for each node, among edges."""
        return self.nodes().within(None, "loops")

    @property
    def masks(self) -> tuple[Value, ...]:
        return (self.parent.masks if self.parent else ()) + ((self.mask,) if self.mask else ())


def nodes_of(node_type: int) -> Domain:
    return Domain(node_type, node_type)


def edges_of(graph: GraphFacts) -> list[Domain]:
    return [Domain(link.source, link.target, at) for at, link in enumerate(graph.links)]


class Along(NamedTuple):
    """The edges of one type, as the nodes at one end of them see them."""

    edges: Domain
    side: Side


@dataclass(frozen=True)
class Form:
    """`shape` is that of one row: along `axis` it has how many entries each row takes, which is nearly always 1."""

    domain: Domain | None
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    axis: int = 0

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def on_nodes(self) -> bool:
        return bool(self.domain and self.domain.is_nodes)

    @property
    def is_matrix(self) -> bool:
        """Tell whether it is (nodes, width) in float32."""
        return self.on_nodes and self == Form(self.domain, (1, self.width))

    @property
    def is_plain(self) -> bool:
        """Tell whether each row's entries lie together."""
        return math.prod(self.shape[: self.axis]) == 1

    @property
    def _is_rows(self) -> bool:
        """Tell whether it is (rows, width). Even a view costs a call to torch, and a turn at Python's lock."""
        return not self.axis and len(self.shape) == 2 and self.shape[0] == 1

    def sized(self, rows: int) -> tuple[int, ...]:
        return tuple(size * rows if self.domain and at == self.axis else size for at, size in enumerate(self.shape))

    def on(self, domain: Domain | None) -> Form:
        return replace(self, domain=domain)

    def as_rows(self, tensor: Tensor) -> Tensor:
        """Return (rows, width)."""
        return tensor if self._is_rows else tensor.movedim(self.axis, 0).reshape(-1, self.width)

    def from_rows(self, rows: Tensor) -> Tensor:
        if self._is_rows:
            return rows
        shape = list(self.sized(len(rows)))
        return rows.reshape(shape.pop(self.axis), *shape).movedim(0, self.axis)


class Lookup(NamedTuple):
    """Row i is `rows[places[i]]`, and its gradient adds to row `numbers[i]` of that of `tensor`."""

    rows: Tensor
    places: Tensor | None  # None for row i itself
    tensor: Tensor
    numbers: Tensor | None


class Rows(Protocol):
    """Some nodes, perhaps with their edges, on which values are computed. `Part` is the one there is."""

    block: Block
    weights: dict[str, Tensor]
    counts: Counts  # of the whole graph
    anchor: Tensor  # any tensor on the device
    drawing: bool  # dropout is on

    def __getitem__(self, value: Value) -> Tensor: ...

    def count(self, domain: Domain | None) -> int: ...

    def array(self, name: str, domain: Domain) -> Tensor:
        """Return one of the graph's own."""

    def cuts(self, nodes: Domain) -> Sequence[int]:
        """Cut its own nodes into the pieces that a module is shown at a time."""

    def kept(self, domain: Domain) -> Tensor:
        """Return the places of a masked domain's rows among its parent's."""

    def numbers(self, domain: Domain, side: Side) -> Tensor:
        """Return the number of each row's node. The part's own nodes count from 0."""

    def ids(self, domain: Domain, side: Side) -> Tensor:
        """Return the ingest row of each row's node, within its type."""

    def gather(self, value: Value, numbers: Tensor) -> Tensor:
        """Return a value of the nodes for these."""

    def at_ends(self, value: Value, domain: Domain, side: Side) -> Tensor:
        """Return a value of the nodes for each row's node."""

    def look_up(self, value: Value, domain: Domain, side: Side) -> Lookup:
        """Return the same, without gathering it."""


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """Values that compute the same are equal."""

    inputs: tuple[Value, ...]
    form: Form
    origin: Origin = field(default_factory=current_origin.get, kw_only=True, compare=False)
    key: str = field(init=False, compare=False)
    learns: bool = field(init=False, compare=False)  # a gradient passes through it to a weight

    varies: ClassVar[bool] = False  # the same inputs can give another result in the next run

    def __post_init__(self) -> None:
        own = [repr(getattr(self, each.name)) for each in fields(self) if each.compare]
        object.__setattr__(self, "key", digest([type(self).__name__, own]))
        object.__setattr__(self, "learns", self.form.dtype.is_floating_point and self._learns())

    def _learns(self) -> bool:
        return any(each.learns for each in self.inputs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Value) and other.key == self.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return self.key

    @property
    def domain(self) -> Domain:
        assert self.form.domain, "it has rows"
        return self.form.domain

    @property
    def needs(self) -> tuple[Value, ...]:
        return self.inputs + (self.form.domain.masks if self.form.domain else ())

    @property
    def collects(self) -> Along | None:
        """Return the edges, if it gives each node something from all that it has of those."""
        return None

    def far_inputs(self, own: Side | None) -> tuple[Value, ...]:
        """Return the inputs that it reads for nodes beyond a part whose own nodes are that end of their edges."""
        return ()

    @property
    def row_bytes(self) -> int:
        """Return the most that it and its gradient allocate for each row."""
        return 2 * self.form.width * self.form.dtype.itemsize

    def compute(self, rows: Rows) -> Tensor:
        raise NotImplementedError

    def backward_from(self, rows: Rows, gradient: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return the tensors at which autograd starts, each with its gradient."""
        return [(rows[self], gradient)]


class Pieces(tuple[Value, ...]):
    """A tensor, as the values that lie one after another along its rows. Edges with added loops are two."""

    @classmethod
    def of(cls, *values: Value) -> Pieces:
        return cls(values)

    @property
    def form(self) -> Form:
        return self[0].form

    @property
    def domains(self) -> tuple[Domain, ...]:
        return tuple(each.form.domain for each in self if each.form.domain)

    @property
    def on_nodes(self) -> bool:
        return self.form.on_nodes and not self[1:]

    def map(self, change: Callable[[Value], Value]) -> Pieces:
        return Pieces(map(change, self))


def ancestors(values: Iterable[Value], given: Callable[[Value], bool] = lambda value: False) -> list[Value]:
    """List the values and all that they need, each after its needs. One that is `given` needs nothing."""
    return in_order(values, lambda value: () if given(value) else value.needs)

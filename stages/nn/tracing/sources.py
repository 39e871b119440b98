"""The values that come from no others: the graph's arrays and ids, weights and constants."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from outcrop.stages.nn.core.refusal import refusal
from outcrop.stages.nn.tracing.value import Domain, Form, Rows, Side, Value


@dataclass(frozen=True, eq=False, repr=False)
class Given(Value):
    """The features, or one of the edges' arrays."""

    name: str
    learned: bool = False  # a table takes the features' place

    def _learns(self) -> bool:
        return self.learned

    def compute(self, rows: Rows) -> Tensor:
        return rows.array(self.name, self.domain).to(self.form.dtype).reshape(self.form.sized(rows.count(self.domain)))


@dataclass(frozen=True, eq=False, repr=False)
class Weight(Value):
    """A parameter or a buffer. With a domain it is a table, which has a row for each node in ingest order."""

    name: str
    trained: bool

    varies = True

    def _learns(self) -> bool:
        return self.trained

    def compute(self, rows: Rows) -> Tensor:
        weight = rows.weights[self.name]
        return weight.index_select(self.form.axis, rows.ids(self.domain, "target")) if self.form.domain else weight


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Value):
    """A small tensor that the model makes or holds. A run has it among its weights, on the device."""

    name: str
    tensor: Tensor = field(compare=False)

    @classmethod
    def of(cls, tensor: Tensor) -> Constant:
        with torch.inference_mode(False):
            kept = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        form = Form(None, tuple(kept.shape), kept.dtype)
        contents = hashlib.sha256(kept.reshape(-1).view(torch.uint8).numpy().data).hexdigest()[:24]
        return cls((), form, f"constant {form.shape} {form.dtype} {contents}", kept)

    def compute(self, rows: Rows) -> Tensor:
        return rows.weights[self.name]


@dataclass(frozen=True, eq=False, repr=False)
class Filled(Value):
    fill: float

    @property
    def row_bytes(self) -> int:
        return 0

    def compute(self, rows: Rows) -> Tensor:
        one = rows.anchor.new_full((), self.fill, dtype=self.form.dtype)
        return one.expand(self.form.sized(rows.count(self.form.domain)))


@dataclass(frozen=True, eq=False, repr=False)
class IsLoop(Value):
    """Whether an edge within a type has one node at both ends; or with `answer` false, whether they are not."""

    answer: bool

    def compute(self, rows: Rows) -> Tensor:
        same = rows.ids(self.domain, "source") == rows.ids(self.domain, "target")
        return (same == self.answer).reshape(self.form.sized(len(same)))


def has_only_loops(domain: Domain) -> bool | None:
    """Return True if every row is a loop or a node, False if none is, and otherwise None."""
    return next((mask.answer for mask in domain.masks if isinstance(mask, IsLoop)), None) if domain.on_edges else True


@dataclass(frozen=True, eq=False, repr=False)
class Ends(Value):
    """Node ids, such as `edge_index`. Each entry of a row is the ingest row of one of its ends."""

    sides: tuple[Side, ...]  # for each entry; or one for them all

    @classmethod
    def of(cls, form: Form, *sides: Side) -> Ends:
        assert form.domain
        sides = ("target",) if has_only_loops(form.domain) else sides
        return cls((), form, sides if len(set(sides)) > 1 else sides[:1])

    def on(self, form: Form) -> Ends:
        return Ends.of(form, *self.sides)

    @property
    def row_bytes(self) -> int:
        return 16 * len(self.sides)

    def arranged(self, ends: dict[Side, Tensor]) -> Tensor:
        """Lay out a vector for each side as this value has them."""
        columns = [ends[side].to(self.form.dtype) for side in self.sides]
        return self.form.from_rows(torch.stack(columns, 1).expand(-1, self.form.width))

    def compute(self, rows: Rows) -> Tensor:
        return self.arranged({side: rows.ids(self.domain, side) for side in set(self.sides)})


@dataclass(frozen=True, eq=False, repr=False)
class Positions(Value):
    """Where a domain's edges are among its parent's, as `nonzero` or `argsort` gives that. They serve only to index."""

    def compute(self, rows: Rows) -> Tensor:
        raise refusal("uses the positions of edges for more than to pick those edges", place=self.origin)


def moved(value: Value, domain: Domain) -> Value | None:
    """Return the same for other rows, if it says nothing of any one row."""
    return replace(value, form=value.form.on(domain)) if isinstance(value, Filled) else None

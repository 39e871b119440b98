"""The values that move rows between domains: from nodes to their edges, through a mask, and from edges to nodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from outcrop.stages.kernels.device import Device
from outcrop.stages.nn.tracing.sources import Ends, has_only_loops, moved
from outcrop.stages.nn.tracing.value import Along, Domain, Form, Rows, Side, Value

INDEX_BYTES = 24  # for each row: its node's number, place and id


@dataclass(frozen=True, eq=False, repr=False)
class Gathered(Value):
    """Each row is the input's for the node at that `side`."""

    side: Side

    def far_inputs(self, own: Side | None) -> tuple[Value, ...]:
        return self.inputs if self.domain.on_edges and self.side != own else ()

    @property
    def row_bytes(self) -> int:
        return super().row_bytes + INDEX_BYTES

    def compute(self, rows: Rows) -> Tensor:
        if not self.domain.on_edges and not self.domain.masks:
            return rows[self.inputs[0]]
        return rows.at_ends(self.inputs[0], self.domain, self.side)


def gathered(value: Value, domain: Domain, side: Side) -> Value:
    form, side = value.form.on(domain), "target" if has_only_loops(domain) else side
    if isinstance(value, Ends):
        return Ends.of(form, side)
    return value if domain.is_nodes else moved(value, domain) or Gathered((value,), form, side)


@dataclass(frozen=True, eq=False, repr=False)
class Selected(Value):
    """The input's rows that the domain keeps of its parent's."""

    @property
    def row_bytes(self) -> int:
        return super().row_bytes + INDEX_BYTES

    def compute(self, rows: Rows) -> Tensor:
        whole = rows[self.inputs[0]]
        return whole.index_select(self.form.axis, rows.kept(self.domain)) if self.domain.mask else whole


def selected(value: Value, domain: Domain) -> Value:
    if isinstance(value, Ends):
        return value.on(value.form.on(domain))
    if isinstance(value, Gathered):
        return gathered(value.inputs[0], domain, value.side)
    if value.domain.is_nodes:
        return gathered(value, domain, "target")
    return moved(value, domain) or Selected((value,), value.form.on(domain))


@dataclass(frozen=True, eq=False, repr=False)
class Placed(Value):
    """The first input, with the second's rows where that one's mask keeps them."""

    def compute(self, rows: Rows) -> Tensor:
        whole, some = self.inputs
        return rows[whole].index_copy(self.form.axis, rows.kept(some.domain), rows[some])


def _row_sums(rows: Tensor, numbers: Tensor, count: int, device: Device) -> Tensor:
    device.add_rows(sums := rows.new_zeros(count, rows.shape[1]), numbers, rows.contiguous())
    return sums


class _RowSums(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, numbers: Tensor, count: int, device: Device) -> Tensor:
        context.numbers = numbers
        return _row_sums(rows, numbers, count, device)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient.contiguous().index_select(0, context.numbers), None, None, None


class _Taken(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, numbers: Tensor, device: Device) -> Tensor:
        context.back = numbers, len(rows), device
        return rows.index_select(0, numbers)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _row_sums(gradient, *context.back), None, None


def taken(form: Form, tensor: Tensor, numbers: Tensor, device: Device) -> Tensor:
    """Return those rows. Their gradients are added up by the device's kernel, which is quicker than torch's."""
    if not (tensor.requires_grad and form.dtype == torch.float32):
        return (tensor if form.axis else tensor.contiguous()).index_select(form.axis, numbers)
    return form.from_rows(_Taken.apply(form.as_rows(tensor).contiguous(), numbers, device))


@dataclass(frozen=True, eq=False, repr=False)
class Scattered(Value):
    """Each node gets the sum of those rows of the inputs that have it at that `side`. Edges are of one type."""

    side: Side

    @property
    def messages(self) -> Sequence[Value]:
        return self.inputs

    @property
    def collects(self) -> Along | None:
        return next((Along(each.domain.whole, self.side) for each in self.messages if each.domain.on_edges), None)

    def _sum(self, rows: Rows, messages: Value) -> Tensor:
        flat, domain = messages.form.as_rows(rows[messages]), messages.domain
        if not domain.on_edges and not domain.masks:
            return flat
        numbers, count = rows.numbers(domain, self.side), rows.count(self.domain)
        if flat.dtype != torch.float32:
            return flat.new_zeros(count, flat.shape[1]).index_add(0, numbers, flat)
        sums: Tensor = (_RowSums.apply if flat.requires_grad else _row_sums)(flat, numbers, count, rows.block.device)
        return sums

    def compute(self, rows: Rows) -> Tensor:
        first, *others = (self._sum(rows, each) for each in self.inputs)
        return self.form.from_rows(sum(others, first))

    def backward_from(self, rows: Rows, gradient: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The sums themselves need not be taken again."""
        return [
            (rows[each], taken(self.form, gradient, rows.numbers(each.domain, self.side), rows.block.device))
            for each in self.inputs
        ]


@dataclass(frozen=True, eq=False, repr=False)
class Reduced(Scattered):
    """As torch's `scatter_reduce` onto the first input. With "put", a node gets the last of its rows."""

    reduce: str
    include_self: bool

    @property
    def messages(self) -> Sequence[Value]:
        return self.inputs[1:]

    def compute(self, rows: Rows) -> Tensor:
        start = self.form.as_rows(rows[self.inputs[0]])
        messages = joined([each.form.as_rows(rows[each]) for each in self.messages])
        numbers = joined([rows.numbers(each.domain, self.side) for each in self.messages])
        if self.reduce == "put":  # which on several threads would take any of them
            places = numbers.new_ones(len(numbers)).cumsum(0) + (len(start) - 1)
            last = rows.numbers(self.domain, self.side).scatter_reduce(0, numbers, places, "amax")
            result = torch.cat([start, messages.detach()]).index_select(0, last)
            if messages.requires_grad:  # as in torch, those that are overwritten get the gradient too
                result = result.index_add(0, numbers, messages - messages.detach())
            return self.form.from_rows(result)
        index = numbers[:, None].expand_as(messages)
        return self.form.from_rows(
            start.scatter_reduce(0, index, messages, self.reduce, include_self=self.include_self)
        )

    def backward_from(self, rows: Rows, gradient: Tensor) -> list[tuple[Tensor, Tensor]]:
        return [(rows[self], gradient)]


def joined(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    return torch.cat(list(tensors), axis) if tensors[1:] else tensors[0]

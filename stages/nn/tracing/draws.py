"""Random values. A row's draws depend on the seed, the epoch, the call's number and its own node or edge alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from outcrop.stages.kernels.device import Dropout
from outcrop.stages.nn.tracing.value import Domain, Rows, Value

NAME_BYTES = 64  # for each row, to find its name


def _signed(number: int) -> int:
    return number - (number >> 63 << 64)


def _shifted(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << 64 - bits) - 1)


def _draw64(key: Tensor | int, counter: Tensor) -> Tensor:
    """As `rng.draw64`, on any device."""
    x = (counter + 1) * _signed(0x9E3779B97F4A7C15) + key
    x = (x ^ _shifted(x, 30)) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ _shifted(x, 27)) * _signed(0x94D049BB133111EB)
    return x ^ _shifted(x, 31)


def edge_names(sources: Tensor, targets: Tensor) -> Tensor:
    """As `rng.edge_name`."""
    return torch.where(sources == targets, sources, _shifted(_draw64(targets, sources), 33))


def _names(rows: Rows, domain: Domain | None) -> Tensor:
    if domain and domain.on_edges:
        return edge_names(rows.ids(domain, "source"), rows.ids(domain, "target"))
    return rows.ids(domain, "target") if domain else rows.anchor.new_zeros(1, dtype=torch.int64)


class _Masked(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, drop: Callable[[Tensor], Tensor]) -> Tensor:
        context.drop = drop
        return drop(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.drop(gradient), None


def drop(rows: Rows, flat: Tensor, names: Tensor, rate: float, stream: int) -> Tensor:
    """Return the dropout of a matrix whose rows have these names."""
    if not (rows.drawing and rate and flat.numel()):
        return flat
    device, key = rows.block.device, rows.block.random_key(stream)
    masks, places = Dropout(rate, key, device.buffer(names.int())), device.buffer(torch.ones_like(names).cumsum(0) - 1)

    def masked(x: Tensor) -> Tensor:
        device.activate(x.detach().contiguous(), None, False, masks, places, out := x.new_empty(x.shape))
        return out

    dropped: Tensor = _Masked.apply(flat.float(), masked)
    return dropped.to(flat.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Dropped(Value):
    rate: float
    stream: int

    varies = True

    @property
    def row_bytes(self) -> int:
        return super().row_bytes + NAME_BYTES

    def compute(self, rows: Rows) -> Tensor:
        form, x = self.form, rows[self.inputs[0]]
        flat = drop(
            rows,
            form.as_rows(x) if form.domain else x.reshape(1, -1),
            _names(rows, form.domain),
            self.rate,
            self.stream,
        )
        return form.from_rows(flat) if form.domain else flat.reshape(form.shape)


@dataclass(frozen=True, eq=False, repr=False)
class Uniform(Value):
    """Between 0 and 1, and never either."""

    stream: int

    varies = True

    @property
    def row_bytes(self) -> int:
        return 40 * self.form.width + NAME_BYTES

    def compute(self, rows: Rows) -> Tensor:
        form, own = self.form, _draw64(rows.block.random_key(self.stream), _names(rows, self.form.domain))
        bits = _shifted(_draw64(own[:, None], own.new_ones(form.width).cumsum(0)), 41)
        flat = ((bits.float() + 0.5) * 2.0**-23).to(form.dtype)
        return form.from_rows(flat) if form.domain else flat.reshape(form.shape)

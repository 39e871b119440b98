"""Dropout and batch norm that give the whole graph's result on any piece of it, wherever a model calls them.

Each call is a site, numbered in the order of the whole forward pass. A dropout mask depends on the site and on the node
or edge alone. A batch norm uses sums over all rows, which take a scan each way: see `nn.core.batch_norm`.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch_geometric.nn import MessagePassing

from outcrop.stages.kernels.cpu.halos import name_edges
from outcrop.stages.kernels.device import Dropout
from outcrop.stages.nn.core import batch_norm
from outcrop.stages.runtime.program.block import Block

_active = threading.local()


class Measured(Exception):
    """The sums that this scan is for have been taken, and the rest need not run."""


def uses_batch(norm: _BatchNorm) -> bool:
    return norm.training or norm.running_mean is None


class _Dropped(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, drop: Callable[[Tensor], Tensor]) -> Tensor:
        context.drop = drop
        return drop(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.drop(gradient), None


@dataclass(frozen=True)
class Normed:
    """One call of a batch norm, kept for backward."""

    site: int
    x: Tensor
    standardized: Tensor
    scale: Tensor
    own: Tensor | None  # the rows that count towards the statistics here, if not all do


class Rows(TorchFunctionMode):
    """Says which nodes and edges the rows of tensors are. As a mode, it also replaces dropout.

    `names` is None for a block's own nodes. Otherwise it has the ingest rows of a subgraph, `own` nodes first.
    """

    def __init__(
        self, block: Block, names: np.ndarray | None = None, own: int = 0, measuring: int | None = None
    ) -> None:
        super().__init__()
        self.block, self.names, self.own, self.measuring = block, names, own, measuring
        self.edges: Tensor | None = None  # those that the running layer passes messages along
        self.dropouts = self.norms = 0  # the next sites
        self.normed: list[Normed] = []
        self.dropping, self.dropped_in_place = True, False
        self.watch: Callable[[Any, Any], None] | None = None

    def call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        _active.rows = self
        try:
            return function(*arguments, **keywords)
        finally:
            _active.rows = None

    def _edges_of(self, x: Tensor, what: str) -> Tensor | None:
        """Return the edge of each row, or None if rows are nodes."""
        if x.dim() and len(x) == len(self.block.nodes if self.names is None else self.names):
            return None
        if x.dim() and self.edges is not None and len(x) == self.edges.shape[1]:
            return self.edges
        raise ValueError(f"{what} needs a row for each node or edge, and got shape {tuple(x.shape)}")

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in (F.dropout, torch.dropout):
            function = self._dropout
        elif function is torch.dropout_:
            function = partial(self._dropout, inplace=True)
        return function(*arguments, **(keywords or {}))

    def _dropout(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True
    ) -> Tensor:
        if not (training and train and p and self.dropping):
            return input
        self.dropped_in_place |= inplace
        return input.copy_(self._masked(input, p)) if inplace else self._masked(input, p)

    def _masked(self, input: Tensor, p: float) -> Tensor:
        block, device, edges = self.block, self.block.device, self._edges_of(input, "dropout")
        key, names, nodes = block.random_key(self.dropouts), block.ingest_rows, block.nodes
        self.dropouts += 1
        if p == 1 or not input.numel():
            return input * 0
        if (found := self.names) is not None:
            if edges is not None:
                sources, targets = found[edges.cpu().numpy()].copy(order="C")
                name_edges(sources, targets, found := np.empty(len(input), np.int32))
            names, nodes = device.put(found), device.put(np.arange(len(input)))

        def drop(x: Tensor) -> Tensor:
            out = x.new_empty(x.shape)
            flat = x.detach().contiguous().view(len(x), -1)
            device.activate(flat, None, False, Dropout(p, key, names), nodes, out.view(flat.shape))
            return out

        return _Dropped.apply(input, drop)

    def batch_norm(self, norm: _BatchNorm, x: Tensor) -> Tensor:
        if x.dim() != 2:
            raise ValueError(f"batch norm needs rows by columns, and got shape {tuple(x.shape)}")
        site, edges, own = self.norms, self._edges_of(x, "batch norm"), None
        self.norms += 1
        if self.names is not None and self.own < len(self.names):
            own = (x.new_ones(len(x), dtype=torch.int64).cumsum(0) - 1 if edges is None else edges[1]) < self.own
        if site == self.measuring:
            if len(counted := x if own is None else x[own]):
                self.block.add(f"moments {site}", batch_norm.moments_of(counted))
            raise Measured
        mean, variance = batch_norm.statistics(self.block.sums[f"moments {site}"])
        standardized = (x - mean).mul_(scale := (variance + norm.eps).rsqrt_())
        self.normed.append(Normed(site, x, standardized, scale, own))
        return standardized.clone() if norm.weight is None else norm.bias.addcmul(standardized, norm.weight)

    def corrections(self, after: int) -> list[tuple[Tensor, Tensor]]:
        """Return each later batch norm's input, with the gradient that it gains through the statistics."""
        pairs, sums = [], self.block.sums
        for each in self.normed:
            if each.site > after and each.x.requires_grad:
                totals = sums[f"moments {each.site}"], sums[f"slopes {each.site}"]
                extra = batch_norm.through_statistics(*totals, each.standardized.detach()).mul_(each.scale)
                pairs.append((each.x, extra if each.own is None else extra.mul_(each.own[:, None])))
        return pairs


class WholeGraph(Rows):
    """The model as PyG runs it, but for our masks. It notes each batch norm's module."""

    def __init__(self, block: Block, names: np.ndarray) -> None:
        super().__init__(block, names, len(names))
        self.modules: list[_BatchNorm] = []

    def batch_norm(self, norm: _BatchNorm, x: Tensor) -> Tensor:
        self.modules.append(norm)
        self.norms += 1
        return type(norm).forward(norm, x)


def _norm_forward(norm: _BatchNorm, x: Tensor) -> Tensor:
    rows = getattr(_active, "rows", None)
    return rows.batch_norm(norm, x) if rows and uses_batch(norm) else type(norm).forward(norm, x)


def _note_edges(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
    if rows := getattr(_active, "rows", None):
        rows.edges = inputs[0]


def prepare(model: nn.Module) -> None:
    """Make a model's batch norms and layers heed the `Rows` that calls them."""
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            module.forward = partial(_norm_forward, module)  # type: ignore[method-assign]
        elif isinstance(module, MessagePassing):
            module.register_propagate_forward_pre_hook(_note_edges)
            module.register_edge_update_forward_pre_hook(_note_edges)

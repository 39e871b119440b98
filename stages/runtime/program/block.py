"""What a row-wise op is handed: one block of rows, the weights, and a place for its part of the gradients and sums."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outcrop.pipeline.memory.transfers import Buffer
from outcrop.stages.graph.jit.rng import stream
from outcrop.stages.kernels.device import Codebook, Device, Dropout, Rows, SparseRows
from outcrop.stages.runtime.program.merged_nodes import MergedNodes


@dataclass(frozen=True)
class NodeVectors:
    """The device, and what it holds for every op on one node type, such as two vectors with an entry for each node."""

    device: Device
    ingest_rows: Buffer
    labels: Buffer
    codebook: Codebook | None  # where the features are codes
    edge_count: int  # of the edges that the op at hand reads along, or else of all
    far_ingest_rows: Buffer = None  # for the far ends of those edges


@dataclass
class Run:
    """One run of a program."""

    weights: dict[str, Tensor]
    gradients: dict[str, Tensor] = field(default_factory=dict)  # added to
    seed: int = 0
    epoch: int = 0
    class_weights: Tensor | None = None
    merged: MergedNodes | None = None  # in a graph of groups, the training nodes with their TARGETS
    sums: dict[str, Tensor] = field(default_factory=dict)  # those that ops declare, and derived weights' gradients
    total: float | Tensor = 0.0  # the loss, or the count of right answers; on a GPU, a scalar in its memory
    update_rows: Callable[..., None] | None = None  # changes a block of a table, from (gradient, rows, moments...)
    pairs: Mapping[str, Any] = field(default_factory=dict)  # a `PairSource` for each name that a pair op has
    _keys: dict[int, int] = field(default_factory=dict)

    def random_key(self, layer: int) -> int:
        if layer not in self._keys:
            self._keys[layer] = stream(self.seed, self.epoch, layer)
        return self._keys[layer]


@dataclass(frozen=True)
class Subgraph:
    """Some nodes with all of their in-edges, or all of their out-edges. The tensors are on the device.

    Its own nodes have the numbers from 0 on. The other ends of their edges have the next ones. Between
    two node types, the places of its own nodes are past the end of `source`, and only `ingest_rows` has them.
    """

    own: int
    edges: Tensor  # (2, edges) int64: the numbers of the source and the target
    arrays: dict[str, Tensor]  # a row for each edge: those of `edge_weights` and `Regather.edge_arrays` that are read
    places: Tensor  # int64: for each number, the node's row in the next three
    ingest_rows: Tensor  # int32
    source: Tensor
    gradients: Tensor  # of `source`, to add to; empty unless the op scatters
    on_host: Mapping[str, np.ndarray] = field(default_factory=dict)  # `edges`, and each of `arrays`


class Block(dict[str | None, Tensor]):
    """Maps the name of an activation to its rows for `nodes`.

    Blocks that are computed one after another add straight to the run's gradients and sums. Those that threads compute
    side by side have `shares` of their own, which `commit` adds in the order of the blocks.
    """

    take: Callable[[int], Buffer]  # gives bytes of its outbound buffer

    def __init__(
        self, run: Run, vectors: NodeVectors, nodes: Buffer, targets: int, shares: dict[str, Tensor] | None = None
    ) -> None:
        self.weights, self.sums, self.random_key = run.weights, run.sums, run.random_key
        self.device, self.ingest_rows, self.labels = vectors.device, vectors.ingest_rows, vectors.labels
        self.nodes, self.target_count, self.class_weights = nodes, targets, run.class_weights
        self.codebook, self.merged, self.update_rows = vectors.codebook, run.merged, run.update_rows
        self.edge_count, self.far_ingest_rows = vectors.edge_count, vectors.far_ingest_rows
        self.rows: Rows | None = None  # its `first` counts those of other ranks too
        self.sparse: dict[str, SparseRows] = {}
        self.totals: list[float | Tensor] = []  # its terms of `Run.total`
        self._run, self._shares = run, shares
        self._begun: dict[str, Tensor] = {}
        self._in_turn: list[Callable[[], object]] = []

    def dropout(self, rate: float, layer: int) -> Dropout:
        return Dropout(rate, self.random_key(layer) if rate else 0, self.ingest_rows)

    def own_ingest_rows(self) -> Tensor:
        return torch.as_tensor(self.ingest_rows[self.nodes])

    def _whole(self, name: str) -> Tensor:
        return (self._run.sums if name in self._run.sums else self._run.gradients)[name]

    def gradient(self, name: str) -> Tensor:
        """Return where to add to a weight's gradient, or to a sum."""
        if self._shares is None:
            return self._whole(name)
        if name not in self._begun:
            self._begun[name] = self._shares[name].zero_()
        return self._begun[name]

    def add(self, name: str, share: Tensor) -> None:
        self.gradient(name).add_(share)

    def add_in_turn(self, name: str, rows: Tensor, add: Callable[[Tensor, Tensor], None]) -> None:
        """Call add(rows, a weight's whole gradient), after earlier blocks have. Such a weight needs no shares."""
        if self._shares is None:
            add(rows, self._whole(name))
        else:
            kept = self.device.block(self.take(4 * rows.numel()), *rows.shape).copy_(rows)
            self._in_turn.append(partial(add, kept, self._whole(name)))

    def in_turn(self, call: Callable[[], object]) -> None:
        """Make a call after earlier blocks have made theirs. It must not read the block's activations."""
        if self._shares is None:
            call()
        else:
            self._in_turn.append(call)

    def commit(self) -> None:
        for total in self.totals:
            self._run.total += total
        for name, share in self._begun.items():
            self._whole(name).add_(share)
        for call in self._in_turn:
            call()

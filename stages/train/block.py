"""What a row-wise step sees: one block of rows, the weights, and somewhere to put its share of the sums."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from outcrop.pipeline.memory.transfers import Buffer
from outcrop.stages.graph.device import Codebook, Device, Dropout, Rows, SparseRows
from outcrop.stages.graph.randomness import stream
from outcrop.stages.train.members import Members


@dataclass(frozen=True)
class Machine:
    """What every pass runs on. The vectors have an entry for each node, on the device."""

    device: Device
    ingest_rows: Buffer
    labels: Buffer
    workspaces: list[Buffer]  # one for each lane
    codebook: Codebook | None  # where the features are codes


@dataclass
class Run:
    """One run of a program."""

    weights: dict[str, Tensor]
    gradients: dict[str, Tensor] = field(default_factory=dict)  # added to
    seed: int = 0
    epoch: int = 0
    class_weights: Tensor | None = None
    members: Members | None = None  # in a graph of groups, the training nodes with their TARGETS
    sums: dict[str, Tensor] = field(default_factory=dict)  # those that steps declare
    total: float = 0.0  # the loss, or the count of right answers
    _keys: dict[int, int] = field(default_factory=dict)

    def random_key(self, layer: int) -> int:
        if layer not in self._keys:
            self._keys[layer] = stream(self.seed, self.epoch, layer)
        return self._keys[layer]


@dataclass(frozen=True)
class Subgraph:
    """Some nodes with all of their in-edges, and then their halo. The arrays are on the host."""

    own: int
    names: np.ndarray  # (nodes,) int32: each one's ingest row
    edges: np.ndarray  # (2, edges) int64: source and target, as places in `names`


class Block(dict[str | None, Tensor]):
    """Maps the name of an activation to its rows for `nodes`."""

    take: Callable[[int], Buffer]  # gives bytes of the slot

    def __init__(self, run: Run, machine: Machine, nodes: Buffer, targets: int, gradients: dict[str, Tensor]) -> None:
        self.weights, self.sums, self.random_key = run.weights, run.sums, run.random_key
        self.device, self.ingest_rows, self.labels = machine.device, machine.ingest_rows, machine.labels
        self.nodes, self.target_count, self.class_weights = nodes, targets, run.class_weights
        self.codebook, self.members = machine.codebook, run.members
        self.rows: Rows | None = None
        self.gradients = gradients  # and its share of the sums; stale until written
        self.watch: Callable[[Any, Any], None] | None = None  # is shown each value of a traced model, in a probe
        self.written: set[str] = set()
        self.sparse: dict[str, SparseRows] = {}
        self.in_turn: list[Callable[[Run], None]] = []  # called after those of earlier blocks, on one thread
        self.total = 0.0

    def input_dropout(self, rate: float) -> Dropout:
        return Dropout(rate, self.random_key(0) if rate else 0, self.ingest_rows)

    def add(self, name: str, share: Tensor) -> None:
        """Add to a weight's gradient, or to a sum."""
        if name in self.written:
            self.gradients[name].add_(share)
        else:
            self.gradients[name].copy_(share)
            self.written.add(name)

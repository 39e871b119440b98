"""What a row-wise step sees: one block of rows, the weights, and somewhere to put its share of the sums."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from outcrop.stages.graph.device import Device
from outcrop.stages.graph.randomness import stream
from outcrop.stages.train.nodes import Nodes


@dataclass
class Run:
    """One run of a program."""

    weights: dict[str, Tensor]
    gradients: dict[str, Tensor] = field(default_factory=dict)  # added to
    seed: int = 0
    epoch: int = 0
    total: float = 0.0  # the loss, or the count of right answers
    _keys: dict[int, int] = field(default_factory=dict)

    def random_key(self, layer: int) -> int:
        if layer not in self._keys:
            self._keys[layer] = stream(self.seed, self.epoch, layer)
        return self._keys[layer]


class Block(dict[str | None, Tensor]):
    """Maps the name of an activation to its rows for `positions`."""

    def __init__(
        self, run: Run, device: Device, nodes: Nodes, positions: np.ndarray, targets: int, gradients: dict[str, Tensor]
    ) -> None:
        self.weights, self.random_key = run.weights, run.random_key
        self.device, self.positions, self.target_count = device, positions, targets
        self.gradients = gradients  # written over
        self.total = 0.0
        self._nodes = nodes

    def ingest_rows(self) -> np.ndarray:
        return self._nodes.ingest_rows[self.positions]

    def labels(self) -> np.ndarray:
        return self._nodes.labels[self.positions]

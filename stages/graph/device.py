"""The boundary between schedules and hardware.

A schedule decides which bytes are where and when. A device turns records (host bytes, see `rows`) into blocks (torch
tensors of its own), computes on blocks, and turns them back. Dense products are torch's, on the device's tensors.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from outcrop.stages.graph.tiles import Strip


@dataclass(frozen=True)
class Slab:
    """Some columns of an activation, in memory, for those nodes that `where` locates."""

    memory: np.ndarray  # bytes that hold the records
    where: np.ndarray  # (nodes,) int64: (the row's first word << 16) + its words if packed; -1 if absent
    columns: int
    packed: bool


@dataclass(frozen=True)
class Scaling:
    """An edge from u to v counts `source[u] × weight × target[v]`. Empty vectors stand for ones."""

    source: np.ndarray
    target: np.ndarray
    loops: np.ndarray  # if not empty, each node has one loop of this weight, in place of any in the tiles


class Device(Protocol):
    name: str

    def in_use(self) -> AbstractContextManager[None]:
        """Set the device up for a run, and put things back afterwards."""

    def start_lane(self) -> None:
        """Prepare the calling thread to compute."""

    def block(self, buffer: np.ndarray, rows: int, width: int) -> Tensor:
        """Return a float32 block that lives in `buffer`."""

    def encode(self, block: Tensor, low: int, high: int, packed: bool, record: np.ndarray) -> int:
        """Write columns [low, high) of a block as a record, and return its bytes."""

    def decode(self, record: np.ndarray, packed: bool, pick: np.ndarray, block: Tensor, low: int, high: int) -> None:
        """Fill columns [low, high) of row i from the record's row `pick[i]`, or with zeros where that is -1.

        A dense record is a float32 or float16 matrix, and a packed one is bytes.
        """

    def locate(self, slab: Slab, offset: int, nodes: np.ndarray) -> None:
        """Enter in `slab.where` the record that starts at byte `offset` and has a row for each of `nodes`."""

    def aggregate(
        self, strip: Strip, nodes: np.ndarray, slab: Slab, scaling: Scaling, with_loops: bool, block: Tensor, low: int
    ) -> None:
        """To row i of a block, from column `low` on, add the slab's rows along the edges of `nodes[i]` in a strip."""

    def activate(
        self, source: Tensor, bias: Tensor | None, relu: bool, dropout: float, key: int, names: np.ndarray, out: Tensor
    ) -> None:
        """out = dropout(relu(source + bias)), where row i draws its mask from `key` and `names[i]` alone."""

    def mask_gradient(self, gradient: Tensor, activation: Tensor, scale: float, out: Tensor) -> None:
        """out = gradient × scale where the activation is not zero, and zero elsewhere."""

    def cross_entropy(self, logits: Tensor, labels: np.ndarray, scale: float, gradient: Tensor) -> float:
        """Return the rows' summed loss × scale, and write its gradient."""

    def count_correct(self, logits: Tensor, labels: np.ndarray) -> float:
        """Return how many rows have their largest logit at their label, or NaN if a logit is not finite."""

"""For one halo: the rows that this rank holds, and which of its own each other rank needs."""

from dataclasses import dataclass

import numpy as np

from outcrop.pipeline.memory.transfers import Buffer
from outcrop.pipeline.ranks.group import Ranks
from outcrop.stages.kernels.device import Device, Rows
from outcrop.stages.runtime.scan.nodes import Subset
from outcrop.stages.runtime.scan.ownership import Owners


def swap_marks(ranks: Ranks, owners: Owners, halo: np.ndarray) -> np.ndarray:
    """Tell each owner which of its rows are in this rank's halo. Return what all have told this one, end to end."""
    sizes = (np.diff(owners.cuts) * halo.shape[1]).tolist()
    wanted = np.empty((ranks.size * len(owners.blocks(ranks.rank)), halo.shape[1]), np.uint8)
    ranks.swap(halo.reshape(-1), sizes, wanted.reshape(-1), [sizes[ranks.rank]] * ranks.size)
    return wanted


@dataclass(frozen=True)
class Route:
    held: Subset  # its own rows and its halo
    wanted: Subset  # has a copy of its own blocks for each rank, in which that rank's halo is set
    own: range
    block_rows: int

    def _copy(self, rank: int, block: int) -> int:
        return rank * len(self.own) + block - self.own.start

    def rows(self, rank: int, block: int) -> Rows:
        """Return those of an own block that a rank needs. Their numbers are higher than positions, by `shift`."""
        return self.wanted.rows(self._copy(rank, block))

    def shift(self, rank: int, block: int) -> int:
        return (self._copy(rank, block) - block) * self.block_rows

    def nodes(self, device: Device, rank: int, block: int) -> Buffer:
        return device.list_nodes(self.rows(rank, block)) - self.shift(rank, block)

    def halo_counts(self) -> np.ndarray:
        """Return the rows of each block that this rank needs."""
        counts = np.diff(self.held.firsts)
        counts[self.own] = 0
        return counts

    def wanted_counts(self, ranks: int) -> np.ndarray:
        """Return (ranks, own blocks): the rows that the others need."""
        return np.diff(self.wanted.firsts).reshape(ranks, len(self.own))

"""Give each rank a run of blocks of every node type, in partition order, so that all have as much work."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from outcrop.stages.runtime.program.scans import Compiled, Scan

EDGE_VALUES, COLUMNS_PER_VALUE = 2, 32  # summing along an edge costs as much as computing so many values of a row


@dataclass(frozen=True, eq=False)
class Owners:
    """Of one node type: rank r owns the blocks from `cuts[r]` to `cuts[r + 1]`.

    Ranks exchange halos in turns, with at most one block of each in a turn. Those that have fewer spread theirs out.
    """

    cuts: np.ndarray

    @classmethod
    def evenly(cls, blocks: int, ranks: int) -> "Owners":
        return cls(np.arange(ranks + 1) * blocks // ranks)

    def blocks(self, rank: int) -> range:
        return range(*self.cuts[rank : rank + 2].tolist())

    def most(self, before: np.ndarray) -> int:
        """Return the most that any rank has of something, given how much of it comes before each block."""
        return int(np.diff(before[self.cuts]).max())

    @cached_property
    def turns(self) -> int:
        return int(np.diff(self.cuts).max())

    @cached_property
    def turn_of(self) -> np.ndarray:
        """Return each block's."""
        return np.concatenate(
            [np.arange(1, count + 1) * self.turns // max(1, count) - 1 for count in np.diff(self.cuts)]
        )

    @cached_property
    def block_at(self) -> np.ndarray:
        """Return (turns, ranks): each rank's block in each turn, or −1."""
        table = np.full((self.turns, len(self.cuts) - 1), -1)
        table[self.turn_of, np.repeat(np.arange(table.shape[1]), np.diff(self.cuts))] = np.arange(self.cuts[-1])
        return table


def scan_work(compiled: Compiled, scan: Scan) -> tuple[float, float]:
    """Return what all runs of a scan cost for each row and for each edge, in values computed."""
    program, chunk = compiled.program, scan.memory.chunk
    row, edge = float(sum(map(program.width, [*scan.loads, *scan.outputs]))), 0.0
    if chunk:
        row, edge = row + chunk.node / 4, chunk.edge / 4
    elif scan.source:
        edge = EDGE_VALUES + program.width(scan.source) / COLUMNS_PER_VALUE
    return program.runs * row, program.runs * edge


def share_out(work: Sequence[np.ndarray], places: Sequence[np.ndarray], ranks: int) -> list[Owners]:
    """For each node type, `work` has each block's, and `places` its place among the partitions, which ascends.

    All types are cut at the same places, so a partition's nodes of every type stay together.
    """
    order, every = np.argsort(np.concatenate(places), kind="stable"), np.concatenate(work) + 1.0
    owners = np.empty(len(order), np.int64)
    owners[order] = (np.cumsum(every[order]) - every[order] / 2) * ranks // every.sum()
    by_type = np.split(owners, np.cumsum([len(each) for each in work[:-1]], dtype=np.int64))
    return [Owners(np.searchsorted(each, np.arange(ranks + 1))) for each in by_type]

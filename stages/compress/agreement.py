"""How far the training labels agree along edges, between near points and within groups. No other label is used."""

from dataclasses import dataclass

import numpy as np

from outcrop.pipeline.base.sizes import ceil_div, ranges
from outcrop.pipeline.memory.disk import DiskArray, joined_batches
from outcrop.pipeline.store.arrays import ColdArray
from outcrop.stages.compress import POINT_WIDTH
from outcrop.stages.compress.points import Points
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.facts import SPLITS

LEAST_HOMOPHILY = 0.2
MOST_COMPARED = 2048  # training nodes, each with each
LEAST_EDGES = 100  # between training nodes; fewer tell too little


@dataclass(frozen=True)
class Labels:
    classes: ColdArray
    split: ColdArray

    def of_training(self) -> np.ndarray:
        """Return each node's class, or -1."""
        known = self.classes.load()
        known[self.split.load() & SPLITS["train"] == 0] = -1
        return known


def homophily(graph: Adjacency, labels: Labels, classes: int, room: int) -> float | None:
    """Return adjusted homophily (Platonov et al. 2023): 1 if edges join equal labels, and 0 if only by chance."""
    known, ends, alike = labels.of_training(), np.zeros(classes, np.int64), 0
    for rows, columns, _ in graph.entries(room):
        wanted = np.flatnonzero((known[rows] >= 0) & (rows != columns))
        ones, others = known[rows[wanted]], known[columns[wanted]]
        np.add.at(ends, np.concatenate([ones[others >= 0], others[others >= 0]]), 1)
        alike += int(np.count_nonzero(ones == others))
    edges = int(ends.sum()) // 2
    if edges < LEAST_EDGES or np.count_nonzero(ends) < 2:
        return None
    chance = float(np.square(ends / (2 * edges)).sum())
    return (alike / edges - chance) / (1 - chance)


def nearest_agreement(points: Points, labels: Labels, room: int) -> float:
    """Of some training nodes, return the share whose nearest among the others has their label."""
    known = labels.of_training()
    rows = np.flatnonzero(known >= 0)
    rows, first, gathered = rows[:: ceil_div(len(rows), MOST_COMPARED)].copy(), 0, []
    for batch in joined_batches(points, room // (8 * POINT_WIDTH)):
        low, high = np.searchsorted(rows, [first, first + len(batch)])
        gathered.append(batch[rows[low:high] - first])
        first += len(batch)
    chosen, known, hits = np.concatenate(gathered).astype(np.float32), known[rows], 0  # the sums below are exact
    lengths = np.square(chosen).sum(1)
    for low, high in ranges(0, len(rows), max(1, room // (32 * len(rows)))):
        distances = lengths - 2 * np.einsum("ac,bc->ab", chosen[low:high], chosen)
        np.fill_diagonal(distances[:, low:high], np.inf)
        hits += int(np.count_nonzero(known[distances.argmin(1)] == known[low:high]))
    return hits / len(rows)


def purity(of_node: DiskArray, labels: Labels, room: int) -> float | None:
    """Of the training nodes that share a group, return the share that have its commonest training label."""
    known, groups = labels.of_training(), of_node.read()
    keys = groups[known >= 0].astype(np.int64) << 32
    keys |= known[known >= 0]
    del known, groups
    keys.sort()
    agreeing = sharing = low = 0
    for _, high in ranges(0, len(keys), room // 64):
        high = int(np.searchsorted(keys, keys[high - 1] | 0xFFFFFFFF, "right"))  # whole groups
        if high > low:
            starts = low + np.flatnonzero(np.append(True, keys[low + 1 : high] != keys[low : high - 1]))
            counts, firsts = np.diff(starts, append=high), np.flatnonzero(np.diff(keys[starts] >> 32, prepend=-1))
            sizes, most = np.add.reduceat(counts, firsts), np.maximum.reduceat(counts, firsts)
            agreeing, sharing, low = agreeing + int(most[sizes > 1].sum()), sharing + int(sizes[sizes > 1].sum()), high
    return agreeing / sharing if sharing else None

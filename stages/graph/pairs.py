"""The pairs of nodes that a link or edge task learns from and is scored on.

A list of pairs is (count, 3) int32: the ingest rows of `src` and `dst` within their node types, and the relation or 0.
`split_edges` stores these for each split, and later stages pass them on:

    pairs_SPLIT           the pairs, in the order of its table; an undirected one is listed once
    labelled_pairs_SPLIT  those that an edge task scores
    edge_targets_SPLIT    their labels, as float32: a class number, some numbers, or a bit for each label, 16 to a value
    classes_of_edges      what each class or column is called, as `classes` has it for nodes

`ingest` stores a data set's fixed negatives. They count only where `PairFacts` says so, which is for its own split:

    negatives_SPLIT       a pool that all held-out pairs share
    candidates_SPLIT      or each held-out pair, followed by its own negatives; twice if it has some for either end
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.stage import Result
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.edge_data import EdgeData
from outcrop.stages.graph.edge_types import pair_facts
from outcrop.stages.graph.facts import SPLITS, GraphFacts, PairFacts
from outcrop.stages.graph.jit.rng import draws, stream

USEFUL_ROOM = 32 * MIB  # larger batches fall out of the cache
OF_EDGES = "_of_edges"
TURNING = 211  # sets this stream apart from others


@dataclass(frozen=True)
class DistinctPairs:
    """Lists the edges of one type without their repeats, and without the reverses that `undirected` added."""

    data: EdgeData
    facts: PairFacts
    firsts: tuple[int, int]  # the rows at which the node types of `src` and `dst` begin
    typed: bool

    @classmethod
    def of(cls, result: Result, facts: PairFacts) -> "DistinctPairs":
        graph = GraphFacts(**result.facts)
        firsts = graph.firsts[graph.links[facts.link].source], graph.firsts[graph.links[facts.link].target]
        return cls(EdgeData.stored(result).bare(), facts, firsts, bool(graph.node_types))

    def batches(self, low: int, high: int, room: int) -> Iterator[np.ndarray]:
        """Yield the pairs in the rows that begin among edges [low, high)."""
        waiting = np.empty((0, 3), np.int32)  # the last two nodes so far, whose edges may go on in the next batch
        for batch in self.data.batches(*self.data.edges.whole_rows(low, high), room // 2):
            ends, wanted = [batch.sources, batch.targets], batch.sources <= batch.targets
            if not self.facts.undirected:
                wanted[:] = True
            if batch.types is not None:
                wanted &= batch.types == self.facts.link if self.typed else batch.types < self.facts.relations
                ends += [batch.types] * (not self.typed)
            pairs = np.zeros((len(waiting) + np.count_nonzero(wanted), 3), np.int32)
            pairs[: len(waiting)] = waiting
            for column, values in enumerate(ends):
                pairs[len(waiting) :, column] = values[wanted]
            if len(pairs):
                pairs, last = _without_repeats(pairs, self.facts.relations)
                waiting = pairs[last:].copy()
                yield self._listed(pairs[:last])
        yield self._listed(waiting)

    def _listed(self, pairs: np.ndarray) -> np.ndarray:
        if self.facts.undirected:  # a coin says which end is first, so that the order says nothing about the nodes
            coins = draws(stream(TURNING), (pairs[:, 0].astype(np.int64) << 31) | pairs[:, 1]) >> np.uint64(63)
            swap = (pairs[:, 0] ^ pairs[:, 1]) * coins.astype(np.int32)
            pairs[:, 0] ^= swap
            pairs[:, 1] ^= swap
        for end, first in enumerate(self.firsts):
            pairs[:, end] -= first
        return pairs

    def spill(self, folder: Path, room: int) -> DiskArray:
        spool = Spool(folder, np.int32, room // 8, (3,))
        for batch in self.batches(0, self.data.edges.edges, room * 3 // 4):
            spool.append(batch)
        return spool.close()


def _without_repeats(pairs: np.ndarray, relations: int) -> tuple[np.ndarray, int]:
    """Take pairs that are grouped by their ends. Return the distinct ones, and where their last group begins."""
    begins = np.append(True, (pairs[1:, 0] != pairs[:-1, 0]) | (pairs[1:, 1] != pairs[:-1, 1]))
    if begins.all():
        return pairs, len(pairs) - 1
    if not relations:
        return (pairs := pairs.take(np.flatnonzero(begins), axis=0)), len(pairs) - 1
    keys, rows = np.unique(begins.cumsum() * relations + pairs[:, 2], return_index=True)
    return pairs.take(rows, axis=0), int(np.searchsorted(keys, keys[-1] // relations * relations))


def labelled_edges(graph: Result) -> Result:
    """Return the labelled pairs as a graph of their own, which has their facts and the array `classes`."""
    view = graph.member("", graph.facts["pairs"]["labelled"])
    view.suffix = OF_EDGES  # no folder, since a graph without types has an array in the place of `classes/`
    return view


def stored_pairs(tasks: Tasks, graph: Result, ends: tuple[int, int] | None = None) -> dict[str, DiskArray]:
    """Return the list of each split that has any. If the graph was never split, a task spills all its pairs."""
    facts = pair_facts(whole := GraphFacts(**graph.facts), ends)
    if whole.pairs:
        return {split: graph.raw(f"pairs_{split}") for split in SPLITS if getattr(facts, split)}
    return unsplit_pairs(tasks, graph, facts)


def unsplit_pairs(tasks: Tasks, graph: Result, facts: PairFacts) -> dict[str, DiskArray]:
    """Do as `stored_pairs` does for an edge type that was not split, whose pairs are all for training."""
    spill = partial(DistinctPairs.of(graph, facts).spill, tasks.scratch)
    found = tasks.run_one("listing pairs", spill, useful=min(USEFUL_ROOM, 256 * graph.facts["edges"]))
    return {"train": found} if len(found) else {}

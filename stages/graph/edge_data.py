"""The features and types of a stored graph's edges, which lie in the order of `edge_sources`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.stage import Result
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.adjacency import BYTES_PER_ENTRY, Adjacency
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.sort.external_sort import Entries, EntrySource, Rules, task_ranges
from outcrop.stages.graph.sort.payload import Payload

BYTES_PER_WORD = 16  # as read and as packed, for this batch and the last


class EdgeBatch(NamedTuple):
    targets: np.ndarray
    sources: np.ndarray
    weights: np.ndarray  # empty if there are none
    features: np.ndarray | None
    types: np.ndarray | None

    def where(self, wanted: np.ndarray) -> "EdgeBatch":
        rows = np.flatnonzero(wanted)
        taken: list[Any] = [each if each is None or not len(each) else each.take(rows, axis=0) for each in self]
        return EdgeBatch(*taken)

    def entries(self, rules: Rules) -> Entries:
        """Return it for a sort. Where other edge types have weights or more features, these get 1 and zeros."""
        count, payload, features = len(self.targets), rules.payload, self.features
        weights = np.ones(count, np.float32) if rules.weighted and not len(self.weights) else self.weights
        if not payload:
            return self.targets, self.sources, weights
        if lacking := payload.features - (0 if features is None else features.shape[1]):
            zeros = np.zeros((count, lacking), np.float32)
            features = zeros if features is None else np.concatenate([features, zeros], axis=1)
        return self.targets, self.sources, payload.pack(features, self.types if payload.relations else None, weights)


@dataclass(frozen=True)
class EdgeData:
    edges: Adjacency
    features: DiskArray | None  # (edges, width) float32
    types: DiskArray | None  # (edges,) int32
    payload: Payload

    @classmethod
    def stored(cls, result: Result) -> "EdgeData":
        graph = GraphFacts(**result.facts)
        features = result.raw("edge_features") if graph.edge_features else None
        types = result.raw("edge_types") if graph.relations else None
        payload = Payload(graph.edge_features, graph.relations, graph.weighted)
        return cls(Adjacency.stored(result), features, types, payload)

    def bare(self) -> "EdgeData":
        """Return the edges with their types alone."""
        return EdgeData(self.edges.unweighted(), None, self.types, replace(self.payload, features=0, weighted=False))

    def shares(self, tasks: Tasks) -> list[EntrySource]:
        """Cut the edges, in order, into one source for each task."""
        return [partial(self.entries, *span) for span in task_ranges(tasks, self.edges.edges, self.edges.edges)]

    def entries(self, low: int, high: int, room: int) -> Iterator[Entries]:
        """Yield edges [low, high) with their payloads."""
        for batch in self.batches(low, high, room):
            yield batch.targets, batch.sources, self.payload.pack(batch.features, batch.types, batch.weights)

    def batches(self, low: int, high: int, room: int) -> Iterator[EdgeBatch]:
        share = room * BYTES_PER_ENTRY // (BYTES_PER_ENTRY + BYTES_PER_WORD * self.payload.words)
        for rows, columns, weights in self.edges.entries(share, low, high):
            stop = low + len(rows)
            features, types = (None if each is None else each.read(low, stop) for each in (self.features, self.types))
            yield EdgeBatch(rows, columns, weights, features, types)
            low = stop

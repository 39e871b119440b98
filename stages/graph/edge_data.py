"""The features and types of a stored graph's edges, which lie in the order of `edge_sources`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.stage import Result
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.adjacency import BYTES_PER_ENTRY, Adjacency
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.sort.external_sort import Entries, EntrySource, task_ranges
from outcrop.stages.graph.sort.payload import Payload

BYTES_PER_WORD = 16  # as read and as packed, for this batch and the last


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

    def shares(self, tasks: Tasks) -> list[EntrySource]:
        """Cut the edges, in order, into one source for each task."""
        return [partial(self.entries, *span) for span in task_ranges(tasks, self.edges.edges, self.edges.edges)]

    def entries(self, low: int, high: int, room: int) -> Iterator[Entries]:
        """Yield edges [low, high) with their payloads."""
        share = room * BYTES_PER_ENTRY // (BYTES_PER_ENTRY + BYTES_PER_WORD * self.payload.words)
        for rows, columns, weights in self.edges.entries(share, low, high):
            stop = low + len(rows)
            features, types = (None if each is None else each.read(low, stop) for each in (self.features, self.types))
            yield rows, columns, self.payload.pack(features, types, weights)
            low = stop

"""The base class of stages whose result is a graph."""

from collections.abc import Iterable, Sequence
from typing import Any

from outcrop.pipeline.memory.budget import LEAST_ROOM, most_room
from outcrop.pipeline.stage import Census, Resources, Result, Stage
from outcrop.pipeline.stage.report_content import Entry, Section
from outcrop.stages.base.type_report import type_sections
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.jit.libraries import kernel_libraries, missing_kernels
from outcrop.stages.graph.node_types import node_types

SORTING_BYTES_PER_WORD = 512  # of an edge's payload: a few edges from each of two runs, and one being read
OFFSET_BYTES = 12  # for each node of any type, while the edges' offsets are made


def census_of(graph: Result) -> Census:
    from outcrop.stages.io.ids.node_set import count_stored

    sizes = [count_stored(each.cold("ids")).index_bytes for each in node_types(graph)]
    types = [each | {"index_bytes": size} for each, size in zip(graph.facts.get("node_types", ()), sizes, strict=False)]
    return Census({"index_bytes": sum(sizes)} | ({"node_types": types} if types else {}))


class GraphStage(Stage):
    """A stage whose result is a graph."""

    spreads = True

    def libraries(self, resources: Resources) -> set[str]:
        return kernel_libraries(type(self).__module__.rpartition(".")[2])

    def kernels(self, resources: Resources) -> list[str]:
        return missing_kernels(type(self).__module__.rpartition(".")[2])

    def census(self, result: Result | None) -> Census:
        return census_of(result) if result else Census()

    @classmethod
    def sections(cls, entries: Sequence[Entry]) -> Iterable[Section]:
        return type_sections(entries)

    @classmethod
    def open(cls, result: Result) -> Any:
        from outcrop.stages.base.stored_graph import Graph

        return Graph(result)


def least_sorting_room(graph: GraphFacts) -> int:
    """Return the least in which a task can sort a graph's edges with their features."""
    return LEAST_ROOM + SORTING_BYTES_PER_WORD * graph.edge_words


def task_buffers(buffers: int, threads: int, fixed: int, data: int) -> int:
    """Project what tasks hold at once when each needs `fixed` bytes and they work through `data` bytes."""
    return min(buffers, threads * (fixed + max(LEAST_ROOM, min(most_room(data), data))))

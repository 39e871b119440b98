"""Share the rows of the edges' tables out among tasks, so that a rare edge type costs no pass over the nodes."""

from collections.abc import Sequence
from typing import NamedTuple

from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.sort.external_sort import task_count
from outcrop.stages.io.formats.table import Part, Table
from outcrop.stages.io.ids.node_set import Index, NodeSet


class Ends(NamedTuple):
    source: NodeSet
    target: NodeSet

    @property
    def index_bytes(self) -> int:
        return sum(nodes.index_bytes for nodes in set(self))


class Indexes:
    """Holds the indexes of one edge type's ends, and keeps those that the next one has too."""

    def __init__(self) -> None:
        self._held: dict[NodeSet, Index] = {}

    def of(self, ends: Ends) -> tuple[Index, Index]:
        self._held = {nodes: index for nodes, index in self._held.items() if nodes in ends}
        self._held |= {nodes: Index(nodes) for nodes in set(ends) - self._held.keys()}
        return self._held[ends.source], self._held[ends.target]


def alike_together(ends: Sequence[Ends]) -> list[int]:
    """Order edge types so that those between the same nodes follow each other."""
    firsts: dict[Ends, int] = {}
    places = [firsts.setdefault(each, at) for at, each in enumerate(ends)]
    return sorted(range(len(ends)), key=places.__getitem__)


def cut(tasks: Tasks, tables: Sequence[Table]) -> list[list[Part | None]]:
    """Return each table's parts, in proportion to its rows."""
    total = max(1, sum(table.rows for table in tables))
    return [table.parts(max(1, round(task_count(tasks, total) * table.rows / total))) for table in tables]


def bundle(
    tasks: Tasks, tables: Sequence[Table], parts: Sequence[Sequence[Part | None]], ends: Sequence[Ends]
) -> list[list[tuple[int, int]]]:
    """Return for each task the numbers of its tables and of their parts. Small tables share a task."""
    total = sum(table.rows for table in tables)
    shares, most, filled = list[list[tuple[int, int]]](), total / task_count(tasks, total), 0.0
    for number in alike_together(ends):
        for at in range(len(parts[number])):
            if not shares or at or filled >= most:
                shares.append([])
                filled = 0
            shares[-1].append((number, at))
            filled += tables[number].rows / len(parts[number])
    return shares

"""Share the rows of the edges' tables out among tasks, so that a rare edge type costs no pass over the nodes."""

from collections.abc import Mapping, Sequence
from itertools import chain, islice
from typing import NamedTuple

from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.sort.external_sort import task_count
from outcrop.stages.io.formats.table import Part, Table
from outcrop.stages.io.ids.node_set import Index, NodeSet
from outcrop.stages.io.text.cuts import whole_rows
from outcrop.stages.io.text.text_table import TextTable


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
    each = total / task_count(tasks, total)
    files = [file for table in tables for file in table.files() if round(file.rows / each) > 1]
    find_pieces(tasks, {file: task_count(tasks, file.rows) for file in files})
    return [table.parts(max(1, round(table.rows / each))) for table in tables]


def find_pieces(tasks: Tasks, counts: Mapping[Table, int]) -> None:
    """Cut each file that is plain text into about its count of pieces, unless it has been cut."""
    texts = (file for file in counts if isinstance(file, TextTable) and file.pieces is None)
    if scans := {text: text.scans(counts[text]) for text in texts}:
        found = iter(tasks.run_ahead("counting lines", list(chain(*scans.values())), useful=0))
        for text, own in scans.items():
            text.pieces = whole_rows(list(islice(found, len(own))), text.layout.skip)


def count_readers(tasks: Tasks, tables: Sequence[Table]) -> int:
    """Return how many threads could share the reading of a table in one task, and prepare the tables for that."""
    return min(tasks.threads_each, max(map(len, cut(tasks, tables))))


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

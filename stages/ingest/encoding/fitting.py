"""Fit the treatments of a table's columns. Each task has some columns to itself, and reads all their rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from outcrop.pipeline.base.sizes import MIB, ceil_div
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.ingest.encoding.column_kinds import SAMPLE_BYTES, Kind, choose_kind, sample
from outcrop.stages.ingest.encoding.column_values import ColumnValues
from outcrop.stages.ingest.encoding.fitters import Fitter, fitting_bytes, start_fitting
from outcrop.stages.ingest.encoding.treatments import Treatment
from outcrop.stages.io.formats.table import BYTES_PER_CELL, Table, gathered

PAGE_BYTES = 3 * MIB  # that Arrow holds for each column of Parquet that it reads: a page as stored and as decoded
MOST_ROWS = 1 << 16  # in a batch; more fall out of the cache
MOST_PARSERS = 2  # of one text, since each of them parses all its columns
HEAD_ROWS = 4096
BYTES_PER_ITEM = 48  # of a list of numbers


def group_columns(tasks: Tasks, label: str, table: Table, sizes: Sequence[int]) -> list[range]:
    """Cut some columns, which need `sizes` bytes each, into runs: enough for all threads, each fit for one task."""
    room, count = tasks.even_room(label, table.working_bytes), tasks.width
    longest = ceil_div(len(sizes), 2 * count if table.typed else min(count, MOST_PARSERS))
    groups, start, held = [], 0, 0
    for at, size in enumerate(sizes):
        size += PAGE_BYTES * table.typed
        if at > start and (at - start == longest or held + size > room // 2):
            groups.append(range(start, at))
            start, held = at, 0
        held += size
    return [*groups, range(start, len(sizes))] if sizes else []


@dataclass(frozen=True)
class ColumnReader:
    table: Table
    columns: list[int]
    marks: DiskArray | None = None  # for each row, whether to take it; by default all are taken
    most_rows: int = 0  # to read, if not all

    def of(self, places: Sequence[int]) -> "ColumnReader":
        return replace(self, columns=[self.columns[at] for at in places])

    def batches(self, room: int, items: int = 0) -> Iterator[list[ColumnValues]]:
        """`items` is how many more numbers than cells a row turns into."""
        room = room // 2 if self.table.typed else room  # the rest is for pages
        rows = min(self.most_rows or MOST_ROWS, room // (BYTES_PER_CELL * len(self.columns) + BYTES_PER_ITEM * items))
        for first, batch in gathered(self.table.batches(self.columns, max(1, rows)), max(1, rows), room // 8):
            values = [ColumnValues(cells, self.table, at, first) for cells, at in zip(batch, self.columns, strict=True)]
            if self.marks is not None:
                taken = np.flatnonzero(self.marks.read(first, first + len(batch[0])))
                values = [each.take(taken) for each in values]
            if len(values[0]):
                yield values
            if self.most_rows and first + len(batch[0]) >= self.most_rows:
                return


def find_kinds(reader: ColumnReader, wanted: Mapping[int, str], room: int) -> list[Kind]:
    """`wanted` has the user's choices, by column."""
    table, samples = reader.table, sample(reader.batches(min(room, 4 * MIB)), len(reader.columns))
    pairs = zip(reader.columns, samples, strict=True)
    return [choose_kind(table.name_of(at), cells, table, wanted.get(at)) for at, cells in pairs]


def _fit(reader: ColumnReader, kinds: Sequence[Kind], most_values: int, room: int) -> list[Treatment]:
    names = (reader.table.name_of(at) for at in reader.columns)
    states = [start_fitting(name, kind, most_values) for name, kind in zip(names, kinds, strict=True)]
    while fitters := {at: each for at, each in enumerate(states) if isinstance(each, Fitter)}:
        for batch in reader.of(list(fitters)).batches(room, sum(kinds[at].listed for at in fitters)):
            for fitter, values in zip(fitters.values(), batch, strict=True):
                fitter.add(values)
        for at, fitter in fitters.items():
            states[at] = fitter.finish()
    return [each for each in states if isinstance(each, Treatment)]


def fit(tasks: Tasks, reader: ColumnReader, wanted: Mapping[int, str], most_values: int) -> list[Treatment]:
    def run(label: str, sizes: list[int], task: Callable[[range], Callable[[int], list]]) -> list:
        groups = group_columns(tasks, label, reader.table, sizes)
        fixed = reader.table.working_bytes + max(sum(sizes[at] for at in group) for group in groups)
        useful = 2 * BYTES_PER_CELL * len(sizes) * (reader.table.rows + 1) + 2 * max(sizes)
        return [
            each for found in tasks.run(label, list(map(task, groups)), fixed=fixed, useful=useful) for each in found
        ]

    sizes = [2 * SAMPLE_BYTES] * len(reader.columns)
    kinds = run("sampling columns", sizes, lambda group: partial(find_kinds, reader.of(group), wanted))
    return run(
        "fitting columns",
        list(map(fitting_bytes, kinds)),
        lambda group: partial(_fit, reader.of(group), kinds[group.start : group.stop], most_values),
    )


def fit_first_rows(table: Table, columns: list[int], wanted: Mapping[int, str], most_values: int) -> list[Treatment]:
    """Guess the treatments, for a plan or a first recipe."""
    reader = ColumnReader(table, columns, most_rows=max(64, min(HEAD_ROWS, (1 << 18) // len(columns))))
    return _fit(reader, find_kinds(reader, wanted, 4 * MIB), most_values, 8 * MIB)

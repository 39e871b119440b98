"""The keys for the tables that have a node's id in each row."""

from dataclasses import dataclass, field
from typing import Any

from outcrop.stages.ingest.nodes.node_keys import NodeFile
from outcrop.stages.ingest.nodes.node_table import open_node_table
from outcrop.stages.ingest.starter.column_roles import NodeColumns, in_runs
from outcrop.stages.ingest.starter.feature_columns import FeatureChoice, form_of_times, is_time
from outcrop.stages.ingest.starter.id_tables import IdTable
from outcrop.stages.ingest.starter.samples import Sample

LEAST_TIMES = 10  # distinct ones, for a split by time


@dataclass
class NodeKeys:
    tables: list[dict[str, Any]] = field(default_factory=list)  # without `path`
    encode: Any = None
    time_split: dict[str, Any] | None = None
    split_like: list[str] = field(default_factory=list)  # columns that could hold a split in some other form

    @classmethod
    def guess(cls, tables: list[IdTable], elsewhere: set[str]) -> "NodeKeys":
        """`elsewhere` has those of "features", "labels" and "split" that files without ids hold."""
        found, several, encodes = cls([{} for _ in tables]), len(tables) > 1, False
        taken, forms = set[str](), dict[str, str]()
        for at, each in sorted(enumerate(tables), key=lambda pair: pair[1].role != "labels"):
            named = each.sample.spelt(each.ids)
            file = NodeFile(path=each.path, id=named) if isinstance(named, str) else NodeFile(path=each.path)
            sample = Sample.of(open_node_table(file))
            times = [column for column in range(len(sample.cells)) if each.role == "labels" and is_time(sample, column)]
            columns = NodeColumns.guess(sample, each.ids, each.role, elsewhere, times, spell_all=several)
            elsewhere = elsewhere | ({"labels"} if columns.label else set()) | ({"split"} if columns.split else set())
            free = [column for column in columns.free if sample.table.name_of(column).lower() not in taken]
            features = FeatureChoice.among(sample, free)
            taken |= {sample.table.name_of(column).lower() for column in (*features.columns, *columns.label)}
            found.tables[at] = columns.keys | (
                {"features": in_runs(sample, features.columns)} if features.columns else {}
            )
            forms |= features.forms
            encodes |= features.needs_encoding or bool(at and features.columns)  # a joined table may lack rows
            found.split_like += map(sample.table.describe, columns.split_like)
            if len(times := [column for column in times if column != each.ids]) == 1:
                found.time_split = _time_split(sample, times[0])
        found.encode = {"columns": forms} if forms else "auto" if encodes else None
        return found


def _time_split(sample: Sample, column: int) -> dict[str, Any] | None:
    """A model is used on labels that come after those that it learned from, so it is best scored that way too."""
    cells = sample.cells[column]
    if cells.null_count or len(cells.unique()) < LEAST_TIMES or not isinstance(name := sample.spelt(column), str):
        return None
    form = form_of_times(sample, column)
    return {"time": name, **({"form": form} if form else {}), "val": 0.2, "test": 0.2}

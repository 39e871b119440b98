"""The keys for the tables that have a node's id in each row."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from outcrop.pipeline.stage import InputError
from outcrop.stages.ingest.nodes.node_keys import NodeFile
from outcrop.stages.ingest.nodes.node_table import open_node_table
from outcrop.stages.ingest.starter.column_roles import ID_NAMES, NODE_LIKE, NodeColumns, find_ids, in_runs
from outcrop.stages.ingest.starter.feature_columns import FeatureChoice, form_of_times, is_time
from outcrop.stages.ingest.starter.samples import Sample, id_texts
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.io.readers import open_table

OUTPUT_NAMES = r"predictions?|logits|probabilities"  # an earlier model's answers would leak the labels
LEAST_TIMES = 10  # distinct ones, for a split by time


class IdTable(NamedTuple):
    role: str
    path: Path
    sample: Sample
    ids: int

    @property
    def id_name(self) -> str:
        return self.sample.table.names[self.ids].lower()

    @property
    def rows(self) -> int:
        return len(self.sample.cells[0]) if self.sample.is_whole else self.sample.table.rows

    @property
    def other_names(self) -> set[str]:
        return {name.lower() for name in self.sample.table.names} - {self.id_name}

    def has_ids_of(self, other: "IdTable") -> bool:
        """Any two tables may number their rows alike, so for numbers the columns must be named alike too."""
        own, others = (set(id_texts(each.sample.cells[each.ids])) for each in (self, other))
        if self.sample.is_whole and other.sample.is_whole and 2 * len(own & others) <= min(len(own), len(others)):
            return False
        usual = any(re.fullmatch(ID_NAMES, each.id_name) for each in (self, other))
        return self.id_name == other.id_name or usual or not all(text.isdigit() for text in own & others)


def find_tables(named: list[IdTable], paths: dict[Path, str], endpoints: set[str]) -> list[IdTable]:
    """Return the `named` tables and those among `paths` that list the same nodes, with the one that has all first.

    `paths` has the role that each name suggests, if any.
    """
    found = []
    for path, role in paths.items():
        with suppress(InputError):
            sample = Sample.of(open_table(File(path=path), NODE_LIKE))
            has_names = any(sample.table.names) and not sample.named(OUTPUT_NAMES)
            ids = find_ids(sample, "features", endpoints) if has_names else None
            if ids is not None and (not sample.is_whole or endpoints.intersection(id_texts(sample.cells[ids]))):
                found.append(IdTable(role or "features", path, sample, ids))

    def rank(each: IdTable) -> tuple[bool, bool, int]:
        return each in named and each.role == "nodes", each.role not in ("labels", "splits"), each.rows

    anchor = max(named or found, key=rank, default=None)
    found = [each for each in found if anchor and (each is anchor or each.has_ids_of(anchor))]
    tables = sorted([*named, *found], key=rank, reverse=True)
    for at, each in enumerate(tables):
        for other in (other for other in tables[:at] if other.other_names == each.other_names - {""} != set()):
            raise InputError(
                f"{other.path} and {each.path.name} have the same columns. If they are parts of one table, move them "
                "into a folder of their own; otherwise move one away."
            )
    return tables


@dataclass
class NodeKeys:
    tables: list[dict[str, Any]] = field(default_factory=list)  # without `path`
    encode: Any = None
    time_split: dict[str, Any] | None = None
    not_features: list[str] = field(default_factory=list)  # columns of numbers or times that cannot be read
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
            found.not_features += map(sample.table.describe, features.unreadable)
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

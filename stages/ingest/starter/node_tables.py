"""The keys for the tables that have a node's id in each row."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from outcrop.pipeline.stage import InputError
from outcrop.stages.ingest.nodes.node_keys import NodeFile
from outcrop.stages.ingest.nodes.node_table import foreign_key, open_node_table
from outcrop.stages.ingest.starter.column_roles import ID_NAMES, NODE_LIKE, NodeColumns, find_ids, in_runs
from outcrop.stages.ingest.starter.feature_columns import FeatureChoice, form_of_times, is_time
from outcrop.stages.ingest.starter.samples import Sample, id_texts
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.io.readers import open_table

OUTPUT_NAMES = r"predictions?|logits|probabilities"  # an earlier model's answers would leak the labels
ALIKE = 0.7  # a share of rows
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

    @property
    def id_set(self) -> set[str]:
        return set(id_texts(self.sample.cells[self.ids]))

    def key_to(self, other: "IdTable") -> int | None:
        """Return the column that is named as the other table's ids are, unless those are just called `id`."""
        table = self.sample.table
        alike = table.find(other.id_name) if other.id_name and not re.fullmatch(ID_NAMES, other.id_name) else None
        return foreign_key(table, other.sample.table) if alike is None else alike

    def joined_to(self, first: "IdTable") -> "IdTable":
        """A table of a database often has an `id` of its own, beside the one that names the node."""
        return self if self is first or (key := self.key_to(first)) is None else self._replace(ids=key)

    def has_ids_of(self, other: "IdTable") -> bool:
        """Tell whether it has one row for most of the other's ids. Any two tables may count their rows from 1."""
        own, others, whole = self.id_set, other.id_set, self.sample.is_whole and other.sample.is_whole
        common = own & others
        if not self.sample.could_be_ids(self.ids) or (whole and 2 * len(common) <= min(len(own), len(others))):
            return False
        if self.key_to(other) is not None or other.key_to(self) is not None or not all(map(str.isdecimal, common)):
            return True
        if whole and _have_gaps(own) and _have_gaps(others):
            return True
        usual = any(re.fullmatch(ID_NAMES, each.id_name) for each in (self, other))
        return usual and (other.role == "labels" or min(self.rows, other.rows) > ALIKE * max(self.rows, other.rows))


def _have_gaps(ids: set[str]) -> bool:
    """Tell whether some numbers fill so little of their range that most of them would not meet others by chance."""
    numbers = [int(text) for text in ids if text.isdecimal()]
    return len(numbers) > 16 and max(numbers) - min(numbers) > 3 * len(numbers)


def _likeliest_nodes(found: list[IdTable], endpoints: set[str]) -> IdTable:
    """Return a table that has most ends of edges, and no key to another such table."""
    shares = [len(endpoints & each.id_set) if each.sample.is_whole else len(endpoints) for each in found]
    covering = [each for each, share in zip(found, shares, strict=True) if share >= ALIKE * max(shares)]
    own = [each for each in covering if all(each.joined_to(other).ids == each.ids for other in covering)]
    return max(own or covering, key=lambda each: each.rows)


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

    if not (named or found):
        return []
    listing = [each for each in named if each.role != "labels"]
    first = listing[0] if listing else _likeliest_nodes(found, endpoints) if found else named[0]
    if first not in named and not all(first.has_ids_of(each.joined_to(first)) for each in named):
        first = next((each for each in found if each.has_ids_of(named[0].joined_to(each))), named[0])
    tables = [first, *(each.joined_to(first) for each in found if each is not first)]
    # A table with few of the nodes may list the known cases, so that its having a row would give the label away.
    tables = [
        first,
        *(
            each
            for each in tables[1:]
            if each.has_ids_of(first) and (each.role != "features" or 2 * each.rows >= first.rows)
        ),
    ]
    tables += [each.joined_to(first) for each in named if each is not first]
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

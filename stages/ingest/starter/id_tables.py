"""Find the tables that have a row for each node, and the column in each that names the node."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, combinations
from pathlib import Path
from typing import NamedTuple

from outcrop.pipeline.stage import InputError
from outcrop.stages.ingest.nodes.node_table import foreign_key
from outcrop.stages.ingest.starter.column_roles import ID_NAMES, NODE_LIKE, find_ids
from outcrop.stages.ingest.starter.samples import Sample, id_texts
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.io.readers import open_table

OUTPUT_NAMES = r"predictions?|logits|probabilities"  # an earlier model's answers would leak the labels
ALIKE = 0.7  # a share of rows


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
        return {name.lower() for name in self.sample.table.names} - {self.id_name, ""}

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


def _with_ids(paths: dict[Path, str], endpoints: set[str]) -> Iterator[IdTable]:
    for path, role in paths.items():
        with suppress(InputError):
            sample = Sample.of(open_table(File(path=path), NODE_LIKE))
            has_names = any(sample.table.names) and not sample.named(OUTPUT_NAMES)
            ids = find_ids(sample, "features", endpoints) if has_names else None
            if ids is not None and (not sample.is_whole or endpoints.intersection(id_texts(sample.cells[ids]))):
                yield IdTable(role or "features", path, sample, ids)


def _first(named: list[IdTable], found: list[IdTable], endpoints: set[str]) -> IdTable:
    """Return the table that lists the nodes. That of the labels does only if no other has their ids."""
    if listing := [each for each in named if each.role != "labels"]:
        return listing[0]
    candidates = [_likeliest_nodes(found, endpoints), *found] if found else []
    fitting = (each for each in candidates if all(each.has_ids_of(labels.joined_to(each)) for labels in named))
    return next(chain(fitting, named))


def _is_worth_joining(table: IdTable, first: IdTable) -> bool:
    """A table with few of the nodes may list the known cases, so that having a row would give the label away."""
    return table.has_ids_of(first) and (table.role != "features" or 2 * table.rows >= first.rows)


def find_tables(named: list[IdTable], paths: dict[Path, str], endpoints: set[str]) -> list[IdTable]:
    """Return the `named` tables and those among `paths` that list the same nodes, with the one that has all first.

    `paths` has the role that each name suggests, if any.
    """
    if not ((found := list(_with_ids(paths, endpoints))) or named):
        return []
    first = _first(named, found, endpoints)
    others, given = ([each.joined_to(first) for each in some if each is not first] for some in (found, named))
    tables = [first, *(each for each in others if _is_worth_joining(each, first)), *given]
    for one, other in combinations(tables, 2):
        if one.other_names and one.other_names == other.other_names:
            raise InputError(
                f"{one.path} and {other.path.name} have the same columns. If they are parts of one table, move them "
                "into a folder of their own; otherwise move one away."
            )
    return tables

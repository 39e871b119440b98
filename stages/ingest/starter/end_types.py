"""Which kind of node a column of ids names: by its name, by its file's name, or else by its values."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from outcrop.stages.ingest.starter.id_tables import IdTable
from outcrop.stages.ingest.starter.samples import NEARLY_ALL, Sample, id_texts
from outcrop.stages.ingest.starter.type_names import (
    are_alike,
    as_key,
    column_noun,
    file_noun,
    file_words,
    id_space,
    singular,
    suggested_noun,
)
from outcrop.stages.io.formats.column_names import KINDS, is_key, name_two_kinds, names_a_node

MOST_KNOWN = 0.8  # of a column's values, for it to name a table's nodes


class End(NamedTuple):
    types: list[str]  # one if it is known, several if it is in doubt
    by_chance: bool = False  # it rests on small numbers, which any two tables may share


class EndTypes:
    """`tables` has the table that lists each type's nodes."""

    def __init__(self, tables: Mapping[str, IdTable]) -> None:
        self.tables, self._ids = tables, {name: table.id_set for name, table in tables.items()}
        self._nouns = {noun: name for name, table in tables.items() if (noun := file_noun(table.path))}
        self._nouns |= {column_noun(name): name for name in tables}
        self._nouns.pop("", None)
        self._named = set[str]()  # the types that some column of edges names outright
        self._unlisted = list[str]()  # those of them that have no table

    def note(self, columns: Iterable[str]) -> None:
        """Learn of the types that the columns of the edges are named for."""
        for column in columns:
            name = self.by_name(column) or as_key(column_noun(column))
            if name and name not in self._named:
                self._named.add(name)
                is_listed = name in self.tables or any(are_alike(name, column_noun(each)) for each in self.tables)
                self._unlisted += [name] * (not is_listed)

    def by_noun(self, noun: str) -> str | None:
        """The noun may have other words before or after it, as `main_author` has."""
        found = [each for each in self._nouns if f"_{each}_" in f"_{noun}_"]
        return self._nouns[max(found, key=lambda each: (len(each.split("_")), noun.rfind(each)))] if found else None

    def by_name(self, column: str) -> str | None:
        if space := id_space(column):
            return as_key(space)
        noun = column_noun(column)
        same = [name for name, table in self.tables.items() if noun and column.lower() == table.id_name]
        found = same[0] if len(same) == 1 else self.by_noun(noun)
        # `movie_id` names a movie, and `movie_year` does not.
        return found if same or noun in self._nouns or is_key(column) or self.by_noun(noun.rpartition("_")[2]) else None

    def in_file_name(self, path: Path) -> list[str]:
        """Return the types in a name such as `author_writes_paper.csv`. One of two may lack a table."""
        usual = (noun for kind in KINDS if kind.isdisjoint(self._nouns) for noun in kind)
        nouns = "|".join(map(re.escape, sorted([*self._nouns, *usual], key=len, reverse=True)))
        found = re.findall(f"(?<![^_])(?:{nouns})(?![^_])", file_noun(path))
        listed = [self._nouns[noun] for noun in found if noun in self._nouns]
        return [self._nouns.get(noun, noun) for noun in found] if len(listed) == 1 else listed

    def holding(self, sample: Sample, column: int) -> End:
        """Find the tables that have a column's values. Of a long table only the first ids are known."""
        values = set(id_texts(sample.cells[column].drop_null()))
        numbers, shares = all(map(str.isdecimal, values)), {}
        for name, ids in self._ids.items():
            shares[name] = len(values & ids) / max(1, len(values))
            if not self.tables[name].sample.is_whole and (all(map(str.isdecimal, ids)) if numbers else shares[name]):
                shares[name] = 1
        least = max([MOST_KNOWN, *(NEARLY_ALL * share for share in shares.values())])
        small = numbers and all(len(value) < 7 for value in values)
        return End([name for name, share in shares.items() if share >= least], small)

    def of_pair(self, path: Path, sample: Sample, columns: tuple[int, int]) -> list[End]:
        names = [sample.table.names[at] for at in columns]
        named, in_name = list(map(self.by_name, names)), self.in_file_name(path)
        if len(in_name) == 2 and not any(map(column_noun, names)):
            return [End([name]) for name in in_name]
        return [
            End([own]) if own else self._by_values(path, sample, at, names[1 - side], named[1 - side])
            for side, (at, own) in enumerate(zip(columns, named, strict=True))
        ]

    def _by_values(self, path: Path, sample: Sample, column: int, other: str, other_type: str | None) -> End:
        name, (holding, by_chance) = sample.table.names[column], self.holding(sample, column)
        noun, suggested = column_noun(name), suggested_noun(name, path)
        if not by_chance and holding:
            return End(holding)
        if noun:  # it is a type with no table, unless a table has it under another word
            free = [each for each in holding if each not in self._named]
            alike = [each for each in free if are_alike(column_noun(each), noun if names_a_node(name) else suggested)]
            if not alike and other_type in holding and not name_two_kinds(name, other) and suggested:
                alike = [each for each in holding if each == other_type and are_alike(column_noun(each), suggested)]
            return End(alike, True) if alike else End([as_key(noun)])
        holding, other_type = [*holding, *self._unlisted], other_type or as_key(column_noun(other))
        for likelier in (
            [each for each in holding if each in self.in_file_name(path) or each in map(singular, file_words(path))],
            [each for each in holding if are_alike(column_noun(each), suggested)],
            [each for each in holding if each == other_type],
        ):
            if likelier and holding[1:]:
                return End(likelier, True)
        return End(holding)

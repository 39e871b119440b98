"""Tell whether a folder's tables describe several kinds of node, and how they link them.

A table with an id of its own lists nodes, and its keys to other such tables are edges. A table with two columns of
others' ids lists edges. One that is both, as orders are, lists nodes if it has labels or other tables refer to it.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, pairwise
from pathlib import Path

from outcrop.pipeline.stage import InputError
from outcrop.stages.graph.facts import SPLITS
from outcrop.stages.ingest.nodes.node_table import OUTCOME_NAMES
from outcrop.stages.ingest.starter.column_roles import ID_NAMES, LABEL_NAMES, NODE_LIKE
from outcrop.stages.ingest.starter.dgl_schema import dgl_schema
from outcrop.stages.ingest.starter.end_types import End, EndTypes
from outcrop.stages.ingest.starter.file_roles import is_readable, named_as_edges, named_as_ends, role_of, visible
from outcrop.stages.ingest.starter.id_tables import OUTPUT_NAMES, IdTable
from outcrop.stages.ingest.starter.samples import Sample, id_texts
from outcrop.stages.ingest.starter.schema import Link, Schema
from outcrop.stages.ingest.starter.type_names import (
    are_alike,
    as_key,
    column_noun,
    file_noun,
    file_words,
    id_space,
    singular,
)
from outcrop.stages.io.formats.column_names import find_endpoints, is_attribute, is_key, name_two_kinds, names_a_node
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.io.readers import open_table, reader_of

MOST_COLUMNS = 32  # keys are looked for among so many of the first
ONE_TO_ONE = 20  # rows: where so many pair off two columns, one is another name for the other
DESCRIBING = ("features", "labels", "splits")  # the roles of files that add to the nodes of some type


def _sample(path: Path) -> Sample | None:
    with suppress(InputError):
        if is_readable(path) and role_of(path) not in ("other", *SPLITS) and reader_of(File(path=path)).tables:
            sample = Sample.of(open_table(File(path=path), NODE_LIKE))
            return None if sample.named(OUTPUT_NAMES) or not len(sample.cells[0]) else sample
    return None


def _paths(folder: Path) -> list[Path]:
    """A folder `nodes` or `edges` has a table for each type, unless they are alike, as parts of one table are."""
    paths = visible(folder)
    inside = {path: visible(path) for path in paths if path.is_dir() and role_of(path) in ("nodes", "edges", "splits")}
    tables = ([_sample(each) for each in some[:16]] for path, some in inside.items() if role_of(path) != "splits")
    if all(len({tuple(each.table.names) for each in some if each}) < 2 for some in tables):
        inside = {path: some for path, some in inside.items() if any(role_of(each) in SPLITS for each in some)}
    return [each for path in paths for each in inside.get(path, [path])]


def _named_ends(sample: Sample) -> tuple[int, int] | None:
    names = sample.table.names[:MOST_COLUMNS]
    pairs = ((at, at + 1) for at, pair in enumerate(pairwise(names)) if named_as_ends(pair) and _has_ids(sample, at))
    return find_endpoints(names) or next(pairs, None)


def _has_ids(sample: Sample, column: int) -> bool:
    return not (sample.cells[column].type.num_fields or sample.has_fractions(column))


def _own_ids(path: Path, sample: Sample) -> int | None:
    """Return the column that tells the rows apart, if it is named as an id is."""
    names, noun = sample.table.names[:MOST_COLUMNS], file_noun(path)
    named = [at for at, name in enumerate(names) if noun and column_noun(name) == noun]
    usual = [*sample.named(r".*:id(\(.*\))?"), *filter(lambda at: is_key(names[at]), named), *sample.named(ID_NAMES)]
    first = [at for at in range(len(names)) if names[at] and at not in sample.table.row_numbers()][:1]
    others = [at for at in (*named, *first) if at not in (_named_ends(sample) or ()) and not is_attribute(names[at])]
    return next(filter(sample.could_be_ids, (*usual, *others)), None)


def _type_name(table: IdTable) -> str:
    column = table.sample.table.names[table.ids]
    by_column = column_noun(column) if is_key(column) or names_a_node(column) else ""
    return as_key(id_space(column) or by_column or file_noun(table.path))


class _Finder:
    owned: dict[Path, IdTable]  # the tables that have an id of their own
    pairs: dict[Path, tuple[int, int]]  # the tables of edges, and their ends

    def __init__(self, folder: Path) -> None:
        self.folder, self.paths = folder, _paths(folder)
        self.samples = {path: sample for path in self.paths if (sample := _sample(path))}
        self.owned = {
            path: IdTable(role if (role := role_of(path) or "") in DESCRIBING else "nodes", path, sample, ids)
            for path, sample in self.samples.items()
            if (ids := _own_ids(path, sample)) is not None
        }
        self.types = self._end_types()
        self.pairs = {path: pair for path in self.samples if (pair := self._ends(path))}
        self.owned = {path: table for path, table in self.owned.items() if path not in self.pairs}
        self.types = self._end_types()
        self.types.note(self.samples[path].table.names[at] for path, pair in self.pairs.items() for at in pair)

    def _end_types(self) -> EndTypes:
        """A type's nodes are listed by the table that is named for it, or else by its longest."""

        def rank(table: IdTable) -> tuple[bool, bool, int]:
            return table.role == "nodes", file_noun(table.path) == column_noun(_type_name(table)), table.rows

        return EndTypes({name: each for each in sorted(self.owned.values(), key=rank) if (name := _type_name(each))})

    def _keys(self, path: Path, sample: Sample) -> list[int]:
        """Return the columns that are named for nodes, but for the table's own id."""
        own = self.owned.get(path)
        return [
            at
            for at, name in enumerate(sample.table.names[:MOST_COLUMNS])
            if not (own and at == own.ids and self._is_more_than_a_pair(own))
            and not re.fullmatch(ID_NAMES, name.lower())
            and not is_attribute(name)
            and (is_key(name) or self.types.by_name(name) or names_a_node(name))
            and _has_ids(sample, at)
        ]

    def _is_more_than_a_pair(self, table: IdTable) -> bool:
        """`published_in.csv` may well have each paper once, and is still no table of papers."""
        names = table.sample.table.names
        others = [name for at, name in enumerate(names) if name and at != table.ids and not is_attribute(name)]
        is_named = column_noun(names[table.ids]) in ("", file_noun(table.path))
        return is_named or len(others) != 1 or not (is_key(others[0]) or self.types.by_name(others[0]))

    def _is_referred_to(self, table: IdTable) -> bool:
        """Tell whether a column of another table is named for it, or ends such as `src` and `dst` may be its ids."""
        name, others = _type_name(table), {path: each for path, each in self.samples.items() if path != table.path}
        if self.types.tables.get(name) is not table:
            return False
        columns = (column for each in others.values() for column in each.table.names[:MOST_COLUMNS])
        pairs = (self.types.of_pair(path, each, pair) for path, each in others.items() if (pair := _named_ends(each)))
        by_values = not _named_ends(table.sample) and any(name in end.types for pair in pairs for end in pair)
        return by_values or name in map(self.types.by_name, columns)

    def _ends(self, path: Path) -> tuple[int, int] | None:
        """Return the two columns of a table of edges."""
        sample, own = self.samples[path], self.owned.get(path)
        if role_of(path) in DESCRIBING or len(sample.cells) < 2:
            return None
        named, keys = _named_ends(sample), self._keys(path, sample)
        if own and own.ids not in keys:
            has_labels = sample.named(LABEL_NAMES) or sample.named(OUTCOME_NAMES)
            if role_of(path) == "nodes" or (has_labels and not named) or self._is_referred_to(own):
                return None
            keys = [at for at in keys if is_key(name := sample.table.names[at]) or self.types.by_name(name)]
        listed = [at for at in keys if self.types.by_name(sample.table.names[at])]
        if named or (role_of(path) == "classes" and len(listed) < 2):
            return named
        is_named = named_as_edges(path) or len(self.types.in_file_name(path)) == 2
        if len(keys) < 2 and is_named and not (own and is_key(sample.table.names[own.ids])):
            keys += [at for at in range(len(sample.cells)) if at not in sample.table.row_numbers()]
        is_long = len(sample.cells[0]) >= ONE_TO_ONE or (own and own.ids not in keys)
        ends = sorted(list(dict.fromkeys([*listed, *keys]))[:2])
        if len(ends) < 2 or (is_long and not listed[1:] and all(map(sample.could_be_ids, ends))):
            return None
        return ends[0], ends[1]

    def foreign_keys(self) -> Iterator[Link]:
        """Yield the edges from each row of a table of nodes to the nodes that it names."""
        for name, table in self.types.tables.items():
            sample = table.sample
            keys = [at for at in self._keys(table.path, sample) if at != table.ids and not sample.cells[at].null_count]
            for at, column in ((at, sample.table.names[at]) for at in keys):
                other = self.types.by_name(column)
                if other is None and is_key(column) and len(keys) > 1 and not sample.could_be_ids(at):
                    other = as_key(column_noun(column)) if names_a_node(column) else None
                if other and (other != name or is_key(column)) and self._may_name(sample, at, other):
                    link = as_key("_".join([name, *(word for word in file_words(Path(column)) if word != "id")]))
                    yield Link(link, table.path, sample, (table.ids, at), (name, other), is_key=True)

    def _may_name(self, sample: Sample, column: int, other: str) -> bool:
        return other not in self.types.tables or other in self.types.holding(sample, column).types

    def has_two_kinds(self, path: Path, ends: list[End]) -> bool:
        """Tell whether a table of edges surely joins two kinds of node."""
        sample, pair = self.samples[path], self.pairs[path]
        if any(len(end.types) != 1 for end in ends) or ends[0].types == ends[1].types:
            return False
        names, listed = [sample.table.names[at] for at in pair], [end.types[0] in self.types.tables for end in ends]
        by_file = len(self.types.in_file_name(path)) == 2 and not any(map(column_noun, names))
        if all(listed) or all(map(id_space, names)) or by_file:
            return True
        other, said = listed.index(False), name_two_kinds(*names)
        is_node = is_key(names[other]) or are_alike(column_noun(names[other]), "user") or named_as_edges(path)
        if not is_node and any(_named_ends(self.samples[each]) for each in self.pairs):
            return False  # beside the edges of one kind of node, a column such as `event` only describes them
        if said is not None:
            return said
        return any(listed) and ends[1 - other].types[0] not in self.types.holding(sample, pair[other]).types

    def link(self, path: Path, ends: list[End]) -> Link:
        sample, pair = self.samples[path], self.pairs[path]
        for at, end in zip(pair, ends, strict=True):
            if len(end.types) != 1:
                could = f"could be those of {' or '.join(end.types)}" if end.types else "are those of no one node type"
                raise InputError(
                    f"{path}: the ids in {sample.table.describe(at)} {could}. Name the column for its type, as in "
                    f"`{(end.types or [*self.types.tables, 'user'])[0]}_id`; or write the recipe by hand, with "
                    "`node_types` and `edge_types`."
                )
        types, said = (ends[0].types[0], ends[1].types[0]), file_words(path)
        verb = [word for word in said if singular(word) not in "_".join(map(column_noun, types)).split("_")]
        name = as_key("_".join(verb if len(self.types.in_file_name(path)) == 2 else said)) or "_to_".join(types)
        if (typed := sample.named(".*:type")) and sample.is_whole and len(sample.values(typed[0])) == 1:
            name = as_key(str(sample.cells[typed[0]][0])) or name
        guessed = [
            f"{sample.table.describe(at)} was taken to name a {end.types[0]}"
            for at, end in zip(pair, ends, strict=True)
            if end.by_chance
        ]
        doubt = f"{' and '.join(guessed)}, though small numbers fit other types too: check that" * bool(guessed)
        return Link(name, path, sample, pair, types, doubt)

    def _having_ids(self, table: IdTable, schema: Schema) -> list[str]:
        """A type with no table has the ids that its edges name."""
        found, ids = set(self.types.holding(table.sample, table.ids).types), table.id_set
        for link in schema.links:
            for at, name in zip(link.columns, link.types, strict=True):
                if name not in self.types.tables and not ids.isdisjoint(id_texts(link.sample.cells[at])):
                    found.add(name)
        return [name for name in schema.tables if name in found]

    def place(self, path: Path, schema: Schema) -> None:
        """Give a file that is no table of edges to the node type that it describes, if any."""
        role, noun, own = role_of(path), file_noun(path), self.owned.get(path)
        found = [name for name in schema.tables if f"_{column_noun(name)}_" in f"_{noun}_"]
        if own and _type_name(own) not in schema.tables and own.role in DESCRIBING:
            found = found or self._having_ids(own, schema)
            if len(found) != 1:
                raise InputError(
                    f"{path}: it is not clear which node type its ids belong to. Name the file or the column for one "
                    f"of {', '.join(schema.tables)}, as in `{next(iter(schema.tables))}_id`."
                )
        elif own:
            found = [name] if (name := _type_name(own)) in schema.tables else []
        if own and found:
            schema.tables[found[0]] += [own] * all(own is not each for each in schema.tables[found[0]])
        elif len(found) == 1 and role in ("features", "labels", *SPLITS) and is_readable(path):
            if schema.arrays.setdefault(found[0], {}).setdefault(role, path) != path:
                raise InputError(f"{path} and another file could both hold the {role} of {found[0]}. Move one away.")
        elif role in SPLITS and is_readable(path) and role not in schema.splits:
            schema.splits[role] = path
        else:
            schema.unused.append(path)


def _distinct_names(links: list[Link]) -> list[Link]:
    for one, other in combinations(links, 2):
        if (one.name, one.types) == (other.name, other.types) and one.path != other.path:
            raise InputError(
                f"{one.path} and {other.path.name} seem to be parts of one table. Move them into a folder of their "
                "own, or name each for its edges."
            )
    names = [link.name for link in links]
    longer = (link.name if names.count(link.name) == 1 else f"_{link.name}_".join(link.types) for link in links)
    return [replace(link, name=name) for link, name in zip(links, longer, strict=True)]


def find_schema(folder: Path) -> Schema | None:
    """Return None where nothing shows that the folder has several kinds of node."""
    if schema := dgl_schema(folder):
        return schema
    finder = _Finder(folder)
    ends = {path: finder.types.of_pair(path, finder.samples[path], pair) for path, pair in finder.pairs.items()}
    keyed, two_kinds = list(finder.foreign_keys()), [path for path in ends if finder.has_two_kinds(path, ends[path])]
    # A file such as `edges.csv` or `x.npy` names no type, so it speaks of all the nodes there are.
    plain = [path for path in finder.paths if not file_noun(path) and is_readable(path) and path not in two_kinds]
    plain = [path for path in plain if path not in finder.owned or not _type_name(finder.owned[path])]
    if any(role_of(path) in ("edges", "nodes", "features") for path in plain):
        return None
    has_edges = ends or any(role_of(path) == "edges" for path in finder.paths)
    if not (two_kinds or (not has_edges and any(len(set(link.types)) > 1 for link in keyed))):
        return None
    links = [finder.link(path, pair) for path, pair in ends.items()] + keyed
    listing = finder.types.tables
    tables = {name: [listing[name]] if name in listing else [] for link in links for name in link.types}
    schema = Schema(tables, _distinct_names(links))
    for path in finder.paths:
        if path not in ends:
            finder.place(path, schema)
    return schema

"""The edge table: which of its columns mean what."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from outcrop.pipeline.stage import InputError
from outcrop.stages.ingest.edges.adjacency_tables import refuse_matrix
from outcrop.stages.ingest.edges.edge_keys import EdgeFile
from outcrop.stages.ingest.edges.preamble import Preamble, open_edge_list
from outcrop.stages.io.formats.array import Array, ArrayTable
from outcrop.stages.io.formats.column_names import are_usual, find_endpoints, find_type, is_attribute
from outcrop.stages.io.formats.npz import SparseFile, SparseTable
from outcrop.stages.io.formats.table import Batch, Expected, Part, Promise, Table
from outcrop.stages.io.readers import EmptyFileError, open_array, reader_of

UNKNOWN = "To do either for all such edges, set `unknown_ids` to `add` or `drop`."
MOST_CANDIDATES = 16  # the endpoints are looked for among so many of the first columns

Ends = tuple[str, str]  # the node types of the sources and the targets, which are empty in a graph without types


def open_edge_table(file: EdgeFile, promised: Promise | None = None, types: Ends = ("", "")) -> tuple[Table, Preamble]:
    if table := file.assembled(promised):
        return table, Preamble()
    if reader_of(file).array:
        return _as_table(open_array(file))
    named = {name.lower() for name in (file.src, file.dst, file.weight) if isinstance(name, str)}
    others = (*(file.features or ()), *(file.label or ()), file.relation, file.time, file.split)
    features = {name.lower() for name in others if isinstance(name, str)}

    def is_header(cells: list[str]) -> bool:
        spelt = set(map(str.lower, cells))
        by_type = all(types) and None not in (find_type(cells, each) for each in types)
        return bool(find_endpoints(cells) or (named and named <= spelt) or features & spelt or by_type)

    return open_edge_list(file, Expected(2, is_header), promised)


def _as_table(array: Array | SparseFile) -> tuple[Table, Preamble]:
    if isinstance(array, SparseFile):
        return SparseTable(array), Preamble("its shape", array.dtype.kind != "b", shape=tuple(array.shape))
    if len(array.shape) != 2 or 2 not in array.shape:
        raise InputError(f"{array.path} has shape {array.shape}; edges are (2, E) or (E, 2). Reshape it.")
    return ArrayTable(array.transposed() if array.shape[0] == 2 else array), Preamble()


class _NoEdges(Table):
    """An empty file, as an edge type that has no edges is written where there is no header."""

    def __init__(self, path: Path) -> None:
        self.path, self.names, self.rows = path, ["", ""], 0

    def batches(self, columns: Sequence[int], rows: int, part: Part | None = None) -> Iterator[Batch]:
        return iter(())

    def remarks(self) -> list[str]:
        return [f"{self.path} is empty, so its edge type has no edges"]


@dataclass(frozen=True)
class EdgeTable:
    table: Table
    src: int
    dst: int
    weight: int | None
    preamble: Preamble
    candidates: tuple[int, ...]  # columns among which `choose_endpoints` has yet to pick `src` and `dst`
    given: int | None  # the one endpoint that the recipe names
    same_nodes: bool
    first_row_is_settled: bool  # the recipe or the format says whether the first row is an edge
    features: tuple[int, ...] = ()
    split: int | None = None
    relation: int | None = None
    time: int | None = None
    label: tuple[int, ...] = ()

    @classmethod
    def open(cls, file: EdgeFile, promised: Promise | None = None, types: Ends = ("", "")) -> "EdgeTable":
        try:
            table, preamble = open_edge_table(file, promised, types)
        except EmptyFileError:
            if not all(types) or (promised and promised.rows) or file.features or file.weight not in (None, False):
                raise
            return cls(_NoEdges(file.path), 0, 1, None, Preamble(), (), None, True, True)
        _check_shape(table, preamble, types)
        if types[0] != types[1]:
            file = _with_ends_named_for(types, table, file)
        relation = None if file.relation is None else table.column(file.relation, "edges.relation")
        features = _feature_columns(table, file)
        split = None if file.split is None else table.column(file.split, "edges.split")
        time = None if file.time is None else table.column(file.time, "edges.time")
        label = tuple(table.columns(file.label or (), "edges.label"))
        others = [at for at in (*features, *label, split, relation, time) if at is not None]
        wanted = 2 if file.weight is None and preamble.weighted and 2 not in others else file.weight
        weight = None if wanted is None or wanted is False else table.column(wanted, "edges.weight")
        src = None if file.src is None else table.column(file.src, "edges.src")
        dst = None if file.dst is None else table.column(file.dst, "edges.dst")
        given = dst if src is None else src if dst is None else None
        settled = preamble.origin or None not in (src, dst) or len(table.names) < 2 + (weight is not None)
        columns = [] if settled else _candidates(table, weight, given, others)
        free = [at for at in columns if at != given]
        if src is None:
            src = free.pop(0) if free else table.column(0, "edges.src")
        if dst is None:
            dst = free.pop(0) if free else table.column(1, "edges.dst")
        if src == dst:
            raise InputError(f"{file.path}: both endpoints are {table.describe(src)}. Set `edges.src` and `edges.dst`.")
        single = {"weight": weight, "relation": relation, "time": time, "split": split}
        for what, at in (*single.items(), *(("label", at) for at in label)):
            if at in (src, dst):
                raise InputError(
                    f"{file.path}: {table.describe(at)} is the {what} and an endpoint. Set `edges.src` and `edges.dst`."
                )
        if clash := [at for at in (src, dst) if at in features]:
            raise InputError(
                f"{file.path}: {table.describe(clash[0])} is a feature and an endpoint. Check `edges.features`, or set "
                "`edges.src` and `edges.dst`; positions count from 0."
            )
        heeds_skip = file.skip is not None and not table.layout.starts_counting
        stated = preamble.origin or file.header is not None or heeds_skip
        candidates = tuple(columns) if free else ()
        same = file.same_nodes or all(types)
        described = features, split, relation, time, label
        return cls(table, src, dst, weight, preamble, candidates, given, same, bool(stated), *described)

    def between(self, src: int, dst: int) -> "EdgeTable":
        return replace(self, src=src, dst=dst, candidates=())

    @property
    def names(self) -> list[str]:
        return [self.table.names[self.src], self.table.names[self.dst]]

    @property
    def keeps_rows(self) -> bool:
        """Tell whether `split_edges` may hold out rows, so that those are stored beside the edges."""
        return self.time is not None or self.split is not None or bool(self.label)

    @property
    def no_ends(self) -> list[int]:
        """Return columns whose names must not be taken for those of endpoints."""
        return [at for at in (*self.features, *self.label, self.time) if at is not None]

    @property
    def unused(self) -> list[int]:
        used = {self.src, self.dst, self.weight, self.split, self.relation, *self.no_ends}
        return sorted(set(range(len(self.table.names))) - used)

    def describe(self) -> list[str]:
        table = self.table
        words = [f"from {table.describe(self.src)} to {table.describe(self.dst)}"]
        words.append("no weights" if self.weight is None else f"weights in {table.describe(self.weight)}")
        if self.features:
            words.append(f"features in {table.describe(*self.features)}")
        if self.relation is not None:
            words.append(f"relations in {table.describe(self.relation)}")
        if self.split is not None:
            words.append(f"split in {table.describe(self.split)}")
        if self.time is not None:
            words.append(f"times in {table.describe(self.time)}")
        if self.label:
            words.append(f"labels in {table.describe(*self.label)}")
        if self.unused:
            words.append(f"not read: {table.describe(*self.unused)}")
        if not (table.typed or any(table.names) or self.preamble.origin):
            words.append("no header, so the first row is an edge")
        if self.preamble.mirror:
            words.append(f"each entry stands for its reverse too, as {self.preamble.origin} says")
        lines = [f"{table.path.name}: {'; '.join(words)}"]
        if table.layout.header_is_guess:
            lines.append(f"{table.path.name}: the first row, {table.describe(self.src, self.dst)}, is the header")
        return lines


def _check_shape(table: Table, preamble: Preamble, types: Ends) -> None:
    advice = "For two kinds of node, name it in `edge_types`, between two `node_types`."
    if types[0] != types[1]:
        if preamble.mirror:
            raise InputError(
                f"{table.path} is symmetric, as {preamble.origin} says, so it has one kind of node. Make `src_type` "
                "and `dst_type` the same."
            )
    elif len(set(preamble.shape)) > 1:
        raise InputError(f"{table.path} has shape {preamble.shape}. An adjacency matrix must be square. {advice}")
    elif preamble.bipartite:
        raise InputError(f"{table.path} is bipartite: its two columns number two kinds of node. {advice}")


def _with_ends_named_for(types: Ends, table: Table, file: EdgeFile) -> EdgeFile:
    """Take a column that is named for the node type of an end as that end, wherever it stands."""
    ends = {"src": file.src, "dst": file.dst}
    taken = {table.column(at, f"edges.{key}") for key, at in ends.items() if at is not None}
    found = {key: find_type(table.names, name) for key, name in zip(ends, types, strict=True) if ends[key] is None}
    if len(found) == 2 and None in found.values() and find_endpoints(table.names):
        return file
    return file.model_copy(update={key: at for key, at in found.items() if at not in taken})


def _feature_columns(table: Table, file: EdgeFile) -> tuple[int, ...]:
    """A pattern matches no column of another key, nor the endpoints: the first two, if nothing else says."""
    if not file.features:
        return ()
    keys = {"src": file.src, "dst": file.dst, "weight": None if file.weight is False else file.weight}
    keys |= {"split": file.split, "relation": file.relation, "time": file.time}
    taken = {table.column(wanted, f"edges.{key}") for key, wanted in keys.items() if wanted is not None}
    taken.update(table.columns(file.label or (), "edges.label"))
    if None in (file.src, file.dst):
        taken.update(find_endpoints(table.names) or ())
    found = table.columns(file.features, "edges.features", taken)
    others = [at for at in range(len(table.names)) if at not in table.row_numbers()]
    if len(set(others) - set(found)) < 2 + (keys["weight"] is not None):
        taken.update([at for at in others if at not in taken][: (file.src, file.dst).count(None)])
        found = table.columns(file.features, "edges.features", taken)
    return tuple(found)


def other_names(table: Table, features: Collection[int]) -> list[str]:
    """Return the names of the columns, with those of the features blank, so that none is taken for an endpoint's."""
    blank = set(features)
    return ["" if at in blank else name for at, name in enumerate(table.names)]


def _candidates(table: Table, weight: int | None, given: int | None, features: Collection[int]) -> list[int]:
    """Return the columns that could be endpoints, the likeliest first. Only the header and the first rows are read."""
    names = other_names(table, features)
    columns = [at for at in sorted(set(range(len(names))) - set(features))[:MOST_CANDIDATES] if at != weight]
    if (named := find_endpoints(names)) and (set(named) == set(columns[:2]) or given in named):
        return list(named)
    if given is not None:
        return sorted({*columns, given})
    if not (named or features):
        refuse_matrix(table)
    if not named and table.reordered:
        raise InputError(
            f"{table.path} has the columns {names}, one of them a data frame's index, so the first two do not look "
            "like source and target. Name them in `edges.src` and `edges.dst`."
        )
    proper = [at for at in columns if at not in table.row_numbers()]
    following = [names[at] for at in proper[:2]]
    if len(proper) > 1 and (named or (are_usual(*following) and not any(map(is_attribute, following)))):
        columns = proper
    return list(named) if named and set(named) == set(columns[:2]) else sorted({*columns, *(named or ())})

"""All that an `ingest` stage reads, opened and with its columns found. Only headers are read here."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from outcrop.pipeline.stage import InputError
from outcrop.stages.ingest.datasets.contents import Contents
from outcrop.stages.ingest.edges.edge_keys import EdgeFile
from outcrop.stages.ingest.edges.edge_table import EdgeTable
from outcrop.stages.ingest.inputs.stage_keys import IngestKeys
from outcrop.stages.ingest.nodes.node_keys import RandomFeatures, SplitByTime
from outcrop.stages.ingest.nodes.node_table import NodeTable, SetLabels, Split, TimeSplit
from outcrop.stages.io.formats.array import Array
from outcrop.stages.io.formats.cells import as_ids, ids_as
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.io.formats.npz import SparseFile
from outcrop.stages.io.formats.table import Columns, Expected, Promise, Table
from outcrop.stages.io.readers import open_array, open_bare_table, open_table, reader_of

Rows = Array | SparseFile | Columns  # with a row for each node
Features = Rows | RandomFeatures | list[Columns]  # a list, if they are to be joined or encoded


class Numbered(NamedTuple):
    """Nodes that are consecutive integers."""

    nodes: int
    origin: str  # completes "the nodes are ..."
    first: int = 0
    by_rows: bool = False

    @classmethod
    def of_rows(cls, rows: int, path: Path, first: int | None) -> "Numbered":
        first = first or 0
        return cls(rows, f"{first} to {first + rows - 1}, one for each row of {path.name}", first, True)


@dataclass(frozen=True)
class Inputs:
    edge_file: EdgeFile
    edges: EdgeTable
    nodes: NodeTable | Numbered | None  # None: one for each row of bare text, or else those that occur in the edges
    feature_file: File | None
    features: Features | None
    labels: Rows | SetLabels | None
    split: Split | None
    remarks: list[str]
    listed: list[NodeTable]  # `nodes`, and the tables that are joined to it

    @property
    def tables(self) -> list[Table]:
        """Return the table of the edges, and those of the nodes."""
        return [self.edges.table, *(each.table for each in self.listed)]

    @property
    def bare_table(self) -> Table | None:
        """Return a table of features or labels that has a row for each node. Without `nodes`, it has no ids."""
        sources = [*(self.features if isinstance(self.features, list) else [self.features]), self.labels]
        return next((each.table for each in sources if isinstance(each, Columns)), None)

    def through(self, views: Mapping[Table, Table]) -> "Inputs":
        """Return these inputs, with the labels, the split and a list of features read from views of their tables."""

        def viewed(source: Any) -> Any:
            if isinstance(source, Columns | TimeSplit):
                return source._replace(table=views[source.table])
            return replace(source, table=views[source.table]) if isinstance(source, NodeTable) else source

        features = list(map(viewed, self.features)) if isinstance(self.features, list) else self.features
        return replace(self, features=features, labels=viewed(self.labels), split=viewed(self.split))

    @classmethod
    def open(cls, stage: IngestKeys) -> "Inputs":
        found = stage.dataset.contents() if stage.dataset else None
        edge_file = found.edges if found else stage.edges
        assert edge_file, "the keys were checked"
        count = found and found.edge_count
        edges = EdgeTable.open(edge_file, Promise(_one_count(count), count.path.name) if count else None)
        listed = _open_node_tables(stage)

        given = stage.features or (found.features if found else None)
        features: Features | None = _open_rows(given, "features") if isinstance(given, File) else given
        label_file = stage.labels or (found.labels if found else None)
        labels: Rows | SetLabels | None = _open_rows(label_file, "labels") if label_file else None
        own = stage.own_split
        split: Split | None = (
            TimeSplit.find(own, listed) if isinstance(own, SplitByTime) else own or (found.split if found else None)
        )
        if found and found.split and found.split_labels and not labels:
            labels = SetLabels(found.split, found.split_labels)
        for each in listed:
            labels = Columns(each.table, each.label) if each.label else labels
            split = each if each.split else split
        sources = [Columns(each.table, each.features) for each in listed]
        if stage.encode and isinstance(features, Columns):
            features = [features]
        elif stage.encode and not features and (stage.encode.like or any(each.features for each in listed)):
            features = sources or None
        elif any(each.features for each in listed[1:]):
            features = [each for each in sources if each.columns]
        elif listed and listed[0].features:
            features = sources[0]

        arrays = [each for each in (features, labels) if isinstance(each, Array | SparseFile)]
        remarks = [f"a data set of {found.layout}", *found.remarks] if found else []
        if listed:
            name = listed[0].table.path.name
            remarks += [f"{each.path.name}: row i belongs to row i of {name}, whatever its id" for each in arrays]
        if stage.encode and isinstance(features, Array | SparseFile):
            remarks.append(f"{features.path.name} is an array, so `encode` leaves it as it is")
        if found and not stage.undirected:
            remarks.append("its edges are read one way, as listed; for an undirected graph, set `undirected: true`")
        return cls(
            edge_file,
            edges,
            listed[0] if listed else _numbered(found, edges, arrays, stage.first_id),
            stage.node_files[0] if listed and listed[0].features else given if isinstance(given, File) else None,
            features,
            labels,
            split,
            [*remarks, *(line for each in listed for line in each.describe(stage.encode))],
            listed,
        )


def _open_node_tables(stage: IngestKeys) -> list[NodeTable]:
    files, listed = stage.node_files, list[NodeTable]()
    labels = not stage.labels and all(file.label is None for file in files)
    split = not stage.own_split and all(file.split is None for file in files)
    for file in files:
        listed.append(NodeTable.open(file, labels=labels, split=split, first=listed[0] if listed else None))
    for key in ("label", "split"):
        if len(having := [each.table.path.name for each in listed if getattr(each, key)]) > 1:
            raise InputError(f"{' and '.join(having)} each have a column {key!r}. Give one of them `{key}: {key}`.")
    targets = {each.table.names[at].lower() for each in listed for at in each.label} - {""}
    if (
        stage.encode
        and stage.encode.like is None
        and not stage.features
        and all(file.features is None for file in files)
    ):
        reserved = targets | ({str(stage.split.time).lower()} if isinstance(stage.split, SplitByTime) else set())
        # Beside a label in a table of its own stand facts about that label, such as why it was given.
        listed = [
            each if at and each.label else replace(each, features=each.other_columns(reserved))
            for at, each in enumerate(listed)
        ]
    if len(listed) > 1 or stage.encode:
        _check_names(listed, targets)
    return listed


def _check_names(listed: list[NodeTable], targets: set[str]) -> None:
    """Features are found by name, in a later day's tables and by a trained model."""
    names = Counter(each.table.name_of(at) for each in listed for at in each.features)
    for name, count in names.items():
        if count > 1 or name.lower() in targets:
            tables = " and ".join(str(each.table.path) for each in listed if name in each.table.names)
            what = "two features" if count > 1 else "a feature and the label"
            raise InputError(
                f"{tables or listed[0].table.path}: {name!r} is {what}. List each table's `features`, with every name "
                "once."
            )


def _open_rows(file: File, key: str) -> Rows:
    if reader_of(file).array:
        return open_array(file)
    table = open_bare_table(file)
    if not table or table.row_numbers() or table.find("id") is not None:
        raise InputError(
            f"{file.path} is not an array. Name a table with ids in `nodes`, and its columns in `nodes.features` or "
            f"`nodes.label`. For a table with one row for each node and no ids, write `{key}: {{path: ..., header: "
            "false}`, or true if it has a header."
        )
    return Columns(table, list(range(len(table.names))))


def _one_count(file: File) -> int:
    table = open_table(file, Expected(1))
    _, (cells,) = next(table.batches([0], 2), (0, [None]))
    counts = cells and ids_as(as_ids(cells, table, 0), "int64")
    if not counts or len(counts) != 1:
        raise InputError(
            f"{file.path} does not hold one count. Name a data set of one graph, with labels on its nodes."
        )
    return int(counts[0].as_py())


def _numbered(
    found: Contents | None, edges: EdgeTable, arrays: list[Array | SparseFile], first_id: int | None
) -> Numbered | None:
    if found:
        count = found.node_count if isinstance(found.node_count, int) else _one_count(found.node_count)
        return Numbered(count, f"0 to {count - 1}, as the data set says")
    if (stated := edges.preamble.nodes) is not None:
        first = edges.preamble.first_id
        return Numbered(stated, f"{first} to {first + stated - 1}, by the size of {edges.table.path.name}", first)
    return Numbered.of_rows(arrays[0].shape[0], arrays[0].path, first_id) if arrays else None

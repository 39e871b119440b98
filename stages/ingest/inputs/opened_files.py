"""The files of one type of node, opened and with its columns found. Only headers are read here."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from outcrop.pipeline.stage import InputError
from outcrop.stages.ingest.datasets.contents import NodeContents
from outcrop.stages.ingest.inputs.stage_keys import NodeKeys
from outcrop.stages.ingest.nodes.node_keys import RandomFeatures, SplitByTime
from outcrop.stages.ingest.nodes.node_table import NodeTable, SetLabels, Split, TimeSplit
from outcrop.stages.io.formats.array import Array
from outcrop.stages.io.formats.column_names import find_type
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.io.formats.npz import SparseFile
from outcrop.stages.io.formats.table import Columns, Table
from outcrop.stages.io.readers import open_array, open_bare_table, reader_of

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
class NodeInputs:
    name: str  # empty, if the graph has no types
    keys: NodeKeys
    nodes: NodeTable | Numbered | None  # None: one for each row of bare text, or else those that occur in the edges
    feature_file: File | None
    features: Features | None
    labels: Rows | SetLabels | None
    split: Split | None
    remarks: list[str]
    listed: list[NodeTable]  # `nodes`, and the tables that are joined to it

    @property
    def bare_table(self) -> Table | None:
        """Return a table of features or labels that has a row for each node. Without `nodes`, it has no ids."""
        sources = [*(self.features if isinstance(self.features, list) else [self.features]), self.labels]
        return next((each.table for each in sources if isinstance(each, Columns)), None)

    def through(self, views: Mapping[Table, Table]) -> "NodeInputs":
        """Return these inputs, with the labels, the split and a list of features read from views of their tables."""

        def viewed(source: Any) -> Any:
            if isinstance(source, Columns | TimeSplit):
                return source._replace(table=views[source.table])
            return replace(source, table=views[source.table]) if isinstance(source, NodeTable) else source

        features = list(map(viewed, self.features)) if isinstance(self.features, list) else self.features
        return replace(self, features=features, labels=viewed(self.labels), split=viewed(self.split))

    @classmethod
    def open(cls, name: str, stage: NodeKeys, found: NodeContents | None, stated: Numbered | None) -> "NodeInputs":
        """`found` is what a data set has of this type, and `stated` what its size or that of a matrix says."""
        listed = _open_node_tables(stage, name)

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
        remarks = []
        if listed:
            first = listed[0].table.path.name
            remarks += [f"{each.path.name}: row i belongs to row i of {first}, whatever its id" for each in arrays]
        if stage.encode and isinstance(features, Array | SparseFile):
            remarks.append(f"{features.path.name} is an array, so `encode` leaves it as it is")
        by_rows = Numbered.of_rows(arrays[0].shape[0], arrays[0].path, stage.first_id) if arrays else None
        return cls(
            name,
            stage,
            listed[0] if listed else stated or by_rows,
            stage.node_files[0] if listed and listed[0].features else given if isinstance(given, File) else None,
            features,
            labels,
            split,
            [*remarks, *(line for each in listed for line in each.describe(stage.encode))],
            listed,
        )


def _open_node_tables(stage: NodeKeys, node_type: str) -> list[NodeTable]:
    files, listed = stage.node_files, list[NodeTable]()
    labels = not stage.labels and all(file.label is None for file in files)
    split = not stage.own_split and all(file.split is None for file in files)
    find_id = partial(find_type, node_type=node_type)
    for file in files:
        first = listed[0] if listed else None
        listed.append(NodeTable.open(file, labels=labels, split=split, first=first, find_id=find_id))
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

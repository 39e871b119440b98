"""All that an `ingest` stage reads, opened and with its columns found. Only headers are read here."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from outcrop.pipeline.stage import InputError
from outcrop.stages.ingest.datasets.contents import Contents
from outcrop.stages.ingest.edges.edge_keys import EdgeFile
from outcrop.stages.ingest.edges.edge_table import EdgeTable
from outcrop.stages.ingest.inputs.stage_keys import IngestKeys
from outcrop.stages.ingest.nodes.node_keys import RandomFeatures
from outcrop.stages.ingest.nodes.node_table import NodeTable, SetLabels, Split
from outcrop.stages.io.formats.array import Array
from outcrop.stages.io.formats.cells import as_ids, ids_as
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.io.formats.npz import SparseFile
from outcrop.stages.io.formats.table import Columns, Expected, Promise, Table
from outcrop.stages.io.readers import open_array, open_bare_table, open_table, reader_of

Rows = Array | SparseFile | Columns  # with a row for each node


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
    features: Rows | RandomFeatures | None
    labels: Rows | SetLabels | None
    split: Split | None
    remarks: list[str]

    @property
    def tables(self) -> list[Table]:
        """Return the table of the edges, and that of the nodes if there is one."""
        return [self.edges.table, *([self.nodes.table] if isinstance(self.nodes, NodeTable) else [])]

    @classmethod
    def open(cls, stage: IngestKeys) -> "Inputs":
        found = stage.dataset.contents() if stage.dataset else None
        edge_file = found.edges if found else stage.edges
        assert edge_file, "the keys were checked"
        count = found and found.edge_count
        edges = EdgeTable.open(edge_file, Promise(_one_count(count), count.path.name) if count else None)
        listed = stage.nodes and NodeTable.open(stage.nodes, labels=not stage.labels, split=not stage.own_split)

        given = stage.features or (found.features if found else None)
        features: Rows | RandomFeatures | None = _open_rows(given, "features") if isinstance(given, File) else given
        label_file = stage.labels or (found.labels if found else None)
        labels: Rows | SetLabels | None = _open_rows(label_file, "labels") if label_file else None
        split: Split | None = stage.own_split or (found.split if found else None)
        if found and found.split and found.split_labels and not labels:
            labels = SetLabels(found.split, found.split_labels)
        if listed:
            features = Columns(listed.table, listed.features) if listed.features else features
            labels = Columns(listed.table, listed.label) if listed.label else labels
            split = listed if listed.split else split

        arrays = [each for each in (features, labels) if isinstance(each, Array | SparseFile)]
        remarks = [f"a data set of {found.layout}", *found.remarks] if found else []
        if listed:
            name = listed.table.path.name
            remarks += [f"{each.path.name}: row i belongs to row i of {name}, whatever its id" for each in arrays]
        if found and not stage.undirected:
            remarks.append("its edges are read one way, as listed; for an undirected graph, set `undirected: true`")
        return cls(
            edge_file,
            edges,
            listed or _numbered(found, edges, arrays, stage.first_id),
            stage.nodes if listed and listed.features else given if isinstance(given, File) else None,
            features,
            labels,
            split,
            [*remarks, *(listed.describe() if listed else ())],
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

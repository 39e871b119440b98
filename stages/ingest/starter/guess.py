"""Guess the keys of `ingest` for the files in a folder."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.stage import InputError
from outcrop.stages.graph.facts import SPLITS
from outcrop.stages.ingest.datasets import Dataset, is_dataset
from outcrop.stages.ingest.edges.edge_keys import EdgeFile
from outcrop.stages.ingest.edges.edge_table import EdgeTable
from outcrop.stages.ingest.edges.endpoints import choose_endpoints
from outcrop.stages.ingest.nodes.node_keys import NodeFile
from outcrop.stages.ingest.nodes.node_table import open_node_table
from outcrop.stages.ingest.starter.column_roles import NODE_LIKE, find_ids, refuse_mixed_rows
from outcrop.stages.ingest.starter.file_roles import Files, named_as_ends, visible
from outcrop.stages.ingest.starter.id_tables import IdTable, find_tables
from outcrop.stages.ingest.starter.node_tables import NodeKeys
from outcrop.stages.ingest.starter.samples import Sample, id_texts
from outcrop.stages.io.formats.cells import as_ids
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.io.formats.table import Expected
from outcrop.stages.io.ids.numeric_ids import as_integers
from outcrop.stages.io.readers import open_array, open_table, reader_of
from outcrop.stages.io.text.headers import is_counting_row, judge_counting_row

ROOM = 16 * MIB
SAMPLE_EDGES = 1024
KIND_NAMES = r"(node|entity|n)?[_ ]?(type|kind|name)|.*:label"
RELATION_NAMES = r"rel(ation(ship)?)?([_ ]?(type|id|name))?|predicate|(edge|link|e)[_ ]?type|.*:type"


@dataclass(frozen=True)
class Guess:
    keys: dict[str, Any]
    unused: list[Path]
    edges: EdgeTable | None = None
    # Files and columns that are not used, and stand in the way of random features or of a random split.
    could_hold_features: list[str] = field(default_factory=list)
    could_hold_split: list[str] = field(default_factory=list)
    time_split: dict[str, Any] | None = None  # to use if there is no other
    only_labels: bool = False  # the table of nodes is that of the labels, which need not list them all


def guess_keys(folder: Path) -> Guess:
    if is_dataset(folder):
        unused = list(_besides(folder, set(Dataset(path=folder).files())))
        splits = [str(path.relative_to(folder)) for path in unused if path.relative_to(folder).parts[0] == "split"]
        return Guess({"dataset": "."}, unused, could_hold_split=splits)
    files = Files.find(folder)
    paths = files.by_role
    edges = EdgeTable.open(EdgeFile(path=paths["edges"]))
    weight = None if edges.preamble.origin else edges.table.find("weight")
    header = edges.table.names
    given: dict[str, Any] = {} if weight is None or len(header) < 3 else {"weight": header[weight]}
    try:
        edges = _with_endpoints(paths["edges"], given)
    except InputError:  # the values leave a doubt, as beside a serial `id`, which the names may settle
        if len(pairs := list(filter(named_as_ends, pairwise(header)))) != 1:
            raise
        given = dict(zip(("src", "dst"), pairs[0], strict=True)) | given
        edges = _with_endpoints(paths["edges"], given)
    if (relation := find_relation(edges)) is not None:
        given |= {} if isinstance(relation, str) else {"src": edges.src, "dst": edges.dst}
        edges = _with_endpoints(paths["edges"], given := given | {"relation": relation})
    keys: dict[str, Any] = {"edges": _with_path(name_in(folder, paths["edges"]), given)}

    endpoints = {text for cells in edges.table.head([edges.src, edges.dst], SAMPLE_EDGES) for text in id_texts(cells)}
    roles: list[str] = [role for role in ("nodes", "features", "labels") if role in paths]
    samples = sample_tables({role: paths[role] for role in roles})
    ids = {role: at for role, sample in samples.items() if (at := find_ids(sample, role, endpoints)) is not None}
    named = [IdTable(role, paths[role], samples[role], at) for role, at in ids.items()]
    by_row = [role for role in roles if role not in ids]
    tables = find_tables(named, {} if "features" in by_row else files.other_tables(), endpoints)
    unused = [path for path in files.unused if path not in [each.path for each in tables]]
    files = replace(files, unused=unused)
    files.refuse_rivals(folder)
    found = guess_nodes(folder, files, tables, by_row, samples, edges)
    return replace(found, keys=keys | (found.keys if relation is None else _without_kinds(found.keys)))


def _without_kinds(keys: dict[str, Any]) -> dict[str, Any]:
    """Drop the features if they are only an entity's name or kind. Its relations and an embedding say more."""
    nodes = keys.get("nodes")
    features = nodes.get("features", ()) if isinstance(nodes, dict) else ()
    if not (nodes and features and all(re.fullmatch(KIND_NAMES, str(each), re.IGNORECASE) for each in features)):
        return keys
    kept = {key: value for key, value in keys.items() if key != "encode"}
    return kept | {"nodes": {key: value for key, value in nodes.items() if key != "features"}}


def guess_nodes(
    folder: Path, files: Files, tables: list[IdTable], by_row: list[str], samples: dict[str, Sample], edges: EdgeTable
) -> Guess:
    """Guess the keys of one kind of node. The files of the roles in `by_row` have no ids."""
    paths = files.by_role
    names = {role: name_in(folder, path) for role, path in paths.items()}
    split = {role: names[role] for role in SPLITS if role in paths}
    if tables and by_row and tables[0].path != paths.get("nodes"):
        _check_order(tables[0].sample, tables[0].ids, names[by_row[0]])
    found = NodeKeys.guess(tables, {*by_row, *["split"] * bool(split)})
    listed = [_with_path(name_in(folder, each.path), own) for each, own in zip(tables, found.tables, strict=True)]
    keys: dict[str, Any] = {"nodes": listed if len(listed) > 1 else listed[0]} if listed else {}
    keys |= {"encode": found.encode} if found.encode else {}
    for role in by_row:
        keys[role] = names[role]
        if role in samples:
            refuse_mixed_rows(samples[role], role)
            keys[role] = {"path": names[role], "header": _has_header(role, samples, paths, edges)}
    keys |= {"split": split} if split else {}
    for role in split:
        _check_list(paths[role])
    features, splits = files.could_hold_features(), files.could_hold_split() + found.split_like
    only_labels = bool(tables) and tables[0].role in ("labels", "splits") and not by_row
    return Guess(keys, files.unused, edges, features, splits, found.time_split, only_labels)


def find_relation(edges: EdgeTable) -> str | int | None:
    """Return the column that is named for a relation, or the text in the middle of triples, unless it is constant."""
    names = edges.table.names
    are_triples = names == [""] * 3 and (edges.src, edges.dst, edges.unused) == (0, 2, [1])
    found = [at for at in edges.unused if are_triples or re.fullmatch(RELATION_NAMES, names[at], re.IGNORECASE)]
    if len(found) != 1:
        return None
    sample = Sample.of(edges.table)
    if sample.cells[found[0]].null_count or (are_triples and sample.is_numeric(1)):
        return None
    return sample.spelt(found[0]) if len(sample.values(found[0])) > 1 or not sample.is_whole else None


def _with_endpoints(path: Path, keys: dict[str, Any]) -> EdgeTable:
    edges = EdgeTable.open(EdgeFile(path=path, **keys))
    return edges.between(*choose_endpoints(edges, ROOM))


def name_in(folder: Path, path: Path) -> str:
    return "./" * path.name.startswith("~") + str(path.relative_to(folder))


def _besides(folder: Path, used: set[Path]) -> Iterator[Path]:
    for path in visible(folder):
        if any(path in each.parents for each in used):
            yield from _besides(path, used)
        elif path not in used:
            yield path


def _with_path(path: str, keys: dict[str, Any]) -> Any:
    return {"path": path, **keys} if keys else path


def sample_tables(paths: dict[str, Path]) -> dict[str, Sample]:
    return {role: _sample(path, role) for role, path in paths.items() if reader_of(File(path=path)).tables}


def _sample(path: Path, role: str) -> Sample:
    """A first row of `0,1,2` is left out, since it is either a header or one row among many."""
    if role == "nodes":
        return Sample.of(open_node_table(NodeFile(path=path)))
    headed = open_table(File(path=path, header=True), NODE_LIKE)
    counting = is_counting_row(headed.names) and not headed.typed
    return Sample.of(headed if counting else open_table(File(path=path), NODE_LIKE))


def _check_list(path: Path) -> None:
    """Only the ids in a split's file are read, so it must not be where the labels or the features are."""
    if reader_of(File(path=path)).array:
        return
    table = open_table(File(path=path), NODE_LIKE)
    others = [at for at, name in enumerate(table.names) if at not in table.row_numbers() and name.lower() != "id"]
    if table.find("id") is not None and others:
        raise InputError(
            f"{path} holds {table.describe(*others)} beside the ids of one split. Join the tables of all splits into "
            "one for `nodes`, with a column `split`; or if only the ids count, write the recipe by hand with `split`."
        )


def _check_order(sample: Sample, column: int, other: str) -> None:
    """An array's rows follow the table's, which is safe only where the ids of the table count up."""
    texts = id_texts(sample.cells[column])
    if texts and not (texts[0] in "01" and texts == [str(int(texts[0]) + at) for at in range(len(texts))]):
        raise InputError(
            f"{sample.table.path} has ids, and {other} has none. If its rows are in the same order, write the recipe "
            "by hand and name the table in `nodes`. Otherwise sort the table by id, with a row for every node."
        )


def _has_header(role: str, samples: dict[str, Sample], paths: dict[str, Path], edges: EdgeTable) -> bool:
    """Decide for a file of features or labels with no ids. Where its first row cannot tell, the count of nodes does."""
    if (sure := _sure_header(samples[role])) is not None:
        return sure
    rows, nodes = open_table(File(path=paths[role], header=True), Expected(0)).count_all(ROOM), None
    for other in ("nodes", "features", "labels"):
        if other in paths and other not in samples:
            nodes = open_array(File(path=paths[other])).shape[0]
        elif other in paths and (other == "nodes" or _sure_header(samples[other]) is not None):
            nodes = samples[other].table.count_all(ROOM)
    if nodes is not None or rows <= _highest_id(edges):
        return rows == nodes
    raise InputError(
        f"{paths[role]}: the first row could be data, or a header such as pandas writes. Write the recipe by hand, "
        f"with `{role}: {{path: {paths[role].name}, header: true}}`, or false."
    )


def _sure_header(sample: Sample) -> bool | None:
    table = sample.table
    if table.typed or not is_counting_row(table.names):
        return None if table.layout.header_is_doubtful else table.typed or any(table.names)
    rows = zip(*(cells[:100].to_pylist() for cells in sample.cells), strict=True)
    below = [[cell or "" for cell in row] for row in rows]
    return judge_counting_row(table.names, below, 0) == "header" or None


def _highest_id(edges: EdgeTable) -> int:
    batches = edges.table.read([edges.src, edges.dst], ROOM)
    ids = (as_integers(as_ids(cells, edges.table, first)) for first, batch in batches for cells in batch)
    return max((pc.max(each).as_py() for each in ids if each), default=-1)

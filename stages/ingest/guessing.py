"""Guess the keys of `ingest`, and the task, from the names and the first rows of the files in a folder."""

import re
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa

from outcrop.pipeline.errors import InputError
from outcrop.pipeline.sizes import MIB
from outcrop.stages.graph.facts import SPLITS
from outcrop.stages.ingest.classes import distinct, meanings
from outcrop.stages.ingest.datasets import is_dataset
from outcrop.stages.ingest.edges import find_endpoints, open_edge_table
from outcrop.stages.ingest.formats.array import Array, ArrayTable
from outcrop.stages.ingest.formats.cells import MISSING_NUMBER, is_list
from outcrop.stages.ingest.formats.lines import COMPRESSIONS, NUMBER
from outcrop.stages.ingest.formats.npz import SparseFile
from outcrop.stages.ingest.formats.opening import open_array, open_table
from outcrop.stages.ingest.formats.table import Columns, Expected, Table
from outcrop.stages.ingest.inputs import Inputs, SetLabels
from outcrop.stages.ingest.keys import ARRAYS, SUFFIXES, EdgeFile, File, NodeFile
from outcrop.stages.ingest.nodes import open_node_table
from outcrop.stages.ingest.splits import SPLIT_WORDS

# A file has the first role that a word of its name fits.
ROLES = {
    "": r"readme|licen[cs]e|predictions?|store|requirements|edge_(feat\w*|attr|weights?)",
    "edges": r"edges?|edge_?list|links?|cites|adj(acency)?|mtx|konect|out|relationships",
    "train": r"train(ing)?",
    "val": r"val|valid|validation|dev",
    "test": r"test",
    "features": r"feat|feats|features?|x|embeddings?",
    "labels": r"labels?|y|targets?",
    "nodes": r"nodes?|vertices|content",
}
TEXT = (".csv", ".tsv", ".txt", ".mtx", ".konect", ".cites", ".content", ".edges", ".el", ".edgelist")
ID_NAMES, LABEL_NAMES = r"(node|vertex|paper|user|item)?[_ ]?id|node|name", r"labels?|class|target|y|category"
NO_FEATURE_NAMES = r".*_(mask|id)|.*label.*"
NODE_LIKE = Expected(1, lambda cells: any(re.fullmatch(f"{ID_NAMES}|{LABEL_NAMES}", cell.lower()) for cell in cells))
SAMPLE_ROWS = 65536
MOST_WHOLE_CLASSES = 1000  # more distinct whole numbers look like a quantity


def _role(path: Path) -> str | None:
    name = re.sub(r"[^a-z]+", "_", path.name.lower())
    return next((role for role, words in ROLES.items() if re.search(f"(^|_)({words})(_|$)", name)), None)


def _readable(path: Path) -> bool:
    suffix = Path(path.stem).suffix if path.suffix.lower() in COMPRESSIONS else path.suffix
    return path.is_dir() or path.name.startswith("out.") or suffix.lower() in (*TEXT, *SUFFIXES)


def _candidates(folder: Path) -> list[Path]:
    inside = [path for path in folder.glob("split*/*") if _role(path) in SPLITS]
    paths = [path for path in folder.iterdir() if not any(each.parent == path for each in inside)]
    return sorted(path for path in (*paths, *inside) if not path.name.startswith((".", "_")) and _readable(path))


def unused_files(folder: Path) -> list[str]:
    used = [] if is_dataset(folder) else _files_by_role(folder).values()
    return [path.name for path in _candidates(folder) if used and path not in used and _role(path) != ""]


def _files_by_role(folder: Path) -> dict[str, Path]:
    paths = _candidates(folder)
    found = {role: [path for path in paths if _role(path) == role] for role in ROLES if role}
    found["edges"] = found["edges"] or [path for path in paths if _role(path) is None and path.is_file()]
    for role, fitting in found.items():
        if len(fitting) > 1:
            raise InputError(
                f"{folder} has several files that could hold the {role}: {', '.join(path.name for path in fitting)}. "
                "Move the others away, or write the recipe by hand."
            )
    if not found["edges"]:
        raise InputError(
            f"{folder} has no file of edges and no data set. Name it as in edges.csv, edges.parquet or edges.npy."
        )
    return {role: fitting[0] for role, fitting in found.items() if fitting}


def guess_keys(folder: Path) -> dict[str, Any]:
    if is_dataset(folder):
        return {"dataset": "."}
    paths = _files_by_role(folder)
    names = {role: "./" * path.name.startswith("~") + str(path.relative_to(folder)) for role, path in paths.items()}
    arrays: dict[str, Any] = {}
    tables = []
    for role in (role for role in ("nodes", "labels", "features") if role in paths):
        if File(path=paths[role]).kind in ARRAYS:
            arrays[role] = names[role]
        elif role != "nodes" and _is_bare(paths[role]):
            arrays[role] = {"path": names[role], "header": False}
        else:
            tables.append(role)
    if len(tables) > 1:
        raise InputError(
            f"{folder} has several tables of nodes: {', '.join(names[role] for role in tables)}. Join them by id."
        )
    keys: dict[str, Any] = {"edges": _with_path(names["edges"], _edge_keys(paths["edges"]))}
    if tables:
        keys["nodes"] = _with_path(names[tables[0]], _node_keys(paths[tables[0]], arrays))
    split = {role: names[role] for role in SPLITS if role in paths}
    return keys | arrays | ({"split": split} if split else {})


def _is_bare(path: Path) -> bool:
    """Tell text with no header and no column of ids."""
    table = open_table(File(path=path), NODE_LIKE)
    if table.typed or (any(table.names) and not table.header_is_doubtful):
        return False
    _, (cells,) = next(table.batches([0], 1000), (0, [pa.nulls(0)]))
    firsts = list(map(str, cells.to_pylist()))
    return (
        len(table.names) == 1
        or len(set(firsts)) < len(firsts)
        or any(NUMBER.fullmatch(text) and not text.lstrip("-").isdigit() for text in firsts)
    )


def _with_path(path: str, keys: dict[str, Any]) -> Any:
    return {"path": path, **keys} if keys else path


def _edge_keys(path: Path) -> dict[str, Any]:
    table, preamble = open_edge_table(EdgeFile(path=path))
    ends = find_endpoints(table.names)
    if not ends and 0 in table.row_numbers() and len(table.names) > 2:
        ends = 1, 2
    keys = {"src": table.names[ends[0]], "dst": table.names[ends[1]]} if ends and ends != (0, 1) else {}
    weight = table.find("weight")
    return keys | ({"weight": table.names[weight]} if weight is not None and not preamble.weighted else {})


def _is_numeric(cells: pa.Array, table: Table) -> bool:
    if table.typed:
        inner = cells.type.value_type if is_list(cells) else cells.type
        return not cells.null_count and (
            pa.types.is_integer(inner) or pa.types.is_floating(inner) or pa.types.is_boolean(inner)
        )
    return all(text and text not in MISSING_NUMBER and NUMBER.fullmatch(text) for text in cells.to_pylist())


def _node_keys(path: Path, arrays: dict[str, Any]) -> dict[str, Any]:
    table = open_node_table(NodeFile(path=path))
    width, headed = len(table.names), any(table.names)

    def named(usual: str, pattern: str) -> int | None:
        others = (at for at, name in enumerate(table.names) if re.fullmatch(pattern, name, re.IGNORECASE))
        return next(others, None) if table.find(usual) is None else table.find(usual)

    def spelt(column: int) -> str | int:
        return table.names[column] if table.names.count(table.names[column]) == 1 and table.names[column] else column

    _, sample = next(table.batches(range(width), 100), (0, [pa.nulls(0)] * width))
    split = table.find("split")
    if not headed:
        words = ({str(word).lower() for word in cells.drop_null().to_pylist()} for cells in sample)
        split = next((at for at, found in enumerate(words) if "train" in found and found <= SPLIT_WORDS.keys()), None)
    ids = next(at for at in (named("id", ID_NAMES), *table.row_numbers(), 0) if at is not None)
    label = named("label", LABEL_NAMES) if headed else max(set(range(1, width)) - {split}, default=None)
    keys: dict[str, Any] = {}
    for key, column in (("id", ids), ("label", None if "labels" in arrays else label), ("split", split)):
        keys |= {key: spelt(column)} if column is not None and table.find(key) is None else {}
    rest = sorted(set(range(width)) - {ids, label, split, *table.row_numbers()})
    rest = [at for at in rest if not re.fullmatch(NO_FEATURE_NAMES, table.names[at], re.IGNORECASE)]
    if "features" not in arrays:
        numeric = [at for at in rest if _is_numeric(sample[at], table)]
        runs = [[at for _, at in run] for _, run in groupby(enumerate(numeric), lambda pair: pair[1] - pair[0])]
        items = [[f"{spelt(run[0])}..{spelt(run[-1])}"] if len(run) > 6 else map(spelt, run) for run in runs]
        keys |= {"features": [item for run in items for item in run]} if numeric else {}
    return keys


def guess_task(inputs: Inputs) -> str | None:
    labels = inputs.labels
    if isinstance(labels, SetLabels):
        labels = open_array(next(file for _, file in labels.labels if file))
    if labels is None or isinstance(labels, SparseFile):
        return "multilabel" if labels else None
    table, columns = Columns(ArrayTable(labels), list(range(labels.width))) if isinstance(labels, Array) else labels
    several, values = len(columns) > 1, set()
    # Two classes are certain only once the whole column is read: files are often sorted by label.
    for first, batch in table.read(columns, 16 * MIB):
        for cells in batch:
            several |= is_list(cells)
            values |= set(distinct(cells.flatten() if is_list(cells) else cells)[0])
        if len(values) > 4 and first >= SAMPLE_ROWS // len(columns):
            break
    found = set(meanings(list(values), table)) - {None}
    if any(isinstance(label, str) and ";" in label for label in found):
        return "multilabel"
    if any(isinstance(label, float) for label in found) or (len(columns) > 1 and not found <= {0, 1}):
        return "regression"
    if several:
        return "multilabel"
    if len(found) > MOST_WHOLE_CLASSES and not any(isinstance(label, str) for label in found):
        return "regression"
    return "binary" if len(found) == 2 else "multiclass" if found else None

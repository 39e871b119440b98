"""The node and link folders of the Open Graph Benchmark, as `ogb.io.read_graph_raw` reads them."""

import csv
import gzip
import re
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from outcrop.pipeline.stage import InputError
from outcrop.stages.ingest.datasets.contents import Contents, EdgeContents, NodeContents, choose
from outcrop.stages.ingest.edges.edge_keys import EdgeFile
from outcrop.stages.ingest.nodes.node_keys import SplitFiles
from outcrop.stages.io.formats.file_keys import File

EDGES, DATA, TRIPLES, EDGES_BY_TYPE = "edge.csv.gz", "data.npz", "triplet-type-list.csv.gz", "edge_index_dict.npz"
SPLIT_FILES = {"train": "train", "val": "valid", "test": "test"}
EDGE_VALUES = {"weight": "edge_weight", "year": "edge_year", "relation": "edge_reltype"}
HELD_OUT = r"(train|valid|test)(?:[-_/](\w+))?\.(?:pt|npz|npy|csv|csv\.gz)"


class _Files(NamedTuple):
    nodes: dict[str, NodeContents]
    edges: list[EdgeContents]
    indexes: list[File]


def raw_folder(folder: Path) -> Path | None:
    for raw in (folder / "raw", folder) if folder.name == "raw" else (folder / "raw",):
        if any((raw / name).is_file() for name in (EDGES, DATA, TRIPLES, EDGES_BY_TYPE)):
            return raw
    return None


def _text(path: Path) -> File:
    return File(path=path, header=False, delimiter=",")


def _text_if_any(path: Path) -> File | None:
    return _text(path) if path.exists() else None


def _arrays(path: Path) -> dict[str, File]:
    """Return the arrays of an archive, or none if it is absent."""
    if not path.exists():
        return {}
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a whole .npz file. Download it again.")
    with zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
    return {name: File(path=path, array=name) for name in names}


def _rows(file: File) -> list[list[str]]:
    """Read a file that lists types. A run with nothing to do reads it too, so it loads no library of tables."""
    if not file.path.is_file():
        raise InputError(f"{file.path} is missing. Download the data set again.")
    try:
        with gzip.open(file.path, "rt", encoding="utf-8-sig", newline="") as lines:
            return list(filter(None, csv.reader(lines)))
    except (OSError, EOFError, ValueError, zlib.error, csv.Error) as error:
        raise InputError(f"cannot read {file.path}: {error}. Download the data set again.") from error


def _triple(names: Any, place: Path) -> tuple[str, str, str]:
    if len(names) != 3 or not all(names):
        raise InputError(f"{place} has the edge type {list(names)}. Give its source's type, its name and its target's.")
    return names[0], names[1], names[2]


def _edges_as_text(folder: Path, triple: tuple[str, str, str] = ("", "", "")) -> EdgeContents:
    return EdgeContents(
        triple=triple,
        edges=EdgeFile(path=folder / EDGES, header=False, delimiter=","),
        count=_text(folder / "num-edge-list.csv.gz"),
        features=_text_if_any(folder / "edge-feat.csv.gz"),
        values={key: file for key, name in EDGE_VALUES.items() if (file := _text_if_any(folder / f"{name}.csv.gz"))},
    )


def _untyped_text(raw: Path) -> _Files:
    features, labels = (_text_if_any(raw / f"node-{item}.csv.gz") for item in ("feat", "label"))
    nodes = NodeContents(count=_text(raw / "num-node-list.csv.gz"), features=features, labels=labels)
    return _Files({"": nodes}, [_edges_as_text(raw)], [])


def _untyped_arrays(raw: Path) -> _Files:
    arrays, labels = _arrays(data := raw / DATA), raw / "node-label.npz"
    counts = [File(path=data, array=f"num_{items}_list") for items in ("nodes", "edges")]
    label_file = File(path=labels, array="node_label") if labels.exists() else None
    nodes = NodeContents(count=counts[0], features=arrays.get("node_feat"), labels=label_file)
    edges = EdgeContents(
        edges=EdgeFile(path=data, array="edge_index"),
        count=counts[1],
        features=arrays.get("edge_feat"),
        values={key: arrays[name] for key, name in EDGE_VALUES.items() if name in arrays},
    )
    return _Files({"": nodes}, [edges], [])


def _typed_text(raw: Path) -> _Files:
    counts, listed = _text(raw / "num-node-dict.csv.gz"), _text(raw / TRIPLES)
    rows = _rows(counts)
    if len(rows) != 2 or len(rows[0]) != len(rows[1]) or not all(map(str.isdecimal, rows[1])):
        raise InputError(
            f"{counts.path} does not hold one count under each node type. Name a data set of one graph, with labels on "
            "its nodes."
        )
    nodes = {
        name: NodeContents(
            count=int(count),
            features=_text_if_any(raw / "node-feat" / name / "node-feat.csv.gz"),
            labels=_text_if_any(raw / "node-label" / name / "node-label.csv.gz"),
        )
        for name, count in sorted(zip(*rows, strict=True))
    }
    triples = sorted(_triple(row, listed.path) for row in _rows(listed))
    return _Files(
        nodes, [_edges_as_text(raw / "relations" / "___".join(each), each) for each in triples], [counts, listed]
    )


def _typed_arrays(raw: Path) -> _Files:
    names = ("num_nodes_dict", "num_edges_dict", "node_feat", "node-label", "edge_feat")
    relations = _arrays(raw / "edge_reltype.npz")
    counts, edge_counts, features, labels, edge_features = (_arrays(raw / f"{name}.npz") for name in names)
    nodes = {
        name: NodeContents(count=counts[name], features=features.get(name), labels=labels.get(name))
        for name in sorted(counts)
    }
    edges = [
        EdgeContents(
            triple=_triple(key.split("___"), file.path),
            edges=EdgeFile(path=file.path, array=key),
            count=edge_counts.get(key),
            features=edge_features.get(key),
            values={"relation": relations[key]} if key in relations else {},
        )
        for key, file in _arrays(raw / EDGES_BY_TYPE).items()
    ]
    return _Files(nodes, sorted(edges, key=lambda each: each.triple), [])


def _lists_nodes(path: Path) -> bool:
    with suppress(OSError, EOFError, zlib.error), gzip.open(path) as lines:
        return b"," not in lines.readline(256)
    return path.exists()


def _split(folder: Path | None, node_type: str) -> SplitFiles | None:
    if not (folder and _lists_nodes(folder / node_type / "train.csv.gz")):
        return None
    return SplitFiles.model_validate(
        {key: _text(folder / node_type / f"{name}.csv.gz") for key, name in SPLIT_FILES.items()}
    )


def split_and_key(path: Path, folder: str) -> tuple[str, str] | None:
    """Say which split a file of `split/NAME` is about, and which of OGB's keys it holds if it is one array."""
    if path.name == "split_dict.pt":
        return "all", ""
    found = re.fullmatch(HELD_OUT, path.name) if path.parent.name == folder else None
    if not (found := found or re.fullmatch(HELD_OUT, f"{path.parent.name}/{path.name}")):
        return None
    return found[1], {None: "edge", "neg": "edge_neg"}.get(found[2], found[2])


def _held_out(folder: Path) -> list[File]:
    """Return the files of a split of edges. Its pickles count only if nothing else is there."""
    paths = sorted(path for path in (*folder.glob("*"), *folder.glob("*/*")) if split_and_key(path, folder.name))
    plain = [path for path in paths if path.suffix != ".pt"]
    if not plain:
        return [File(path=path) for path in [path for path in paths if path.name == "split_dict.pt"] or paths]
    archives = (file for path in plain if path.suffix == ".npz" for file in _arrays(path).values())
    return [
        *archives,
        *(File(path=path) if path.suffix == ".npy" else _text(path) for path in plain if path.suffix != ".npz"),
    ]


def read(raw: Path, split_name: str | Literal[False] | None, with_edge_features: bool) -> Contents:
    layouts = {EDGES_BY_TYPE: _typed_arrays, TRIPLES: _typed_text, DATA: _untyped_arrays, EDGES: _untyped_text}
    nodes, edges, indexes = next(layout for mark, layout in layouts.items() if (raw / mark).is_file())(raw)
    folders = [] if split_name is False else sorted(raw.parent.glob("split/*"))
    splits, remarks = {path.name: path for path in folders if any(_split(path, name) for name in nodes)}, []
    labelled = splits or any(each.labels for each in nodes.values())
    links = {} if labelled else {path.name: (path.name, files) for path in folders if (files := _held_out(path))}
    link_split, held_out = choose(links, split_name or None, "split", raw.parent) or ("", []) if links else ("", [])
    split = None if links else choose(splits, split_name or None, "split", raw.parent)
    if not (split or links) and any(any(folder.glob("*.pt")) for folder in folders):
        remarks.append("its split is a pickle, which is never loaded; give `split`")
    has_edge_features = any(each.features for each in edges)
    if with_edge_features and not has_edge_features:
        raise InputError(f"{raw.parent} has no edge features. Remove `dataset.edge_features`.")
    if has_edge_features and not with_edge_features:
        remarks.append("its edge features are not read; for those, set `dataset.edge_features: true`")
        edges = [each.model_copy(update={"features": None}) for each in edges]
    nodes = {name: each.model_copy(update={"split": _split(split, name)}) for name, each in nodes.items()}
    return Contents(
        layout="OGB",
        node_types=nodes,
        edge_types=edges,
        indexes=indexes,
        remarks=remarks,
        held_out=held_out,
        split_name=link_split,
    )

"""Store a PyG `Data` or `HeteroData` as a tiled graph, by writing the recipe that reads it exactly as it is."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from outcrop.pipeline import InputError, run
from outcrop.pipeline.base.errors import OutcropError
from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.recipe.object_files import as_numpy
from outcrop.pipeline.store.result import Result
from outcrop.stages.base.stored_graph import Graph
from outcrop.stages.graph.facts import SPLITS
from outcrop.stages.ingest.nodes.classes import MAX_CLASSES

BATCH_ROWS = 1 << 16
NO_CLASS = [-1, -100]  # the second is torch's `ignore_index`
# What an error calls each input, in place of its key in the recipe.
ATTRIBUTES = {
    "edges": "the edges of {}",
    "nodes": "the nodes of {}",
    "features": "{}.x",
    "labels": "{}.y",
    "edge_features": "{}.edge_attr",
    "edge_type": "{}.edge_type",
}


class _Store(NamedTuple):
    """A `Data`, or one node or edge type of a `HeteroData`."""

    values: Any
    name: str  # as a program would write it


def from_pyg(data: Any, store: str | os.PathLike[str], *, parts: int | None = None, **resources: Any) -> Graph:
    """Ingest, partition and tile a graph under the names `graph`, `parts` and `tiles`, and return the last.

    Node i keeps the id i, and the edges stay exactly as listed. Other keywords are keys of `resources`.
    """
    keys, places = _ingest_keys(data)
    stages = {
        "graph": {"use": "ingest", **keys},
        "parts": {"use": "partition", "input": "graph", "parts": parts},
        "tiles": {"use": "bcsr", "input": "parts"},
    }
    try:
        reports = run({"store": store, "resources": resources, "stages": stages})
    except OutcropError as error:
        for key, attribute in (places | {"stages.parts.parts": "parts"}).items():
            error.args = (str(error).replace(key, attribute),)
        raise
    return Graph(Result(Path(reports["tiles"]["path"])))


def _ingest_keys(data: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the keys, and what an error calls each that holds data."""
    if not hasattr(data, "stores"):
        raise InputError(
            f"from_pyg takes a PyG Data or HeteroData, got a {type(data).__name__}. Of a data set, give `dataset[0]`."
        )
    if not hasattr(type(data), "edge_types"):
        whole = _Store(data, "data")
        keys = _node_keys(whole) | _edge_keys(whole, whole, whole)
        if (types := _vector(whole, "edge_type", len(_edge_index(whole).T), "edge")) is not None:
            keys["edge_type"] = types
        return keys, _places("stages.graph", whole)
    nodes = {name: _Store(store, f"data[{name!r}]") for name, store in data.node_items()}
    keys = {"node_types": {name: _node_keys(store) for name, store in nodes.items()}, "edge_types": {}}
    places: dict[str, str] = {}
    for triple, values in data.edge_items():
        store, (source, name, target) = _Store(values, f"data[{', '.join(map(repr, triple))}]"), triple
        if missing := [end for end in (source, target) if end not in nodes]:
            raise InputError(f"{store.name} has ends of no node type. Set `data[{missing[0]!r}].num_nodes`.")
        named, key = {"src_type": source, "name": name, "dst_type": target}, str(len(keys["edge_types"]))
        keys["edge_types"][key] = named | _edge_keys(store, nodes[source], nodes[target])
        places |= _places(f"stages.graph.edge_types.{key}", store)
    if not keys["edge_types"]:
        raise InputError(
            "data has no edge types. Give it one, as in `data['user', 'rates', 'movie'].edge_index = ...`."
        )
    for name, store in nodes.items():
        places |= _places(f"stages.graph.node_types.{name}", store)
    return keys, places


def _places(prefix: str, store: _Store) -> dict[str, str]:
    return {f"{prefix}.{key}": attribute.format(store.name) for key, attribute in ATTRIBUTES.items()}


def _node_count(store: _Store) -> int:
    if not (nodes := int(store.values.num_nodes or 0)):
        raise InputError(f"{store.name} has no nodes. Set `{store.name}.num_nodes`.")
    return nodes


def _node_keys(data: _Store) -> dict[str, Any]:
    nodes = _node_count(data)
    masks = {name: mask for name in SPLITS if (mask := _mask(data, f"{name}_mask", nodes)) is not None}
    keys = {
        "nodes": {
            "path": _table({"id": range(nodes), **masks}, nodes),
            "split": {name: name for name in masks} or None,
        },
        "features": _matrix(data, "x", nodes, "node"),
        "split": {"overlap": "allow"},
        **_label_keys(_matrix(data, "y", nodes, "node")),
    }
    return {key: value for key, value in keys.items() if value is not None}


def _edge_index(data: _Store) -> Tensor:
    if (edge_index := _tensor(data, "edge_index")) is None:
        if "adj_t" in data.values or "adj" in data.values:
            raise InputError(
                f"{data.name} has an adjacency matrix and no `edge_index`. Leave out the ToSparseTensor transform."
            )
        return torch.empty(2, 0, dtype=torch.int64)
    if edge_index.dim() != 2 or len(edge_index) != 2 or edge_index.is_floating_point():
        raise InputError(f"{data.name}.edge_index is {_describe(edge_index)}. Give integers in shape (2, edges).")
    return edge_index


def _edge_keys(data: _Store, source: _Store, target: _Store) -> dict[str, Any]:
    edge_index = _edge_index(data)
    edges = edge_index.shape[1]
    for ends, store in zip(edge_index, (source, target), strict=True):
        nodes = _node_count(store)
        for node in map(int, (ends.min(), ends.max()) if edges else ()):
            if not 0 <= node < nodes:
                raise InputError(
                    f"{data.name}.edge_index names node {node}, and the nodes are 0 to {nodes - 1}. Mend it, or "
                    f"`{store.name}.num_nodes`."
                )
    weights = _vector(data, "edge_weight", edges, "edge")
    columns = {"src": edge_index[0], "dst": edge_index[1]} | ({} if weights is None else {"weight": weights})
    keys = {
        "edges": {"path": _table(columns, edges), **{name: name for name in columns}},
        "edge_features": _matrix(data, "edge_attr", edges, "edge"),
        "duplicates": "keep",
    }
    return {key: value for key, value in keys.items() if value is not None}


def _describe(values: Tensor) -> str:
    return f"{str(values.dtype).removeprefix('torch.')} in shape {tuple(values.shape)}"


def _tensor(data: _Store, name: str) -> Tensor | None:
    if (value := getattr(data.values, name, None)) is None:
        return None
    try:
        return torch.as_tensor(value).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{data.name}.{name} is a {type(value).__name__}, and no tensor of numbers. Convert it."
        ) from error


def _matrix(data: _Store, name: str, rows: int, item: str) -> Tensor | None:
    """Return an attribute with a value or a row for each node or edge. One with no columns counts as absent."""
    if (values := _tensor(data, name)) is None:
        return None
    if values.dim() not in (1, 2) or len(values) != rows:
        raise InputError(
            f"{data.name}.{name} is {_describe(values)}, and there are {rows:,} {item}s. Give a row for each, or "
            "remove it."
        )
    return None if 0 in values.shape[1:] else values


def _vector(data: _Store, name: str, rows: int, item: str, advice: str = "Give one value for each.") -> Tensor | None:
    values = _matrix(data, name, rows, item)
    if values is not None and values.dim() == 2 and values.shape[1] > 1:
        raise InputError(f"{data.name}.{name} has {values.shape[1]} columns for each {item}. {advice}")
    return values if values is None or values.dim() == 1 else values[:, 0]


def _mask(data: _Store, name: str, nodes: int) -> Tensor | None:
    mask = _vector(
        data, name, nodes, "node", f"Choose one split, as in `{data.name}.{name} = {data.name}.{name}[:, 0]`."
    )
    if mask is not None and mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
        raise InputError(f"{data.name}.{name} holds more than true and false. Convert ids with PyG's `index_to_mask`.")
    return mask if mask is None else mask.bool()


def _label_keys(y: Tensor | None) -> dict[str, Any]:
    """Go by the tensor's type, so that `to_pyg` gives the same numbers back and `ingest` has nothing to guess."""
    if y is None:
        return {}
    y = y if y.layout == torch.strided else y.to_dense()
    batches = (as_numpy(y[low:high]) for low, high in ranges(0, len(y), max(1, BATCH_ROWS * len(y) // y.numel())))
    if y.numel() > len(y):
        return {"labels": y, "unlabelled": NO_CLASS if all(map(_are_flags, batches)) else []}
    if not y.is_floating_point() and all(map(_are_classes, batches)):
        return {"labels": y.byte() if y.dtype == torch.bool else y, "label_type": "index", "unlabelled": NO_CLASS}
    return {"labels": y, "label_type": "number", "unlabelled": []}


def _are_classes(labels: np.ndarray) -> bool:
    return bool((np.isin(labels, NO_CLASS) | ((labels >= 0) & (labels < MAX_CLASSES))).all())


def _are_flags(rows: np.ndarray) -> bool:
    unlabelled = np.isnan(rows).all(1) | np.isin(rows, NO_CLASS).all(1)
    return bool(np.isin(rows[~unlabelled], (0, 1)).all())


def _table(columns: Mapping[str, Any], rows: int) -> pa.RecordBatchReader:
    """Convert a batch at a time, since a column may be strided or on a GPU."""

    def batch(low: int, high: int) -> pa.RecordBatch:
        return pa.record_batch({name: _cells(values[low:high]) for name, values in columns.items()})

    return pa.RecordBatchReader.from_batches(batch(0, 0).schema, (batch(*span) for span in ranges(0, rows, BATCH_ROWS)))


def _cells(values: Tensor | range) -> np.ndarray:
    if isinstance(values, range):
        return np.arange(values.start, values.stop)
    return as_numpy(values.float() if values.is_floating_point() else values)

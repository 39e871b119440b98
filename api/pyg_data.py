"""Store a PyG `Data` as a tiled graph, by writing the recipe that reads it exactly as it is."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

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
    "stages.graph.edges": "the edges of data",
    "stages.graph.nodes": "the nodes of data",
    "stages.graph.features": "data.x",
    "stages.graph.labels": "data.y",
    "stages.graph.edge_features": "data.edge_attr",
    "stages.graph.edge_type": "data.edge_type",
    "stages.parts.parts": "parts",
}


def from_pyg(data: Any, store: str | os.PathLike[str], *, parts: int | None = None, **resources: Any) -> Graph:
    """Ingest, partition and tile a `Data` under the names `graph`, `parts` and `tiles`, and return the last.

    Node i keeps the id i, and the edges stay exactly as listed. Other keywords are keys of `resources`.
    """
    stages = {
        "graph": {"use": "ingest", **_ingest_keys(data)},
        "parts": {"use": "partition", "input": "graph", "parts": parts},
        "tiles": {"use": "bcsr", "input": "parts"},
    }
    try:
        reports = run({"store": store, "resources": resources, "stages": stages})
    except OutcropError as error:
        for key, attribute in ATTRIBUTES.items():
            error.args = (str(error).replace(key, attribute),)
        raise
    return Graph(Result(Path(reports["tiles"]["path"])))


def _ingest_keys(data: Any) -> dict[str, Any]:
    if hasattr(type(data), "edge_types"):
        raise InputError("from_pyg does not take a HeteroData. Give it `data.to_homogeneous()`.")
    if not hasattr(data, "stores"):
        raise InputError(f"from_pyg takes a PyG Data, got a {type(data).__name__}. Of a data set, give `dataset[0]`.")
    edge_index = _tensor(data, "edge_index")
    if edge_index is None:
        if "adj_t" in data or "adj" in data:
            raise InputError(
                "data has an adjacency matrix and no `edge_index`. Leave out the ToSparseTensor transform."
            )
        edge_index = torch.empty(2, 0, dtype=torch.int64)
    if edge_index.dim() != 2 or len(edge_index) != 2 or edge_index.is_floating_point():
        raise InputError(f"data.edge_index is {_describe(edge_index)}. Give integers in shape (2, edges).")
    if not (nodes := int(data.num_nodes or 0)):
        raise InputError("data has no nodes. Set `data.num_nodes`.")
    edges = edge_index.shape[1]
    for node in map(int, (edge_index.min(), edge_index.max()) if edges else ()):
        if not 0 <= node < nodes:
            raise InputError(
                f"data.edge_index names node {node}, and the nodes are 0 to {nodes - 1}. Mend it, or `data.num_nodes`."
            )

    weights = _vector(data, "edge_weight", edges, "edge")
    columns = {"src": edge_index[0], "dst": edge_index[1]} | ({} if weights is None else {"weight": weights})
    masks = {name: mask for name in SPLITS if (mask := _mask(data, f"{name}_mask", nodes)) is not None}
    keys = {
        "edges": {"path": _table(columns, edges), **{name: name for name in columns}},
        "nodes": {
            "path": _table({"id": range(nodes), **masks}, nodes),
            "split": {name: name for name in masks} or None,
        },
        "features": _matrix(data, "x", nodes, "node"),
        "edge_features": _matrix(data, "edge_attr", edges, "edge"),
        "edge_type": _vector(data, "edge_type", edges, "edge"),
        "split": {"overlap": "allow"},
        "duplicates": "keep",
        **_label_keys(_matrix(data, "y", nodes, "node")),
    }
    return {key: value for key, value in keys.items() if value is not None}


def _describe(values: Tensor) -> str:
    return f"{str(values.dtype).removeprefix('torch.')} in shape {tuple(values.shape)}"


def _tensor(data: Any, name: str) -> Tensor | None:
    if (value := getattr(data, name, None)) is None:
        return None
    try:
        return torch.as_tensor(value).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"data.{name} is a {type(value).__name__}, and no tensor of numbers. Convert it.") from error


def _matrix(data: Any, name: str, rows: int, item: str) -> Tensor | None:
    """Return an attribute with a value or a row for each node or edge. One with no columns counts as absent."""
    if (values := _tensor(data, name)) is None:
        return None
    if values.dim() not in (1, 2) or len(values) != rows:
        raise InputError(
            f"data.{name} is {_describe(values)}, and there are {rows:,} {item}s. Give a row for each, or remove it."
        )
    return None if 0 in values.shape[1:] else values


def _vector(data: Any, name: str, rows: int, item: str, advice: str = "Give one value for each.") -> Tensor | None:
    values = _matrix(data, name, rows, item)
    if values is not None and values.dim() == 2 and values.shape[1] > 1:
        raise InputError(f"data.{name} has {values.shape[1]} columns for each {item}. {advice}")
    return values if values is None or values.dim() == 1 else values[:, 0]


def _mask(data: Any, name: str, nodes: int) -> Tensor | None:
    mask = _vector(data, name, nodes, "node", f"Choose one split, as in `data.{name} = data.{name}[:, 0]`.")
    if mask is not None and mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
        raise InputError(f"data.{name} holds more than true and false. Convert ids with PyG's `index_to_mask`.")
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

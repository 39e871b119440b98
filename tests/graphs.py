"""Graphs on disk, recipes over them, and their plain in-memory twins."""

import json
from dataclasses import dataclass
from inspect import signature
from pathlib import Path

import numpy as np
import pyarrow.csv
import pytest
import scipy.sparse as sp
import torch
import zarr
from torch_geometric.data import Data
from torch_geometric.nn import models

from outcrop.pipeline import run

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT.parent / "shared" / "data"
TINY = {"buffers": "4MiB"}
# Nodes, edges, features, those that a node has, classes, and the share that trains.
SHAPES = {
    "cora": (2708, 5278, 1433, 18, 7, 0.05),
    "citeseer": (3327, 4552, 3703, 32, 6, 0.04),
    "amazon-photo": (7650, 143_663, 745, 300, 8, 0.6),
}


@dataclass
class Files:
    """The keys that ingest a graph, and the same graph for PyG, built without Outcrop."""

    ingest: dict
    data: Data
    ids: np.ndarray


def write_recipe(folder, stages, resources=None, store="test.store"):
    path = folder / "recipe.yaml"
    recipe = {"version": 1, "store": str(store), "resources": {"device": "cpu", **(resources or {})}, "stages": stages}
    path.write_text(json.dumps(recipe, indent=1, default=str))
    return path


def run_stages(folder, stages, resources=None, store="test.store", /, **options):
    return run(write_recipe(folder, stages, resources, store), **options)


def preprocessing(ingest, parts=None, bands=None):
    return {
        "graph": {"use": "ingest", **ingest},
        "parts": {"use": "partition", "input": "graph", "parts": parts},
        "tiles": {"use": "bcsr", "input": "parts", "bands": bands},
    }


def whole_pipeline(ingest, model=None, parts=None, bands=None, **train):
    return preprocessing(ingest, parts, bands) | {
        "model": {"use": "train", "input": "tiles", "model": model or {"name": "gcn"}, "epochs": 2, **train},
        "scores": {"use": "predict", "input": "tiles", "trained": "model", "to": "predictions.parquet"},
    }


def arrays_of(report):
    """Read a result's own arrays through Zarr alone."""
    group = zarr.open_group(report["path"], mode="r")
    return {path.parent.name: group[path.parent.name][...] for path in Path(report["path"]).glob("*/zarr.json")}


def as_data(matrix, x, y, split, weighted):
    entries = matrix.tocoo()
    return Data(
        x=torch.tensor(x, dtype=torch.float32),
        y=torch.tensor(y),
        edge_index=torch.tensor(np.stack([entries.row, entries.col]), dtype=torch.long),
        edge_weight=torch.tensor(entries.data, dtype=torch.float32) if weighted else None,
        **{f"{name}_mask": torch.tensor(split == name) for name in ("train", "val", "test")},
    )


def public(name):
    if not (DATA / name).exists():
        pytest.skip(f"the public data {name} is not in {DATA}")
    return DATA / name


def public_graph(name, undirected):
    return graph_in(public(name), undirected)


def graph_in(folder, undirected):
    edges, nodes = pyarrow.csv.read_csv(folder / "edges.csv"), pyarrow.csv.read_csv(folder / "nodes.csv")
    matrix = sp.csr_array((np.ones(len(edges)), (edges["src"], edges["dst"])), shape=(len(nodes),) * 2)
    x, split = sp.load_npz(folder / "features.npz").toarray(), np.array(nodes["split"].to_pylist())
    data = as_data(matrix + matrix.T if undirected else matrix, x, nodes["label"].to_numpy(), split, weighted=False)
    keys = {key: folder / file for key, file in [("edges", "edges.csv"), ("nodes", "nodes.csv")]}
    return Files({**keys, "features": folder / "features.npz", "undirected": undirected}, data, nodes["id"].to_numpy())


def graph_like(name, undirected, folder):
    """Write a graph with a public one's sizes, skewed degrees and sparse features. Both follow its classes."""
    nodes, edges, features, words, classes, train = SHAPES[name]
    rng = np.random.default_rng(0)

    def of_class(labels, count, share, skew=1):
        """Draw numbers below `count`, of which this share have the given remainders."""
        drawn = (rng.random(len(labels)) ** skew * (count - classes)).astype(int)
        return np.where(rng.random(len(labels)) < share, drawn - drawn % classes + labels, drawn)

    y, src, rows = (
        np.arange(nodes) % classes,
        rng.integers(nodes * 49 // 50, size=edges),
        np.arange(nodes).repeat(words),
    )
    src, dst = np.unique([src, of_class(y[src], nodes, 0.8, skew=2)], axis=1)
    x = sp.csr_array((np.ones(len(rows), "f4"), (rows, of_class(y[rows], features, 0.3))), shape=(nodes, features))
    split = rng.choice(["train", "val", "test", ""], nodes, p=[train, 0.15, 0.2, 0.65 - train])
    pyarrow.csv.write_csv(pyarrow.table({"src": src, "dst": dst}).filter(src != dst), folder / "edges.csv")
    pyarrow.csv.write_csv(pyarrow.table({"id": np.arange(nodes), "label": y, "split": split}), folder / "nodes.csv")
    sp.save_npz(folder / "features.npz", x.sign())
    return graph_in(folder, undirected)


def awkward_graph(
    folder, nodes=600, edges=3000, features=12, classes=5, seed=0, train=0.3, duplicates="merge", dtype="f4"
):
    """Write a directed, weighted graph with text ids, loops, repeats, zero weights, isolated nodes and a hub."""
    rng = np.random.default_rng(seed)
    linked = max(1, nodes - nodes // 20)
    src, dst = rng.integers(linked, size=(2, edges))
    others, hub, loops = np.arange(linked), np.zeros(linked, int), rng.integers(linked, size=nodes // 10)
    src = np.concatenate([src, others, hub[::2], loops, src[: edges // 10]])
    dst = np.concatenate([dst, hub, others[::2], loops, dst[: edges // 10]])
    weights = rng.integers(0, 40, len(src)) / 8
    ids = np.array([f"n{number}" for number in rng.permutation(nodes)])
    x, y = rng.standard_normal((nodes, features)).astype(dtype), rng.permutation(nodes) % classes
    split = rng.choice(["train", "val", "test", ""], nodes, p=[train, 0.1, 0.1, 0.8 - train])
    split[0 if train > 0.1 else -nodes // 2] = "train"
    if len(trained := np.unique(y[split == "train"])) == 1:  # training needs two classes
        split[np.argmax(y != trained)] = "train"
    pyarrow.csv.write_csv(pyarrow.table({"src": ids[src], "dst": ids[dst], "w": weights}), folder / "edges.csv")
    pyarrow.csv.write_csv(pyarrow.table({"id": ids, "label": y, "split": split}), folder / "nodes.csv")
    np.save(folder / "features.npy", x)
    matrix = sp.coo_array((weights, (src, dst)), shape=(nodes, nodes))
    if duplicates == "merge":
        matrix.sum_duplicates()
    keys = {
        "edges": {"path": folder / "edges.csv", "weight": "w"},
        "nodes": folder / "nodes.csv",
        "features": folder / "features.npy",
        "duplicates": duplicates,
    }
    return Files(keys, as_data(matrix, x, y, split, weighted=True), ids)


class Mlp(models.MLP):
    def __init__(self, features, hidden, layers, classes, norm=None, **options):
        super().__init__([features, *[hidden] * (layers - 1), classes], norm=norm, **options)
        self.convs = list(self.lins)

    def forward(self, x, edge_index):
        return super().forward(x)


def pyg_model(keys, data, outputs=None):
    kind = {"gcn": models.GCN, "sage": models.GraphSAGE, "gat": models.GAT, "gin": models.GIN, "mlp": Mlp}[keys["name"]]
    options = {key: keys[key] for key in ("aggr", "heads", "dropout") if key in keys}
    if keys.get("norm"):
        options |= {"norm": f"{keys['norm']}_norm", "norm_kwargs": {"mode": "node"} if keys["norm"] == "layer" else {}}
    torch.manual_seed(0)
    model = kind(
        data.num_features, keys.get("hidden", 64), keys.get("layers", 2), outputs or int(data.y.max()) + 1, **options
    )
    with torch.no_grad():  # biases start at zero, which would hide a lost one
        for parameter in model.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
    if keys.get("residual"):
        for conv in model.convs[1:-1]:
            conv.register_forward_hook(lambda conv, inputs, output: output + inputs[0])
    return model


def with_sparse_features(files, folder, width=300, layout="csr"):
    """Give a graph sparse features, with repeated entries, empty rows and a full one."""
    rng, count = np.random.default_rng(0), files.data.num_nodes
    rows, columns = rng.integers([[count * 9 // 10], [width]], size=(2, 5 * count))
    rows, columns = np.r_[rows, rows[:9], np.full(width, 3)], np.r_[columns, columns[:9], :width]
    matrix = sp.coo_array((rng.standard_normal(len(rows)), (rows, columns)), shape=(count, width))
    sp.save_npz(folder / "sparse.npz", matrix.asformat(layout))
    data = files.data.clone().update({"x": torch.tensor(matrix.toarray(), dtype=torch.float32)})
    return Files(files.ingest | {"features": folder / "sparse.npz"}, data, files.ids)


def in_pyg(model, data):
    """Give the model what it names, or else x and edge_index."""
    given = {"data": data.clone(), "adj_t": data.edge_index, **data.clone().to_dict()}
    named = {name: given[name] for name in signature(model.forward).parameters if name in given}
    return model(**named) if named else model(given["x"], data.edge_index)


def pyg_logits(model, data):
    return result[0] if isinstance(result := in_pyg(model, data), tuple) else result


def weights_of(report):
    return torch.load(Path(report["path"]) / "weights.pt", weights_only=True)


def flat(state, keep=bool):
    return torch.cat([state[name].detach().double().flatten() for name in sorted(state) if keep(name)])

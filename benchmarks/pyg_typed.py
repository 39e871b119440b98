#!/usr/bin/env python3
"""Train in-memory PyG on typed graphs, and print one JSON line.

`mag` times GraphSAGE under `to_hetero` on a make_typed_graph.py folder, on PyG's fastest path: a CSR for each edge
type. `aifb` scores R-GCN over five seeds.
"""

import argparse
import csv
import gzip
import json
import os
import statistics
import time
from pathlib import Path

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages, which torch reads once, speed PyG up

import numpy as np
import torch
import torch.nn.functional as F
from make_typed_graph import CLASSES, EDGES, FEATURES, NODES
from torch import nn
from torch_geometric.data import HeteroData
from torch_geometric.nn import RGCNConv, models, to_hetero
from torch_geometric.transforms import ToSparseTensor, ToUndirected

RGCN = {"embedding": 16, "hidden": 16, "bases": 30, "lr": 0.01, "weight_decay": 5e-4, "epochs": 50}


def table(rows: int, width: int) -> nn.Parameter:
    return nn.Parameter(0.1 * torch.randn(rows, width))


def mag(folder: Path, hidden: int, epochs: int) -> dict:
    def load(name: str) -> torch.Tensor:
        return torch.from_numpy(np.load(folder / f"{name}.npy"))

    data, y, train = HeteroData(), load("labels"), load("train")
    for name in NODES:
        data[name].num_nodes = len(load(name))
    for triple in EDGES:
        data[triple].edge_index = load(triple[1])
    data = ToSparseTensor(layout=torch.sparse_csr)(ToUndirected()(data))
    tables = {name: table(data[name].num_nodes, FEATURES) for name in NODES if name != "paper"}
    model = to_hetero(models.GraphSAGE(FEATURES, hidden, 2, CLASSES), data.metadata())
    optimizer = torch.optim.Adam([*model.parameters(), *tables.values()], lr=0.01, fused=True)
    x, losses, seconds = tables | {"paper": load("features")}, [], []
    for _ in range(epochs):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x, data.adj_t_dict)["paper"][train], y[train])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return {"loss": losses, "epoch_seconds": statistics.median(seconds[1:])}


def aifb(folder: Path) -> dict:
    with gzip.open(folder / "edges.csv.gz", "rt") as edges, (folder / "nodes.csv").open() as nodes:
        triples, rows = list(csv.DictReader(edges)), list(csv.DictReader(nodes))
    index = torch.tensor([[int(each[end]) for each in triples] for end in ("src", "dst")])
    names, kinds = np.unique([each["relation"] for each in triples], return_inverse=True)
    graph = torch.cat([index, index.flip(0)], 1), torch.tensor(np.r_[kinds, kinds + len(names)])
    classes = sorted({row["label"] for row in rows} - {""})
    y = torch.tensor([classes.index(row["label"]) if row["label"] else -1 for row in rows])
    train, test = (torch.tensor([row["split"] == name for row in rows]) for name in ("train", "test"))
    scores, widths = [], (RGCN["embedding"], RGCN["hidden"], len(classes))
    for seed in range(5):
        torch.manual_seed(seed)
        x, (first, last) = (
            table(len(rows), widths[0]),
            [RGCNConv(*widths[at : at + 2], 2 * len(names), RGCN["bases"]) for at in (0, 1)],
        )
        weights = [x, *first.parameters(), *last.parameters()]
        optimizer = torch.optim.Adam(weights, lr=RGCN["lr"], weight_decay=RGCN["weight_decay"])
        start = time.perf_counter()
        for _ in range(RGCN["epochs"]):
            optimizer.zero_grad()
            F.cross_entropy(last(first(x, *graph).relu(), *graph)[train], y[train]).backward()
            optimizer.step()
        seconds = (time.perf_counter() - start) / RGCN["epochs"]
        scores.append((last(first(x, *graph).relu(), *graph).argmax(1) == y)[test].double().mean().item())
    return {"test": scores, "epoch_seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["mag", "aifb"])
    parser.add_argument("graph", type=Path)
    parser.add_argument("--hidden", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    print(json.dumps(mag(args.graph, args.hidden, args.epochs) if args.kind == "mag" else aifb(args.graph)))


if __name__ == "__main__":
    main()

"""Link prediction in PyG, in memory, on the messages and pairs that `split_edges` made. Prints one JSON line."""

import argparse
import json
import os
import statistics
import time
from pathlib import Path

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages, which torch reads once, speed PyG up

import numpy as np
import torch
import torch.nn.functional as F
from pyg_baseline import gcn_normalised
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch_geometric.nn import GCN, LightGCN, RGCNConv
from torch_geometric.utils import negative_sampling

import outcrop
from outcrop.stages.nn.table_rows import DEVIATION

CHUNKS = {"cpu": 1 << 14, "cuda": 1 << 22}  # pairs that the decoder takes at a time; a CPU's stay in its cache


def bce(positive: Tensor, negative: Tensor) -> Tensor:
    truth = torch.cat([torch.ones_like(positive), torch.zeros_like(negative)])
    return F.binary_cross_entropy_with_logits(torch.cat([positive, negative]), truth)


def dot(z: Tensor, pairs: Tensor) -> Tensor:
    return (z.index_select(0, pairs[0]) * z.index_select(0, pairs[1])).sum(1)


def best_test(model: nn.Module, keys: dict, loss_of, score) -> float:
    """Train, and return the test score at the best validation score."""
    optimizer, best = (
        torch.optim.Adam(model.parameters(), keys["lr"], weight_decay=keys.get("weight_decay", 0)),
        (-1, 0),
    )
    for epoch in range(1, keys["epochs"] + 1):
        optimizer.zero_grad()
        loss_of(model.train()).backward()
        optimizer.step()
        if epoch % keys.get("eval_every", 1) == 0:
            with torch.no_grad():
                if (val := score(model.eval(), "val")) > best[0]:
                    best = val, score(model, "test")
    return best[1]


def gcn(graph, pairs: dict[str, Tensor], keys: dict) -> float:
    """As PyG's own example does it, with negatives whose ends are both drawn."""
    data, sizes = graph.to_pyg(), keys["model"]
    known = torch.cat([each[:2] for each in pairs.values()], 1)
    known = torch.cat([known, known.flip(0)], 1)
    fixed = {split: negative_sampling(known, data.num_nodes, pairs[split].shape[1]) for split in ("val", "test")}
    x = data.x

    def loss_of(model: nn.Module) -> Tensor:
        z, drawn = (
            model(x, data.edge_index),
            negative_sampling(data.edge_index, data.num_nodes, pairs["train"].shape[1]),
        )
        return bce(dot(z, pairs["train"]), dot(z, drawn))

    def score(model: nn.Module, split: str) -> float:
        scores = dot(model(x, data.edge_index), torch.cat([pairs[split][:2], fixed[split]], 1))
        return roc_auc_score(torch.arange(len(scores)) < pairs[split].shape[1], scores)

    return best_test(GCN(data.num_features, sizes["hidden"], 2, sizes["out"], cached=True), keys, loss_of, score)


def lightgcn(graph, pairs: dict[str, Tensor], keys: dict) -> float:
    users, items = (len(ids) for ids in graph.ids.values())
    src, dst = pairs["train"][0], pairs["train"][1] + users
    edges, seen = (
        torch.stack([torch.cat([src, dst]), torch.cat([dst, src])]),
        torch.zeros(users, items, dtype=torch.bool),
    )
    seen[pairs["train"][0], pairs["train"][1]] = True

    def loss_of(model: LightGCN) -> Tensor:
        z, drawn = model.get_embedding(edges), torch.randint(items, src.shape)
        while (again := seen[src, drawn]).any():
            drawn[again] = torch.randint(items, (int(again.sum()),))
        return -F.logsigmoid(dot(z, torch.stack([src, dst])) - dot(z, torch.stack([src, drawn + users]))).mean()

    def score(model: LightGCN, split: str) -> float:
        z, (sources, rows) = model.get_embedding(edges), pairs[split][0].unique(return_inverse=True)
        held = torch.zeros(len(sources), items, dtype=torch.bool).index_put_(
            (rows, pairs[split][1]), torch.tensor(True)
        )
        top = (z[sources] @ z[users:].T).masked_fill_(seen[sources], -torch.inf).topk(20).indices
        return float((held.gather(1, top).sum(1) / held.sum(1)).mean())

    model = LightGCN(users + items, keys["model"]["hidden"], keys["model"]["layers"])
    return best_test(model, keys, loss_of, score)


class Rgcn(nn.Module):
    def __init__(self, nodes: int, relations: int, keys: dict) -> None:
        super().__init__()
        width, self.dropout = keys["hidden"], keys["dropout"]
        self.embedding = nn.Embedding(nodes, width)
        nn.init.normal_(self.embedding.weight, std=DEVIATION)  # as `model.embedding` starts
        self.convs = nn.ModuleList(RGCNConv(width, width, 2 * relations, keys["bases"]) for _ in range(keys["layers"]))
        self.rel_emb = nn.Parameter(nn.init.xavier_uniform_(torch.empty(relations, width)))

    def forward(self, data) -> Tensor:
        x = self.embedding.weight
        for number, conv in enumerate(self.convs):
            x = conv(F.dropout(x.relu(), self.dropout, self.training) if number else x, data.edge_index, data.edge_type)
        return x


def rgcn(graph, pairs: dict[str, Tensor], keys: dict) -> float:
    """As PyG's own example does it, a negative replaces either end with any node. The MRR is filtered."""
    data, train, count = graph.to_pyg(), pairs["train"], keys["negatives"]
    known: dict[tuple[int, int, int], list[int]] = {}
    for src, dst, relation in torch.cat(list(pairs.values()), 1).T.tolist():
        known.setdefault((0, src, relation), [src]).append(dst)
        known.setdefault((1, dst, relation), [dst]).append(src)

    def loss_of(model: Rgcn) -> Tensor:
        z, drawn = model(data), train.repeat(1, count)
        ends = torch.randint(2, drawn.shape[1:]), torch.arange(drawn.shape[1])
        drawn[ends] = torch.randint(data.num_nodes, drawn.shape[1:])
        rows = (
            [z.index_select(0, each[0]), z.index_select(0, each[1]), model.rel_emb.index_select(0, each[2])]
            for each in (train, drawn)
        )
        return bce(*((a * b * weights).sum(1) for a, b, weights in rows))

    def score(model: Rgcn, split: str) -> float:
        z, ranks = model(data), []
        for side, some in ((side, some) for side in (0, 1) for some in pairs[split].split(512, 1)):
            scores = (z[some[side]] * model.rel_emb[some[2]]) @ z.T
            own = scores.gather(1, some[1 - side, :, None])
            for row, key in enumerate(some[[side, 2]].T.tolist()):
                scores[row, known[side, *key]] = -torch.inf
            ranks.append(1 + ((scores > own).sum(1) + (scores >= own).sum(1)) / 2)
        return float(torch.cat(ranks).reciprocal().mean())

    return best_test(Rgcn(data.num_nodes, len(graph.relation_names), keys["model"]), keys, loss_of, score)


def epoch_seconds(graph, pairs: dict[str, Tensor], keys: dict) -> float:
    """PyG's fastest path: a CSR that is normalised once, a decoder in chunks, and negatives that nothing checks."""
    matrix, sizes, (src, dst, _) = gcn_normalised(graph.to_scipy().tocsr()), keys["model"], pairs["train"]
    rows, columns = (torch.from_numpy(part).long() for part in (matrix.indptr, matrix.indices))
    adjacency = torch.sparse_csr_tensor(rows, columns, torch.from_numpy(matrix.data), matrix.shape)
    x, seconds = torch.from_numpy(np.asarray(graph.features)), []
    model = GCN(x.shape[1], sizes["hidden"], sizes["layers"], sizes["out"], sizes["dropout"], normalize=False)
    model, x, adjacency, src, dst = (each.to(keys["device"]) for each in (model, x, adjacency, src, dst))
    optimizer, size = torch.optim.Adam(model.parameters(), keys["lr"]), CHUNKS[x.device.type]
    for _ in range(keys["epochs"]):
        start = time.perf_counter()
        optimizer.zero_grad()
        z, drawn = model(x, adjacency), torch.randint_like(src, len(x))
        change = torch.zeros_like(z)
        for ends in zip(src.split(size), dst.split(size), drawn.split(size), strict=True):
            a, b, c = leaves = [z.detach().index_select(0, each).requires_grad_() for each in ends]
            (bce((a * b).sum(1), (a * c).sum(1)) * len(a) / len(src)).backward()
            for each, leaf in zip(ends, leaves, strict=True):
                change.index_add_(0, each, leaf.grad)
        z.backward(change)
        optimizer.step()
        z[0, 0].item()  # wait for a GPU
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["gcn", "lightgcn", "rgcn", "epoch_seconds"])
    parser.add_argument("store", type=Path)
    parser.add_argument("keys", type=json.loads, help="those of `train`")
    parser.add_argument("seeds", type=int)
    args, found = parser.parse_args(), []
    graph = outcrop.open_store(args.store)["held"]
    splits = [split for split in ("train", "val", "test") if graph.result.facts["pairs"][split]]
    pairs = {
        split: torch.from_numpy(graph.result.raw(f"pairs_{split}").read()).long().T.contiguous() for split in splits
    }
    for seed in range(args.seeds):
        torch.manual_seed(seed)
        found.append(globals()[args.what](graph, pairs, args.keys))
    print(json.dumps(found))


if __name__ == "__main__":
    main()

"""Train PyG's GraphSAGE on sampled mini-batches of a stored graph: `python minibatch_sage.py STORE NAME`."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch_geometric.nn.models import GraphSAGE

from outcrop.pipeline import open_store


@torch.no_grad()
def accuracy(model: GraphSAGE, loader: Any) -> float:
    model.eval()
    right = [(model(batch.x, batch.edge_index).argmax(1) == batch.y)[: batch.batch_size] for batch in loader]
    return float(torch.cat(right).float().mean())


def train(store: str | Path, name: str, epochs: int = 100, seed: int = 0) -> float:
    """Return the test accuracy at the epoch of the best validation accuracy."""
    graph = open_store(store)[name]
    training = graph.neighbor_loader([15, 10], "train", batch_size=512, shuffle=True, seed=seed)
    val, test = (graph.neighbor_loader([-1, -1], split, batch_size=1024) for split in ("val", "test"))
    torch.manual_seed(seed)
    classes = max(int(batch.y.max()) for batch in training) + 1
    model = GraphSAGE(graph.features.shape[1], 64, 2, classes, dropout=0.5)
    optimizer, best = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4), (0.0, 0.0)
    for _ in range(epochs):
        model.train()
        for batch in training:
            optimizer.zero_grad()
            logits = model(batch.x, batch.edge_index)[: batch.batch_size]
            torch.nn.functional.cross_entropy(logits, batch.y[: batch.batch_size]).backward()
            optimizer.step()
        if (score := accuracy(model, val)) > best[0]:
            best = score, accuracy(model, test)
    return best[1]


if __name__ == "__main__":
    print(f"test accuracy {train(*sys.argv[1:3]):.3f}")

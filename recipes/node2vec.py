"""Embed nodes by a skip-gram model of node2vec walks: `python node2vec.py`. Ids must be the integers from 0."""

from pathlib import Path
from typing import Any

import pyarrow.parquet
import torch
from torch.nn.functional import logsigmoid

from outcrop.pipeline import open_store, run

WIDTH, WINDOW, EPOCHS = 32, 3, 2


def embed(recipe: str | Path, overrides: dict[str, Any] | None = None) -> tuple[torch.Tensor, float]:
    """Return the embeddings, and the test accuracy of taking the class whose training nodes' mean is nearest."""
    run(recipe, overrides=overrides)
    data = open_store(Path(recipe).with_name("node2vec.store"))["graph"].to_pyg()
    torch.manual_seed(0)
    table = torch.nn.Embedding(data.num_nodes, WIDTH, sparse=True)
    torch.nn.init.normal_(table.weight, std=0.1)
    optimizer = torch.optim.SparseAdam(table.parameters(), lr=0.02)
    for _ in range(EPOCHS):
        for batch in pyarrow.parquet.ParquetFile(Path(recipe).with_name("walks.parquet")).iter_batches(128):
            nodes = torch.tensor(batch["walk"].flatten().to_numpy())
            walk = torch.tensor(batch["walk"].value_parent_indices().to_numpy())
            own, strangers = table(nodes), table(torch.randint(data.num_nodes, nodes.shape))
            loss = torch.zeros(())
            for apart in range(1, WINDOW + 1):
                near, far = ((own[apart:] * others[:-apart]).sum(1) for others in (own, strangers))
                loss -= (logsigmoid(near) + logsigmoid(-far))[walk[apart:] == walk[:-apart]].mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    vectors = table.weight.detach()
    means = torch.stack([vectors[data.train_mask & (data.y == label)].mean(0) for label in data.y.unique()])
    right = torch.cdist(vectors, means).argmin(1) == data.y
    return vectors, float(right[data.test_mask].float().mean())


if __name__ == "__main__":
    print(f"test accuracy {embed(Path(__file__).with_suffix('.yaml'))[1]:.3f}")

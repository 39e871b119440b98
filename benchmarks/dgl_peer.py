"""Train a GCN on a make_graph.py folder with in-memory DGL, and print its epochs' seconds as JSON.

It runs under whichever Python has DGL. The model and the epoch are those of pyg_baseline.py.
"""

import json
import os
import sys
import time
from pathlib import Path

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as PyG gets
os.environ.setdefault("DGLBACKEND", "pytorch")

import dgl
import numpy as np
import torch
from scipy import sparse

folder, epochs = Path(sys.argv[1]), int(sys.argv[2])
x, y, train = (torch.from_numpy(np.load(folder / f"{name}.npy")) for name in ("features", "labels", "train"))
src, dst = np.load(folder / "edges.npy")
matrix = sparse.coo_array((np.ones(len(src), bool), (dst, src)), shape=(len(x),) * 2).tocsr()
graph = dgl.from_scipy(sparse.csr_matrix(matrix + matrix.T + sparse.eye(len(x), dtype=bool)), idtype=torch.int32)
graph.create_formats_()
widths = x.shape[1], 256, 256, int(y.max()) + 1
layers = torch.nn.ModuleList(dgl.nn.GraphConv(widths[each], widths[each + 1]) for each in range(3))
optimizer, seconds = torch.optim.Adam(layers.parameters(), lr=0.01), []
for _ in range(epochs):
    start, hidden = time.perf_counter(), x
    optimizer.zero_grad()
    for layer in layers[:-1]:
        hidden = torch.nn.functional.dropout(layer(graph, hidden).relu(), 0.5)
    torch.nn.functional.cross_entropy(layers[-1](graph, hidden)[train], y[train]).backward()
    optimizer.step()
    seconds.append(time.perf_counter() - start)
print(json.dumps({"epoch_seconds": seconds}))

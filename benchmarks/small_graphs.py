"""Small graphs cost nothing extra: an epoch beside PyG's on Cora and PubMed, and the time to start."""

import argparse
import subprocess
import sys
import tempfile
import time
import timeit
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import epoch_seconds, preprocessing, report, run_recipe
from scipy import sparse
from torch_geometric import transforms
from torch_geometric.nn import models

from outcrop.pipeline import open_store

EPOCHS = 150
MODEL = {"use": "train", "input": "tiles", "model": {"name": "gcn", "dropout": 0.5}, "lr": 0.01, "epochs": EPOCHS}


def pyg_epoch(data) -> float:
    """On its fastest path: a CSR adjacency, normalised once."""
    warnings.filterwarnings("ignore", "Sparse")
    data = transforms.ToSparseTensor(layout=torch.sparse_csr)(transforms.GCNNorm()(data))
    model = models.GCN(data.num_features, 64, 2, int(data.y.max()) + 1, dropout=0.5, normalize=False)
    optimizer, train, seconds = torch.optim.Adam(model.parameters(), lr=0.01), data.train_mask.nonzero()[:, 0], []
    for _ in range(EPOCHS):
        start = time.perf_counter()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(data.x, data.adj_t)[train], data.y[train]).backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    return epoch_seconds({"epoch_seconds": seconds})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the public graphs")
    data, rows = parser.parse_args().data.resolve(), []
    for graph in (data / "cora", data / "pubmed"):
        with tempfile.TemporaryDirectory() as name:
            folder, ours = Path(name), {}
            np.save(folder / "dense.npy", sparse.load_npz(graph / "features.npz").toarray().astype(np.float32))
            for kind, features in (("sparse", graph / "features.npz"), ("dense", folder / "dense.npy")):
                stages = preprocessing(edges=graph / "edges.csv", nodes=graph / "nodes.csv", features=features)
                done = run_recipe(folder, stages | {"model": MODEL}, {}, quiet=True)
                ours[kind] = epoch_seconds(done.answer["stages"]["model"]["metrics"])
            theirs = pyg_epoch(open_store(folder / "recipe.store")["tiles"].to_pyg())
        for kind, epoch in ours.items():
            target = f"PyG's {1e3 * theirs:.1f} ms"
            rows.append((f"{graph.name}, {kind} features", f"{1e3 * epoch:.1f} ms", target, epoch <= theirs))
    command = partial(subprocess.check_output, [Path(sys.executable).with_name("outcrop"), "--help"])
    seconds = float(np.median(timeit.repeat(command, number=1, repeat=7)))
    report([*rows, ("`outcrop --help`", f"{seconds:.2f} s", "0.5 s", seconds < 0.5)])


if __name__ == "__main__":
    main()

"""Time one in-memory sampler on a make_graph.py folder, made undirected. Prints steps or edges a second, as JSON.

It runs under whichever Python has that library.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from scipy import sparse

LENGTH, FANOUT, BATCH = 80, [15, 10], 8192


def rate(work, *arguments) -> float:
    start = time.perf_counter()
    return work(*arguments) / (time.perf_counter() - start)


def with_torch_cluster(offsets: torch.Tensor, columns: torch.Tensor) -> dict:
    import torch_cluster  # noqa: F401

    def walk(p: float, q: float) -> int:  # the operator itself, which spares it sorting the edges at each call
        batches = torch.arange(len(offsets) - 1).split(100_000)
        return sum(
            torch.ops.torch_cluster.random_walk(offsets, columns, each, LENGTH, p, q)[1].numel() for each in batches
        )

    return {"walk": rate(walk, 1.0, 1.0), "node2vec": rate(walk, 0.5, 2.0)}


def with_dgl(offsets: torch.Tensor, columns: torch.Tensor) -> dict:
    import dgl
    from dgl import graphbolt

    seeds = torch.randperm(len(offsets) - 1)[: 16 * BATCH].split(BATCH)
    graph, fused = (
        dgl.graph(("csc", (offsets, columns, torch.tensor([], dtype=torch.long)))),
        graphbolt.fused_csc_sampling_graph(offsets, columns),
    )
    sampler = dgl.dataloading.NeighborSampler(FANOUT[::-1])

    def blocks() -> int:
        return sum(block.num_edges() for each in seeds for block in sampler.sample(graph, each)[2])

    def bare() -> int:  # GraphBolt's sampler, without renumbering the nodes
        count = 0
        for frontier in seeds:
            for hop, fanout in enumerate(FANOUT, 1):
                drawn = fused.sample_neighbors(frontier, torch.tensor([fanout])).sampled_csc.indices
                count, frontier = count + len(drawn), drawn.unique() if hop < len(FANOUT) else None
        return count

    return {"NeighborSampler": rate(blocks), "GraphBolt": rate(bare)}


def with_pyg_lib(offsets: torch.Tensor, columns: torch.Tensor) -> dict:
    import pyg_lib

    seeds = torch.randperm(len(offsets) - 1)[: 16 * BATCH].split(BATCH)
    return {
        "pyg-lib": rate(
            lambda: sum(
                len(pyg_lib.sampler.neighbor_sample(offsets, columns, each, FANOUT, csc=True, return_edge_id=False)[0])
                for each in seeds
            )
        )
    }


if __name__ == "__main__":
    edges = np.load(Path(sys.argv[2], "edges.npy"))
    src, dst = edges[:, edges[0] != edges[1]]
    matrix = sparse.coo_array((np.ones(len(src), bool), (dst, src)), shape=(edges.max() + 1,) * 2).tocsr()
    matrix = (matrix + matrix.T).tocsr().sorted_indices()
    print(
        json.dumps(
            globals()[f"with_{sys.argv[1]}"](
                *(torch.from_numpy(each).long() for each in (matrix.indptr, matrix.indices))
            )
        )
    )

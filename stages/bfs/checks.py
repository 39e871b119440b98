"""A device's search kernels against SciPy, pushing and pulling by turns."""

from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from outcrop.pipeline.devices import choose_device
from outcrop.pipeline.resources import Resources
from outcrop.pipeline.sizes import round_up
from outcrop.pipeline.stage import Finding
from outcrop.stages.bfs.gpu_tree import KERNELS, GpuTree
from outcrop.stages.bfs.trees import CpuTree, Tree
from outcrop.stages.graph.cases import strips_of
from outcrop.stages.graph.cpu.device import CpuKernels
from outcrop.stages.graph.cuda.launching import task_gpu

NODES = 300


def compare_with_scipy(resources: Resources, folder: Path) -> Finding:
    edges = np.random.default_rng(0).random((NODES, NODES)) < 2 / NODES
    edges[0, ::7], rows = True, round_up(NODES, 64)
    matrix, on_gpu = sparse.csr_array(edges), choose_device(resources).gpu
    with ExitStack() as stack:
        device: Any = stack.enter_context(task_gpu(resources, folder, KERNELS))[0] if on_gpu else CpuKernels()
        sides = [strips_of(device, each, [0, 70, 70, 201, NODES], 2, 2) for each in (matrix, matrix.T.tocsr())]
        tree: Tree = (
            GpuTree(device, NODES, rows) if on_gpu else CpuTree(NODES, rows, sides[0][0].index, sides[1][0].index)
        )
        tree.start(0)
        for level in count():
            if not tree.settle(level):
                break
            for strip in sides[level % 2]:
                tree.cross(strip, 0, bool(level % 2))
        found = [row for batch in tree.reached(np.arange(NODES, dtype=np.int32)) for row in batch.tolist()]
    levels = csgraph.shortest_path(matrix, unweighted=True, indices=0)
    parents = (edges & (levels[:, None] == levels - 1)).argmax(0)
    return Finding.of_check("search", found == np.c_[np.arange(NODES), levels, parents][levels < np.inf].tolist())

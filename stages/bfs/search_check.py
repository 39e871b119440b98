"""A device's search kernels against SciPy: pushing and pulling by turns, and choosing for themselves."""

from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from outcrop.pipeline.base.sizes import round_up
from outcrop.pipeline.memory.devices import choose_device
from outcrop.pipeline.stage import Finding, Resources
from outcrop.stages.bfs.cpu_tree import CpuTree
from outcrop.stages.bfs.gpu_tree import KERNELS, GpuTree
from outcrop.stages.kernels.cpu.device import CpuKernels
from outcrop.stages.kernels.cuda.launcher import task_gpu
from outcrop.stages.kernels.reference.inputs import strips_of

NODES = 1500
ORDER = np.arange(NODES, dtype=np.int32)


def _reached(tree: CpuTree | GpuTree) -> list[list[int]]:
    found: list[list[int]] = []

    def write(batch: np.ndarray) -> tuple[()]:
        found.extend(batch.tolist())
        return ()

    tree.send(write)
    tree.flush()
    return found


def compare_with_scipy(resources: Resources, folder: Path) -> Finding:
    """The root is a hub. So is node 1, whose only visited neighbours come late in its row when it first pulls."""
    edges, rows = np.random.default_rng(0).random((NODES, NODES)) < 2 / NODES, round_up(NODES, 64)
    edges[0], edges[1:, 1] = ORDER >= NODES - 600, True
    matrix, on_gpu, found = sparse.csr_array(edges), choose_device(resources).gpu, []
    with ExitStack() as stack:
        device: Any = stack.enter_context(task_gpu(resources, folder, KERNELS))[0] if on_gpu else CpuKernels()
        for bands in (2, 1):
            sides = [strips_of(device, each, [0, 70, 70, 201, NODES], bands, 2) for each in (matrix, matrix.T.tocsr())]
            tree = (
                GpuTree(device, ORDER, rows, matrix.nnz, 400)
                if on_gpu
                else CpuTree(ORDER, rows, sides[0][0].index, sides[1][0].index)
            )
            tree.start(0)
            for level in count():
                if not tree.settle(level):
                    break
                for strip in sides[level % 2]:
                    tree.cross(strip, 0, bool(level % 2))
            found.append(_reached(tree))
        tree.search(sides[0][0], sides[1][0], 0)
        found.append(_reached(tree))
    levels = csgraph.shortest_path(matrix, unweighted=True, indices=0)
    parents = (edges & (levels[:, None] == levels - 1)).argmax(0)
    return Finding.of_check("search", found == [np.c_[ORDER, levels, parents][levels < np.inf].tolist()] * 3)

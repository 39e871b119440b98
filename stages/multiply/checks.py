"""A device's product kernels against SciPy, on rows of every kind."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
from scipy import sparse

from outcrop.pipeline.devices import choose_device
from outcrop.pipeline.resources import Resources
from outcrop.pipeline.stage import Finding
from outcrop.stages.graph.cuda.launching import task_gpu
from outcrop.stages.multiply.accumulating import Block, Held
from outcrop.stages.multiply.blocks import CpuRows
from outcrop.stages.multiply.gpu_rows import KERNELS, GpuRows

NODES, ROWS = 9000, 60


def compare_with_scipy(resources: Resources, folder: Path) -> Finding:
    """The weights are small whole numbers, so sums are exact, and some cancel."""
    rng = np.random.default_rng(0)
    ends = (rng.random((2, 1500)) ** 4 * [[ROWS], [NODES]]).astype(np.int32)
    matrix = sparse.csr_array((rng.choice([-1, 1, 2], 1500).astype(np.float32), tuple(ends)), shape=(NODES, NODES))
    offsets = matrix.indptr.astype(np.int64)
    columns = matrix.indices.astype(np.int32)
    expected = (matrix @ matrix).sorted_indices()
    bounds = np.diff(np.append(0, np.diff(offsets)[columns].cumsum())[offsets[: ROWS + 1]])
    with ExitStack() as stack:
        device = CpuRows(NODES, 0)
        if choose_device(resources).gpu:
            device = GpuRows(stack.enter_context(task_gpu(resources, folder, KERNELS))[0], NODES, 0)
        CpuRows.start_lane(device)
        device.hold(Held(offsets, offsets, columns, matrix.data))
        found = device.multiply(Block(offsets[: ROWS + 1], columns, matrix.data, bounds))
    wanted = np.diff(expected.indptr[: ROWS + 1]), expected.indices, expected.data
    return Finding.of_check("sparse product", all(map(np.array_equal, found, wanted)))

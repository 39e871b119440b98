"""A device's product kernels against SciPy, on rows of every kind."""

from pathlib import Path

import numpy as np
from scipy import sparse

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory.devices import choose_device
from outcrop.pipeline.stage import Finding, Resources
from outcrop.stages.kernels.cuda.launcher import task_gpu
from outcrop.stages.multiply.gpu_rows import KERNELS, GpuRows
from outcrop.stages.multiply.product_task import CpuRows, Pruning
from outcrop.stages.multiply.right_factor import paged
from outcrop.stages.multiply.row_kernels import Block, Held, Rows

NODES, ROWS = 9000, 60


def _on_gpu(block: Block, right: Held, resources: Resources, folder: Path) -> Rows:
    copies, found = Held(*(paged(len(array), array.dtype) for array in right)), []
    for copy, array in zip(copies, right, strict=True):
        copy[:] = array

    def write(rows: Rows) -> tuple[()]:
        found.append(rows)
        return ()

    with task_gpu(resources, folder, KERNELS) as (gpu, _):
        device = GpuRows(gpu, copies, MIB, Pruning(NODES))
        device.upload_right()
        device.send(block, write)
        device.flush()
    return found[0]


def compare_with_scipy(resources: Resources, folder: Path) -> Finding:
    """The weights are small whole numbers, so sums are exact, and some cancel."""
    rng = np.random.default_rng(0)
    ends = (rng.random((2, 1500)) ** 4 * [[ROWS], [NODES]]).astype(np.int32)
    matrix = sparse.csr_array((rng.choice([-1, 1, 2], 1500).astype(np.float32), tuple(ends)), shape=(NODES, NODES))
    offsets = matrix.indptr.astype(np.int64)
    columns = matrix.indices.astype(np.int32)
    expected = (matrix @ matrix).sorted_indices()
    bounds = np.diff(np.append(0, np.diff(offsets)[columns].cumsum())[offsets[: ROWS + 1]])
    block = Block(offsets[: ROWS + 1], columns, matrix.data, bounds)
    right = Held(offsets, offsets, columns, matrix.data)
    if choose_device(resources).gpu:
        found = _on_gpu(block, right, resources, folder)
    else:
        (device := CpuRows(right, 0)).start_thread()
        found = device.multiply(block)
    wanted = np.diff(expected.indptr[: ROWS + 1]), expected.indices, expected.data
    return Finding.of_check("sparse product", all(map(np.array_equal, found, wanted)))

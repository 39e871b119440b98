"""Each group's mean features."""

from functools import partial
from pathlib import Path

import numpy as np
from numba import float32, float64, int32, int64

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.store.arrays import RawArray
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.compress.groups import Groups
from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.graph.permutation import permute_rows, read_ascending
from outcrop.stages.graph.sort.external_sort import task_ranges


def mean_features(tasks: Tasks, features: DiskArray, groups: Groups) -> list[DiskArray]:
    """Return (groups, columns) float32, in parts."""
    together = RawArray.create(tasks.scratch / "features", features.shape, features.dtype, overwrite=False)
    permute_rows(tasks, "features", features, partial(read_ascending, groups.of_node), together, 24 * len(features))
    spans = task_ranges(tasks, len(groups), features.nbytes // 16)
    averagers = [partial(_average, together, groups.sizes, *span, tasks.scratch) for span in spans]
    fixed = groups.sizes.nbytes + 32 * features.shape[1]
    return tasks.run("averaging", averagers, fixed=fixed, useful=16 * MIB, frees=[together])


def _average(together: DiskArray, stored: DiskArray, low: int, high: int, folder: Path, room: int) -> DiskArray:
    sizes, width = stored.read(0, high), together.shape[1]
    first, last = (int(sizes[:end].sum(dtype=np.int64)) for end in (low, high))
    spool, state, total = Spool(folder, np.float32, room // 8, (width,)), np.array([low, 0]), np.zeros(width)
    for rows in together.batches(max(1, room // (16 * width)), first, last):
        means = np.empty(rows.shape, np.float32)
        spool.append(means[: _add_rows(rows.astype(np.float32, copy=False), sizes, state, total, means)])
    return spool.close()


@kernel(given(float32, 2), given(int32), int64[::1], float64[::1], float32[:, ::1])
def _add_rows(rows: np.ndarray, sizes: np.ndarray, state: np.ndarray, total: np.ndarray, means: np.ndarray) -> int:
    """Write the mean of each group that ends, and count those. `state` is the open group, and its rows in `total`."""
    count = 0
    for row in rows:
        for column in range(len(row)):
            total[column] += row[column]
        state[1] += 1
        if state[1] == sizes[state[0]]:
            for column in range(len(row)):
                means[count, column], total[column] = total[column] / state[1], 0
            state[0], state[1], count = state[0] + 1, 0, count + 1
    return count

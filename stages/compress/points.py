"""A short point for each node, by which nodes are compared: its features, normalised, reduced and smoothed.

Points are bytes, so all of them fit in memory, and sums and distances are exact whatever their order.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numba import float32, float64, int8, int32, int64

from outcrop.pipeline.base.sizes import MIB, ranges
from outcrop.pipeline.memory.disk import DiskArray, Spool, joined_batches, spill
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.pipeline.tasks.task_graph import Delayed
from outcrop.stages.compress import BYTES_PER_COLUMN, POINT_WIDTH
from outcrop.stages.compress.row_sample import sample_size, sampled
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.jit.decorators import given, inline, kernel
from outcrop.stages.graph.jit.intrinsics import AHEAD, prefetch
from outcrop.stages.graph.jit.noise import add_normal
from outcrop.stages.graph.jit.rng import stream
from outcrop.stages.graph.sort.external_sort import task_ranges

Points = Sequence[DiskArray]  # (nodes, POINT_WIDTH) int8 when laid end to end

SAMPLE, ITERATIONS = 8192, 4
DEVIATIONS = 3  # of the widest component, that a byte covers


def load_points(points: Points, room: int) -> np.ndarray:
    loaded, filled = np.empty((sum(map(len, points)), POINT_WIDTH), np.int8), 0
    for batch in joined_batches(points, room // (4 * POINT_WIDTH)):
        loaded[filled : (filled := filled + len(batch))] = batch
    return loaded


def free_points(points: Points) -> None:
    for part in points:
        part.delete()


def _batch_rows(features: DiskArray, room: int) -> int:
    return max(1, room // (16 * (features.shape[1] + POINT_WIDTH)))


def reduce_features(tasks: Tasks, features: DiskArray, seed: int) -> Points:
    """Project the rows, scaled to unit length, on the principal components of a sample."""
    fixed, useful = features.shape[1] * BYTES_PER_COLUMN, min(4 * features.nbytes, 8 * MIB)
    find = partial(_find_basis, features, seed, tasks.scratch)
    (basis,) = tasks.add("finding components", [find], fixed=fixed, useful=useful)
    spans = task_ranges(tasks, len(features), features.nbytes // 16)
    reducers = [Delayed(_reduce, features, basis, *span, tasks.scratch) for span in spans]
    return tasks.run("reducing features", reducers, fixed=fixed, useful=useful, frees=[basis])


def _find_basis(features: DiskArray, seed: int, folder: Path, room: int) -> DiskArray:
    """Return (columns + 1, POINT_WIDTH): the components, by subspace iteration, and then the mean's point."""
    width, count = features.shape[1], sample_size(len(features), SAMPLE)
    basis = np.zeros((width + 1, POINT_WIDTH), np.float32)
    add_normal(stream(seed, 2), np.arange(width + 1), basis)
    sums, mean = np.empty_like(basis), np.zeros(width)
    batches = partial(sampled, [features], SAMPLE, _batch_rows(features, room))
    for rows in batches():
        _add_units(rows, mean)
    for turn in range(ITERATIONS + 1):
        _orthonormalize(basis[:-1], np.empty(width))
        _place_mean(mean / count, basis)
        sums[:] = 0
        for rows in batches():
            _add_products(rows, basis, sums)
        if turn < ITERATIONS:
            basis, sums = sums, basis
    basis *= 127 / DEVIATIONS / max(float(np.sqrt(sums[-1].max() / count)), 1e-6)
    return spill(folder, basis, room // 2)


@inline
def _inverse_length(row: np.ndarray) -> float:
    total = 0.0
    for value in row:
        total += np.float64(value) ** 2
    return 1 / np.sqrt(total) if total else 0.0


@inline
def _place(row: np.ndarray, unit: float, basis: np.ndarray, point: np.ndarray) -> None:
    for each in range(POINT_WIDTH):
        point[each] = -basis[len(row), each]
    for column in range(len(row)):
        if row[column]:
            value = np.float32(row[column] * unit)
            for each in range(POINT_WIDTH):
                point[each] += value * basis[column, each]


@kernel(given(float32, 2), given(float32, 2), int8[:, ::1])
def _project(rows: np.ndarray, basis: np.ndarray, points: np.ndarray) -> None:
    point = np.empty(POINT_WIDTH, np.float32)
    for index in range(len(rows)):
        _place(rows[index], _inverse_length(rows[index]), basis, point)
        for each in range(POINT_WIDTH):
            points[index, each] = np.rint(min(max(point[each], -127), 127))


@kernel(given(float32, 2), given(float32, 2), float32[:, ::1])
def _add_products(rows: np.ndarray, basis: np.ndarray, sums: np.ndarray) -> None:
    """Add the covariance times the basis to `sums`, and the points' squares to its last row."""
    point = np.empty(POINT_WIDTH, np.float32)
    for row in rows:
        unit = _inverse_length(row)
        _place(row, unit, basis, point)
        for column in range(len(row)):
            if row[column]:
                value = np.float32(row[column] * unit)
                for each in range(POINT_WIDTH):
                    sums[column, each] += value * point[each]
        for each in range(POINT_WIDTH):
            sums[len(row), each] += point[each] ** 2


@kernel(given(float32, 2), float64[::1])
def _add_units(rows: np.ndarray, total: np.ndarray) -> None:
    for row in rows:
        unit = _inverse_length(row)
        for column in range(len(row)):
            total[column] += row[column] * unit


@inline
def _dot(one: np.ndarray, other: np.ndarray) -> float:
    """Add in order. NumPy's order depends on its version and on the CPU, and a last bit can change the groups."""
    total = 0.0
    for at in range(len(one)):
        total += one[at] * other[at]
    return total


@kernel(given(float64), float32[:, ::1])
def _place_mean(mean: np.ndarray, basis: np.ndarray) -> None:
    for each in range(POINT_WIDTH):
        basis[-1, each] = _dot(mean, basis[:-1, each])


@kernel(float32[:, ::1], float64[::1])
def _orthonormalize(basis: np.ndarray, column: np.ndarray) -> None:
    """Gram-Schmidt, in place, with `column` to work in. A column that depends on those before it becomes zero."""
    for each in range(POINT_WIDTH):
        for row in range(len(column)):
            column[row] = basis[row, each]
        length = np.sqrt(_dot(column, column))
        for turn in range(2 * each):
            earlier = basis[:, turn % each]
            share = _dot(column, earlier)
            for row in range(len(column)):
                column[row] -= share * earlier[row]
        left = np.sqrt(_dot(column, column))
        for row in range(len(column)):
            basis[row, each] = column[row] / left if left > 1e-5 * length else 0


def _reduce(features: DiskArray, stored: DiskArray, low: int, high: int, folder: Path, room: int) -> DiskArray:
    basis, spool = stored.read(), Spool(folder, np.int8, room // 4, (POINT_WIDTH,))
    for rows in features.batches(_batch_rows(features, room), low, high):
        points = np.empty((len(rows), POINT_WIDTH), np.int8)
        _project(rows.astype(np.float32, copy=False), basis, points)
        spool.append(points)
    return spool.close()


def smooth(tasks: Tasks, graph: Adjacency, points: Points) -> Points:
    """Move each point to the mean of itself and its in-neighbours."""
    spans = task_ranges(tasks, graph.nodes, graph.edges)
    smoothers = [partial(_smooth, graph, points, *span, tasks.scratch) for span in spans]
    return tasks.run("smoothing", smoothers, fixed=graph.nodes * POINT_WIDTH, useful=16 * MIB)


def _smooth(graph: Adjacency, stored: Points, low: int, high: int, folder: Path, room: int) -> DiskArray:
    points, spool = load_points(stored, room), Spool(folder, np.int8, room // 8, (POINT_WIDTH,))
    for first, last in ranges(low, high, room // (64 * POINT_WIDTH)):
        offsets, sums = graph.offsets.read(first, last + 1), points[first:last].astype(np.int64)
        for rows, columns, _ in graph.entries(room // 2, int(offsets[0]), int(offsets[-1])):
            _add_points(rows, columns, points, first, sums)
        means = sums / (np.diff(offsets) + 1)[:, None]
        spool.append(np.rint(means, out=means))
    return spool.close()


@kernel(given(int32), given(int32), given(int8, 2), int64, int64[:, ::1])
def _add_points(rows: np.ndarray, columns: np.ndarray, points: np.ndarray, first: int, sums: np.ndarray) -> None:
    for edge in range(len(rows)):
        prefetch(points, np.int64(columns[min(edge + AHEAD, len(rows) - 1)]) * POINT_WIDTH)
        row, column = np.uintp(rows[edge] - first), np.uintp(columns[edge])
        for each in range(POINT_WIDTH):
            sums[row, each] += points[column, each]

"""Train a codebook by k-means on a sample, and store the features as its codes. `graph.codes` has the format."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numba import float32, float64, int64, uint8

from outcrop.pipeline.base.sizes import MIB, ceil_div, ranges, round_up
from outcrop.pipeline.memory.disk import DiskArray, Spool, joined_batches, spill
from outcrop.pipeline.stage import Context, Facts
from outcrop.pipeline.store.arrays import Decoded, RawArray
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.pipeline.tasks.task_graph import Delayed
from outcrop.stages.compress import BYTES_PER_COLUMN, SAMPLE
from outcrop.stages.compress.row_sample import sample_size, sampled
from outcrop.stages.graph.codes import ProductCodes, ZarrProductCodes
from outcrop.stages.graph.facts import ENTRIES, code_bytes
from outcrop.stages.graph.jit.decorators import given, inline, kernel
from outcrop.stages.graph.jit.rng import draw64, uniform

ITERATIONS = 12
LEAST_COLUMNS = 48  # for a task, and a multiple of every span


def quantise(context: Context, rows: Sequence[DiskArray], span: int, key: int) -> Facts:
    """Store rows, laid end to end, as `features`. The error is a share of the rows' squared size."""
    tasks, count, width = context.tasks, sum(map(len, rows)), rows[0].shape[1]
    codes, fixed = _train(tasks, rows, span, key), width * BYTES_PER_COLUMN
    decoded = Decoded(width, np.float32, ZarrProductCodes(span, codes))
    target = context.draft.raw("features", (count, code_bytes(width, span)), np.uint8, decoded)
    encoders = [partial(_encode, rows, span, codes, target, *chunk) for chunk in target.chunk_ranges()]
    errors, sizes = np.sum(tasks.run("encoding", encoders, fixed=fixed, useful=4 * MIB), axis=0)
    return {"quantization_error": float(errors / sizes) if sizes else 0.0}


def _train(tasks: Tasks, rows: Sequence[DiskArray], span: int, key: int) -> str:
    count, width = sample_size(sum(map(len, rows)), SAMPLE), rows[0].shape[1]
    draw = partial(_draw_by_columns, rows, count, tasks.scratch)
    (sample,) = tasks.add("sampling", [draw], fixed=16 * width, useful=16 * count * width)
    step = round_up(ceil_div(width, tasks.width), LEAST_COLUMNS)
    fitters = [Delayed(_fit, sample, count, width, span, key, *each, tasks.scratch) for each in ranges(0, width, step)]
    fixed = count * 4 * (span + 4) + step * 4 * ENTRIES
    parts = tasks.add("training codebooks", fitters, fixed=fixed, useful=16 * count * step, frees=[sample])
    join = Delayed(_join, parts, span)
    return tasks.run_one("joining codebooks", join, fixed=width * BYTES_PER_COLUMN, useful=0, frees=parts)


def _draw_by_columns(rows: Sequence[DiskArray], count: int, folder: Path, room: int) -> DiskArray:
    """Spill the sample as transposed blocks, so that a few columns of it are quick to read."""
    width = rows[0].shape[1]
    block, filled = np.zeros((width, min(count, max(1, room // (12 * width)))), np.float32), 0
    spool = Spool(folder, np.float32, room // 8, block.shape[1:])
    for batch in sampled(rows, SAMPLE, max(1, block.shape[1] // 2)):
        while len(batch):
            part, batch = batch[: block.shape[1] - filled], batch[block.shape[1] - filled :]
            block[:, filled : filled + len(part)] = part.T
            if not (filled := (filled + len(part)) % block.shape[1]):
                spool.append(block)
    if filled:
        spool.append(block)
    return spool.close()


def _fit(
    sample: DiskArray, count: int, width: int, span: int, key: int, low: int, high: int, folder: Path, room: int
) -> DiskArray:
    """Train the codebook of columns [low, high). Return its entries, as (columns, ENTRIES)."""
    entries, each = np.empty((high - low, ENTRIES), np.float32), sample.shape[1]
    for first, last in ranges(low, high, span * max(1, room // (12 * count * span))):
        values = np.empty((last - first, count), np.float32)
        for block, (start, stop) in enumerate(ranges(0, count, each)):
            for left, right in ranges(first, last, max(1, room // (16 * each))):
                part = sample.read(block * width + left, block * width + right)
                values[left - first : right - first, start:stop] = part[:, : stop - start]
        for left, right in ranges(first, last, span):
            _cluster(values[left - first : right - first], key, left, entries[left - low : right - low])
    return spill(folder, entries, room // 4)


def _join(parts: list[DiskArray], span: int, room: int) -> str:
    return ProductCodes.of(span, np.concatenate([part.read() for part in parts]).T).codebook


@inline
def _claim(
    values: np.ndarray, entries: np.ndarray, entry: int, scale: float, work: np.ndarray, nearest: np.ndarray
) -> None:
    """Give an entry the points that it is the nearest to so far. `work[0]` has their squared distances, scaled."""
    least, distances = work[0], work[1]
    distances[:] = 0
    for column in range(len(values)):
        row, centre = values[column], entries[column, entry] * scale
        for point in range(len(row)):
            distances[point] += (row[point] * scale - centre) ** 2
    for point in range(len(least)):
        closer = distances[point] < least[point]
        nearest[point] = entry if closer else nearest[point]
        least[point] = distances[point] if closer else least[point]


@kernel(given(float32, 2), int64, int64, float32[:, ::1])
def _cluster(values: np.ndarray, key: int, name: int, entries: np.ndarray) -> None:
    """k-means++ (Arthur and Vassilvitskii 2007), and then Lloyd's steps. Points are the columns of `values`."""
    span, count = values.shape
    work, nearest = np.full((2, count), np.inf, np.float32), np.zeros(count, np.int32)
    largest = 1e-30
    for value in values.flat:
        largest = max(largest, abs(value))
    scale, own = np.float32(1 / largest), draw64(key, name)  # so that squares neither overflow nor vanish
    for entry in range(ENTRIES):
        luck, pick = uniform(own, entry), 0
        if entry:
            total = 0.0
            for distance in work[0]:
                total += distance
            total *= luck
            while pick < count - 1 and total >= work[0, pick]:
                total, pick = total - work[0, pick], pick + 1
        else:
            pick = int(luck * count)
        for column in range(span):
            entries[column, entry] = values[column, pick]
        _claim(values, entries, entry, scale, work, nearest)
    sums = np.empty((span + 1, ENTRIES))
    for _ in range(ITERATIONS):
        sums[:] = 0
        for point in range(count):
            for column in range(span):
                sums[column, nearest[point]] += values[column, point]
            sums[span, nearest[point]] += 1
        moved = False
        for entry in range(ENTRIES):
            for column in range(span if sums[span, entry] else 0):
                mean = np.float32(sums[column, entry] / sums[span, entry])
                moved |= mean != entries[column, entry]
                entries[column, entry] = mean
        if not moved:
            break
        work[0] = np.inf
        for entry in range(ENTRIES):
            _claim(values, entries, entry, scale, work, nearest)


def _encode(
    rows: Sequence[DiskArray], span: int, codebook: str, target: RawArray, low: int, high: int, room: int
) -> list[float]:
    entries, sums = np.ascontiguousarray(ProductCodes(span, codebook).entries.T), np.zeros(2)

    def batches() -> Iterator[np.ndarray]:
        for batch in joined_batches(rows, max(1, room // (16 * len(entries))), low, high):
            codes = np.zeros((len(batch), target.shape[1]), np.uint8)
            find_codes(batch.astype(np.float32, copy=False), entries, span, codes, sums)
            yield codes

    target.write(low, high, batches())
    return [float(each) for each in sums]


@kernel(given(float32, 2), given(float32, 2), int64, uint8[:, ::1], float64[::1])
def find_codes(rows: np.ndarray, entries: np.ndarray, span: int, codes: np.ndarray, sums: np.ndarray) -> None:
    """Fill zeroed `codes`, given (columns, 16) entries. Add the squared errors and the squared values to `sums`."""
    distances, (errors, sizes) = np.empty(ENTRIES), sums
    for index, row in enumerate(rows):
        for code, low in enumerate(range(0, len(row), span)):
            distances[:] = 0
            for column in range(low, min(low + span, len(row))):
                value = np.float64(row[column])
                sizes += value**2
                for entry in range(ENTRIES):
                    distances[entry] += (value - entries[column, entry]) ** 2
            best, least = 0, distances[0]
            for entry in range(1, ENTRIES):
                best, least = (entry, distances[entry]) if distances[entry] < least else (best, least)
            codes[index, code >> 1] |= best << 4 * (code & 1)
            errors += least
    sums[0], sums[1] = errors, sizes

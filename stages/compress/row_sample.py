"""An even sample of an array's rows, which is the same at any budget."""

from collections.abc import Iterator, Sequence

import numpy as np

from outcrop.pipeline.memory.disk import DiskArray, joined_batches

RUNS = 512  # of neighbouring rows


def sample_size(rows: int, most: int) -> int:
    return rows if rows <= most else most // RUNS * RUNS


def sampled(parts: Sequence[DiskArray], most: int, rows: int) -> Iterator[np.ndarray]:
    """Yield at most `most` rows of arrays laid end to end, as float32, in batches of at most `rows`."""
    count = sum(map(len, parts))
    starts, length = ([0], count) if count <= most else ([run * count // RUNS for run in range(RUNS)], most // RUNS)
    for start in starts:
        for batch in joined_batches(parts, rows, start, start + length):
            yield batch.astype(np.float32, copy=False)

"""Stream the trees of a search to Parquet or CSV, under the user's ids."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from outcrop.pipeline.store.result import Result
from outcrop.stages.graph.naming import Ids
from outcrop.stages.graph.tables import batch_bytes, in_runs, write_batches


def write_trees(result: Result, path: Path) -> None:
    ids = Ids(result)

    def batches() -> Iterator[pa.RecordBatch]:
        size = max(1, batch_bytes(path) // (2 * ids.each))
        for roots, rows in in_runs(result.raw("roots"), result.raw("reached"), size):
            nodes = {"root": ids.of(roots[:, 0]), "id": ids.of(rows[:, 0])}
            yield pa.record_batch({**nodes, "level": rows[:, 1].astype(np.int64), "parent": ids.of(rows[:, 2])})

    write_batches(batches(), path)

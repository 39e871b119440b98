"""Stream the trees of a search to Parquet or CSV, under the user's ids."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from outcrop.pipeline.stage.protocol import Export
from outcrop.pipeline.store.result import Result
from outcrop.stages.io.export.table_writer import batch_bytes, in_runs, node_ids, write_table


def write_trees(result: Result, to: Export) -> None:
    def batches() -> Iterator[pa.RecordBatch]:
        for roots, rows in in_runs(result.raw("roots"), result.raw("reached"), batch_bytes(to.path) // 16):
            nodes = {"root": roots[:, 0], "id": rows[:, 0]}
            yield pa.record_batch({**nodes, "level": rows[:, 1].astype(np.int64), "parent": rows[:, 2]})

    write_table(batches(), dict.fromkeys(("root", "id", "parent"), node_ids(result, to)), to.path)

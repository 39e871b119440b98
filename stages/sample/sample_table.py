"""Stream walks or subgraphs to Parquet or CSV, under the user's ids."""

from collections.abc import Iterator
from itertools import starmap

import numpy as np
import pyarrow as pa

from outcrop.pipeline.stage import Export, Result
from outcrop.stages.io.export.table_writer import batch_bytes, in_runs, node_ids, write_table
from outcrop.stages.runtime.sampler.subgraph_sampler import HOP, INSTANCE, NODE


def write_samples(result: Result, to: Export) -> None:
    batches = (_walks if result.facts["kind"] == "walk" else _edges)(result, batch_bytes(to.path) // 8)
    write_table(batches, dict.fromkeys(("walk", "sources", "src", "dst"), node_ids(result, to)), to.path)


def _walks(result: Result, size: int) -> Iterator[pa.RecordBatch]:
    walks, nodes = result.raw("walks"), result.facts["length"] + 1

    def lists(rows: np.ndarray) -> pa.Array:
        present = rows >= 0
        return pa.ListArray.from_arrays(np.append(0, present.sum(1).cumsum()).astype(np.int32), rows[present])

    for rows in walks.batches(max(1, size // walks.shape[1])):
        left = {"sources": lists(rows[:, nodes:])} if rows.shape[1] > nodes else {}
        yield pa.record_batch({"walk": lists(rows[:, :nodes]), **left})


def _edges(result: Result, size: int) -> Iterator[pa.RecordBatch]:
    def batch(runs: np.ndarray, found: np.ndarray) -> pa.RecordBatch:
        ends = {"src": found, "dst": runs[:, NODE]}
        return pa.record_batch(
            {"instance": runs[:, INSTANCE].astype(np.int64), "hop": runs[:, HOP].astype(np.int64), **ends}
        )

    yield batch(np.empty((0, 4), np.int32), np.empty(0, np.int32))
    yield from starmap(batch, in_runs(result.raw("runs"), result.raw("sources"), size))

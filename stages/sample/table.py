"""Stream walks or subgraphs to Parquet or CSV, under the user's ids."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from outcrop.pipeline.sizes import ranges
from outcrop.pipeline.store.result import Result
from outcrop.stages.graph.tables import batch_bytes, write_batches
from outcrop.stages.ingest.formats.array import to_arrow
from outcrop.stages.sample.growing import COUNT, HOP, INSTANCE, NODE


class _Ids:
    """Text is held with 64-bit offsets, and given out as plain strings."""

    def __init__(self, result: Result) -> None:
        batches = (to_arrow(batch) for _, batch in result.cold("ids").batches())
        parts = [batch.cast(pa.large_string()) if batch.type == pa.string() else batch for batch in batches]
        self._all = pa.concat_arrays(parts)
        self.each = self._all.nbytes // len(self._all)  # bytes, on average

    def of(self, rows: np.ndarray) -> pa.Array:
        found = self._all.take(rows)
        return found.cast(pa.string()) if found.type == pa.large_string() else found


def write_samples(result: Result, path: Path) -> None:
    ids = _Ids(result)
    size = max(1, batch_bytes(path) // ids.each)
    write_batches((_walks if result.facts["kind"] == "walk" else _edges)(result, ids, size), path)


def _walks(result: Result, ids: _Ids, size: int) -> Iterator[pa.RecordBatch]:
    walks, nodes = result.raw("walks"), result.facts["length"] + 1

    def lists(rows: np.ndarray) -> pa.Array:
        present = rows >= 0
        return pa.ListArray.from_arrays(np.append(0, present.sum(1).cumsum()).astype(np.int32), ids.of(rows[present]))

    for rows in walks.batches(max(1, size // walks.shape[1])):
        left = {"sources": lists(rows[:, nodes:])} if rows.shape[1] > nodes else {}
        yield pa.record_batch({"walk": lists(rows[:, :nodes]), **left})


def _edges(result: Result, ids: _Ids, size: int) -> Iterator[pa.RecordBatch]:
    sources, first = result.raw("sources"), 0

    def batch(runs: np.ndarray, found: np.ndarray) -> pa.RecordBatch:
        ends = {"src": ids.of(found), "dst": ids.of(runs[:, NODE])}
        return pa.record_batch(
            {"instance": runs[:, INSTANCE].astype(np.int64), "hop": runs[:, HOP].astype(np.int64), **ends}
        )

    yield batch(np.empty((0, 4), np.int32), np.empty(0, np.int32))
    for runs in result.raw("runs").batches(size):
        starts = first + np.append(0, runs[:, COUNT].cumsum(dtype=np.int64))
        for low, high in ranges(first, first := int(starts[-1]), size):
            yield batch(runs.repeat(np.diff(starts.clip(low, high)), 0), sources.read(low, high))

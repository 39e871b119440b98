"""Stream a product's edges or features to Parquet or CSV, under the user's ids."""

from collections.abc import Iterator
from itertools import chain, starmap
from pathlib import Path

import numpy as np
import pyarrow as pa

from outcrop.pipeline.sizes import ranges
from outcrop.pipeline.store.result import Result
from outcrop.stages.graph.adjacency import BYTES_PER_ENTRY, Adjacency
from outcrop.stages.graph.features import dense_features
from outcrop.stages.graph.naming import Ids
from outcrop.stages.graph.tables import as_lists, batch_bytes, write_batches


def write_edges(result: Result, path: Path) -> None:
    ids = Ids(result)

    def batches() -> Iterator[pa.RecordBatch]:
        none = np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0, np.float32)
        entries = Adjacency.stored(result).entries(batch_bytes(path) // (2 * ids.each) * BYTES_PER_ENTRY)
        for rows, columns, weights in chain([none], entries):
            yield pa.record_batch({"src": ids.of(columns), "dst": ids.of(rows), "weight": weights.copy()})

    write_batches(batches(), path)


def write_features(result: Result, path: Path) -> None:
    ids, features = Ids(result), dense_features(result)

    def batch(low: int, high: int) -> pa.RecordBatch:
        lists = as_lists(features.read(low, high).astype(np.float32))
        return pa.record_batch({"id": ids.of(np.arange(low, high)), "features": lists})

    size = max(1, batch_bytes(path) // (features.row_bytes + ids.each))
    write_batches(starmap(batch, ranges(0, len(features), size)), path)

"""Stream a product's edges or features to Parquet or CSV, under the user's ids."""

from collections.abc import Iterator
from itertools import chain, starmap

import numpy as np
import pyarrow as pa

from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.stage import Export, Result
from outcrop.stages.graph.adjacency import BYTES_PER_ENTRY, Adjacency
from outcrop.stages.graph.features import dense_features
from outcrop.stages.io.export.table_writer import as_lists, batch_bytes, node_ids, write_table


def write_edges(result: Result, to: Export) -> None:
    def batches() -> Iterator[pa.RecordBatch]:
        none = np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0, np.float32)
        entries = Adjacency.stored(result).entries(batch_bytes(to.path) // 16 * BYTES_PER_ENTRY)
        for rows, columns, weights in chain([none], entries):
            yield pa.record_batch({"src": columns, "dst": rows, "weight": weights.copy()})

    write_table(batches(), dict.fromkeys(("src", "dst"), node_ids(result, to)), to.path)


def write_features(result: Result, to: Export) -> None:
    features = dense_features(result)

    def batch(low: int, high: int) -> pa.RecordBatch:
        lists = as_lists(features.read(low, high).astype(np.float32))
        return pa.record_batch({"id": np.arange(low, high), "features": lists})

    size = max(1, batch_bytes(to.path) // (features.row_bytes + 8))
    write_table(starmap(batch, ranges(0, len(features), size)), {"id": node_ids(result, to)}, to.path)

"""Stream a prediction result to Parquet or CSV."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from outcrop.pipeline.sizes import ranges
from outcrop.pipeline.store.result import Result
from outcrop.stages.graph.tables import as_lists, batch_bytes, write_batches
from outcrop.stages.ingest.formats.array import to_arrow

VECTORS = {"logits": "logits", "embeddings": "embedding"}  # array -> column


def write_table(result: Result, path: Path) -> None:
    write_batches(_batches(result, batch_bytes(path)), path)


def _labels(task: str, predictions: np.ndarray, classes: pa.Array) -> pa.Array:
    if task == "regression":
        return pa.array(predictions[:, 0]) if predictions.shape[1] == 1 else as_lists(predictions)
    if task != "multilabel":
        return classes.take(predictions)
    rows, labels = np.unpackbits(predictions, 1, len(classes), "little").nonzero()
    offsets = np.searchsorted(rows, np.arange(len(predictions) + 1)).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, classes.take(labels))


def _batches(result: Result, size: int) -> Iterator[pa.RecordBatch]:
    """Yield an empty batch, for the schema, and then the rows."""
    rows, predictions, classes = result.raw("rows"), result.raw("predictions"), to_arrow(result.cold("classes").load())
    vectors = {column: result.raw(array) for array, column in VECTORS.items() if result.has(array)}
    step = max(1, size // (32 + 8 * predictions.row_bytes + sum(array.row_bytes for array in vectors.values())))

    def batch(low: int, high: int, ids: pa.Array) -> pa.RecordBatch:
        columns = {"id": ids, "prediction": _labels(result.facts["task"], predictions.read(low, high), classes)}
        return pa.record_batch(columns | {name: as_lists(array.read(low, high)) for name, array in vectors.items()})

    chunks = result.cold("ids").batches()
    first, ids = next(chunks)
    yield batch(0, 0, to_arrow(ids[:0]))
    for low, high in ranges(0, len(rows), step):
        wanted, found = rows.read(low, high), []
        while len(wanted):
            while wanted[0] >= first + len(ids):
                first, ids = next(chunks)
            count = np.searchsorted(wanted, first + len(ids))
            found.append(to_arrow(ids[wanted[:count] - first]))
            wanted = wanted[count:]
        yield batch(low, high, pa.concat_arrays(found))

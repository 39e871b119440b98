"""Stream a prediction result to Parquet or CSV."""

from itertools import chain, starmap

import numpy as np
import pyarrow as pa

from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.stage import Export, Result
from outcrop.stages.io.export.names import Names
from outcrop.stages.io.export.table_writer import as_lists, batch_bytes, write_table

VECTORS = {"logits": "logits", "probabilities": "probabilities", "embeddings": "embedding"}  # array -> column


def write_predictions(result: Result, to: Export) -> None:
    task, rows, predictions = result.facts["task"], result.raw("rows"), result.raw("predictions")
    vectors = {column: result.raw(array) for array, column in VECTORS.items() if result.has(array)}
    nodes = result.member(result.facts["target"], {}) if "target" in result.facts else result
    names = {"id": Names(nodes.cold("ids"), to.scratch, 0)}  # the rows ascend, so they are quick to read from a file
    if task != "regression":
        names["prediction"] = Names(result.cold("classes"), to.scratch, to.room // 2)

    def batch(low: int, high: int) -> pa.RecordBatch:
        columns = {"id": rows.read(low, high), "prediction": _predicted(task, predictions.read(low, high), names)}
        return pa.record_batch(columns | {name: as_lists(array.read(low, high)) for name, array in vectors.items()})

    unpacked = predictions.row_bytes * (64 if task == "multilabel" else 8)
    size = max(1, batch_bytes(to.path) // (32 + unpacked + sum(array.row_bytes for array in vectors.values())))
    write_table(starmap(batch, chain([(0, 0)], ranges(0, len(rows), size))), names, to.path)


def _predicted(task: str, predictions: np.ndarray, names: dict[str, Names]) -> pa.Array:
    """Return a class number or a list of them for each row; for regression, the outputs."""
    if task == "regression":
        return pa.array(predictions[:, 0]) if predictions.shape[1] == 1 else as_lists(predictions)
    if task != "multilabel":
        return pa.array(predictions)
    rows, labels = np.unpackbits(predictions, 1, names["prediction"].count, "little").nonzero()
    return pa.ListArray.from_arrays(np.searchsorted(rows, np.arange(len(predictions) + 1)).astype(np.int32), labels)

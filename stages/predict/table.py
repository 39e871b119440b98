"""Stream a prediction result to Parquet or CSV."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from outcrop.pipeline.sizes import KIB, MIB, ranges
from outcrop.pipeline.store.result import Result
from outcrop.stages.ingest.formats.array import to_arrow

VECTORS = {"logits": "logits", "embeddings": "embedding"}  # array -> column
BATCH_BYTES = {".parquet": MIB, ".csv": 128 * KIB}  # of vectors; as text they take several times that
FORMULA = r"^([=+\-@\t\r])"


def write_table(result: Result, path: Path) -> None:
    suffix = path.suffix.lower()
    batches = _batches(result, BATCH_BYTES[suffix])
    if suffix == ".csv":
        batches = map(_as_text, batches)
    first = next(batches)
    if suffix == ".csv":
        writer = pyarrow.csv.CSVWriter(str(path), first.schema)
    else:
        writer = pyarrow.parquet.ParquetWriter(path, first.schema, use_dictionary=["prediction"])
    with writer:
        for batch in batches:
            writer.write_batch(batch)


def _lists(rows: np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(np.arange(len(rows) + 1, dtype=np.int32) * rows.shape[1], rows.reshape(-1))


def _labels(task: str, predictions: np.ndarray, classes: pa.Array) -> pa.Array:
    if task == "regression":
        return pa.array(predictions[:, 0]) if predictions.shape[1] == 1 else _lists(predictions)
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
        return pa.record_batch(columns | {name: _lists(array.read(low, high)) for name, array in vectors.items()})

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


def _as_text(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Spell lists as JSON, and put an apostrophe before text that a spreadsheet would run as a formula."""
    columns = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if column.type == pa.list_(pa.string()):
            column = pa.array([json.dumps(labels, ensure_ascii=False) for labels in column.to_pylist()], pa.string())
        elif pa.types.is_list(column.type):
            numbers = pc.binary_join(column.cast(pa.list_(pa.string())), ",")
            column = pc.binary_join_element_wise("[", numbers, "]", "")
        elif pa.types.is_string(column.type):
            column = pc.replace_substring_regex(column, FORMULA, r"'\1")
        columns[name] = column
    return pa.record_batch(columns)

"""Stream a prediction result to Parquet or CSV."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from outcrop.pipeline.sizes import KIB, MIB, ranges
from outcrop.pipeline.store.result import Result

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


def _arrow(values: np.ndarray) -> pa.Array:
    return pa.array(values.tolist(), pa.string()) if values.dtype.kind == "T" else pa.array(values)


def _batches(result: Result, size: int) -> Iterator[pa.RecordBatch]:
    """Yield an empty batch, for the schema, and then the rows."""
    rows, predictions, classes = result.raw("rows"), result.raw("predictions"), _arrow(result.cold("classes").load())
    vectors = {column: result.raw(array) for array, column in VECTORS.items() if result.has(array)}
    step = max(1, size // (32 + sum(array.row_bytes for array in vectors.values())))

    def batch(low: int, high: int, ids: pa.Array) -> pa.RecordBatch:
        columns = {"id": ids, "prediction": classes.take(predictions.read(low, high))}
        for name, array in vectors.items():
            offsets = np.arange(high - low + 1, dtype=np.int32) * array.shape[1]
            columns[name] = pa.ListArray.from_arrays(offsets, array.read(low, high).reshape(-1))
        return pa.record_batch(columns)

    chunks = result.cold("ids").batches()
    first, ids = next(chunks)
    yield batch(0, 0, _arrow(ids[:0]))
    for low, high in ranges(0, len(rows), step):
        wanted, found = rows.read(low, high), []
        while len(wanted):
            while wanted[0] >= first + len(ids):
                first, ids = next(chunks)
            count = np.searchsorted(wanted, first + len(ids))
            found.append(_arrow(ids[wanted[:count] - first]))
            wanted = wanted[count:]
        yield batch(low, high, pa.concat_arrays(found))


def _as_text(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Spell lists as JSON, and put an apostrophe before text that a spreadsheet would run as a formula."""
    columns = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if pa.types.is_list(column.type):
            numbers = pc.binary_join(column.cast(pa.list_(pa.string())), ",")
            column = pc.binary_join_element_wise("[", numbers, "]", "")
        elif pa.types.is_string(column.type):
            column = pc.replace_substring_regex(column, FORMULA, r"'\1")
        columns[name] = column
    return pa.record_batch(columns)

"""Write batches of a table as Parquet or CSV."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.sizes import KIB, MIB, ranges

FORMULA = r"^([=+\-@\t\r])"


def batch_bytes(path: Path) -> int:
    """Return how many bytes of numbers a batch should have. As text they take several times that."""
    return 128 * KIB if path.suffix.lower() == ".csv" else MIB


def as_lists(rows: np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(np.arange(len(rows) + 1, dtype=np.int32) * rows.shape[1], rows.reshape(-1))


def in_runs(runs: DiskArray, rows: DiskArray, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield batches of `rows`, each row beside its run. A run's last column is its length."""
    first = 0
    for batch in runs.batches(size):
        starts = first + np.append(0, batch[:, -1].cumsum(dtype=np.int64))
        for low, high in ranges(first, first := int(starts[-1]), size):
            yield batch.repeat(np.diff(starts.clip(low, high)), 0), rows.read(low, high)


def write_batches(batches: Iterator[pa.RecordBatch], path: Path) -> None:
    """There is at least one batch, which may be empty."""
    if text := path.suffix.lower() == ".csv":
        batches = map(_as_text, batches)
    first = next(batches)
    repeating = ["prediction", "instance", "hop", "root", "level"]
    with (
        pyarrow.csv.CSVWriter(str(path), first.schema)
        if text
        else pyarrow.parquet.ParquetWriter(path, first.schema, use_dictionary=repeating) as writer
    ):
        for batch in filter(len, chain([first], batches)):
            writer.write_batch(batch)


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

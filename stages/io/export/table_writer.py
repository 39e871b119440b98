"""Write batches of a table as Parquet or CSV."""

import json
from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from outcrop.pipeline.base.sizes import KIB, MIB, ranges
from outcrop.pipeline.base.threads import made_ahead
from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.stage import Export, Result
from outcrop.stages.io.export.names import Names
from outcrop.stages.io.export.write_behind import writing_behind

WORKING_BYTES = 32 * MIB  # for batches, and the copies that the writers make of them
REPEATING = ["prediction", "instance", "hop", "root", "level", "split", "relation"]  # columns with few values
INCOMPRESSIBLE = "logits", "probabilities"  # lists of floats that have no zeros
VALUES_AT_ONCE = 1 << 16  # that Arrow encodes. Its default of 1,024 takes a third longer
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


def node_ids(result: Result, to: Export, among: int = 1) -> Names:
    """`among` is how many node types have their ids open at once."""
    return Names(result.cold("ids"), to.scratch, (to.room - min(to.room // 2, WORKING_BYTES)) // among)


def _numbers(column: pa.Array) -> np.ndarray:
    return (column.flatten() if pa.types.is_list(column.type) else column).to_numpy()


def _offsets(lists: pa.Array) -> np.ndarray:
    return (offsets := lists.offsets.to_numpy()) - offsets[0]


def _cuts(batch: pa.RecordBatch, names: Mapping[str, Names], size: int) -> list[int]:
    """Return bounds of rows between which the names take about `size` bytes, however unevenly long they are."""
    before = np.zeros(len(batch) + 1, np.int64)  # the bytes of text before each row
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if name in names and (sizes := names[name].text_bytes(_numbers(column))) is not None:
            sums = np.append(0, sizes.cumsum())
            before += sums[_offsets(column)] if pa.types.is_list(column.type) else sums
    return [0, *(np.flatnonzero(np.diff(before[:-1] // size)) + 1).tolist(), len(batch)]


def _named(batch: pa.RecordBatch, names: Mapping[str, Names]) -> pa.RecordBatch:
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    for name in columns.keys() & names.keys():
        column, found = columns[name], names[name].of(_numbers(columns[name]))
        columns[name] = pa.ListArray.from_arrays(_offsets(column), found) if pa.types.is_list(column.type) else found
    return pa.record_batch(columns)


def write_table(numbered: Iterator[pa.RecordBatch], names: Mapping[str, Names], path: Path) -> None:
    """Write at least one batch, which may be empty. The columns in `names` hold numbers that stand for those.

    Arrow encodes a file on one thread, so that thread does nothing else: others make the batches and write the bytes.
    """
    size, text = 2 * batch_bytes(path), path.suffix.lower() == ".csv"
    named = (_named(batch[low:high], names) for batch in numbered for low, high in pairwise(_cuts(batch, names, size)))
    with closing(made_ahead((_as_text(each) if text else each for each in named), 2)) as batches:
        first, open_writer = next(batches), pyarrow.csv.CSVWriter if text else _parquet_writer
        with writing_behind(path) as sink, open_writer(sink, first.schema) as writer:
            for batch in filter(len, chain([first], batches)):
                writer.write_batch(batch)


def _parquet_writer(sink: pa.NativeFile, schema: pa.Schema) -> pyarrow.parquet.ParquetWriter:
    leaves = {each.name: each.name + ".list.element" * pa.types.is_list(each.type) for each in schema}
    return pyarrow.parquet.ParquetWriter(
        sink,
        schema,
        use_dictionary=REPEATING,
        # The writer holds each batch's statistics to the end, and those of text are as long as the text.
        write_statistics=[each.name for each in schema if pa.types.is_primitive(each.type)],
        compression={leaf: "none" if name in INCOMPRESSIBLE else "snappy" for name, leaf in leaves.items()},
        write_batch_size=VALUES_AT_ONCE,
    )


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

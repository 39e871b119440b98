"""Parquet files, read a page at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from outcrop.pipeline.base.sizes import KIB, ceil_div, ranges
from outcrop.pipeline.stage import InputError
from outcrop.stages.io.formats.table import BYTES_PER_CELL, Batch, Part, Table

FIRST_ROWS = 256
TEXT_COPIES = 4  # as it is decoded, in a buffer that doubles, and then converted
VIEWS = (pa.ListViewArray, pa.LargeListViewArray)
LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray, *VIEWS)
BYTES = (pa.BinaryArray, pa.LargeBinaryArray, pa.BinaryViewArray)


def normalised(cells: pa.Array) -> pa.Array:
    """Arrow stores one kind of value in several ways. Return the simplest: no dictionary, view or extension."""
    if isinstance(cells, pa.DictionaryArray):
        return normalised(cells.dictionary).take(cells.indices)
    if isinstance(cells, pa.ExtensionArray) and cells.type.extension_name.startswith("arrow."):
        return normalised(cells.storage)
    if isinstance(cells, pa.StringViewArray):
        return cells.cast(pa.large_string())
    if type(cells) in BYTES:  # Hive and Impala do not mark their text as text
        texts = (value if value is None else value.decode(errors="backslashreplace") for value in cells.to_pylist())
        return pa.array(texts, pa.large_string())
    if type(cells) in LISTS:
        values = normalised(cells.flatten())
        if values.type != cells.type.value_type or isinstance(cells, VIEWS):
            lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
            offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
            return pa.LargeListArray.from_arrays(offsets, values, mask=cells.is_null())
    return cells


def _batch_rows(file: pq.ParquetFile, groups: range, names: list[str], rows: int) -> Iterator[int]:
    """Yield for each row group how many rows take no more memory than `rows` with short cells would.

    The stored size shows how long text is, unless a dictionary holds it only once; so the first rows are measured too.
    """
    columns = enumerate(map(file.schema.column, range(file.metadata.num_columns)))
    texts = {at: each.path for at, each in columns if each.path in names and each.physical_type == "BYTE_ARRAY"}
    head = file.iter_batches(FIRST_ROWS, groups, [*texts.values()], use_threads=False) if texts and groups else ()
    seen = sum(
        normalised(cells).nbytes / len(cells) for batch in islice(filter(len, head), 1) for cells in batch.columns
    )
    for group in map(file.metadata.row_group, groups):
        stored = sum(group.column(at).total_uncompressed_size for at in texts) / max(1, group.num_rows)
        usual = BYTES_PER_CELL * len(names)
        yield max(1, int(rows * usual / max(usual, TEXT_COPIES * max(seen, stored))))


class ParquetTable(Table):
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as file:
            self.names = file.schema_arrow.names
            indexes = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
            self._groups = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        self.rows = sum(self._groups)
        # pandas puts a named index after the columns; or, if it counts evenly, in the metadata alone.
        self._counted: dict[str, range] = {}
        for each in indexes:
            if isinstance(each, dict) and each["name"] and each["name"] not in self.names:
                span = range(each["start"], each["stop"], each["step"])
                if len(span) == self.rows:
                    self._counted[str(each["name"])] = span
        self.names += list(self._counted)
        unnamed = all(str(each).startswith(("{", "__index_level_")) for each in indexes)
        self.reordered = bool(self._counted) or not unnamed

    @contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        try:
            # With a buffer size, Arrow reads a page at a time and not a whole row group.
            with pq.ParquetFile(self.path, buffer_size=64 * KIB, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{self.path} is not a whole Parquet file ({error}). Export or copy it again.") from error

    def parts(self, count: int) -> list[Part | None]:
        return list(ranges(0, len(self._groups), max(1, ceil_div(len(self._groups), count))))

    def row_groups(self) -> list[tuple[Part, int]]:
        return [((at, at + 1), rows) for at, rows in enumerate(self._groups)]

    def batches(self, columns: Sequence[int], rows: int, part: Part | None = None) -> Iterator[Batch]:
        low, high = part or (0, len(self._groups))
        first, names = sum(self._groups[:low]), [self.names[column] for column in columns]
        if len(set(self.names)) < len(self.names) and any(self.names.count(name) > 1 for name in names):
            raise InputError(f"{self.path} has several columns of one name. Rename them.")
        stored = [name for name in dict.fromkeys(names) if name not in self._counted] or self.names[:1]
        with self._opened() as file:
            for group, size in enumerate(_batch_rows(file, range(low, high), stored, rows), low):
                for batch in file.iter_batches(size, [group], stored, use_threads=False):
                    yield first, [self._column(batch, name, first) for name in names]
                    first += batch.num_rows

    def _column(self, batch: pa.RecordBatch, name: str, first: int) -> pa.Array:
        if name in self._counted:
            return pa.array(self._counted[name][first : first + len(batch)], pa.int64())
        return normalised(batch.column(name))

    def fingerprint(self, columns: Sequence[int]) -> str | None:
        """Hash the columns' stored bytes, which adding or changing another column leaves as they are."""
        names = [self.names[column] for column in columns]
        if self._counted.keys() & names:
            return None
        with self._opened() as file, self.path.open("rb") as stored:
            schema, wanted = file.schema_arrow, set(names)
            running = xxhash.xxh3_128(repr([(column, schema.field(column)) for column in columns]).encode())
            paths = [file.schema.column(leaf).path for leaf in range(file.metadata.num_columns)]
            leaves = [at for at, path in enumerate(paths) if path in wanted or path.rsplit(".", 2)[0] in wanted]
            for group in map(file.metadata.row_group, range(file.num_row_groups)):
                for chunk in map(group.column, leaves):
                    stored.seek(chunk.dictionary_page_offset or chunk.data_page_offset)
                    for low, high in ranges(0, chunk.total_compressed_size, 256 * KIB):
                        running.update(stored.read(high - low))
        return running.hexdigest() if len(leaves) == len(wanted) else None

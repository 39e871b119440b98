"""Open a file, a folder or a glob with the reader of its format."""

from collections.abc import Sequence
from pathlib import Path

from outcrop.pipeline.base.errors import InputError
from outcrop.stages.io.formats.array import Array, ArrayTable
from outcrop.stages.io.formats.file_keys import ARRAYS, File
from outcrop.stages.io.formats.joined import JoinedTable
from outcrop.stages.io.formats.npy import NpyFile
from outcrop.stages.io.formats.npz import SparseFile, SparseTable, open_npz
from outcrop.stages.io.formats.parquet import ParquetTable
from outcrop.stages.io.formats.table import Expected, Promise, Table
from outcrop.stages.io.text.layout import continue_layout, find_layout
from outcrop.stages.io.text.quotes import Quoting
from outcrop.stages.io.text.text_table import TextTable


def _only_file(file: File) -> Path:
    first, *others = file.files()
    if others:
        raise InputError(
            f"{file.path} has {len(others) + 1} files. Only Parquet and text can come in several: name one."
        )
    return first


def open_array(file: File) -> Array | SparseFile:
    if file.kind == "zarr":
        from outcrop.stages.io.formats.zarr_array import ZarrArray

        return ZarrArray.open(file.path / (file.array or ""))
    path = _only_file(file)
    if file.dtype and file.shape:
        return NpyFile.raw(path, file.dtype, file.shape)
    return NpyFile.open(path) if file.kind == "npy" else open_npz(path, file.array)


def open_table(file: File, expected: Expected, promised: Promise | None = None) -> Table:
    if file.kind in ARRAYS:
        array = open_array(file)
        return SparseTable(array) if isinstance(array, SparseFile) else ArrayTable(array)
    paths = file.files()
    if file.kind == "parquet":
        return join_tables(file, list(map(ParquetTable, paths)))
    tables: list[TextTable] = []
    quoting = None
    for path in paths:
        layout = continue_layout(path, tables[0].layout, expected) if tables else find_layout(path, file, expected)
        if layout:
            quoting = quoting or Quoting(layout.delimiter, files=paths)
            tables.append(TextTable(path, layout, not expected.id_columns, quoting))
    return join_tables(file, tables, promised)


def join_tables(file: File, tables: Sequence[Table], promised: Promise | None = None) -> Table:
    if not tables:
        raise InputError(f"{file.path} is empty. Check the path and the export.")
    whole = len(tables) == 1 and tables[0].path.parent == file.root
    table = tables[0] if whole else JoinedTable(file.path, file.root, tables)
    if promised:
        table.promised, table.rows = promised, promised.rows
    return table

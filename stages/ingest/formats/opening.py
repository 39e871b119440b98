"""Open a file, a folder or a glob with the reader of its format."""

from pathlib import Path

from outcrop.pipeline.errors import InputError
from outcrop.stages.ingest.formats.array import Array, ArrayTable
from outcrop.stages.ingest.formats.joined import JoinedTable
from outcrop.stages.ingest.formats.layout import continue_layout, find_layout
from outcrop.stages.ingest.formats.npy import NpyFile
from outcrop.stages.ingest.formats.npz import SparseFile, SparseTable, open_npz
from outcrop.stages.ingest.formats.parquet import ParquetTable
from outcrop.stages.ingest.formats.table import Expected, Table
from outcrop.stages.ingest.formats.text import TextTable
from outcrop.stages.ingest.keys import ARRAYS, File


def only_file(file: File) -> Path:
    first, *others = file.files()
    if others:
        raise InputError(
            f"{file.path} has {len(others) + 1} files. Only Parquet and text can come in several: name one."
        )
    return first


def open_array(file: File) -> Array | SparseFile:
    if file.kind == "zarr":
        from outcrop.stages.ingest.formats.zarr_array import ZarrArray

        return ZarrArray.open(file.path / (file.array or ""))
    path = only_file(file)
    if file.dtype and file.shape:
        return NpyFile.raw(path, file.dtype, file.shape)
    return NpyFile.open(path) if file.kind == "npy" else open_npz(path, file.array)


def open_table(file: File, expected: Expected, promised: tuple[int, str] | None = None) -> Table:
    """`promised` is a count of rows that one text file must have, and who states it."""
    if file.kind in ARRAYS:
        array = open_array(file)
        return SparseTable(array) if isinstance(array, SparseFile) else ArrayTable(array)
    paths = file.files()
    tables: list[Table] = []
    if file.kind == "parquet":
        tables += map(ParquetTable, paths)
    else:
        first = None
        for path in paths:
            layout = continue_layout(path, first, expected) if first else find_layout(path, file, expected)
            if layout:
                first = first or layout
                tables.append(TextTable(path, layout, not expected.id_columns, promised))
    if not tables:
        raise InputError(f"{file.path} is empty. Check the path and the export.")
    whole = len(paths) == 1 and (paths == [file.path] or paths[0].parent == file.root)
    return tables[0] if whole else JoinedTable(file.path, file.root, tables)

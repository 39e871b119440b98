"""Open a file, a folder or a glob with the reader of its format.

To add a format, write a `Table` or an `Array` for it in `formats/`, add its name to `Format` in `formats/file_keys.py`,
and give it a row in `READERS`.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from outcrop.pipeline.stage import InputError
from outcrop.stages.io.formats.array import Array, ArrayTable
from outcrop.stages.io.formats.file_keys import File, Format, first_bytes
from outcrop.stages.io.formats.joined import JoinedTable
from outcrop.stages.io.formats.npy import NpyFile
from outcrop.stages.io.formats.npz import SparseFile, SparseTable, open_npz
from outcrop.stages.io.formats.parquet import ParquetTable
from outcrop.stages.io.formats.table import Expected, Promise, Table
from outcrop.stages.io.text.text_table import open_text


class Reader(NamedTuple):
    """A format holds either `tables`, one in each file, or one `array`."""

    tables: Callable[[File, Expected], Sequence[Table]] | None = None
    array: Callable[[File], Array | SparseFile] | None = None
    suffixes: tuple[str, ...] = ()
    magic: bytes | None = None  # its first five bytes


def _only_file(file: File) -> Path:
    first, *others = file.files()
    if others:
        raise InputError(
            f"{file.path} has {len(others) + 1} files. Only Parquet and text can come in several: name one."
        )
    return first


def _open_zarr(file: File) -> Array:
    from outcrop.stages.io.formats.zarr_array import ZarrArray

    return ZarrArray.open(file.path / (file.array or ""))


TEXT = Reader(open_text)
READERS: dict[Format, Reader] = {
    **dict.fromkeys(("csv", "tsv", "whitespace", "mtx"), TEXT),
    "parquet": Reader(
        lambda file, _: list(map(ParquetTable, file.files())),
        suffixes=(".parquet", ".parq", ".pq"),
        magic=b"PAR1\x15",  # text may start with PAR1, which is a gene; in Parquet, the tag of a Thrift field follows
    ),
    "npy": Reader(array=lambda file: NpyFile.open(_only_file(file)), suffixes=(".npy",), magic=b"\x93NUMP"),
    "npz": Reader(array=lambda file: open_npz(_only_file(file), file.array), suffixes=(".npz",)),
    "zarr": Reader(array=_open_zarr),
    "raw": Reader(array=lambda file: NpyFile.raw(_only_file(file), file.dtype or "", file.shape or ())),
}
FOREIGN = {
    "a pickle, which could run code and is never loaded": (".pt", ".pth", ".pkl", ".pickle", ".gpickle"),
    "not a format that is read": (".xlsx", ".xls", ".ods", ".json", ".jsonl", ".graphml", ".gml", ".gexf"),
    "an archive that is not read": (".zip", ".tar", ".tgz", ".xz"),
}


class EmptyFileError(InputError):
    """A table has neither a header nor a row."""


def reader_of(file: File) -> Reader:
    """Go by the recipe's keys, then by the first file's name, then by its first bytes. Anything else is text."""
    if file.dtype or file.format or file.is_zarr():
        return READERS["raw" if file.dtype else file.format or "zarr"]
    path = file.files()[0]
    known = [reader for reader in READERS.values() if path.suffix.lower() in reader.suffixes]
    known = known or [reader for reader in READERS.values() if reader.magic and reader.magic == first_bytes(path)]
    for cause, suffixes in FOREIGN.items():
        if not known and path.suffix.lower() in suffixes:
            raise InputError(f"{path} is {cause}. Save its contents as CSV, Parquet or .npy.")
    return known[0] if known else TEXT


def open_array(file: File) -> Array | SparseFile:
    read = reader_of(file).array
    assert read, "the file holds a table"
    return read(file)


def open_table(file: File, expected: Expected, promised: Promise | None = None) -> Table:
    if read := reader_of(file).tables:
        return join_tables(file, read(file, expected), promised)
    array = open_array(file)
    return ArrayTable(array) if isinstance(array, Array) else SparseTable(array)


def open_bare_table(file: File) -> Table | None:
    """Open a table that stands for an array: the recipe says so by `header`, or it is one typed column with no name."""
    if file.header is None and reader_of(file) is TEXT:
        return None
    table = open_table(file, Expected(0))
    return table if file.header is not None or table.names == [""] else None


def join_tables(file: File, tables: Sequence[Table], promised: Promise | None = None) -> Table:
    if not tables:
        raise EmptyFileError(f"{file.path} is empty. Check the path and the export.")
    whole = len(tables) == 1 and tables[0].path.parent == file.root
    table = tables[0] if whole else JoinedTable(file.path, file.root, tables)
    if promised:
        table.promised, table.rows = promised, promised.rows
    return table

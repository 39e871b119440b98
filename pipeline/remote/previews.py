"""A sparse local file of a remote one's size, which holds only the places at which its format describes it."""

import os
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from outcrop.pipeline.base.sizes import KIB, MIB
from outcrop.pipeline.remote.files import Entry, Remote

END_BYTES = 256 * KIB
# Of a sample: the start of the file, and in Parquet each column's first pages in the row groups of the first rows.
SAMPLE_BYTES, COLUMN_BYTES, SAMPLE_ROWS = 32 * MIB, 4 * MIB, 1 << 14


def make_sparse(path: Path, size: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.truncate(size)


def _column_starts(path: Path) -> Iterator[tuple[int, int]]:
    import pyarrow.parquet

    with suppress(pyarrow.ArrowException, OSError):  # whoever reads it says what is wrong
        metadata, rows = pyarrow.parquet.read_metadata(path), 0
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            for chunk in map(group.column, range(group.num_columns)):
                start = chunk.dictionary_page_offset or chunk.data_page_offset
                yield start, min(start + chunk.total_compressed_size, chunk.data_page_offset + COLUMN_BYTES)
            if (rows := rows + group.num_rows) >= SAMPLE_ROWS:
                return


def download_headers(remote: Remote, name: str, entry: Entry, path: Path, sample: bool = False) -> None:
    """Fill in a file that `make_sparse` made. A `sample` also has enough for the first rows."""
    size, head = path.stat().st_size, SAMPLE_BYTES if sample else END_BYTES
    head = size if size <= head + END_BYTES else head
    with path.open("r+b") as file:

        def fill(start: int, stop: int) -> None:
            file.seek(start := max(head, start))
            file.writelines(remote.blocks(name, entry, start, min(stop, size)))
            file.flush()

        file.writelines(remote.blocks(name, entry, 0, head))
        file.flush()
        if head == size or (magic := os.pread(file.fileno(), 4, 0)) not in (b"PAR1", b"PK\3\4"):
            return
        fill(size - END_BYTES, size)
        if magic == b"PAR1":  # Parquet ends with the length of its footer
            fill(size - 8 - int.from_bytes(os.pread(file.fileno(), 4, size - 8), "little"), size - END_BYTES)
            for span in list(_column_starts(path)) if sample else ():
                fill(*span)
        else:
            with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
                for member in archive.infolist():
                    fill(member.header_offset, member.header_offset + (COLUMN_BYTES if sample else END_BYTES // 4))

"""Delimited text, parsed by DuckDB, strictly and with every cell as text.

DuckDB is asked for the delimiter alone. Left to choose where the table starts, it takes a row of the wrong length for
the end of a title and drops all before it without a word.
"""

import csv
import glob
import io
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from outcrop.pipeline.errors import InputError
from outcrop.pipeline.sizes import KIB
from outcrop.stages.ingest.tables import Batch, Part, Table

HEAD_ROWS = 200  # the table must start within these
MAX_LINE_BYTES = 64 * KIB
NUMBER = re.compile(r"[-+]?\.?\d[\d.,]*([eE][-+]?\d+)?")
COMMENT = ("#", "%")
# Under a memory limit, DuckDB drops the buffers that it has read.
SETTINGS = {
    "threads": 1,
    "memory_limit": "32MiB",
    "temp_directory": "",
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
}


class DelimitedTable(Table):
    typed = False

    def __init__(self, path: Path, header: bool | None, known_names: Collection[str], least_columns: int) -> None:
        self.path = path
        with self._connection() as connection:
            query = "SELECT Delimiter FROM sniff_csv(?, quote = '\"', escape = '\"', null_padding = true, "
            query += "strict_mode = false, sample_size = 2048, buffer_size = ?, max_line_size = ?)"
            arguments = [glob.escape(str(path)), 4 * MAX_LINE_BYTES, MAX_LINE_BYTES]
            self._delimiter = connection.execute(query, arguments).fetchall()[0][0]
        self.decimal_comma = self._delimiter == ";"

        head = list(islice(self._rows(0), HEAD_ROWS))
        if not head:
            raise InputError(f"{path} is empty. Check the path and the export.")
        named = (row for row in head if sum(cell.lower() in known_names for cell in row[1]) >= least_columns)
        named_row = next(named, None) if header is not False else None
        # Above the table there may be comments, and titles, which fill one cell where the table has several.
        rows = [row for row in head if not row[1][0].startswith(COMMENT)] or head
        filled = (row for row in rows if sum(map(bool, row[1])) > 1)
        first = next(filled, rows[0])
        if named_row and not any(_is_data(cells, least_columns) for line, cells in rows if line < named_row[0]):
            first, header = named_row, True
        self.header_is_guess = header is None and not _is_data(first[1], least_columns)
        header = self.header_is_guess if header is None else header
        if not header:
            first = rows[0]

        self.header_line, cells = first
        self.names = cells if header else [""] * len(cells)
        self._skipped = [line for line, _ in head if line < self.header_line]
        self._skip = self.header_line - (not header)

    @contextmanager
    def _connection(self) -> Iterator[duckdb.DuckDBPyConnection]:
        try:
            with duckdb.connect(config=SETTINGS) as connection:  # type: ignore[arg-type]
                connection.execute("SET enable_progress_bar = false; SET streaming_buffer_size = '64KiB'")
                yield connection
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            raise self._explained(str(error)) from error

    def _explained(self, message: str) -> InputError:
        line = re.search(r"CSV Error on Line: (\d+)", message)
        where = f"{self.path}, line {line[1]}" if line else str(self.path)
        if counts := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", message):
            return InputError(f"{where}: {counts[2]} cell(s) where the table has {counts[1]}. Mend or remove the row.")
        if "unicode" in message.lower():
            return InputError(f"{where}: the text is not UTF-8. Save the file as UTF-8.")
        cause = (message.split("Possible ")[0].strip().splitlines() or [""])[-1 if line else 0].strip(". ")
        return InputError(
            f"{where}: cannot be read as delimited text ({cause}). Check that quotes close, that all lines end alike "
            f"and are under {MAX_LINE_BYTES // KIB} KiB, and that `format` is right."
        )

    def _rows(self, skip: int) -> Iterator[tuple[int, list[str]]]:
        """Yield each row that is not blank with its line, which DuckDB does not tell."""
        try:
            with io.TextIOWrapper(pa.input_stream(self.path), "utf-8-sig", newline="") as text:
                reader = csv.reader(text, delimiter=self._delimiter, skipinitialspace=True)
                for row in reader:
                    cells = [cell.strip(" ") for cell in row]
                    if reader.line_num > skip and any(cells):
                        yield reader.line_num, cells
        except (UnicodeError, csv.Error, OSError) as error:
            raise self._explained(f"{type(error).__name__}: {error}") from error

    def _read(self, columns: Sequence[int], rows: int, part: Part | None) -> Iterator[Batch]:
        names = [f"c{column}" for column in range(len(self.names))]
        # Blank rows are left out. The first test passes nearly all others, and is far quicker than the second.
        query = f"""
            SELECT {", ".join(names[column] for column in columns)}
            FROM read_csv(?, auto_detect = false, header = false, quote = '"', escape = '"', hive_partitioning = false,
                          delim = ?, skip = ?, columns = ?, buffer_size = ?, max_line_size = ?)
            WHERE c0 >= '!' OR trim(concat({", ".join(names)}), ' ') <> ''
        """
        types = dict.fromkeys(names, "VARCHAR")
        arguments = [
            glob.escape(str(self.path)),
            self._delimiter,
            self._skip,
            types,
            2 * MAX_LINE_BYTES,
            MAX_LINE_BYTES,
        ]
        first = 0
        with self._connection() as connection:
            for batch in connection.sql(query, params=arguments).to_arrow_reader(rows):
                yield first, [_trimmed(cells) for cells in batch.columns]
                first += batch.num_rows

    def place(self, row: int) -> str:
        line, _ = next(islice(self._rows(self._skip), row, None))
        return f"{self.path}, line {line}"

    def remarks(self) -> list[str]:
        lines = ", ".join(map(str, self._skipped))
        return [f"{self.path.name}: skipped the title or comment on line(s) {lines}"] if lines else []


def _trimmed(cells: pa.Array) -> pa.Array:
    cells = pc.ascii_trim(cells, " ")
    blank = pc.equal(cells, "")
    return pc.if_else(blank, None, cells) if blank.true_count else cells


def _is_data(cells: list[str], id_columns: int) -> bool:
    return any(NUMBER.fullmatch(cell) for cell in cells[:id_columns])

"""Several files as one table. Folders named `key=value`, as Spark's `partitionBy` writes them, add columns."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from outcrop.pipeline.base.files import digest
from outcrop.pipeline.stage import InputError
from outcrop.stages.io.formats.table import BY_LINE, Batch, Part, Table

FILE_SHIFT = 40  # text has no known length, so a part numbers its rows from its first file's index << 40
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def _folder_values(file: Path, root: Path) -> dict[str, str | None]:
    pairs = (name.split("=", 1) for name in file.relative_to(root).parts[:-1] if "=" in name)
    return {unquote(key): None if value == HIVE_NULL else unquote(value) for key, value in pairs}


class JoinedTable(Table):
    def __init__(self, path: Path, root: Path, tables: Sequence[Table]) -> None:
        first, self._tables = tables[0], tables
        self._values = [_folder_values(table.path, root) for table in tables]
        keys = [key for key in self._values[0] if key not in first.names]
        self.path, self.names, self.rows = path, [*first.names, *keys], sum(table.rows for table in tables)
        self.counted, self.typed = first.counted, first.typed
        self.reordered, self.layout = first.reordered, first.layout
        self.working_bytes = max(table.working_bytes for table in tables)
        for table, values in zip(tables, self._values, strict=True):
            if sorted(table.names) != sorted(first.names) or values.keys() != self._values[0].keys():
                raise InputError(
                    f"{table.path} has the columns {[*table.names, *values]}, and {first.path} has {self.names}. "
                    "Name files of one table only."
                )
        spelt = {key: [values[key] for values in self._values] for key in keys}
        whole = {key for key in spelt if all(text is None or _is_whole(text) for text in spelt[key])}
        self._types = {key: pa.int64() if self.typed and key in whole else pa.string() for key in keys}

    def files(self) -> Sequence[Table]:
        return self._tables

    def parts(self, count: int) -> list[Part | None]:
        """Small files share a part, and a large one has several."""
        if self.promised:  # one reader has to count all the rows
            return [None]
        parts: list[Part] = []
        each, before, last = max(1, self.rows) / count, 0, -1
        for at, table in enumerate(self._tables):
            own = list(filter(None, table.parts(max(1, round(table.rows / each)))))
            share = int((before + table.rows / 2) / each)
            if len(own) > 1:
                parts += [(at, at + 1, *part) for part in own]
            else:
                parts.append((parts.pop()[0] if share == last else at, at + 1))
            before, last = before + table.rows, -1 if len(own) > 1 else share
        return [*parts]

    def row_groups(self) -> list[tuple[Part, int]]:
        each = [table.row_groups() for table in self._tables]
        if self.promised or not all(each):
            return []
        return [((at, at + 1, *part), rows) for at, groups in enumerate(each) for part, rows in groups]

    def _own(self, table: Table, columns: Sequence[int]) -> list[int]:
        """Return where a file has those of the columns that are in the files."""
        names = self._tables[0].names
        inside = [column for column in columns if column < len(names)]
        return inside if table.names == names else [table.names.index(names[column]) for column in inside]

    def batches(self, columns: Sequence[int], rows: int, part: Part | None = None) -> Iterator[Batch]:
        low, high, *inside = part or (0, len(self._tables))
        first, stored = low << FILE_SHIFT, len(self._tables[0].names)
        for table, values in zip(self._tables[low:high], self._values[low:high], strict=True):
            added = [pa.scalar(values[key], pa.string()).cast(to) for key, to in self._types.items()]
            for row, cells in table.batches(self._own(table, columns) or [0], rows, tuple(inside) or None):
                first = (low << FILE_SHIFT) + row if inside else first
                count, own = len(cells[0]), iter(cells)
                yield first, [next(own) if at < stored else pa.repeat(added[at - stored], count) for at in columns]
                first += count
        if self.promised:
            self.promised.check(self.path, first)

    def count(self, most: int) -> int:
        found = 0
        for table in self._tables:
            found += table.count(most - found) if found < most else 0
        return found

    def place(self, row: int) -> str:
        start, row = divmod(row, 1 << FILE_SHIFT)
        for table in self._tables[start:-1]:
            if row >= BY_LINE or row < (found := table.count(row + 1)):
                return table.place(row)
            row -= found
        return self._tables[-1].place(row)

    def remarks(self) -> list[str]:
        return [remark for table in self._tables for remark in table.remarks()]

    def fingerprint(self, columns: Sequence[int]) -> str | None:
        hashes = [table.fingerprint(self._own(table, columns)) for table in self._tables]
        return digest([hashes, self._values, list(columns)]) if all(hashes) else None


def _is_whole(text: str) -> bool:
    return text.removeprefix("-").isdecimal() and len(text) < 19 and str(int(text)) == text

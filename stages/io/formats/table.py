"""The interface of a table in a file: its columns by name, and batches of them as Arrow arrays."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from outcrop.pipeline.stage import InputError, suggest

BYTES_PER_CELL = 96  # a cell of a batch, and the copies made while converting it
READER_ROOM = 24 << 20  # with less, a thread's batches are so short that it mostly waits for Python's lock
HEAD_CELLS, HEAD_BYTES = 1 << 14, 2 << 20
BY_LINE = 1 << 39  # a later piece of a text numbers its rows from this plus the lines above it

T = TypeVar("T")
Batch = tuple[int, list[pa.Array]]  # the number of its first row, and the columns asked for
Part = tuple[int, ...]  # a range of rows, row groups, pieces or files; and perhaps a part of its one file

pa.array(np.zeros(1))  # Arrow imports pandas, if installed, at its first conversion; let that precede the budget


@dataclass(frozen=True)
class Expected:
    """What the caller expects of a table. It helps to find the header of a text file."""

    id_columns: int  # how many of the first columns hold ids; with none, a row of empty cells is a row
    is_header: Callable[[list[str]], bool] = lambda cells: False


class Promise(NamedTuple):
    """How many rows a table has, as stated above them or in another file."""

    rows: int
    origin: str  # where it is stated, in words for an error
    or_more: bool = False
    other: int | None = None  # a second count that is accepted too

    def check(self, path: Path, found: int) -> None:
        counts = (count for count in (self.rows, self.other) if count is not None)
        if not any(found >= count if self.or_more else found == count for count in counts):
            raise InputError(
                f"{path} has {found:,} rows, and {self.origin} says {self.rows:,}. Copy it again, or mend the count."
            )


@dataclass(frozen=True)
class Layout:
    """What the first lines of a text file show."""

    delimiter: str
    names: list[str]
    skip: int  # lines above the first row, the header included
    header_line: int = 0
    header_is_guess: bool = False  # the first row holds no known name, and was taken for a header all the same
    header_is_doubtful: bool = False  # it is a guess, and the rows below it look no different
    header_could_be_a_row: bool = False  # so a later row like it is data, and no repeat of the header
    starts_counting: bool = False  # the first row is `0,1,2`, and was taken for data though it could be a header
    all_marked_are_comments: bool = False  # the ids are numbers, so `#7` is no id
    shows_decimal_commas: bool = False  # so a point may mark thousands
    row_bytes: int = 16

    @property
    def allows_decimal_commas(self) -> bool:
        return self.delimiter == ";"


class Table:
    path: Path
    names: list[str]  # one for each column; empty where the file gives none
    rows: int  # a guess, unless `counted`
    counted = True
    promised: Promise | None = None  # a text table checks its count of rows against it, once read to its end
    working_bytes = 0  # the memory that reading takes, however small the batches are
    reordered = False  # pandas moved a named index behind the other columns
    typed = True  # False where every cell is text, which may spell a number
    layout = Layout("", [], 0)  # of text; in any other format, it says nothing

    def files(self) -> Sequence["Table"]:
        return [self]

    def parts(self, count: int) -> list[Part | None]:
        """Cut the table, in order, into about `count` parts that can be read side by side."""
        return [None]

    def row_groups(self) -> list[tuple[Part, int]]:
        """Return the smallest parts, each with the most rows that it can have; or none, if that is not known."""
        return []

    def for_threads(self, readers: int, room: int) -> list[tuple[Part | None, int]]:
        """Share the table and the room among about `readers` threads, or fewer. One's working bytes are extra."""
        parts = self.parts(max(1, min(readers, room // (READER_ROOM + 2 * self.working_bytes)))) or [None]
        return [(part, (room + self.working_bytes) // len(parts) - self.working_bytes) for part in parts]

    def batches(self, columns: Sequence[int], rows: int, part: Part | None = None) -> Iterator[Batch]:
        """Yield at most `rows` at a time. In a part, the rows' numbers are good only for `place`."""
        raise NotImplementedError

    def end_to_end(self, columns: Sequence[int], rows: int, part: Part | None = None) -> Iterator[tuple[int, pa.Array]]:
        """Yield each batch with its columns joined in one array, which is faster to convert than thousands."""
        return ((first, pa.concat_arrays(cells)) for first, cells in self.batches(columns, rows, part))

    def read(self, columns: Sequence[int], room: int, part: Part | None = None) -> Iterator[Batch]:
        return self.batches(columns, max(1, room // (BYTES_PER_CELL * len(columns))), part)

    def head(self, columns: Sequence[int], rows: int) -> list[pa.Array]:
        """Return the first rows of some columns. A few MiB of text end it early."""
        found: list[list[pa.Array]] = []
        size = 0
        batch_rows = min(rows, 64 if self.typed else max(16, HEAD_CELLS // len(self.names)))
        for first, batch in self.batches(columns, batch_rows):
            if found and [cells.type for cells in batch] != [cells.type for cells in found[0]]:
                break
            found.append(batch)
            size += sum(cells.nbytes for cells in batch)
            if first + len(batch[0]) >= rows or size > HEAD_BYTES:
                break
        return [pa.concat_arrays(parts)[:rows] for parts in zip(*found, strict=True)] or [pa.nulls(0)] * len(columns)

    def count(self, most: int) -> int:
        """Count the rows, up to `most`."""
        return min(self.rows, most)

    def count_all(self, room: int) -> int:
        """Count the rows by reading them."""
        return sum(len(cells) for _, (cells,) in self.read([0], room))

    def place(self, row: int) -> str:
        """Say where a row is, for an error."""
        return f"{self.path}, row {row} (from 0)"

    def cell_place(self, column: int, first: int, at: int) -> str:
        """Say where a cell of the batch that begins at row `first` is."""
        return f"{self.place(first + at)}, {self.describe(column)}"

    def remarks(self) -> list[str]:
        """Say what was left out above the table. Reading notes what it leaves out further down."""
        return []

    def fingerprint(self, columns: Sequence[int]) -> str | None:
        """Hash some columns alone, if that can be done without decoding them."""
        return None

    def row_numbers(self) -> list[int]:
        """Return the columns that hold a data frame's unnamed index."""
        spelt = enumerate(self.names) if any(self.names) else ()
        return [at for at, name in spelt if re.fullmatch(r"__index_level_\d+__|Unnamed: 0", name) or not (name or at)]

    def find(self, *names: str) -> int | None:
        """Return the column with one of these names, in any case."""
        found = [index for index, name in enumerate(self.names) if name.lower() in names]
        if len(found) > 1:
            raise InputError(
                f"{self.path} has several columns named {names[0]!r}. Give a position from 0 in its place."
            )
        return found[0] if found else None

    def column(self, wanted: str | int, key: str) -> int:
        """Return the column that a recipe's `key` names."""
        if isinstance(wanted, int):
            if wanted >= len(self.names):
                raise InputError(
                    f"{self.path} has {len(self.names)} column(s), so none at position {wanted} (from 0) for `{key}`. "
                    "Check the file, or set its `delimiter`."
                )
            return wanted
        found = self.names.index(wanted) if self.names.count(wanted) == 1 else self.find(wanted.lower())
        if found is None:
            named = suggest(wanted, filter(None, self.names[:200]))
            advice = named if any(self.names) else "It has no header, so give a position from 0."
            raise InputError(f"{self.path} has no column {wanted!r} for `{key}`. {advice}")
        return found

    def columns(self, wanted: Iterable[str | int], key: str, taken: Collection[int] = ()) -> list[int]:
        """Like `column`, but also for ranges, `first..last`, and patterns with `*`, which leave out those `taken`."""
        found: list[int] = []
        for item in wanted:
            if isinstance(item, int) or item in self.names or not re.search(r"\*|.\.\..", item):
                found.append(self.column(item, key))
                continue
            if ".." in item:
                ends = (int(end) if end.isdecimal() and end not in self.names else end for end in item.split("..", 1))
                first, last = (self.column(end, key) for end in ends)
                matches = list(range(first, last + 1))
            else:
                pattern = re.compile(".*".join(map(re.escape, re.split(r"\*+", item))), re.IGNORECASE)
                taken = {*taken, *self.row_numbers()}
                matches = [at for at, name in enumerate(self.names) if pattern.fullmatch(name) and at not in taken]
            if not matches:
                raise InputError(f"{self.path} has no column that {item!r} stands for, in `{key}`. Check it.")
            found += matches
        return found

    def name_of(self, column: int) -> str:
        """Return the name that a column has as a feature."""
        return self.names[column] or f"column {column}"

    def describe(self, *columns: int) -> str:
        if len(columns) > 3:
            return f"{len(columns):,} columns, {self.describe(columns[0])} to {self.describe(columns[-1])}"
        return ", ".join(repr(self.names[at]) if self.names[at] else f"column {at}" for at in columns)


def gathered(batches: Iterable[Batch], rows: int, size: int) -> Iterator[Batch]:
    """Join short batches, such as the blocks of a text, while they stay within `rows` and `size` bytes."""
    start, held, count, taken = 0, list[list[pa.Array]](), 0, 0

    def joined() -> Batch:
        return start, held[0] if len(held) == 1 else [pa.concat_arrays(parts) for parts in zip(*held, strict=True)]

    for first, batch in batches:
        more = sum(cells.nbytes for cells in batch)
        alike = held and all(one.type == other.type for one, other in zip(held[0], batch, strict=True))
        if held and not (alike and count + len(batch[0]) <= rows and taken + more <= size):
            yield joined()
            held.clear()
        start, count, taken = (start, count, taken) if held else (first, 0, 0)
        held.append(batch)
        count, taken = count + len(batch[0]), taken + more
    if held:
        yield joined()


def in_row_order(convert: Callable[[int, list[pa.Array]], T], first: int, batch: list[pa.Array]) -> Iterator[T]:
    """Yield what `convert` makes of a batch. If it refuses some rows, yield those above the first, and refuse that one.

    A batch is checked column by column and rule by rule, so its own error would depend on where the batch begins.
    """
    try:
        whole = convert(first, batch)
    except InputError:
        low, high = 0, len(batch[0])
        while high - low > 1:
            middle = (low + high) // 2
            try:
                convert(0, [cells[:middle] for cells in batch])  # the first rows' places are found soonest
                low = middle
            except InputError:
                high = middle
        if low:
            yield convert(first, [cells[:low] for cells in batch])
        convert(first, [cells[:high] for cells in batch])
        raise
    yield whole


def converted(convert: Callable[[int, list[pa.Array]], T], batches: Iterable[Batch]) -> Iterator[T]:
    return (each for batch in batches for each in in_row_order(convert, *batch))


class Columns(NamedTuple):
    table: Table
    columns: list[int]

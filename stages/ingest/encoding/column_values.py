"""A batch of one column, read as each treatment needs it. A value reads alike from text and from any type."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outcrop.pipeline.stage import InputError
from outcrop.stages.io.formats.cells import MISSING_NUMBER, NO, YES, as_numbers, is_list, is_number, is_text
from outcrop.stages.io.formats.number_lists import find_separator, parse_lists
from outcrop.stages.io.formats.table import Table
from outcrop.stages.io.formats.times import as_seconds, typed_seconds, with_dates

END = "\x1f"  # of a tag
LARGEST = 1e90  # beyond it, a number's cube would overflow in a sum; so it counts as missing, as infinity does
MISSING_TEXT = ("", "nan", "NaN", "null", "NULL", r"\N", "<NA>")  # `NA` is a country, and `None` may be an answer
# Among numbers, times, and true and false, these mark a gap too.
GAP_WORDS = [
    *MISSING_TEXT,
    *MISSING_NUMBER,
    "NaT",
    "-",
    "--",
    "?",
    "infinity",
    "-infinity",
    "0000-00-00",
    "0000-00-00 00:00:00",
]
GAP_WORDS += [
    each for word in ("na", "n.a.", "none", "unknown", "missing") for each in (word, word.title(), word.upper())
]
# Databases write these for no time: the starts of 1900 and 1970, and the ends of their ranges, such as the year 9999.
NO_TIMES, REAL_TIMES = (-2_208_988_800, 0), (-6.8e9, 9.2e9)
BRACKETED = r"(?s)^(\[.*\]|\{.*\})$"
ITEM = r"""\s*(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|([^,]+))\s*,?"""  # between brackets: quoted in either way, or bare


def is_gap(texts: pa.Array) -> pa.Array:
    return pc.is_in(texts, pa.array(GAP_WORDS, texts.type))


def spelt(values: pa.Array) -> pa.Array:
    """Spell categories so that 5, 5.0 and "5.0" are one, and True and "true". What marks a gap becomes null."""
    if pa.types.is_floating(values.type) or pa.types.is_decimal(values.type):
        numbers = values.cast(pa.float64()).to_pylist()
        values = pa.array(
            [f"{each:.0f}" if each and each % 1 == 0 else None for each in numbers], pa.string()
        ).fill_null(values.cast(pa.string()))
    texts = pc.utf8_trim_whitespace(values.cast(pa.large_string()))
    if pc.string_is_ascii(texts).false_count:  # macOS writes an accent apart from its letter
        texts = pa.array([text and unicodedata.normalize("NFC", text) for text in texts.to_pylist()], texts.type)
    if pc.match_substring_regex(texts, r"^(-?\d+(\.0+|,0)|True|TRUE|False|FALSE)$").true_count:
        texts = pc.replace_substring_regex(texts, r"^(-?\d+)(\.0+|,0)$", r"\1")
        texts = pc.if_else(pc.match_substring_regex(texts, "(?i)^(true|false)$"), pc.ascii_lower(texts), texts)
    return pc.if_else(pc.is_in(texts, pa.array(MISSING_TEXT, texts.type)), None, texts)


def _coded(values: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct values as text, among which may be nulls and repeats, and which of them each cell has."""
    if pa.types.is_null(values.type) or pa.types.is_float16(values.type):
        values = values.cast(pa.float32())
    coded = pc.dictionary_encode(values, "encode")
    return spelt(coded.dictionary), coded.indices.to_numpy()


@dataclass(frozen=True)
class ColumnValues:
    cells: pa.Array
    table: Table
    column: int
    first: int
    rows: np.ndarray | None = None  # of the batch that begins at `first`, where only some were taken

    def __len__(self) -> int:
        return len(self.cells)

    def take(self, rows: np.ndarray) -> "ColumnValues":
        return replace(self, cells=self.cells.take(rows), rows=rows)

    def place(self, at: int) -> str:
        return self.table.cell_place(self.column, self.first, at if self.rows is None else int(self.rows[at]))

    @contextmanager
    def _advising(self, choices: str = "`category` or `drop`") -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(
                f"{error} Or treat the column otherwise, in `encode.columns` where it is fitted: {choices}."
            ) from None

    def _refuse_lists(self, wanted: str) -> None:
        if pa.types.is_nested(self.cells.type):
            raise InputError(
                f"{self.table.path}: {self.table.describe(self.column)} holds {self.cells.type}, and is encoded as "
                f"{wanted}. Convert the column, or change its treatment in `encode.columns`."
            )

    def _with_nulls(self) -> pa.Array:
        """Return the cells, with nulls for the words that mark a gap."""
        if not is_text(self.cells):
            return self.cells
        texts = pc.utf8_trim_whitespace(self.cells) if self.table.typed else self.cells
        return pc.if_else(gaps, None, texts) if (gaps := is_gap(texts)).true_count else texts

    def numbers(self, width: int = 0) -> np.ndarray:
        """Return float64 with NaN for gaps: one column, or if the cells are lists, `width` of them."""
        with self._advising():
            if width:
                values = self._vectors(width)
            elif pa.types.is_duration(self.cells.type) or pa.types.is_time(self.cells.type):
                values = typed_seconds(self.cells)[:, None]
            else:
                values = as_numbers(self._with_nulls(), self.table, self.place, "the value")[:, None]
        return np.where(huge, np.nan, values) if (huge := np.abs(values) > LARGEST).any() else values

    def _vectors(self, width: int) -> np.ndarray:
        lists, rows = self._with_nulls(), np.full((len(self), width), np.nan)
        if is_text(lists):
            lists = pc.if_else(pc.equal(lists, "[]"), None, lists)
            lists = parse_lists(lists, find_separator(lists.drop_null()[:64]) or ",", self.table, self.place)
        if lists.null_count == len(lists):
            return rows
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy() if is_list(lists) else np.ones(len(self))
        if not is_list(lists) or not np.isin(lengths, (0, width)).all():
            at = int(np.argmax((lengths != width) & (lengths > 0)))
            raise InputError(f"{self.place(at)}: this is no list of {width} numbers, as others are. Mend it.")
        filled = np.flatnonzero(lengths)
        values = as_numbers(lists.flatten(), self.table, lambda at: self.place(filled[at // width]), "the value")
        rows[filled] = values.reshape(-1, width)
        return rows

    def seconds(self, spelling: str) -> np.ndarray:
        self._refuse_lists("a time")
        with self._advising('its form, such as "%d/%m/%Y %H:%M", or `drop`'):
            seconds = as_seconds(self._with_nulls(), self.table, self.place, spelling)
        seconds = with_dates(seconds)
        real = (
            (seconds > REAL_TIMES[0]) & (seconds < REAL_TIMES[1]) & (seconds != NO_TIMES[0]) & (seconds != NO_TIMES[1])
        )
        return seconds if real.all() else np.where(real, seconds, np.nan)

    def flags(self) -> np.ndarray:
        """Return 1, 0 or NaN."""
        if pa.types.is_boolean(self.cells.type):
            return self.cells.cast(pa.float32()).to_numpy(zero_copy_only=False)
        values, codes = self.categories()
        meanings = dict.fromkeys(NO, 0.0) | dict.fromkeys(YES, 1.0) | dict.fromkeys(map(str.lower, GAP_WORDS), np.nan)
        words = pc.utf8_lower(values).fill_null("").to_pylist()
        for code, word in enumerate(words):
            if word not in meanings:
                at = int(np.argmax(codes == code))
                with self._advising():
                    raise InputError(f"{self.place(at)}: {self.cells[at].as_py()!r} is not true or false. Mend it.")
        return np.array([meanings[word] for word in words], np.float32)[codes]

    def categories(self) -> tuple[pa.Array, np.ndarray]:
        self._refuse_lists("one value")
        return _coded(self.cells)

    def tags(self, separator: str) -> tuple[pa.Array, np.ndarray, np.ndarray, np.ndarray]:
        """Return the distinct tags, which of them each item is, the row of each item, and which rows are null."""
        lists = self.cells
        if not is_list(lists):
            self._refuse_lists("tags")
            lists = _split_tags(spelt(lists) if is_number(lists.type) else lists.cast(pa.large_string()), separator)
        items = replace(self, cells=lists.flatten())
        rows = np.repeat(np.arange(len(lists)), pc.list_value_length(lists).fill_null(0).to_numpy())
        return *items.categories(), rows, lists.is_null().to_numpy(zero_copy_only=False)


def _split_tags(texts: pa.Array, separator: str) -> pa.Array:
    """Read `a;b`, and lists as JSON, NumPy and PostgreSQL print them. An empty `separator` is any usual one."""
    texts = pc.if_else(pc.is_in(texts, pa.array(MISSING_TEXT, texts.type)), None, texts)
    marked = pc.replace_substring_regex(texts, re.escape(separator) or "[;|,]", END)
    if (bracketed := pc.match_substring_regex(texts, BRACKETED)).true_count:
        inside = pc.utf8_slice_codeunits(texts, 1, -1)
        spaced = pc.match_substring_regex(inside, r"^[-\d\s]+$")
        inside = pc.if_else(spaced, pc.replace_substring_regex(pc.utf8_trim_whitespace(inside), r"\s+", ","), inside)
        items = pc.replace_substring_regex(inside, ITEM, rf"\1\2\3{END}")
        marked = pc.if_else(bracketed, items, marked)
    return pc.split_pattern(marked, END)

"""A column of times as seconds since 1970. A time that names no zone is taken as UTC."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outcrop.pipeline.stage import InputError
from outcrop.stages.io.formats.cells import CAST_ERRORS, MISSING_NUMBER, as_numbers, first_refused, is_text
from outcrop.stages.io.formats.table import Table

PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
YEAR_FIRST = r"^\d{4}[-/]\d\d[-/]\d\d([T ]\d\d.*)?$"
YEAR_LAST = r"^\d\d?(/\d\d?/\d\d(\d\d)?|[-.]\d\d?[-.]\d{4}|[- ][A-Za-z]{3}[- ]\d\d(\d\d)?)(,? .*)?$"
NUMBER = r"^-?\d+([.,]\d*)?([eE]\+?\d+)?$"
ZONED = r"[T ].*(Z|[-+]\d\d(:?\d\d)?)$"
# From other spellings to the one that Arrow reads: slashes, nanoseconds, BigQuery's `UTC`, Snowflake's blank.
RESPELLINGS = (r"^(\d{4})/(\d\d)/", r"\1-\2-"), (r"(\.\d{6})\d+", r"\1"), (r" ?UTC$", "Z"), (r" (Z|[-+][\d:]+)$", r"\1")


def is_time(kind: pa.DataType) -> bool:
    return pa.types.is_timestamp(kind) or pa.types.is_date(kind)


def typed_seconds(cells: pa.Array) -> np.ndarray:
    """Convert dates, timestamps, times of day or durations. A null becomes NaN."""
    if pa.types.is_date(cells.type):
        cells = cells.cast(pa.timestamp("ms"))
    ticks = cells.view(pa.int64() if cells.type.bit_width == 64 else pa.int32())
    return ticks.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False) / PER_SECOND[cells.type.unit]


def unix_seconds(numbers: np.ndarray) -> np.ndarray:
    """From 1973 on, the size of a Unix time tells whether it counts seconds, or their thousandths and so on."""
    return numbers / np.array([1, 1e3, 1e6, 1e9])[np.searchsorted([1e11, 1e14, 1e17], np.abs(numbers), "right")]


def with_dates(seconds: np.ndarray) -> np.ndarray:
    """Take a number such as 20240301 for that date, and not for a second in August 1970."""
    if not (spelt := (seconds > 19_000_000) & (seconds < 21_000_000)).any():
        return seconds
    (year, rest), seconds = np.divmod(seconds[spelt].astype(np.int64), 10_000), seconds.copy()
    (month, day), start = np.divmod(rest, 100), np.datetime64("0000-01")
    dates = (start + 12 * year + month - 1).astype("datetime64[s]").astype(np.int64) + 86_400 * (day - 1)
    seconds[spelt] = np.where((month >= 1) & (month <= 12) & (day >= 1) & (day <= 31), dates, seconds[spelt])
    return seconds


def _iso_seconds(texts: pa.Array) -> np.ndarray | None:
    try:
        head = texts[:64].cast(pa.timestamp("us"))  # first, since Arrow takes long over many cells that it refuses
        return typed_seconds(texts.cast(head.type))
    except CAST_ERRORS:
        pass
    for pattern, replacement in RESPELLINGS:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    zoned = pc.match_substring_regex(texts, ZONED)
    try:
        local = pc.if_else(zoned, None, texts).cast(pa.timestamp("us"))
        return np.fmax(*map(typed_seconds, (local, pc.if_else(zoned, texts, None).cast(pa.timestamp("us", "UTC")))))
    except CAST_ERRORS:
        return None


def as_seconds(
    cells: pa.Array,
    table: Table,
    place: Callable[[int], str],
    spelling: str = "",
    of_numbers: Callable[[np.ndarray], np.ndarray] = unix_seconds,
) -> np.ndarray:
    """Return float64, with NaN for a missing value. Text is ISO 8601, a number, or as `spelling` tells `strptime`."""
    if pa.types.is_temporal(cells.type):
        return typed_seconds(cells)
    if not (is_text(cells) or spelling):
        return of_numbers(as_numbers(cells, table, place, "the time"))
    texts = pc.utf8_trim_whitespace(cells.cast(pa.large_string()))
    texts = pc.if_else(pc.is_in(texts, pa.array([*MISSING_NUMBER, "NaT"], texts.type)), None, texts)
    if spelling:
        times = pc.strptime(texts, spelling, "s", error_is_null=True)
        if times.null_count == texts.null_count:
            return typed_seconds(times)
        at = pc.index(pc.and_(times.is_null(), texts.is_valid()), True).as_py()
        raise InputError(f"{place(at)}: {cells[at].as_py()!r} is no time in the form {spelling!r}. Mend either.")
    first = texts.drop_null()[:1]
    if pc.match_substring_regex(first, NUMBER).true_count:
        return of_numbers(as_numbers(texts, table, place, "the time"))
    if (seconds := _iso_seconds(texts)) is None:
        at = first_refused(texts, _iso_seconds)
        raise InputError(
            f"{place(at)}: the time is {cells[at].as_py()!r}. Write it year first, as in 2024-03-01 14:30:00."
        )
    return seconds

"""Choose a column's treatment from its name, its type and its first values."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outcrop.stages.ingest.encoding.column_values import BRACKETED, ColumnValues, is_gap
from outcrop.stages.io.formats.cells import is_list, is_number, is_text
from outcrop.stages.io.formats.number_lists import find_separator, holds_number_lists, parse_lists
from outcrop.stages.io.formats.table import Table
from outcrop.stages.io.formats.times import YEAR_FIRST, YEAR_LAST, is_time, unix_seconds, with_dates

SAMPLE_CELLS, SAMPLE_BYTES = 256, 8192  # of each column; a cell counts its bytes of text, or 8 for each item of a list
FEW_NUMBERS = 16  # so few distinct numbers beside words, such as 1, 2 and `3+`, are categories
NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?)$"
# No plain number, but no category either, so it is refused: `$5`, `5 %`, `1,234.5` and `0,5`.
FORMATTED = r"^[-+(]?[$€£¥]? ?-?(\d+|\d{1,3}([,.' \x{a0}\x{202f}]\d{3})+)([.,]\d+)? ?[$€£¥%]?\)?$"
FLAGS = ({"true", "false"}, {"t", "f"}, {"yes", "no"}, {"y", "n"})
# The last word in the name of a column of whole numbers.
CODES = {
    "id",
    "key",
    "code",
    "zip",
    "zipcode",
    "postcode",
    "mcc",
    "type",
    "kind",
    "category",
    "status",
    "segment",
    "region",
    "country",
    "channel",
    "plan",
}
PERHAPS_IDS = re.compile(
    r"(user|customer|cust|account|acct|client|order|product|item|device|txn?|node|row|[ug]?u)id|number|no|nr|num|phone|ssn|msisdn|imei|pan|sk|pk|ref|index|idx|rownum|hash"
)
TIMES = re.compile(r"at|on|ts|epoch|\w*time|\w*timestamp|\w*date|created|updated|signup|ms|unix")
UNIX_TIMES = 3e8, 4.2e9  # from 1979 to 2103


@dataclass(frozen=True)
class Kind:
    """`name` is one of `encode_keys.KINDS`; or `number or id`, which only a count of its values can settle."""

    name: str
    chosen: bool = False  # by the user
    listed: int = 0  # the length of its lists of numbers
    detail: str = ""  # the separator of tags, the form of times, or why it is dropped


def _sizes(cells: pa.Array) -> np.ndarray:
    if is_text(cells):
        return pc.binary_length(cells).to_numpy()
    return 8 * pc.list_value_length(cells).to_numpy() if is_list(cells) else np.zeros(len(cells), np.int64)


def _filled(cells: pa.Array) -> pa.Array:
    cells = cells.drop_null()
    if is_text(cells):
        cells = pc.utf8_trim_whitespace(cells.cast(pa.large_string()))
        return cells.filter(pc.invert(is_gap(cells)))
    if pa.types.is_floating(cells.type):
        return (cells := cells.cast(pa.float64())).filter(pc.is_finite(cells))
    return cells.filter(_sizes(cells) > 0) if is_list(cells) else cells


def sample(batches: Iterable[Sequence[ColumnValues]], count: int) -> list[pa.Array]:
    """Return the first values of each of `count` columns, gaps left out, however the batches are cut."""
    samples, waiting = [pa.nulls(0)] * count, set(range(count))
    for batch in batches:
        for at in sorted(waiting):
            if not len(cells := _filled(batch[at].cells)[:SAMPLE_CELLS]):
                continue
            if len(samples[at]) and cells.type != samples[at].type:
                waiting.remove(at)
                continue
            cells = pa.concat_arrays([samples[at], cells]) if len(samples[at]) else cells
            fitting = min(SAMPLE_CELLS, 1 + int(np.searchsorted(_sizes(cells).cumsum(), SAMPLE_BYTES)))
            samples[at] = cells.take(np.arange(min(fitting, len(cells))))
            if fitting <= len(cells):
                waiting.remove(at)
        if not waiting:
            break
    return samples


def _share(texts: pa.Array, pattern: str) -> float:
    return float(pc.match_substring_regex(texts, pattern).true_count / max(1, len(texts)))


def _of_numbers(name: str, numbers: np.ndarray) -> Kind:
    last = ["", *re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())][-1]
    seconds, whole = unix_seconds(numbers), bool((numbers == np.floor(numbers)).all())
    are_times = ((seconds > UNIX_TIMES[0]) & (seconds < UNIX_TIMES[1])) | (with_dates(seconds) != seconds)
    if TIMES.fullmatch(last) and are_times.all():
        return Kind("time")
    if whole and last in CODES:
        return Kind("category")
    return Kind("number or id" if whole and PERHAPS_IDS.fullmatch(last) else "number")


def _of_lists(lists: pa.Array) -> Kind:
    items, lengths = lists.type.value_type, pc.list_value_length(lists).unique()
    if pa.types.is_nested(items):
        return Kind("drop", detail=f"it holds {lists.type}")
    if (is_number(items) or pa.types.is_boolean(items)) and len(lengths) == 1:
        return Kind("number", listed=lengths[0].as_py())
    if pa.types.is_floating(items):
        return Kind("drop", detail="its lists of numbers differ in length")
    return Kind("tags")


def _separator(texts: pa.Array) -> str:
    """A comma that a blank follows is punctuation, as in `Portland, OR`."""
    shares = {";": _share(texts, ";"), "|": _share(texts, r"\|"), ",": _share(texts, r",\S")}
    return max(shares, key=shares.__getitem__) if max(shares.values()) >= 0.05 else ""


def _of_text(name: str, texts: pa.Array, table: Table) -> Kind:
    if any(set(pc.utf8_lower(texts).unique().to_pylist()) <= pair for pair in FLAGS):
        # One letter alone, such as F, may be the first of several categories.
        return Kind("boolean" if len(texts.unique()) > 1 or len(texts[0].as_py()) > 3 else "category")
    if _share(texts, YEAR_FIRST) + _share(texts, YEAR_LAST) > 0.5:
        return Kind("time")
    plain = pc.replace_substring(texts, ",", ".") if table.layout.allows_decimal_commas else texts
    if _share(plain, NUMBER) == 1:
        if _share(texts, r"^0\d+$") or (table.typed and _share(texts, r"^\d+$") == 1):
            return Kind("category")  # such as postal codes
        return _of_numbers(name, plain.cast(pa.float64()).to_numpy())
    if holds_number_lists(texts):
        return _of_lists(parse_lists(texts, find_separator(texts) or ",", table, lambda _: str(table.path)))
    numeric = texts.filter(pc.match_substring_regex(texts, f"{FORMATTED}|{NUMBER}"))
    if len(numeric) > 0.8 * len(texts) and len(numeric.unique()) > FEW_NUMBERS and not _share(texts, r"^0\d+$"):
        guess = _of_numbers(name, np.zeros(1))
        return Kind("number") if guess.name == "number" else Kind("category")
    if _share(texts, r'^\{\s*"[^"]*"\s*:') > 0.5:
        return Kind("drop", detail="it holds JSON objects")
    if _separator(texts) or _share(texts, BRACKETED) > 0.5:
        return Kind("tags", detail="" if _share(texts, BRACKETED) > 0.5 else _separator(texts))
    return Kind("category")


def guess_kind(name: str, cells: pa.Array, table: Table) -> Kind:
    """`cells` is a `sample`."""
    if not len(cells):
        return Kind("category")  # which is left out, unless it has words such as `unknown`
    if is_text(cells):
        return _of_text(name, cells, table)
    if is_list(cells):
        return _of_lists(cells)
    if is_number(cells.type):
        return _of_numbers(name, cells.cast(pa.float64(), safe=False).to_numpy())
    if pa.types.is_temporal(cells.type) and not pa.types.is_interval(cells.type):
        return Kind("time" if is_time(cells.type) else "number")
    return Kind("boolean") if pa.types.is_boolean(cells.type) else Kind("drop", detail=f"it holds {cells.type}")


def choose_kind(name: str, cells: pa.Array, table: Table, wanted: str | None) -> Kind:
    """`wanted` is what `encode.columns` says of the column."""
    if wanted == "drop":
        return Kind("drop", detail="`encode.columns` says")
    guess = guess_kind(name, cells, table)
    if wanted is None:
        return guess
    if "%" in wanted:
        return Kind("time", True, detail=wanted)
    if wanted == "tags":
        marks = (each for each in ";|," if is_text(cells) and pc.match_substring(cells, each).true_count)
        return replace(guess, chosen=True) if guess.name == "tags" else Kind("tags", True, detail=next(marks, ""))
    return Kind(wanted, True, guess.listed if wanted in ("number", "raw") else 0)

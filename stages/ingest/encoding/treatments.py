"""What a column becomes, with all that was fitted to it. These are stored as JSON, so their fields are on disk.

A treatment first turns each cell into a few float32 words, which are NaN for a gap. `expansion.py` then turns the words
into features. In between, a category takes one word however wide it ends up, so joining tables moves little.
"""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outcrop.stages.ingest.encoding.column_values import ColumnValues

DAY = 86_400
CYCLES = {"day": DAY, "week": 7 * DAY, "year": 365.2425 * DAY}
MONDAY = 4 * DAY  # the first of 1970, from which weeks are counted
MOST_DEVIATIONS = 1e6  # no row that was fitted on lies further from the mean; a later one would overflow the model
UNSEEN = -1  # the word of a category that has no feature


def standardised(values: np.ndarray, mean: Any, deviation: Any) -> np.ndarray:
    """A column that was constant gives zeros, since no weight has learned anything about its other values."""
    scale = np.divide(1, deviation, out=np.zeros(np.shape(deviation)), where=np.asarray(deviation) > 0)
    return np.clip((values - mean) * scale, -MOST_DEVIATIONS, MOST_DEVIATIONS)


def without(values: np.ndarray, gap: float | None) -> np.ndarray:
    return values if gap is None else np.where(values == gap, np.nan, values)


def signed_log(values: np.ndarray, unit: float) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(values) / unit), values)


@dataclass(frozen=True)
class Treatment:
    kind: ClassVar[str]
    one_hot: ClassVar[bool] = False  # its one word is the number of the feature that is 1

    column: str
    flagged: bool  # the rows that it was fitted on had gaps, so one more feature marks a gap

    def own_names(self) -> list[str]:
        return [self.column]

    def words(self, values: ColumnValues) -> np.ndarray:
        """Return shape (rows, `word_count`)."""
        raise NotImplementedError

    def coded(self, values: ColumnValues) -> tuple[np.ndarray, int]:
        """Return the words, and how many values had no feature to go to."""
        return self.words(values), 0

    def summary(self) -> str:
        raise NotImplementedError

    @property
    def word_count(self) -> int:
        return 1 if self.one_hot else len(self.own_names())

    @property
    def names(self) -> list[str]:
        return [*self.own_names(), *[f"{self.column} (missing)"] * self.flagged]

    def describe(self) -> str:
        return self.summary() + "; gaps are flagged" * self.flagged

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **asdict(self)}


@dataclass(frozen=True)
class LeftOut(Treatment):
    kind = "left out"
    reason: str

    def own_names(self) -> list[str]:
        return []

    def summary(self) -> str:
        return f"left out, as {self.reason}"


@dataclass(frozen=True)
class Number(Treatment):
    """(x − mean) / deviation, for a number or for each place of a list; and the same of sign(x) log(1 + |x| / unit)."""

    kind = "number"
    listed: int  # the length of its lists, or 0
    means: list[float]
    deviations: list[float]
    log: list[float]  # the unit, the mean and the deviation; or empty
    gap: float | None = None  # a value such as -9999 that stands for none

    def own_names(self) -> list[str]:
        if self.listed:
            return [f"{self.column}[{at}]" for at in range(self.listed)]
        return [self.column, *[f"log({self.column})"] * bool(self.log)]

    def words(self, values: ColumnValues) -> np.ndarray:
        numbers = without(values.numbers(self.listed), self.gap)
        scaled = standardised(numbers, self.means, self.deviations)
        return (
            np.hstack([scaled, standardised(signed_log(numbers, self.log[0]), *self.log[1:])]) if self.log else scaled
        )

    def summary(self) -> str:
        if not any(self.deviations):
            return "always 0, as it has one value where it was fitted"
        what = f"lists of {self.listed:,} numbers" if self.listed else "a number"
        return (
            f"{what}, standardised"
            + ", and so is its logarithm" * bool(self.log)
            + (f"; {self.gap:.0f} counts as a gap" if self.gap else "")
        )


@dataclass(frozen=True)
class Raw(Number):
    kind = "raw"

    def words(self, values: ColumnValues) -> np.ndarray:
        return values.numbers(self.listed)

    def summary(self) -> str:
        return "kept as it is"


@dataclass(frozen=True)
class Boolean(Treatment):
    kind = "boolean"

    def words(self, values: ColumnValues) -> np.ndarray:
        return values.flags()[:, None]

    def summary(self) -> str:
        return "true or false, as 1 or 0"


@dataclass(frozen=True)
class Time(Treatment):
    """The standardised time, and the sine and cosine of its place in each cycle."""

    kind = "time"
    spelling: str
    mean: float
    deviation: float
    cycles: list[str]

    def own_names(self) -> list[str]:
        return [self.column, *(f"{wave}({self.column}, {cycle})" for cycle in self.cycles for wave in ("sin", "cos"))]

    def words(self, values: ColumnValues) -> np.ndarray:
        seconds = values.seconds(self.spelling)
        words = [standardised(seconds, self.mean, self.deviation).astype(np.float32)]
        for cycle in self.cycles:
            turns = (seconds - MONDAY * (cycle == "week")) / CYCLES[cycle]
            angles = (2 * np.pi * (turns - np.floor(turns))).astype(np.float32)
            words += np.sin(angles), np.cos(angles)
        return np.stack(words, 1)

    def summary(self) -> str:
        return "a time, standardised" + f", and its place in the {', '.join(self.cycles)}" * bool(self.cycles)


@dataclass(frozen=True)
class _Listed(Treatment):
    values: list[str]  # sorted; each has a feature
    pooled: bool  # there were more, which share one feature with all new ones

    def own_names(self) -> list[str]:
        return [*(f"{self.column}={value}" for value in self.values), *[f"{self.column} (other)"] * self.pooled]

    def _numbers(self, found: pa.Array) -> np.ndarray:
        """Return the feature of each value, `UNSEEN`, or NaN for a null."""
        places = pc.index_in(found, pa.array(self.values, found.type))
        numbers = places.fill_null(len(self.values) if self.pooled else UNSEEN).to_numpy().astype(np.float32)
        return np.where(found.is_null().to_numpy(zero_copy_only=False), np.float32("nan"), numbers)

    def _summary(self, what: str) -> str:
        count = f"{len(self.values):,}"
        return f"{what}: a feature for each of its " + (
            f"{count} commonest values, and one for the rest" if self.pooled else f"{count} value(s)"
        )


@dataclass(frozen=True)
class Category(_Listed):
    kind = "category"
    one_hot = True

    def coded(self, values: ColumnValues) -> tuple[np.ndarray, int]:
        found, codes = values.categories()
        words = self._numbers(found)[codes, None]
        return words, int((words == UNSEEN).sum())

    def summary(self) -> str:
        return self._summary("a category")


@dataclass(frozen=True)
class Tags(_Listed):
    kind = "tags"
    separator: str

    def coded(self, values: ColumnValues) -> tuple[np.ndarray, int]:
        found, codes, rows, missing = values.tags(self.separator)
        numbers, words = self._numbers(found)[codes], np.zeros((len(values), self.word_count), np.float32)
        words[rows[numbers >= 0], numbers[numbers >= 0].astype(np.intp)] = 1
        words[missing] = np.nan
        return words, int((numbers == UNSEEN).sum())

    def summary(self) -> str:
        return self._summary("tags")


KINDS: dict[str, type[Treatment]] = {each.kind: each for each in (LeftOut, Number, Raw, Boolean, Time, Category, Tags)}


def from_json(value: dict[str, Any]) -> Treatment:
    return KINDS[value["kind"]](**{key: each for key, each in value.items() if key != "kind"})

"""Fit one column's treatment to batches of its values. Some columns need a second pass."""

import math
import unicodedata
from dataclasses import replace

import numpy as np

from outcrop.pipeline.base.progress import note
from outcrop.stages.ingest.encoding import treatments
from outcrop.stages.ingest.encoding.column_kinds import Kind
from outcrop.stages.ingest.encoding.column_values import ColumnValues
from outcrop.stages.ingest.encoding.statistics import COUNTS_BYTES, CommonValues, Moments
from outcrop.stages.ingest.encoding.treatments import CYCLES, DAY, LeftOut, Treatment

SKEWED = 2  # an exponential distribution has this skewness; amounts, counts and durations mostly have more
LIKE_IDS = (16, 0.8), (8, 1)  # so many distinct values, if they are this share of the rows, are ids or free text
NINES = {-999, *(sign * (10**digits - 1) for sign in (-1, 1) for digits in range(4, 13))}
LEAST_ROWS = 5  # for a value to get a feature, where not all values can


class Fitter:
    def __init__(self, column: str, kind: Kind, most_values: int) -> None:
        self.column, self.kind, self.most_values = column, kind, most_values

    def add(self, values: ColumnValues) -> None:
        raise NotImplementedError

    def finish(self) -> "Treatment | Fitter":
        """Return the treatment, or the fitter for one more pass."""
        raise NotImplementedError


class _Numbers(Fitter):
    """If the least or the greatest value is all nines, a second pass leaves it out, to see whether it is a `gap`."""

    def __init__(
        self, column: str, kind: Kind, most_values: int, gap: float | None = None, first: "_Numbers | None" = None
    ) -> None:
        super().__init__(column, kind, most_values)
        self._gap, self._with_gap, self._range = gap, first, (math.inf, -math.inf)
        self._moments, self._may_log = Moments(kind.listed or 1), kind.name == "log" or not (kind.listed or kind.chosen)
        self._exponents, self._nonzero, self._sizes, self._whole = 0, 0, (math.inf, 0.0), True

    def add(self, values: ColumnValues) -> None:
        self._moments.add(numbers := treatments.without(values.numbers(self.kind.listed), self._gap))
        self._range = (
            np.fmin.reduce(numbers, None, initial=self._range[0]),
            np.fmax.reduce(numbers, None, initial=self._range[1]),
        )
        if self._may_log and len(sizes := (sizes := np.abs(numbers[:, 0]))[sizes > 0]):
            self._exponents += int(np.frexp(sizes)[1].sum(dtype=np.int64))
            self._nonzero += len(sizes)
            self._sizes = min(self._sizes[0], sizes.min()), max(self._sizes[1], sizes.max())
            self._whole = self._whole and bool((sizes == np.floor(sizes)).all())

    def finish(self) -> Treatment | Fitter:
        low, high = map(float, self._range)
        if self._gap and self._with_gap:
            apart = low < high and (low > self._gap / 10 if self._gap < 0 else high < self._gap / 10)
            return self._scaled() if apart else self._with_gap._scaled()
        if not (self.kind.listed or self.kind.chosen) and (nines := [each for each in (low, high) if each in NINES]):
            return _Numbers(self.column, self.kind, self.most_values, nines[0], self)
        return self._scaled()

    def _scaled(self) -> Treatment | Fitter:
        moments, kind = self._moments, self.kind
        if kind.name == "raw":
            return treatments.Raw(self.column, moments.has_gaps, kind.listed, [], [], [])
        plain = treatments.Number(self.column, moments.has_gaps, kind.listed, *moments.scaling(), [], self._gap)
        if not (kind.name == "log" or (self._sizes[0] < self._sizes[1] and abs(moments.skewness) > SKEWED)):
            return plain
        # log(1 + x / unit) has to bend well below the usual value, or it would be a straight line for small amounts.
        usual = math.log10(2) * (self._exponents / max(1, self._nonzero) - 0.5)
        return _Logarithms(plain, 1.0 if self._whole else min(1.0, 10.0 ** max(-200, math.floor(usual) - 1)))


class _Logarithms(Fitter):
    def __init__(self, plain: treatments.Number, unit: float) -> None:
        self._plain, self._unit, self._moments = plain, unit, Moments()

    def add(self, values: ColumnValues) -> None:
        self._moments.add(treatments.signed_log(treatments.without(values.numbers(), self._plain.gap), self._unit))

    def finish(self) -> Treatment:
        (mean,), (deviation,) = self._moments.scaling()
        return replace(self._plain, log=[self._unit, mean, deviation])


class _Booleans(Fitter):
    _has_gaps = False

    def add(self, values: ColumnValues) -> None:
        self._has_gaps |= bool(np.isnan(values.flags()).any())

    def finish(self) -> Treatment:
        return treatments.Boolean(self.column, self._has_gaps)


class _Times(Fitter):
    def __init__(self, column: str, kind: Kind, most_values: int) -> None:
        super().__init__(column, kind, most_values)
        self._moments, self._first, self._last, self._has_clock = Moments(), math.inf, -math.inf, False

    def add(self, values: ColumnValues) -> None:
        self._moments.add((seconds := values.seconds(self.kind.detail))[:, None])
        self._first = np.fmin.reduce(seconds, initial=self._first)
        self._last = np.fmax.reduce(seconds, initial=self._last)
        self._has_clock = self._has_clock or bool((seconds % DAY > 0).any())

    def finish(self) -> Treatment:
        """A cycle is taken if the times cover half of it."""
        (mean,), (deviation,) = self._moments.scaling()
        cycles = [name for name, length in CYCLES.items() if self._last - self._first >= length / 2]
        cycles = [name for name in cycles if name != "day" or self._has_clock]
        return treatments.Time(self.column, self._moments.has_gaps, self.kind.detail, mean, deviation, cycles)


def _note_twins(column: str, values: list[str]) -> None:
    """They stay apart, since the case of a code may matter."""
    firsts: dict[str, str] = {}
    for value in values:
        if (first := firsts.setdefault(unicodedata.normalize("NFKC", value).casefold().rstrip("."), value)) != value:
            note(f"{column!r} has both {first!r} and {value!r}, which are taken as two values")
            return


class _Values(Fitter):
    """For categories and for tags."""

    def __init__(self, column: str, kind: Kind, most_values: int) -> None:
        super().__init__(column, kind, most_values)
        self._counts, self._has_gaps = CommonValues(), False

    def add(self, values: ColumnValues) -> None:
        if self.kind.name == "tags":
            found, codes, _, missing = values.tags(self.kind.detail)
            self._has_gaps |= bool(missing.any())
        else:
            found, codes = values.categories()
            self._has_gaps |= found.null_count > 0
        self._counts.add(found, np.bincount(codes, minlength=len(found)))

    def finish(self) -> Treatment | Fitter:
        counts, kind = self._counts, self.kind
        if counts.overflowed and not counts.is_recount:
            counts.again()
            return self
        common = counts.commonest()
        mostly_distinct = any(len(common) >= least and len(common) >= share * counts.total for least, share in LIKE_IDS)
        if kind.name == "number or id":
            if not (mostly_distinct or (counts.overflowed and sum(count for _, count in common) < counts.total / 10)):
                return _Numbers(self.column, Kind("number"), self.most_values)
            mostly_distinct = True
        if len(common) > self.most_values or sum(count for _, count in common) < counts.total:
            common = [pair for pair in common[: self.most_values - 1] if kind.chosen or pair[1] >= LEAST_ROWS]
        if not counts.total:
            return LeftOut(self.column, False, "it is empty where it would be fitted")
        if not common or (mostly_distinct and not kind.chosen):
            return LeftOut(self.column, False, "its values hardly repeat, like ids or free text")
        _note_twins(self.column, [value for value, _ in common])
        fields = self._has_gaps, sorted(value for value, _ in common), sum(count for _, count in common) < counts.total
        if kind.name == "tags":
            return treatments.Tags(self.column, *fields, kind.detail)
        return treatments.Category(self.column, *fields)


FITTERS: dict[str, type[Fitter]] = {
    **dict.fromkeys(("number", "log", "raw"), _Numbers),
    **dict.fromkeys(("category", "tags", "number or id"), _Values),
    "boolean": _Booleans,
    "time": _Times,
}


def start_fitting(column: str, kind: Kind, most_values: int) -> Treatment | Fitter:
    return LeftOut(column, False, kind.detail) if kind.name == "drop" else FITTERS[kind.name](column, kind, most_values)


def fitting_bytes(kind: Kind) -> int:
    return COUNTS_BYTES if FITTERS.get(kind.name) is _Values else 1024 + 64 * kind.listed

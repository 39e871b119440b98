"""The keys under `nodes`, `features` and `split`."""

from datetime import date, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, field_validator, model_validator

from outcrop.pipeline.stage import Count, Number, Parameters, Seed, Whole
from outcrop.stages.io.formats.file_keys import Column, Columns, File, as_list, check_column


class MaskColumns(Parameters):
    train: Column | None = None
    val: Column | None = None
    test: Column | None = None


class NodeFile(File):
    id: Column | None = None
    label: Columns = None
    split: SerializeAsAny[MaskColumns | str | int | None] = None
    features: Columns = None

    @field_validator("split", mode="plain")
    @classmethod
    def _column_or_masks(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return None if value is None else check_column(value)
        if all(each is None for each in value.values()):
            raise ValueError("name the columns of one or more of `train`, `val` and `test`")
        return MaskColumns.model_validate(value)


Unlabelled = Annotated[tuple[bool | int | float | str | None, ...] | None, BeforeValidator(as_list)]
LabelType = Literal["auto", "index", "number"]
Overlap = Literal["refuse", "allow"]


class RandomFeatures(Parameters):
    random: Annotated[Count, Field(le=65536)]
    seed: Seed = 0


class SplitFiles(Parameters):
    train: File | None = None
    val: File | None = None
    test: File | None = None
    fold: Annotated[Whole, Field(ge=0)] | None = None  # which of the masks in each file, where it has several
    overlap: Overlap = "refuse"  # of training nodes with the others

    def files(self) -> dict[str, File]:
        return {name: file for name, file in self if isinstance(file, File)}


Fraction = Annotated[Number, Field(ge=0, le=1)]


class SplitFractions(Parameters):
    train: Fraction = 0.0
    val: Fraction = 0.0
    test: Fraction = 0.0
    seed: Seed = 0
    overlap: Overlap = "refuse"  # these never do

    @model_validator(mode="after")
    def _at_most_all(self) -> Self:
        if (total := self.train + self.val + self.test) > 1 + 1e-9:
            raise ValueError(f"the fractions add up to {total:g}. Make them add up to 1 or less")
        return self


def _check_time(value: Any) -> Any:
    """YAML gives a date that has no quotes as an object."""
    if isinstance(value, date):
        return value.isoformat()
    try:
        return datetime.fromisoformat(value).isoformat() if isinstance(value, str) else value
    except ValueError:
        raise ValueError(f"expected a share such as 0.2, or a time such as 2024-03-01, got {value!r}") from None


ShareOrTime = Annotated[Annotated[Number, Field(ge=0)] | str | None, BeforeValidator(_check_time)]


class SplitByTime(Parameters):
    time: Column
    form: str | None = None  # of the times, as `strptime` takes it
    train: Fraction | None = None  # by default, all that is earlier
    val: ShareOrTime = None  # a number under 1 is a share; any other value is where the split begins
    test: ShareOrTime = None
    overlap: Overlap = "refuse"  # these never do

    def _shares(self) -> list[float]:
        return [each for each in (self.val, self.test) if isinstance(each, float | int) and each < 1]

    @property
    def has_shares(self) -> bool:
        return bool(self._shares())

    @model_validator(mode="after")
    def _bounds_are_alike(self) -> Self:
        shares, given = self._shares(), [each for each in (self.val, self.test) if each is not None]
        if not given:
            raise ValueError("give `val`, `test` or both: shares of the latest nodes, or the times at which they begin")
        if (shares or self.train is not None) and len(shares) < len(given):
            raise ValueError("shares and times are mixed. Give only shares, or only the times of `val` and `test`")
        if (total := sum(shares) + (self.train or 0)) > 1 + 1e-9:
            raise ValueError(f"the fractions add up to {total:g}. Make them add up to 1 or less")
        return self

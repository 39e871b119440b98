"""The keys under `nodes`, `features` and `split`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, field_validator, model_validator

from outcrop.pipeline.stage import Count, Number, Parameters, Seed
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

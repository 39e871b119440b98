"""The types that a stage's keys are declared with."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def recipe_folder(info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", Path.cwd()))


def _beside_recipe(path: Path, info: ValidationInfo) -> Path:
    return recipe_folder(info) / path.expanduser()


Whole = Annotated[int, BeforeValidator(_not_boolean)]
Count = Annotated[Whole, Field(ge=1)]
Seed = Annotated[Whole, Field(ge=0, lt=1 << 63)]
Number = Annotated[float, BeforeValidator(_not_boolean), Field(allow_inf_nan=False)]
Location = Annotated[Path, AfterValidator(_beside_recipe)]


class Parameters(BaseModel):
    """A mapping in a recipe. Unknown keys are errors. The manual takes a key's meaning from its docstring."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    def implied_sources(self) -> Iterable[tuple[str, "Parameters"]]:
        """Name the files that a result depends on though no key holds their path, such as a user's modules."""
        return ()

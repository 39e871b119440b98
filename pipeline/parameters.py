"""The types that a stage's keys are declared with."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator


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
    """A mapping in a recipe. Unknown keys are errors."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    def implied_sources(self) -> Iterable[tuple[str, "Source"]]:
        """Name the files that a result depends on though no key holds their path, such as a user's modules."""
        return ()


class Source(Parameters):
    """An input file, written as a path or as a mapping with `path`. Its contents, not its name, key a result."""

    path: Location

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Source) else {"path": value}


def find_sources(parameters: Parameters) -> Iterator[tuple[tuple[str, ...], Source]]:
    """Yield every input file under `parameters`, with the keys that lead to it."""
    if isinstance(parameters, Source):
        yield (), parameters
    for key, value in (*parameters, *parameters.implied_sources()):
        if isinstance(value, Parameters):
            yield from (((key, *place), source) for place, source in find_sources(value))

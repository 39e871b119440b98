"""The types that a stage's keys are declared with."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationInfo,
    WrapValidator,
)

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.urls import URL, Url, parse_url


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def _not_url(value: Any) -> Any:
    if isinstance(value, str | os.PathLike) and (url := URL.match(os.fspath(value))):
        raise ValueError(
            f"this is a URL ({url[1]}://), where only a local path will do. Give a path; `outcrop copy` takes results "
            "to and from a URL"
        )
    return value


def local_path(path: str | os.PathLike[str], place: str) -> Path:
    """Take a path that was given outside a recipe. A URL would otherwise name a folder such as `s3:`."""
    try:
        return Path(_not_url(path))
    except ValueError as error:
        raise InputError(f"{place}: {error}.") from None


def path_or_url(path: str | os.PathLike[str]) -> Path | Url:
    """Take a place that was given outside a recipe."""
    return found if isinstance(found := parse_url(path, Path.cwd()), Url) else Path(found)


def recipe_folder(info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", Path.cwd()))


def _beside_recipe(path: Path, info: ValidationInfo) -> Path:
    return recipe_folder(info) / os.path.expanduser(path)


def _url_or_location(value: Any, as_location: Callable[[Any], Path], info: ValidationInfo) -> Path | Url:
    return value if isinstance(value := parse_url(value, recipe_folder(info)), Url) else as_location(value)


Whole = Annotated[int, BeforeValidator(_not_boolean)]
Count = Annotated[Whole, Field(ge=1)]
Seed = Annotated[Whole, Field(ge=0, lt=1 << 63)]
Number = Annotated[float, BeforeValidator(_not_boolean), Field(allow_inf_nan=False)]
Location = Annotated[Path, BeforeValidator(_not_url), AfterValidator(_beside_recipe)]
if TYPE_CHECKING:
    Address = Path | Url
else:  # pydantic sees one type, so that an error speaks of a path and not of each member of a union
    Address = Annotated[Location, WrapValidator(_url_or_location), PlainSerializer(str)]


class Parameters(BaseModel):
    """A mapping in a recipe. Unknown keys are errors. The manual takes a key's meaning from its docstring."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @classmethod
    def unused_keys(cls, given: Mapping[str, Any]) -> Iterable[str]:
        """Name keys whose defaults mean nothing beside those given, so that a report does not show them."""
        return ()

    def implied_sources(self) -> Iterable[tuple[str, "Parameters"]]:
        """Name the files that a result depends on though no key holds their path, such as a user's modules."""
        return ()

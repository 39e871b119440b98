"""The types that a stage's keys are declared with."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from outcrop.pipeline.base.errors import InputError

# With one slash, as `Path` leaves it; or after other protocols, as in fsspec's `simplecache::s3://`.
URL = re.compile(r"\s*(?:\w+::)*([a-z][a-z0-9+.-]+):/", re.IGNORECASE)


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def _not_url(value: Any) -> Any:
    if isinstance(value, str | os.PathLike) and (url := URL.match(os.fspath(value))):
        raise ValueError(f"this is a URL ({url[1]}://), and Outcrop reads and writes only local files. Give a path")
    return value


def local_path(path: str | os.PathLike[str], place: str) -> Path:
    """Take a path that was given outside a recipe. A URL would otherwise name a folder such as `s3:`."""
    try:
        return Path(_not_url(path))
    except ValueError as error:
        raise InputError(f"{place}: {error}.") from None


def recipe_folder(info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", Path.cwd()))


def _beside_recipe(path: Path, info: ValidationInfo) -> Path:
    return recipe_folder(info) / os.path.expanduser(path)


Whole = Annotated[int, BeforeValidator(_not_boolean)]
Count = Annotated[Whole, Field(ge=1)]
Seed = Annotated[Whole, Field(ge=0, lt=1 << 63)]
Number = Annotated[float, BeforeValidator(_not_boolean), Field(allow_inf_nan=False)]
Location = Annotated[Path, BeforeValidator(_not_url), AfterValidator(_beside_recipe)]


class Parameters(BaseModel):
    """A mapping in a recipe. Unknown keys are errors. The manual takes a key's meaning from its docstring."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    def implied_sources(self) -> Iterable[tuple[str, "Parameters"]]:
        """Name the files that a result depends on though no key holds their path, such as a user's modules."""
        return ()

"""Stages whose result is a table, which `to` names a file for."""

import re
from pathlib import Path
from typing import ClassVar

from pydantic import field_validator

from outcrop.pipeline.base.urls import Url
from outcrop.pipeline.stage import Address, Stage
from outcrop.stages.io.export.signatures import column_names


class TableStage(Stage):
    gives = frozenset({"table"})
    unkeyed = frozenset({"to"})
    header: ClassVar[str]  # matches the column names, joined by commas, of any table that this type of stage writes

    to: Address | None = None
    """A `.parquet` or `.csv` file, or its [URL](object-storage.md#to)."""

    @field_validator("to")
    @classmethod
    def _known_format(cls, path: Path | Url | None) -> Path | Url | None:
        if path and path.suffix.lower() not in (".parquet", ".csv"):
            raise ValueError(f"cannot tell a format from {path.name!r}. End the name in .parquet or .csv")
        return path

    def target(self) -> Path | Url | None:
        return self.to

    def has_form(self, path: Path) -> bool:
        return bool(re.fullmatch(self.header, ",".join(column_names(path))))

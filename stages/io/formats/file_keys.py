"""How a recipe names an input file, and a column in it."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from glob import iglob
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from outcrop.pipeline.stage import InputError, Source, Whole

# `io/readers.py` has the reader of each.
Format = Literal["csv", "tsv", "whitespace", "mtx", "parquet", "npy", "npz", "zarr", "raw"]
ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")
DELTA = "is a Delta table, whose files may hold deleted rows. Export it as Parquet."


def zarr_files(folder: Path) -> Iterator[Path]:
    """Yield the files below a folder. Unlike `rglob`, `glob` follows links, as Zarr does."""
    names = iglob("**", root_dir=folder, recursive=True, include_hidden=True)
    return filter(Path.is_file, map(folder.joinpath, names))


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple | None) else [value]


def first_bytes(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:  # whoever reads it says what is wrong
        return file.read(5)
    return b""


class File(Source):
    format: Format | None = None  # by default from the name or the first bytes; text if neither says
    header: bool | None = None  # whether text names its columns
    delimiter: Annotated[str, Field(pattern=r"^[\t !#-/:-@\[-`{-~]$")] | None = None  # a space stands for any blanks
    skip: Annotated[Whole, Field(ge=0)] | None = None  # lines above the table
    array: str | None = None  # in an .npz or a Zarr group
    dtype: str | None = None  # of raw binary
    shape: Annotated[tuple[Annotated[Whole, Field(ge=-1)], ...] | None, BeforeValidator(as_list)] = None

    @model_validator(mode="after")
    def _raw_is_described(self) -> Self:
        if (self.format == "raw" or self.dtype or self.shape) and not (self.dtype and self.shape):
            raise ValueError("raw binary needs both `dtype` and `shape`, as in {dtype: float32, shape: [1000, 64]}")
        return self

    def is_zarr(self) -> bool:
        return any((self.path / marker).is_file() for marker in ZARR_MARKERS)

    def files(self) -> list[Path]:
        if self.is_zarr():
            return sorted(zarr_files(self.path / (self.array or "")))
        if (self.path / "_delta_log").is_dir():
            raise InputError(f"{self.path} {DELTA}")
        return super().files()

    def choose(self, names: Collection[str], pattern: Sequence[str]) -> list[str]:
        if not pattern and any(marker in names for marker in ZARR_MARKERS):
            array = PurePosixPath((self.array or "").strip("/"))
            return [name for name in names if name in ZARR_MARKERS or PurePosixPath(name).is_relative_to(array)]
        if not pattern and any(name.startswith("_delta_log/") for name in names):
            raise InputError(f"{self.url} {DELTA}")
        return super().choose(names, pattern)

    def with_headers(self, names: Collection[str]) -> Collection[str]:
        if any(marker in names for marker in ZARR_MARKERS):
            return [name for name in names if name.rpartition("/")[2].startswith((".z", *ZARR_MARKERS))]
        return names


def check_column(value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, str | int) or (isinstance(value, int) and value < 0):
        raise ValueError(f"expected a column's name, or its position from 0, got {value!r}")
    return value


Column = Annotated[str | int, BeforeValidator(check_column)]
Columns = Annotated[tuple[Column, ...] | None, BeforeValidator(as_list)]


def ids_or_file(value: Any, info: ValidationInfo) -> tuple[int | str, ...] | File:
    """Check a key that names some nodes."""
    if not isinstance(value, list | tuple):
        return File.model_validate(value, context=info.context)
    if not value or any(isinstance(each, bool) or not isinstance(each, int | str) for each in value):
        raise ValueError("expected one or more ids, each a whole number or text. Quote any others")
    return tuple(value)

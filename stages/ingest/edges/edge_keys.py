"""The keys under `edges`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import BeforeValidator, model_validator

from outcrop.stages.ingest.nodes.node_keys import LabelType, Unlabelled
from outcrop.stages.io.formats.file_keys import Column, Columns, File, check_column, first_bytes

if TYPE_CHECKING:
    from outcrop.stages.io.formats.table import Promise, Table

KONECT_EXTRAS = ("README.", "meta.", "ent.", "rel.")


class EdgeFile(File):
    src: Column | None = None
    dst: Column | None = None
    weight: Annotated[  # false: none, even where the format has them
        bool | str | int | None,
        BeforeValidator(lambda value: value if value is None or value is False else check_column(value)),
    ] = None
    features: Columns = None
    relation: Column | None = None
    split: Column | None = None  # of train, val and test
    time: Column | None = None
    time_form: str | None = None  # as `strptime` takes it
    label: Columns = None
    unlabelled: Unlabelled = None  # both are by default the stage's
    label_type: LabelType | None = None
    same_nodes: bool = False  # columns such as `userId` and `movieId` do number one set of nodes

    @model_validator(mode="after")
    def _describes_columns(self) -> Self:
        for key, column in (("time_form", "time"), ("unlabelled", "label"), ("label_type", "label")):
            if getattr(self, key) is not None and getattr(self, column) is None:
                raise ValueError(f"`edges.{key}` is about the column `edges.{column}`. Name that, or remove it")
        return self

    def assembled(self, promised: "Promise | None") -> "Table | None":
        """Return the table, where a data set puts it together from several files."""
        return None

    def files(self) -> list[Path]:
        """In a folder of KONECT's, only `out.NAME` has edges."""
        files = super().files()
        konect = {file.parent for file in files if file.name.startswith("out.") and first_bytes(file)[:1] == b"%"}
        return [file for file in files if not (file.parent in konect and file.name.startswith(KONECT_EXTRAS))]

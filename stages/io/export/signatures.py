"""Recognise a table that a stage wrote, so that `to` replaces no other file."""

from itertools import groupby
from pathlib import Path

HEAD_BYTES = 1 << 16


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def _head(path: Path) -> list[str]:
    """Return the first line of a text file, and the whole lines that soon follow it."""
    with path.open("rb") as file:
        first, *rest = file.read(HEAD_BYTES).decode("utf-8-sig", "replace").split("\n")
    return [first, *rest[:-1]]


def column_names(path: Path) -> list[str]:
    """Return none, where the file is no table of the format that its name says."""
    if _is_csv(path):
        return [name.strip('"') for name in _head(path)[0].rstrip("\r").split(",")]
    import pyarrow.parquet

    try:
        return pyarrow.parquet.read_schema(path).names
    except pyarrow.ArrowException:
        return []


def is_written_as_ours(path: Path) -> bool:
    """Tell a table of edges or features that a stage wrote from one of the user's with the same columns.

    Our CSV quotes the column names, which pandas, Polars, Spark and DuckDB do not, and its edges are grouped by `dst`.
    Our Parquet is Arrow's, has float32 values, and unlike Arrow's default has no dictionary for the ids.
    A table of splits has no values, and is grouped by split.
    """
    if _is_csv(path):
        first, *lines = _head(path)
        if first.startswith('"src","dst","split"'):
            return _are_grouped(lines, 2)
        return first == '"id","features"' or (first == '"src","dst","weight"' and _are_grouped(lines, 1))
    import pyarrow.parquet

    file = pyarrow.parquet.read_metadata(path)
    return (
        (file.created_by or "").startswith("parquet-cpp")
        and b"pandas" not in (file.metadata or {})
        and ("split" in file.schema.names or file.schema.column(file.num_columns - 1).physical_type == "FLOAT")
        and not (file.num_row_groups and file.row_group(0).column(0).has_dictionary_page)
    )


def _are_grouped(lines: list[str], column: int) -> bool:
    from outcrop.stages.io.text.parser import split_cells

    rows = split_cells("".join(f"{line}\n" for line in lines).encode(), ",").each() if lines else []
    runs = [cell for cell, _ in groupby(row.cells[column : column + 1] for row in rows)]
    return len(runs) == len(set(map(tuple, runs)))

"""What Matrix Market and KONECT files say of themselves above their edges."""

import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from outcrop.pipeline.errors import InputError
from outcrop.stages.ingest.formats.layout import Layout, read_head
from outcrop.stages.ingest.formats.lines import BLANKS, read_lines
from outcrop.stages.ingest.formats.text import TextTable

KONECT = re.compile(r"%\s*(sym|asym|bip)\s+(\w*weighted|\w*signed|positive|dynamic)\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Preamble:
    origin: str = ""  # who says so
    weighted: bool = False  # in the third column
    mirror: int = 0  # the sign of the reverse that each entry stands for too; 0 if none
    nodes: int | None = None
    first_id: int = 0


def _first_line(path: Path) -> str:
    return next((text for _, text in islice(read_lines(path), 8) if text.strip()), "")


def is_matrix_market(path: Path) -> bool:
    return ".mtx" in map(str.lower, path.suffixes) or _first_line(path).lower().lstrip("%").startswith("matrixmarket")


def open_matrix_market(path: Path) -> tuple[TextTable, Preamble]:
    banner = _first_line(path).lower().lstrip("%").split()
    fields = ("pattern", "real", "double", "integer", "unsigned-integer")
    mirrors = {"general": 0, "symmetric": 1, "skew-symmetric": -1}
    if (
        len(banner) != 5
        or banner[:3] != ["matrixmarket", "matrix", "coordinate"]
        or banner[3] not in fields
        or banner[4] not in mirrors
    ):
        raise InputError(
            f"{path}, line 1: expected `%%MatrixMarket matrix coordinate`, one of {', '.join(fields)} and one of "
            f"{', '.join(mirrors)}. Save it so, or for a plain list of edges set `format: whitespace`."
        )
    line, text = next((line for line in read_lines(path) if line[1].strip() and not line[1].startswith("%")), (2, ""))
    if not re.fullmatch(r"\s*\d{1,18}\s+\d{1,18}\s+\d{1,18}\s*", text):
        raise InputError(f"{path}, line {line}: expected the counts of rows, columns and entries. Add them.")
    rows, columns, entries = map(int, text.split())
    if rows != columns:
        raise InputError(f"{path} has shape {rows, columns}. An adjacency matrix must be square.")
    weighted = banner[3] != "pattern"
    layout = Layout(BLANKS, [""] * (2 + weighted), line, header_line=1, all_marked_are_comments=True)
    table = TextTable(path, layout, keep_empty=False, promised=(entries, f"its line {line}"))
    return table, Preamble("its Matrix Market header", weighted, mirrors[banner[4]], rows, first_id=1)


def read_konect(path: Path) -> Preamble:
    """Any other list gets a preamble that says nothing."""
    found = KONECT.fullmatch(_first_line(path))
    if not found:
        return Preamble()
    structure, weights = found[1].lower(), found[2].lower()
    if structure == "bip":
        raise InputError(
            f"{path} is bipartite: its two columns number two kinds of node, and a heterogeneous graph is not "
            "supported. Give the kinds distinct ids, and remove line 1."
        )
    if weights == "dynamic":
        raise InputError(
            f"{path} lists additions and removals of edges. Keep the edges of one moment, and remove line 1."
        )
    has_third = len(read_head(path)[-1][1].split()) > 2
    return Preamble("its KONECT header", has_third and weights != "unweighted", int(structure == "sym"))

"""The first rows of a table, and what they show of each column."""

import re
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from outcrop.stages.ingest.nodes.splits import NOT_MARKED
from outcrop.stages.io.formats.cells import MISSING_NUMBER, YES, is_number, is_text, item_type
from outcrop.stages.io.formats.column_names import is_key
from outcrop.stages.io.formats.number_lists import holds_number_lists
from outcrop.stages.io.formats.table import Table
from outcrop.stages.io.text.lines import NUMBER

NEARLY_ALL = 0.95
SAMPLE_CELLS = 1 << 19


def id_texts(cells: pa.Array) -> list[str]:
    """Spell ids so that `5` and `5.0` are alike."""
    return [re.sub(r"\.0*$", "", str(cell)) for cell in cells.to_pylist()] if not cells.type.num_fields else []


@dataclass(frozen=True, eq=False)
class Sample:
    table: Table
    cells: list[pa.Array]
    is_whole: bool

    @classmethod
    def of(cls, table: Table) -> "Sample":
        rows = min(1 << 16, max(100, SAMPLE_CELLS // len(table.names)))
        cells = table.head(range(len(table.names)), rows)
        return cls(table, cells, table.count(len(cells[0]) + 1) == len(cells[0]))

    def named(self, pattern: str) -> list[int]:
        return [at for at, name in enumerate(self.table.names) if re.fullmatch(pattern, name, re.IGNORECASE)]

    def values(self, column: int) -> set[str]:
        cells = self.cells[column]
        return (
            {"[]"} if cells.type.num_fields else {str(each).lower() for each in cells.drop_null().unique().to_pylist()}
        )

    def is_flag(self, column: int) -> bool:
        return self.values(column) <= {*YES, *NOT_MARKED}

    def is_numeric(self, column: int, gaps: bool = False) -> bool:
        cells = self.cells[column]
        if cells.null_count == len(cells) or (cells.null_count and not gaps):
            return False
        if not is_text(cells):
            return is_number(item_type(cells)) or pa.types.is_boolean(item_type(cells))
        others = cells.filter(pc.invert(pc.match_substring_regex(cells, f"^({NUMBER.pattern})$"))).unique().to_pylist()
        others = [text for text in others if not (gaps and text in MISSING_NUMBER)]
        are_flags = not self.table.typed and all(text.lower() in ("true", "false") for text in others)
        return are_flags or holds_number_lists(cells[:100])

    def has_fractions(self, column: int) -> bool:
        texts = id_texts(self.cells[column][:1000])
        return any(NUMBER.fullmatch(text) and not text.lstrip("-").isdigit() for text in texts)

    def could_be_ids(self, column: int) -> bool:
        texts = id_texts(self.cells[column])
        # Where a key is repeated a few times, it is still the id, and `ingest` names the row.
        share = NEARLY_ALL if is_key(self.table.names[column]) else 1
        return len(set(texts)) >= share * len(self.cells[column]) and not self.has_fractions(column)

    def spelt(self, column: int) -> str | int:
        names = self.table.names
        return names[column] if names[column] and names.count(names[column]) == 1 else column

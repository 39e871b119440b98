"""Which columns of a table can be features, and whether they need `encode`."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.stage import InputError
from outcrop.stages.ingest.encoding.column_kinds import guess_kind
from outcrop.stages.ingest.encoding.encode_keys import Encode
from outcrop.stages.ingest.encoding.fitting import fit_first_rows
from outcrop.stages.ingest.encoding.treatments import LeftOut
from outcrop.stages.ingest.starter.samples import Sample
from outcrop.stages.io.formats.cells import is_text
from outcrop.stages.io.formats.column_names import is_key
from outcrop.stages.io.formats.number_lists import feature_array
from outcrop.stages.io.formats.table import Columns

ROOM = 16 * MIB
USUAL_SIZES = 0.01, 16  # of a column's largest value, within which a model trains well on it as it is
DATES = [mark.join(parts) for mark in "/-." for parts in (("%d", "%m", "%Y"), ("%m", "%d", "%Y"))]
DATES += "%d %b %Y", "%d-%b-%Y"
CLOCKS = "", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"


def _kind(sample: Sample, column: int) -> str:
    return guess_kind(sample.table.name_of(column), sample.cells[column].drop_null()[:256], sample.table).name


def is_time(sample: Sample, column: int) -> bool:
    return _kind(sample, column) == "time"


def form_of_times(sample: Sample, column: int) -> str | None:
    """Return the form of dates that end in their year, if the day and the month can be told apart."""
    if (
        not is_text(cells := sample.cells[column].drop_null())
        or not pc.match_substring_regex(cells, r"\D\d{4}").true_count
    ):
        return None
    forms = map("".join, product(DATES, CLOCKS))
    fitting = [form for form in forms if not pc.strptime(cells, form, "s", error_is_null=True).null_count]
    return fitting[0] if len(fitting) == 1 else None


def _is_usable(sample: Sample, column: int, form: str | None) -> bool:
    cells = sample.cells[column]
    if cells.null_count == len(cells) or (not pa.types.is_nested(cells.type) and len(cells.unique()) == 1):
        return not sample.is_whole  # later rows may differ
    with suppress(InputError):
        (treatment,) = fit_first_rows(sample.table, [column], {column: form} if form else {}, Encode().max_categories)
        return not isinstance(treatment, LeftOut) or cells.null_count > len(cells) // 2
    return True  # `run` names the cell that cannot be read, which is better than to train without the column


def _are_plain(sample: Sample, columns: list[int]) -> bool:
    """Tell whether all rows hold numbers of a usual size, with no gap."""
    table, largest = sample.table, np.zeros(1)
    try:
        array = feature_array(Columns(table, columns), table.rows if table.counted else table.count_all(ROOM))
        for _, rows in array.read(0, array.shape[0], ROOM):
            if not ((largest := np.maximum(largest, np.abs(rows).max(0))) <= USUAL_SIZES[1]).all():
                return False
    except InputError:
        return False
    return not ((largest > 0) & (largest < USUAL_SIZES[0])).any()


@dataclass(frozen=True)
class FeatureChoice:
    columns: list[int]
    needs_encoding: bool
    forms: dict[str, str]  # of times, by column

    @classmethod
    def among(cls, sample: Sample, free: list[int]) -> "FeatureChoice":
        forms = {at: form_of_times(sample, at) for at in free if not sample.is_numeric(at)}
        others = {at for at, form in forms.items() if _is_usable(sample, at, form)}
        columns = [at for at in free if at in others or at not in forms]
        others |= {at for at in columns if is_key(sample.table.names[at]) and _kind(sample, at) == "category"}
        named = {sample.table.name_of(at): form for at, form in forms.items() if form and at in others}
        return cls(columns, bool(others or (columns and not _are_plain(sample, columns))), named)

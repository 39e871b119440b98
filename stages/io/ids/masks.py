"""Files that mark some of a graph's nodes with true or false, a value for each node."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from outcrop.pipeline.stage import InputError
from outcrop.stages.io.formats.array import Array, ArrayTable
from outcrop.stages.io.formats.cells import as_numbers
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.io.formats.table import Columns, Expected, Table
from outcrop.stages.io.ids.node_set import NodeSet
from outcrop.stages.io.readers import open_array, open_table, reader_of

WORDS, DIGITS = {"true", "false"}, {"0", "1", "0.0", "1.0"}
HEAD_ROWS = 256
ROOM = 1 << 20


def _open(file: File, listed: int) -> Table:
    """Several masks in one array may be its rows or its columns."""
    if reader_of(file).array and isinstance(array := open_array(file), Array):
        return ArrayTable(array.transposed() if array.shape[0] != listed and array.shape[1:] == (listed,) else array)
    table = open_table(file, Expected(1))
    is_data = not table.typed and set(map(str.lower, table.names)) <= WORDS
    return open_table(file.model_copy(update={"header": False}), Expected(1)) if is_data else table


def open_mask(file: File, nodes: NodeSet, fold: int | None) -> Columns | None:
    """Return the column of the mask; or None, if the file may be a list of ids."""
    table = _open(file, listed := nodes.count - nodes.added)
    columns = [at for at in range(len(table.names)) if at not in table.row_numbers()]
    head = table.head(columns[:1], HEAD_ROWS)[0] if columns and table.find("id") is None else pa.nulls(0)
    values = {str(each).lower() for each in head.to_pylist()}
    if not (values and (values <= WORDS or (values <= DIGITS and len(head) > 2 and table.count_all(ROOM) == listed))):
        if fold is not None:
            raise InputError(f"{table.path} holds no masks for the {listed:,} nodes to choose from. Remove `fold`.")
        return None
    if (len(columns) > 1) if fold is None else (fold >= len(columns)):
        raise InputError(f"{table.path} holds {len(columns):,} mask(s). Choose one with `split.fold`, from 0.")
    return Columns(table, [columns[fold or 0]])


def mask_rows(mask: Columns, nodes: NodeSet, room: int) -> Iterator[np.ndarray]:
    table, count, listed = mask.table, 0, nodes.count - nodes.added
    for first, (cells,) in table.read(mask.columns, room):
        flags = as_numbers(cells, table, partial(table.cell_place, mask.columns[0], first), "the mask")
        if (odd := (flags != 0) & (flags != 1)).any():
            at = int(odd.argmax())
            raise InputError(f"{table.place(first + at)}: the mask is {cells[at].as_py()!r}. Write true or false.")
        if (count := first + len(flags)) <= listed:
            yield first + np.flatnonzero(flags)
    if count != listed:
        raise InputError(
            f"{table.path} is a mask of {count:,} values, and there are {listed:,} nodes. Give one for each."
        )

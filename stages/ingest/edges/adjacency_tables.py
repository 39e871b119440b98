"""Recognise a matrix that was saved as a table, and whose first two columns are therefore no list of edges."""

import numpy as np

from outcrop.pipeline.stage import InputError
from outcrop.stages.io.formats.cells import as_numbers
from outcrop.stages.io.formats.column_names import are_twins
from outcrop.stages.io.formats.table import Table
from outcrop.stages.io.text.text_table import TextTable

CORNER = 16  # rows and columns that are looked at
MOST_SMALL = 6  # a table with more columns than this has as many edges only by a rare chance


def _corner(table: Table, columns: range) -> np.ndarray | None:
    try:
        return np.stack([as_numbers(cells, table, str, "") for cells in table.head(columns, CORNER)], 1)
    except InputError:
        return None


def _is_adjacency(table: Table) -> bool:
    names, width = table.names, len(table.names)
    firsts = [str(cell) for cell in table.head([0], CORNER)[0].to_pylist()]
    labelled = len(firsts) > 1 and firsts == names[1 : len(firsts) + 1]  # its rows are named as its columns are
    start = int(labelled or 0 in table.row_numbers())
    if width >= start + 3 and are_twins(*names[start : start + 3]):  # as `film0`, `film1` and `film2` are
        return True
    values = _corner(table, range(start, min(width, CORNER + start)))
    if values is None or len(values) < 3:
        return labelled and values is not None
    values = np.nan_to_num(values)
    if labelled or (len(values) > 3 and np.isin(values, (0, 1)).all() and not np.isin(values[:, 2], (1,)).all()):
        return True
    is_square = table.count(width + 1) == width - start
    if is_square and width - start > MOST_SMALL:
        return True
    if width <= CORNER and not is_square:
        return False
    square = values[: min(values.shape), : min(values.shape)]
    empty = 3 * np.count_nonzero(square[:, 1] == 0) > len(square) and 2 * np.count_nonzero(square) <= square.size
    return empty or bool((square == square.T).all()) or (width > 3 and len(set(square.diagonal())) == 1)


def refuse_matrix(table: Table) -> None:
    width = len(table.names)
    if width > 4 and isinstance(table, TextTable) and not any(table.names) and table.count(3) == 2:
        raise InputError(
            f"{table.path} has 2 rows of {width} values, as a (2, E) array would. Save its transpose; or if "
            "these are two edges, set `edges.src` and `edges.dst`."
        )
    if width > 2 and _is_adjacency(table):
        raise InputError(
            f"{table.path} looks like an adjacency matrix, with a column for each node. Save it with "
            "scipy.sparse.save_npz, or as a row for each edge; or if each row is an edge, set `edges.src` and "
            "`edges.dst`."
        )

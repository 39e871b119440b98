"""Refuse a table of edges that would be read as another graph than was meant. Each check reads the table."""

import re
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from outcrop.pipeline.base.threads import in_rounds
from outcrop.pipeline.stage import InputError
from outcrop.stages.ingest.edges.edge_table import UNKNOWN, EdgeTable
from outcrop.stages.io.formats.cells import as_ids
from outcrop.stages.io.formats.column_names import are_usual, is_key, name_two_kinds
from outcrop.stages.io.formats.table import converted
from outcrop.stages.io.ids.node_set import Index, NodeSet
from outcrop.stages.io.ids.numeric_ids import as_integers
from outcrop.stages.io.text.headers import ENOUGH_ROWS
from outcrop.stages.io.text.lines import all_numbers
from outcrop.stages.io.text.text_table import TextTable

HEAD_ROWS = 200
NEXT_IDS = 3  # a list that starts with the edge 0,1 goes on with one of these
CLOSE = 0.02  # the share of edges between consecutive numbers
DENSE = 0.5  # the share of a range of numbers that a numbering uses
SHORTER = 0.7  # a range of ids under this share of the other column's numbers another kind of node


def _stacked(src: pa.Array, dst: pa.Array) -> np.ndarray | None:
    """Return the endpoints in shape (2, rows), or None if some are no integers."""
    one, other = as_integers(src), as_integers(dst)
    return None if one is None or other is None else np.stack([one, other])


def _integer_pairs(edges: EdgeTable, room: int) -> Iterator[np.ndarray | None]:
    for first, batch in edges.table.read([edges.src, edges.dst], room):
        yield _stacked(*(as_ids(cells, edges.table, first) for cells in batch))


def _head(edges: EdgeTable) -> np.ndarray | None:
    columns = edges.table.head([edges.src, edges.dst], HEAD_ROWS)
    return _stacked(*(as_ids(cells, edges.table, 0) for cells in columns)) if len(columns[0]) else None


def _goes_on(edges: EdgeTable, head: np.ndarray | None) -> bool:
    """Tell whether the rows below `0,1` continue from it, as those of a sorted list or of a path do."""
    if head is None:
        return False
    if _as_pandas_writes(edges):
        rows = head.shape[1]
        if len(edges.table.names) > 2 and rows > ENOUGH_ROWS:
            return False  # the third value too would have to be 2 by chance
        if rows == HEAD_ROWS and head.max() >= HEAD_ROWS and not _numbered_in_order(head[:, 1:]):
            return False
        if ENOUGH_ROWS < rows < HEAD_ROWS and _only_leaf_is_0(head):
            return False
    return head[:, 1].min() <= NEXT_IDS or (head[:, 1:].min() < NEXT_IDS and bool((np.diff(head) >= 0).all(1).any()))


def _numbered_in_order(pairs: np.ndarray) -> bool:
    """Tell whether close numbers tend to be neighbours. Where they do not, an edge from 0 to 1 is a rare chance."""
    return bool((pairs.max(0) <= NEXT_IDS).any() or (np.abs(pairs[0] - pairs[1]) == 1).mean() >= CLOSE)


def _only_leaf_is_0(pairs: np.ndarray) -> bool:
    """Tell whether node 0 alone has one edge, as when the header `0,1` stands above a ring that counts from 1."""
    nodes, degrees = np.unique(pairs, return_counts=True)
    return nodes[degrees == 1].tolist() == [0]


def _as_pandas_writes(edges: EdgeTable) -> bool:
    return edges.table.layout.delimiter in (",", ";", "\t")


def _may_state_counts(edges: EdgeTable, head: np.ndarray | None) -> bool:
    """Tell whether the first row could be the numbers of nodes and of edges, as in DIMACS and in exercises."""
    table = edges.table
    if not isinstance(table, TextTable) or any(table.names) or head is None or head.shape[1] <= ENOUGH_ROWS // 2:
        return False
    (nodes, count), whole = head[:, 0].tolist(), head.shape[1] < HEAD_ROWS
    return nodes >= head[:, 1:].max() and (count == head.shape[1] - 1 if whole else 0.1 < count / table.rows < 10)


def first_row_is_doubtful(edges: EdgeTable) -> bool:
    """Tell, from the first rows alone, whether `check_first_row` has to read on."""
    if edges.table.typed or edges.first_row_is_settled or any(edges.table.names[:2]):
        return False
    head = _head(edges)
    if edges.table.layout.starts_counting:
        return _as_pandas_writes(edges) or not _goes_on(edges, head)
    return _may_state_counts(edges, head)


def check_first_row(edges: EdgeTable, merge: bool, room: int) -> None:
    table, head, counting = edges.table, _head(edges), edges.table.layout.starts_counting
    if counting and not _is_an_edge(edges, head, merge, room):
        raise InputError(
            f"{table.place(0)}: this row could be an edge, or the header that pandas writes above columns with no "
            "names. Set `edges.header` to true or false."
        )
    if head is not None and not counting and _states_counts(edges, int(head[0, 0]), int(head[1, 0]), room):
        raise InputError(
            f"{table.place(0)}: this row could be an edge, or the numbers of nodes and of edges. Set `edges.skip` to "
            "the number of lines above the first edge, which may be 0."
        )


def _is_an_edge(edges: EdgeTable, head: np.ndarray | None, merge: bool, room: int) -> bool:
    """Tell whether a first row `0,1` is an edge: it is if 1,0 follows, and harmless if it merges with a repeat."""
    balance, loops_only, below = 0, True, slice(1, None)
    for pairs in _integer_pairs(edges, room):
        if pairs is None:
            return _goes_on(edges, head)
        (src, dst), below = pairs[:, below].view(np.uint64), slice(None)
        if ((src == 0) & (dst == 1)).any():
            return (merge and edges.weight is None) or _goes_on(edges, head)
        if ((src == 1) & (dst == 0)).any():
            return True
        balance += int((_mixed(src, dst) - _mixed(dst, src)).sum())
        loops_only &= bool((src == dst).all())
    all_others_go_both_ways = balance % 2**64 == 0 and not loops_only
    return _goes_on(edges, head) and not (all_others_go_both_ways and edges.table.count(ENOUGH_ROWS + 1) > ENOUGH_ROWS)


def _mixed(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    value = (one * np.uint64(0x9E3779B97F4A7C15) + other) * np.uint64(0xBF58476D1CE4E5B9)
    return value ^ (value >> np.uint64(29))


def _states_counts(edges: EdgeTable, nodes: int, count: int, room: int) -> bool:
    rows = 0
    for pairs in _integer_pairs(edges, room):
        if pairs is None or pairs.shape[1] + rows > count + 1 or (pairs[:, 0 if rows else 1 :] > nodes).any():
            return False
        rows += pairs.shape[1]
    return rows == count + 1


def header_may_be_an_edge(edges: EdgeTable) -> bool:
    """Tell whether a first row that was taken for a header has words that are spelt like the ids below it."""
    table, names = edges.table, edges.names
    if not table.layout.header_is_doubtful or not all(names) or are_usual(*names):
        return False

    def shape(text: str) -> str:
        return re.sub(r"\d+", "0", re.sub(r"[a-z]+", "a", re.sub(r"[A-Z]+", "A", text)))

    below = [text for cells in table.head([edges.src, edges.dst], HEAD_ROWS) for text in cells.drop_null().to_pylist()]
    return set(map(shape, names)) <= set(map(shape, below))


def check_header(edges: EdgeTable, ends: Sequence[Index], listed: bool) -> None:
    """Refuse a header with no known name that could be an edge. Where the nodes are `listed`, they tell."""
    names = edges.names
    found = (index.find(pa.array([name], pa.large_string()))[0] for name, index in zip(names, ends, strict=True))
    are_nodes = not all_numbers(names) and max(found) >= 0
    if are_nodes or (not listed and header_may_be_an_edge(edges)):
        raise InputError(
            f"{edges.table.path}: the first row, {names[0]!r} and {names[1]!r}, could be a header or an edge. "
            "Set `edges.header` to true or false."
        )


def may_number_two_kinds(edges: EdgeTable) -> bool:
    return not edges.same_nodes and name_two_kinds(*edges.names) is not False


def check_one_kind(edges: EdgeTable, nodes: NodeSet, drops_unknown: bool, readers: int, room: int) -> None:
    """Refuse columns such as `userId` and `movieId` if a number is in both. It takes a byte for each node."""
    table, index, marks = edges.table, Index(nodes), np.zeros(nodes.count, np.uint8)
    find = index.rows_if_known if drops_unknown else partial(index.rows, advice=UNKNOWN)

    def ends(first: int, batch: list[pa.Array]) -> list[np.ndarray]:
        return [rows[rows >= 0] for rows in (find(cells, table, first) for cells in batch)]

    parts = (table.read([edges.src, edges.dst], own, part) for part, own in table.for_threads(readers, room // 2))
    for batch in in_rounds([converted(ends, batches) for batches in parts]):
        for bit, rows in enumerate(batch):
            marks[rows] |= 1 << bit
    counts, lows, highs, example, done = np.zeros(3, int), np.full(3, np.inf), np.full(3, -np.inf), None, 0
    for ids in index.batches(max(1, room // 128)):
        if (integers := as_integers(ids)) is None:
            return  # names do not meet by chance
        for at, bits in enumerate((1, 2, 3)):
            found = integers.to_numpy()[marks[done : done + len(ids)] & bits == bits]
            if len(found):
                counts[at] += len(found)
                lows[at], highs[at] = min(lows[at], found.min()), max(highs[at], found.max())
                example = found[0] if example is None and bits == 3 else example
        done += len(ids)
    dense = (counts >= DENSE * (highs - lows + 1))[:2]
    if name_two_kinds(*edges.names):
        two_kinds = dense.any() or counts[2] < DENSE * counts[:2].max()
    else:
        numberings = (dense.all() and lows[0] == lows[1]) or (dense.any() and all(map(is_key, edges.names)))
        two_kinds = numberings and highs[:2].min() + 1 <= SHORTER * (highs[:2].max() + 1)
    if two_kinds and counts[2]:
        src, dst = table.describe(edges.src), table.describe(edges.dst)
        raise InputError(
            f"{table.path}: {src} and {dst} look like two kinds of node, and {counts[2]:,} id(s) are in both, so "
            f"{src} {example} and {dst} {example} would be one node. Make them two `node_types`, or give the kinds "
            f"distinct ids, such as u{example} and m{example}; or if they do number one set of nodes, set "
            "`edges.same_nodes: true`."
        )

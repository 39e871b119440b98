"""Pairs grouped by one of their ends, beside the nodes that this end is known to be joined to.

That end is the anchor. Its tag is 2 × the pair's relation, plus 1 if the anchor is the pair's `dst`; with no relations,
the anchor counts as `src`, and the tag is 0. A group's key is anchor × tags + tag. Negatives are drawn, and ranks are
filtered, a group at a time, so no set of all edges is ever held.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from outcrop.pipeline.memory.disk import DiskArray, Spool, joined_batches
from outcrop.pipeline.stage import InputError, Result
from outcrop.pipeline.store.arrays import ColdArray
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.edge_types import POSITION_BYTES
from outcrop.stages.graph.facts import GraphFacts, PairFacts
from outcrop.stages.graph.node_types import node_types
from outcrop.stages.graph.permutation import inverse
from outcrop.stages.graph.sort.external_sort import (
    MOST_PLACES,
    Entries,
    Rules,
    SortedEntries,
    sort_entries,
    task_ranges,
)
from outcrop.stages.graph.sort.runs import NO_VALUES

KEY, FIRST, KNOWN_LOW, KNOWN_HIGH = range(4)  # the columns of `PairGroups.groups`
BYTES_PER_PAIR = 192  # of a batch, as it is turned and keyed

# Takes a batch of a list and the number of its first pair, and returns rows of (anchor, other end, tag).
Turn = Callable[[np.ndarray, int], np.ndarray]


def from_source(batch: np.ndarray, first: int = 0) -> np.ndarray:
    return batch * np.array([1, 1, 2], np.int32)


def from_both_ends(pairs: PairFacts, batch: np.ndarray, first: int = 0) -> np.ndarray:
    """Return each pair under every anchor that it has."""
    forward = from_source(batch)
    if pairs.anchors_each == 1:
        return forward
    return np.concatenate([forward, forward[:, [1, 0, 2]] + np.array([0, 0, bool(pairs.relations)], np.int32)])


def ranked_from(pairs: PairFacts, by_source: bool) -> Turn:
    """Return how a ranking metric anchors held-out pairs. One that is `by_source` has a top k for each source.

    Both ends of an undirected pair are sources. Other metrics rank it once, as it is listed, and a triple both ways.
    """
    both = pairs.undirected and not pairs.relations if by_source else pairs.relations
    return partial(from_both_ends, pairs) if both else from_source


@dataclass(frozen=True)
class PairIndex:
    """A matrix of which only the rows with entries are listed."""

    rows: DiskArray  # (groups + 1, 2) int64: each key, ascending, and its first entry; the last row has the count
    others: DiskArray  # int32, ascending within a group


@dataclass(frozen=True)
class PairGroups:
    """Group g has `others[groups[g, FIRST] : groups[g + 1, FIRST]]`, and `known[KNOWN_LOW:KNOWN_HIGH]` of its row."""

    groups: DiskArray  # (groups + 1, 4) int64; both ends of the known ranges ascend
    others: DiskArray
    known: DiskArray
    tags: int


def index_pairs(
    tasks: Tasks,
    label: str,
    graph: Result,
    pairs: PairFacts,
    lists: Sequence[DiskArray],
    turn: Turn,
    *,
    distinct: bool,
    by_position: tuple[bool, bool],
) -> PairIndex:
    """Sort some lists, of which there may be none. `by_position` is for the anchors, and for the other ends."""
    facts, tags, count = GraphFacts(**graph.facts), pairs.tags, sum(map(len, lists))
    ends = facts.links[pairs.link].ends
    anchors, width = (facts.types[end].nodes for end in ends)
    if anchors * tags * width >= MOST_PLACES:
        raise InputError(f"{pairs.relations:,} relations over {width:,} nodes are too many to sort. Join some of them.")
    orders = [node_types(graph)[end].cold("order") if own else None for end, own in zip(ends, by_position, strict=True)]
    shares = task_ranges(tasks, count, count) or [(0, 0)]
    sources = [partial(_entries, lists, *share, turn, orders, tags) for share in shares]
    fixed = POSITION_BYTES * max(anchors, width)
    entries = sort_entries(tasks, label, sources, Rules(width, False, distinct), expected=2 * count, fixed=fixed)
    spills = [*entries.row_spills, *entries.columns]
    return tasks.run_one(f"indexing {label}", partial(_index, entries, tasks.scratch), useful=64 * count, frees=spills)


def _entries(
    lists: Sequence[DiskArray],
    low: int,
    high: int,
    turn: Turn,
    orders: Sequence[ColdArray | None],
    tags: int,
    room: int,
) -> Iterator[Entries]:
    places = [None if order is None else inverse(order.load()) for order in orders]
    for batch in joined_batches(lists, max(1, room // BYTES_PER_PAIR), low, high):
        turned = turn(batch, low)
        anchors, others = (end if own is None else own[end] for end, own in zip(turned.T, places, strict=False))
        yield anchors.astype(np.int64) * tags + turned[:, 2], others, NO_VALUES
        low += len(batch)


def _index(entries: SortedEntries, folder: Path, room: int) -> PairIndex:
    rows, others = Spool(folder, np.int64, room // 8, (2,)), Spool(folder, np.int32, room // 8)
    last, done, size = -1, 0, room // 128
    for segment in entries.segments:
        for keys, counts in zip(segment.rows.batches(size), segment.counts.batches(size), strict=True):
            firsts = done + np.cumsum(counts) - counts
            rows.append(np.stack([keys, firsts], 1)[np.diff(keys, prepend=last) > 0])  # a row may be listed in pieces
            last, done = int(keys[-1]), done + int(counts.sum())
    rows.append(np.array([[MOST_PLACES, done]]))
    for batch in joined_batches(entries.columns, room // 8):
        others.append(batch)
    return PairIndex(rows.close(), others.close())


def group_pairs(tasks: Tasks, label: str, pairs: PairFacts, wanted: PairIndex, known: PairIndex) -> PairGroups:
    """Find each group of `wanted` in `known`. Both must number their anchors alike."""
    join = partial(_join, wanted.rows, known.rows, tasks.scratch)
    groups = tasks.run_one(f"grouping {label}", join, useful=256 * (len(wanted.rows) + len(known.rows)))
    return PairGroups(groups, wanted.others, known.others, pairs.tags)


def _join(wanted: DiskArray, known: DiskArray, folder: Path, room: int) -> DiskArray:
    spool, size, first = Spool(folder, np.int64, room // 8, (4,)), room // 256, 0
    window = known.read(0, min(size, len(known)))
    for batch in wanted.batches(size):
        while len(batch):
            ends = first + len(window) == len(known)
            count = len(batch) if ends else int(np.searchsorted(batch[:, 0], window[-1, 0]))
            own, batch = batch[:count], batch[count:]
            spans = (np.searchsorted(window[:, 0], own[:, 0], side) for side in ("left", "right"))
            spool.append(np.column_stack([own, *(window[each.clip(max=len(window) - 1), 1] for each in spans)]))
            if len(batch):
                first += len(window) - 1
                window = known.read(first, min(first + size, len(known)))
    return spool.close()

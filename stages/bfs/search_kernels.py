"""Breadth-first search on BCSR tiles, pushing or pulling each level (Beamer, Asanović and Patterson 2012).

A node's parent is the lowest position among its in-neighbours on the level before, so the direction changes nothing.
`visited` gains a level only when it is complete. An unvisited node has no visited in-neighbour but on the last level,
so that bitmap serves a pull as the frontier.
"""

from typing import NamedTuple

import numpy as np
from numba import int32, int64, types, uint16, uint32, uint64

from outcrop.pipeline.base.sizes import PAGE
from outcrop.stages.graph.jit.decorators import given, inline, kernel
from outcrop.stages.graph.jit.intrinsics import column_at, lowest_bit, on_stack, popcount, prefetch, prefetch_many
from outcrop.stages.graph.tiles import Index, Strip

NONE = np.iinfo(np.int32).max
PULL = 14  # a level is pulled if its edges are over 1/PULL of those left
NEAR = 10  # the logarithm of the nodes that share an entry of `near`
MOST_COUNTED = 4096  # nodes whose degrees are looked up, to estimate a larger frontier's edges
AHEAD = 8
BATCH = 256  # nodes whose degrees are looked up together
FEW = 512  # nodes on two levels, below which choosing a direction costs more than it can save
ABSENT, WANTED = -1, -2  # in a table of pages
WORDS = (PAGE // 4).bit_length() - 1  # the logarithm of the 32-bit values in a page


class Side(NamedTuple):
    """The edges of one direction, or a strip of them."""

    bounds: np.ndarray
    near: np.ndarray  # the part of every 2^NEAR-th node
    directory: np.ndarray  # (bands, parts, 3)
    bits: np.ndarray
    rank: np.ndarray
    band_width: int
    first_slot: int
    first_edge: int
    starts: np.ndarray
    narrow: np.ndarray  # the columns, in one of two widths
    wide: np.ndarray

    @classmethod
    def of(cls, index: Index) -> "Side":
        near = np.searchsorted(index.bounds, np.arange(0, index.bounds[-1], 1 << NEAR), "right") - 1
        edges = (np.empty(0, dtype) for dtype in (np.uint32, np.uint16, np.uint32))
        return cls(
            index.bounds, near, np.stack(index.directories), index.bits, index.rank, index.band_width, 0, 0, *edges
        )

    def holding(self, strip: Strip) -> "Side":
        columns = {
            "narrow" if strip.index.column_bytes == 2 else "wide": strip.columns.view(f"u{strip.index.column_bytes}")
        }
        return self._replace(
            first_slot=strip.first_slot, first_edge=strip.first_edge, starts=strip.starts.view(np.uint32), **columns
        )


class State(NamedTuple):
    visited: np.ndarray  # a bit for each node, and a spare word
    parents: np.ndarray
    levels: np.ndarray
    queue: np.ndarray  # the frontier, and then the nodes that it has found

    @classmethod
    def clear(cls, nodes: int, memory: np.ndarray | None = None) -> "State":
        """The queue takes the start of `memory`, if that is given."""
        queue = np.empty(nodes, np.int32) if memory is None else memory[: 4 * nodes].view(np.int32)
        return cls(np.zeros(nodes // 64 + 2, np.uint64), np.full(nodes, NONE, np.int32), np.empty_like(queue), queue)


class Pages(NamedTuple):
    """Where each page of the starts, and then of the columns, lies in a `Side`'s arrays. With no table, in place."""

    table: np.ndarray
    first_of_columns: int
    wanted: np.ndarray  # room to list the pages that were missed


class Progress(NamedTuple):
    """The frontier is queue[:high], of which queue[:todo] has yet to push. What it has found is queue[high:filled]."""

    level: int
    high: int
    todo: int
    filled: int


PAGES = types.NamedTuple([int32[::1], int64, int32[::1]], Pages)
PROGRESS = types.NamedUniTuple(int64, 4, Progress)
SIDE = types.NamedTuple(
    [
        *(int64[::1], int64[::1], int64[:, :, ::1], uint64[::1], uint32[::1], int64, int64, int64),
        *(uint32[::1], uint16[::1], uint32[::1]),
    ],
    Side,
)
STATE = types.NamedTuple([uint64[::1], int32[::1], int32[::1], int32[::1]], State)
ONE = np.uint64(1)


@inline
def is_set(bits: np.ndarray, index: int) -> bool:
    return bool(bits[np.uintp(index >> 6)] >> np.uint64(index & 63) & ONE)


@inline
def _part_of(bounds: np.ndarray, near: np.ndarray, node: int) -> int:
    part = near[np.uintp(node >> NEAR)]
    while node >= bounds[np.uintp(part + 1)]:
        part += 1
    return part


@inline
def _span(side: Side, band: int, node: int) -> tuple[int, int]:
    part = np.uintp(_part_of(side.bounds, side.near, node))
    row = node - side.bounds[part]
    word, bit = np.uintp(side.directory[band, part, 0] + (row >> 6)), ONE << np.uint64(row & 63)
    if not side.bits[word] & bit:
        return 0, 0
    slot = side.directory[band, part, 1] - side.first_slot + side.rank[word] + popcount(side.bits[word] & (bit - ONE))
    shift = side.directory[band, part, 2] - side.first_edge
    return shift + side.starts[np.uintp(slot)], shift + side.starts[np.uintp(slot + 1)]


@kernel(SIDE, given(int32), int64, slices=True)
def total_degree(side: Side, nodes: np.ndarray, stride: int) -> int:
    """Sum the degrees of nodes[::stride].

    A lookup is a chain of cache misses: bits, rank, starts. Each is a loop over a batch, with no branch on what it
    loads, so that the misses overlap. Empty rows drop out after the first.
    """
    places, slots, total = on_stack(BATCH), on_stack(BATCH), 0
    for first in range(0, len(nodes), BATCH * stride):
        batch = nodes[first : first + BATCH * stride : stride]
        for tiles in side.directory:
            for index, node in enumerate(batch):
                part = np.uintp(_part_of(side.bounds, side.near, np.int64(node)))
                places[index], slots[index] = 64 * tiles[part, 0] + node - side.bounds[part], tiles[part, 1]
                prefetch_many(side.bits, places[index] >> 6)
            count = 0
            for index in range(len(batch)):
                places[count], slots[count] = places[index], slots[index] - side.first_slot
                count += is_set(side.bits, places[index])
            for index in range(count):
                word, below = np.uintp(places[index] >> 6), (ONE << np.uint64(places[index] & 63)) - ONE
                slots[index] += side.rank[word] + popcount(side.bits[word] & below)
            for index in range(count):
                slot = np.uintp(slots[index])
                total += int(side.starts[slot + ONE] - side.starts[slot])
    return total


@inline
def _reach(visited: np.ndarray, parents: np.ndarray, queue: np.ndarray, node: int, other: int, filled: int) -> int:
    if not is_set(visited, other):
        known = parents[np.uintp(other)]
        parents[np.uintp(other)] = min(known, node)
        if known == NONE:
            queue[np.uintp(filled)], filled = other, filled + 1
    return filled


@kernel(SIDE, int64, STATE, int64, int64, int64, slices=True)
def push(side: Side, band: int, state: State, low: int, high: int, filled: int) -> int:
    """Follow the out-edges of queue[low:high] in a band. Return how far the queue is filled."""
    visited, parents, _, queue = state
    narrow, wide, first_column = side.narrow, side.wide, band * side.band_width
    for index in range(low, high):
        node = queue[np.uintp(index)]
        begin, end = _span(side, np.uintp(band), np.int64(node))
        for edge in range(max(begin, 0), min(end, len(narrow) + len(wide))):
            filled = _reach(visited, parents, queue, node, column_at(narrow, wide, first_column, edge), filled)
    return filled


@kernel(SIDE, int64, STATE, int64, int64, int64, slices=True)
def pull(side: Side, band: int, state: State, low: int, high: int, filled: int) -> int:
    """Look for a parent in a band, for each of the nodes [low, high) that has edges there and is not yet found."""
    visited, parents, _, queue = state
    narrow, wide, starts, first_column = side.narrow, side.wide, side.starts, band * side.band_width
    for part in range(_part_of(side.bounds, side.near, low), _part_of(side.bounds, side.near, high - 1) + 1):
        base, stop = side.bounds[part], min(high, side.bounds[part + 1])
        first_word, first_slot, first_edge = side.directory[band, part]
        first_slot, shift = first_slot - side.first_slot, first_edge - side.first_edge
        for first in range(base + (max(0, low - base) & -64), stop, 64):
            word, at = np.uintp(first_word + (first - base >> 6)), np.uint64(first & 63)
            seen = visited[np.uintp(first >> 6)] >> at | visited[np.uintp(first + 64 >> 6)] << ONE << (
                np.uint64(63) - at
            )
            present = side.bits[word]
            todo = present & ~seen & ~np.uint64(0) << np.uint64(max(0, low - first))
            todo &= ~np.uint64(0) >> np.uint64(max(0, first + 64 - stop))
            while todo:
                below = (todo - ONE) & ~todo
                node, todo = first + popcount(below), todo & (todo - ONE)
                if parents[np.uintp(node)] != NONE:
                    continue
                slot = first_slot + side.rank[word] + popcount(present & below)
                soon = shift + starts[np.uintp(min(slot + AHEAD, len(starts) - 1))]
                prefetch(wide, soon) if len(wide) else prefetch(narrow, soon)
                begin, end = shift + starts[np.uintp(slot)], shift + starts[np.uintp(slot + 1)]
                for edge in range(max(begin, 0), min(end, len(narrow) + len(wide))):
                    other = column_at(narrow, wide, first_column, edge)
                    if is_set(visited, other):
                        parents[np.uintp(node)], queue[np.uintp(filled)], filled = other, node, filled + 1
                        break
    return filled


@kernel(STATE, int64, int64, int64, slices=True)
def settle(state: State, low: int, high: int, level: int) -> None:
    for node in state.queue[low:high]:
        state.visited[np.uintp(node >> 6)] |= ONE << np.uint64(node & 63)
        state.levels[np.uintp(node)] = level


@inline
def _place(table: np.ndarray, first_page: int, shift: int, index: int) -> int:
    """Return where an array's value lies, or a negative number. A page has 2^shift values."""
    if not len(table):
        return index
    return np.int64(table[np.uintp(first_page + (index >> shift))]) << shift | index & (1 << shift) - 1  # type: ignore[return-value]


@inline
def _want(pages: Pages, page: int, count: int) -> int:
    if pages.table[page] == ABSENT and count < len(pages.wanted):
        pages.table[page], pages.wanted[count], count = WANTED, page, count + 1
    return count


@kernel(SIDE, PAGES, STATE, int64, PROGRESS, slices=True)
def crawl(side: Side, pages: Pages, state: State, room: int, progress: Progress) -> tuple[Progress, int, int]:
    """Push level after level, in queue[:room]. Return how far that came, the pages wanted, and the edges followed.

    It stops in one of three ways. If the frontier is empty, the search is over. If some of the frontier is left to do,
    that needs the pages wanted. Otherwise the level outgrew the room, and its pushes have been undone.
    """
    (visited, parents, levels, queue), (level, high, todo, filled) = state, progress
    table, first_page, narrow, wide = pages.table, pages.first_of_columns, side.narrow, side.wide
    shift, wanted, edges, base, stop, part = WORDS if len(wide) else WORDS + 1, 0, 0, 0, 0, np.uintp(0)
    while True:
        waiting = 0
        for index in range(todo):
            node, missed = np.int64(queue[np.uintp(index)]), False
            if not base <= node < stop:  # on a path this is predicted, which takes three loads off each level's chain
                part = np.uintp(_part_of(side.bounds, side.near, node))
                base, stop = side.bounds[part], side.bounds[part + ONE]
            bit = ONE << np.uint64(node - base & 63)
            for band in range(len(side.directory)):
                tile = side.directory[np.uintp(band), part]
                word = np.uintp(tile[0] + (node - base >> 6))
                if not side.bits[word] & bit:
                    continue
                slot = tile[1] + side.rank[word] + popcount(side.bits[word] & (bit - ONE))
                first, second = _place(table, 0, WORDS, slot), _place(table, 0, WORDS, slot + 1)
                if first | second < 0:
                    wanted, missed = _want(pages, slot + 1 >> WORDS, _want(pages, slot >> WORDS, wanted)), True
                    continue
                begin, end = tile[2] + side.starts[np.uintp(first)], tile[2] + side.starts[np.uintp(second)]
                if filled + end - begin > room:
                    for other in queue[high:filled]:
                        parents[np.uintp(other)] = NONE
                    return Progress(level, high, 0, high), 0, edges
                edges += end - begin
                while begin < end:
                    at, count = (
                        _place(table, first_page, shift, begin),
                        min(end, (begin | (1 << shift) - 1) + 1) - begin,
                    )
                    if at < 0:
                        wanted, missed = _want(pages, first_page + (begin >> shift), wanted), True
                    else:
                        for edge in range(at, at + count):
                            other = column_at(narrow, wide, band * side.band_width, edge)
                            filled = _reach(visited, parents, queue, node, other, filled)
                    begin += count
            if missed:  # it will push all its edges again, which does no harm
                queue[np.uintp(index)], queue[np.uintp(waiting)], waiting = queue[np.uintp(waiting)], node, waiting + 1
        if waiting:
            return Progress(level, high, waiting, filled), wanted, edges
        level += 1
        for index in range(filled - high):
            found = queue[np.uintp(index)] = queue[np.uintp(high + index)]
            visited[np.uintp(found >> 6)] |= ONE << np.uint64(found & 63)
            levels[np.uintp(found)] = level
        high = todo = filled = filled - high
        if not 0 < high <= room:
            return Progress(level, high, 0, high), 0, edges


@kernel(SIDE, SIDE, STATE, int64, slices=True)
def search(outward: Side, inward: Side, state: State, root: int) -> int:
    """Search tiles that are all in memory, and return the last level."""
    nodes, bands, left = len(state.parents), len(outward.directory), len(outward.narrow) + len(outward.wide)
    state.parents[root] = state.queue[0] = root
    in_place = Pages(state.queue[:0], 0, state.queue[:0])
    level, high, filled = -1, 0, 1
    while True:
        progress, _, crawled = crawl(outward, in_place, state, FEW, Progress(level, high, 0, filled))
        level, high, _, filled = progress
        if not high:
            return int(level - 1)
        stride = high // MOST_COUNTED + 1
        edges = stride * total_degree(outward, state.queue[:high], stride)
        left = max(0, left - crawled - edges)
        for band in range(bands):
            if PULL * edges > left + bands * nodes // 8:
                filled = pull(inward, band, state, 0, nodes, filled)
            else:
                filled = push(outward, band, state, 0, high, filled)


@kernel(STATE, given(int32), int64, int32[:, ::1], slices=True)
def take_reached(state: State, order: np.ndarray, word: int, out: np.ndarray) -> tuple[int, int]:
    """Move visited nodes to `out` as (node, level, parent), in ingest rows. Return the next word, and how many."""
    count = 0
    while word < len(state.visited) and count + 64 <= len(out):
        todo = state.visited[word]
        while todo:
            node, todo, at = np.uintp(64 * word + lowest_bit(todo)), todo & (todo - ONE), np.uintp(count)
            out[at, 0], out[at, 1], out[at, 2] = order[node], state.levels[node], order[np.uintp(state.parents[node])]
            state.parents[node], count = NONE, count + 1
        state.visited[word], word = 0, word + 1
    return word, count

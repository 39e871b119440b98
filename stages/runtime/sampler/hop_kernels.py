"""The kernels that choose a hop's edges.

The in-edges of a frontier's nodes are numbered as one list. A unit is the range of that list which some edges are drawn
from: one node's, or if the algorithm is pooled, one instance's. Draws are keyed by the instance, the hop and the unit's
node, so no batch changes them.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import boolean, float64, int32, int64, types, uint64

from outcrop.stages.graph.jit.decorators import given, helper, inline, kernel
from outcrop.stages.graph.jit.intrinsics import AHEAD, LINE, prefetch_many
from outcrop.stages.graph.jit.rng import draw64, uniform
from outcrop.stages.runtime.sampler.algorithms import Action, Keys
from outcrop.stages.runtime.sampler.functions import (
    BAD_ACTION,
    BAD_BIAS,
    FUNCTIONS,
    KEYS,
    Functions,
    call_for_integer,
    call_for_number,
    is_bias,
)
from outcrop.stages.runtime.sampler.page_cache import ABSENT, CSR, PagedCsr
from outcrop.stages.runtime.sampler.sampler_memory import LEAST_DRAWS

FOR_COUNT, FOR_UPDATE = -2, -3  # counters of the generator that no draw of an edge uses
MOST_FOR_FLOYD = 64  # edges: Floyd's method compares each with all before it
NONE = -1
CURSOR, ENTRY, FILLED, PASS = range(4)  # how far a unit has come in `draw_by_bias`
DONE = 2  # as PASS


class Hop(NamedTuple):
    functions: Functions
    keys: Keys
    key: int
    number: int
    fanout: int
    replace: bool
    weighted: bool
    pooled: bool
    first_instance: int
    owners: np.ndarray  # (entries,) of the frontier: the instance, counted from the first
    nodes: np.ndarray
    firsts: np.ndarray  # (entries + 1,) where each one's edges begin in the list
    units: np.ndarray  # (units + 1,) each one's first entry
    slots: np.ndarray  # (units + 1,) each one's first draw
    faults: np.ndarray  # (1,)


HOP = types.NamedTuple(
    [
        *(FUNCTIONS, KEYS, int64, int64, int64, boolean, boolean, boolean, int64),
        *(int32[::1], int32[::1], int64[::1], int64[::1], int64[::1], int64[::1]),
    ],
    Hop,
)

# For each draw: its entry of the frontier, its source or NONE, and whether that may join the next frontier.
Draws = tuple[np.ndarray, np.ndarray, np.ndarray]
DRAWS = types.Tuple((int32[::1], int32[::1], boolean[::1]))
UNIFORM_RULES = types.Tuple((int64, int64, given(int64), boolean))
UNIFORM_WORK = types.Tuple((uint64[::1], int64[::1], int32[::1], int32[:, ::1], int32[::1]))


@inline
def _key_of(key: int, number: int, instance: int, node: int) -> np.uint64:
    return draw64(draw64(key, instance), np.int64(number) << 32 | node)


@helper
def _unit_key(hop: Hop, unit: int) -> np.uint64:
    entry = hop.units[unit]
    return _key_of(hop.key, hop.number, hop.first_instance + hop.owners[entry], hop.nodes[entry])


@helper
def _vertex_bias(hop: Hop, degree: int) -> float:
    bias = call_for_number(hop.functions.vertex_bias, hop.keys, (hop.number, degree))
    hop.faults[0] = hop.faults[0] if is_bias(bias) else BAD_BIAS
    return bias


@helper
def _sort(values: np.ndarray) -> None:
    """Shell's sort, which compiles far sooner than numba's own."""
    gap = len(values)
    while gap > 1:
        gap = max(1, gap * 5 // 11)
        for index in range(gap, len(values)):
            value, at = values[index], index
            while at >= gap and values[at - gap] > value:
                values[at], at = values[at - gap], at - gap
            values[at] = value


@kernel(CSR, HOP, boolean[::1])
def count_draws(rows: PagedCsr, hop: Hop, whole: np.ndarray) -> None:
    """Fill `firsts` and `slots`, and mark the units that take all their edges. A node whose bias is 0 has none."""
    for entry, node in enumerate(hop.nodes):
        prefetch_many(rows.offsets, np.int64(hop.nodes[min(entry + AHEAD, len(hop.nodes) - 1)]))
        degree = rows.offsets[node + 1] - rows.offsets[node]
        hop.firsts[entry + 1] = hop.firsts[entry] + (
            degree if not hop.functions.vertex_bias or _vertex_bias(hop, degree) > 0 else 0
        )
    for unit in range(len(whole)):
        degree, count = hop.firsts[hop.units[unit + 1]] - hop.firsts[hop.units[unit]], hop.fanout
        if hop.functions.count_edges:
            luck = uniform(_unit_key(hop, unit), FOR_COUNT)
            count = call_for_integer(hop.functions.count_edges, hop.keys, (hop.number, degree, 0, 0, 0, 0, luck))
            count = max(0, min(count, LEAST_DRAWS if hop.fanout < 0 else hop.fanout))
        whole[unit] = count < 0 or not degree or (count >= degree and not hop.replace)
        hop.slots[unit + 1] = hop.slots[unit] + (degree if whole[unit] else count)


@helper
def _pick_evenly(key: int, first: int, degree: int, replace: bool, ascending: bool, picks: np.ndarray) -> None:
    """Fill `picks` from [first, first + degree)."""
    count = len(picks)
    if replace:
        for index in range(count):
            picks[index] = first + int(uniform(key, index) * degree)
        if ascending:
            _sort(picks)
    elif count <= MOST_FOR_FLOYD and not ascending:
        marks = 0  # a bit for each pick, modulo 64
        for index in range(count):  # Floyd's: a draw that collides takes the one that was just made eligible
            eligible = degree - count + index
            pick = int(uniform(key, index) * (eligible + 1))
            taken = marks >> (pick & 63) & 1
            if degree > 64 and taken:
                taken = 0
                for earlier in range(index):
                    taken |= picks[earlier] == first + pick
            pick += (eligible - pick) & -taken
            picks[index], marks = first + pick, marks | 1 << (pick & 63)
    else:
        for index in range(degree):  # Knuth's selection sampling
            if uniform(key, index) * (degree - index) < count:
                picks[len(picks) - count], count = first + index, count - 1


@kernel(CSR, given(int32), UNIFORM_RULES, UNIFORM_WORK, slices=True)
def grow_uniformly(
    rows: PagedCsr, starts: np.ndarray, rules: tuple[Any, ...], work: tuple[np.ndarray, ...]
) -> tuple[int, int, int]:
    """Do all that the other kernels do, an instance at a time, where all edges are in memory and equally likely.

    Stop before the first instance that does not fit. Return how many instances, runs and sources there are.
    """
    key, first_instance, fanouts, replace = rules
    marks, picks, seen, runs, sources = work
    offsets, columns, used, filled = rows.offsets, rows.columns, 0, 0
    for instance in range(len(starts)):
        prefetch_many(offsets, np.int64(starts[min(instance + 2, len(starts) - 1)]))
        soon = offsets[starts[min(instance + 1, len(starts) - 1)]]
        prefetch_many(columns, soon)
        prefetch_many(columns, soon + LINE)
        seen[0], low, high, before, fits = starts[instance], 0, 1, (used, filled), True
        for number in range(1, len(fanouts) + 1):
            fanout, drawn = fanouts[number - 1], 0
            for node in seen[low:high]:
                first = offsets[np.uintp(node)]
                degree = offsets[np.uintp(node + 1)] - first
                whole = fanout < 0 or not degree or (fanout >= degree and not replace)
                count = degree if whole else fanout
                fits = fits and filled + drawn + count <= len(sources)
                if not (fits and count):
                    continue
                mine = picks[drawn : drawn + count]
                if whole:
                    for index in range(count):
                        mine[index] = first + index
                else:
                    own_key = _key_of(key, number, first_instance + instance, node)
                    _pick_evenly(own_key, first, degree, replace, False, mine)
                for edge in mine:
                    prefetch_many(columns, edge)
                runs[used, 0], runs[used, 1] = first_instance + instance, number
                runs[used, 2], runs[used, 3] = node, count
                used, drawn = used + 1, drawn + count
            found, filled, low = sources[filled : filled + drawn], filled + drawn, high
            for index in range(drawn):
                found[index] = columns[np.uintp(picks[index])]
            if number < len(fanouts):
                marks[seen[0] >> 6] |= np.uint64(1) << np.uint64(seen[0] & 63)
                for node in found:
                    prefetch_many(offsets, np.int64(node))
                    word, bit = np.uintp(node >> 6), np.uint64(1) << np.uint64(node & 63)
                    seen[high] = node
                    high += marks[word] & bit == 0
                    marks[word] |= bit
        for node in seen[:high]:
            marks[np.uintp(node >> 6)] = 0
        if not fits:
            return instance, before[0], before[1]
    return len(starts), used, filled


@kernel(HOP, given(boolean), boolean, int64, int64, int64[::1])
def draw_evenly(hop: Hop, whole: np.ndarray, biased: bool, unit: int, low: int, picks: np.ndarray) -> None:
    """Fill the draws from slot `low` on with places in the list. If `biased`, only those of whole units."""
    firsts, units, slots, high = hop.firsts, hop.units, hop.slots, low + len(picks)
    while unit < len(whole) and slots[unit] < high:
        first, at, count = firsts[units[unit]], slots[unit] - low, slots[unit + 1] - slots[unit]
        degree = firsts[units[unit + 1]] - first
        key = _key_of(hop.key, hop.number, hop.first_instance + hop.owners[units[unit]], hop.nodes[units[unit]])
        if whole[unit]:
            for index in range(max(0, -at), min(count, len(picks) - at)):
                picks[np.uintp(at + index)] = first + index
        elif not biased:
            _pick_evenly(key, first, degree, hop.replace, hop.pooled, picks[at : at + count])
        unit += 1


@helper
def _sink(keys: np.ndarray, picks: np.ndarray, count: int, key: float, pick: int) -> None:
    """Put a pair in place of the top of a heap that has its greatest key on top."""
    at = 0
    while 2 * at + 1 < count:
        left = 2 * at + 1
        child = left + 1 if left + 1 < count and keys[left + 1] > keys[left] else left
        if keys[child] <= key:
            break
        keys[at], picks[at], at = keys[child], picks[child], child
    keys[at], picks[at] = key, pick


@helper
def _edge_bias(rows: PagedCsr, hop: Hop, degree: int, place: int) -> float:
    weight, bias = rows.weights[place] if len(rows.weights) else np.float32(1), 1.0
    if hop.functions.edge_bias:
        other = rows.columns[place]
        theirs = rows.offsets[other + 1] - rows.offsets[other]
        bias = call_for_number(hop.functions.edge_bias, hop.keys, (hop.number, degree, theirs, weight))
        hop.faults[0] = hop.faults[0] if is_bias(bias) else BAD_BIAS
    return bias * np.float64(weight) if hop.weighted else bias


@kernel(CSR, HOP, int64, int64, types.Tuple((int64[:, ::1], float64[::1], int64[::1], float64[::1])), int64[::1])
def draw_by_bias(
    rows: PagedCsr, hop: Hop, first_unit: int, low: int, progress: tuple[np.ndarray, ...], waiting: np.ndarray
) -> None:
    """Read each unit's edges in order, as far as their pages are in. `picks` start as NONE, and `keys` as infinite.

    Without replacement, keep those with the least Exp(1) / bias (Efraimidis and Spirakis 2006). With it, add up the
    biases, draw sorted shares of their sum, and read them again.
    """
    state, sums, picks, keys = progress
    for index in range(len(state)):
        if state[index, PASS] == DONE:
            continue
        unit, (cursor, entry, filled, turn) = first_unit + index, state[index]
        at, count, key = hop.slots[unit] - low, hop.slots[unit + 1] - hop.slots[unit], _unit_key(hop, unit)
        start, stop, total = hop.firsts[hop.units[unit]], hop.firsts[hop.units[unit + 1]], sums[index]
        mine, lots = picks[at : at + count], keys[at : at + count]
        while turn != DONE:
            if cursor == stop:
                if hop.replace and not turn and total > 0:
                    for each in range(count):
                        lots[each] = uniform(key, each) * total
                    _sort(lots)
                    cursor, entry, total, turn = start, hop.units[unit], 0.0, 1
                else:
                    _sort(mine)
                    turn = DONE
                continue
            while cursor >= hop.firsts[entry + 1]:
                entry += 1
            edge = rows.offsets[hop.nodes[entry]] + cursor - hop.firsts[entry]
            degree = hop.firsts[entry + 1] - hop.firsts[entry]
            base = rows.bases[edge >> rows.shift]
            if base == ABSENT:
                waiting[edge >> rows.shift] += 1
                break
            scale = _vertex_bias(hop, degree) if hop.functions.vertex_bias else 1.0
            run = min(hop.firsts[entry + 1] - cursor, ((edge >> rows.shift) + 1 << rows.shift) - edge)
            for place in range(edge + base, edge + base + run):
                if hop.functions.edge_bias or not hop.weighted:
                    bias = scale * _edge_bias(rows, hop, degree, place)
                else:
                    bias = scale * rows.weights[place]
                total += bias
                while turn and filled < count and total > lots[filled]:
                    mine[filled], filled = cursor, filled + 1
                # -log(1 - u) is at least u, which spares most logarithms.
                luck = 1.0 if hop.replace else uniform(key, cursor - start)
                if not hop.replace and bias > 0 and luck < lots[0] * bias:
                    lot = -np.log1p(-luck) / bias
                    if lot < lots[0]:
                        _sink(lots, mine, count, lot, cursor)
                cursor += 1
        state[index, CURSOR], state[index, ENTRY] = cursor, entry
        state[index, FILLED], state[index, PASS], sums[index] = filled, turn, total


@kernel(CSR, HOP, int64, int64[::1], int32[::1])
def find_edges(rows: PagedCsr, hop: Hop, entry: int, picks: np.ndarray, entries: np.ndarray) -> None:
    """Turn places in the list into edges, and say whose they are. Their entries ascend from `entry` on."""
    for index, pick in enumerate(picks):
        if pick != NONE:
            while pick >= hop.firsts[np.uintp(entry + 1)]:
                entry += 1
            picks[index] = rows.offsets[np.uintp(hop.nodes[np.uintp(entry)])] + pick - hop.firsts[np.uintp(entry)]
        entries[index] = entry


@kernel(CSR, HOP, int64[::1], DRAWS, int64[::1])
def read_edges(rows: PagedCsr, hop: Hop, edges: np.ndarray, draws: Draws, waiting: np.ndarray) -> None:
    """Fill `sources`, which start as NONE and stay so for edges that are dropped. An edge that is read becomes NONE."""
    entries, sources, joins = draws
    bases, unbiased = rows.bases, not (hop.weighted or hop.functions.edge_bias or hop.functions.update)
    for index in range(len(edges)):
        soon = max(0, edges[min(index + 2 * AHEAD, len(edges) - 1)])
        prefetch_many(rows.columns, soon + bases[np.uintp(soon >> rows.shift)])
        edge = edges[index]
        if edge == NONE:
            continue
        base = bases[np.uintp(edge >> rows.shift)]
        if base == ABSENT:
            waiting[edge >> rows.shift] += 1
            continue
        edges[index], other = NONE, rows.columns[np.uintp(edge + base)]
        if not unbiased:
            entry, action = entries[index], np.int64(Action.MOVE.value)
            degree = hop.firsts[entry + 1] - hop.firsts[entry]
            if not _edge_bias(rows, hop, degree, edge + base) > 0:
                continue
            if hop.functions.update:
                key = _key_of(hop.key, hop.number, hop.first_instance + hop.owners[entry], hop.nodes[entry])
                weight = rows.weights[edge + base] if len(rows.weights) else np.float32(1)
                luck, theirs = uniform(draw64(key, FOR_UPDATE), edge), rows.offsets[other + 1] - rows.offsets[other]
                fields = hop.number, degree, theirs, weight, 0, 0, luck
                action = call_for_integer(hop.functions.update, hop.keys, fields)
            joins[index] = action == Action.MOVE
            if action != Action.MOVE and action != Action.STAY:
                hop.faults[0] = hop.faults[0] if action == Action.STOP else BAD_ACTION
                continue
        sources[index] = other

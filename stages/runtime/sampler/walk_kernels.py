"""The kernels that advance walkers.

A step is a few phases, each of which makes about one access that misses the cache. Some hundreds of walkers go through
a phase together, each prefetching what its next phase will read, so the misses overlap. A walker whose edge is on an
absent page saves its phase, and goes on from there when that page is in. Every draw is keyed by the instance, the
step and the try, so no order of work changes a walk.
"""

from typing import NamedTuple

import numpy as np
from numba import float64, int16, int32, int64, types

from outcrop.stages.graph.jit.decorators import helper, inline, kernel
from outcrop.stages.graph.jit.intrinsics import prefetch_many
from outcrop.stages.graph.jit.rng import draw64, uniform
from outcrop.stages.runtime.sampler.algorithms import Action, Keys
from outcrop.stages.runtime.sampler.functions import (
    BAD_ACTION,
    BAD_BIAS,
    FUNCTIONS,
    KEYS,
    NO_LUCK,
    OVER_MOST,
    Functions,
    call_for_integer,
    call_for_number,
    is_bias,
)
from outcrop.stages.runtime.sampler.page_cache import ABSENT, CSR, PagedCsr

# A walker's state. LOW and HIGH count from the start of a row. A uniform walk needs only the first two.
NODE, STEP, PHASE, LOW, HIGH, NEIGHBOUR, PREVIOUS, TRY, START = range(9)
# JUDGE takes or rejects an edge. In LINKED it is taken if the neighbour is linked, and in UNLINKED if it is not.
BEGIN, SEARCH, WEIGH, READ, JUDGE, LINKED, UNLINKED, SETTLE = range(8)  # the phases
FOR_EDGE, FOR_JUDGING, FOR_UPDATE, FOR_JUMP, FOR_POOL = range(5)
DONE = -1
ACTIVE, MOST_TRIES = 256, 1 << 20
NEARBY = 32  # edges, which are compared all at once
FAULT, LOGGED, STEPS = range(3)  # the counters


class Rules(NamedTuple):
    functions: Functions
    keys: Keys
    key: int
    length: int
    most: float  # 0 unless edges are drawn by rejection
    totals: np.ndarray  # (nodes,) each row's weight; empty if the walk is not weighted


class Walkers(NamedTuple):
    """One thread's walkers. Their steps go to `out`, or if that is empty to `log`, as place in `out` << 32 | node."""

    first: int  # the first one's instance
    state: np.ndarray
    pages: np.ndarray  # the page that each waits for, or DONE
    pools: np.ndarray  # (walkers, 0) without a vertex bias
    sums: np.ndarray  # (walkers, 2) while weighing a row: the biases so far, and the sum to stop at
    width: int
    out: np.ndarray
    log: np.ndarray
    phases: np.ndarray  # (phases, ACTIVE): the walkers in each phase
    sizes: np.ndarray
    counters: np.ndarray


RULES = types.NamedTuple([FUNCTIONS, KEYS, int64, int64, float64, float64[::1]], Rules)
WALKERS = types.NamedTuple(
    [
        *(int64, int32[:, ::1], int16[::1], int32[:, ::1], float64[:, ::1], int64),
        *(int32[::1], int64[::1], int32[:, ::1], int64[::1], int64[::1]),
    ],
    Walkers,
)


@inline
def _luck(key: int, instance: int, step: int, tries: int, purpose: int) -> float:
    return uniform(draw64(key, instance), np.int64(step) << 32 | np.int64(tries) << 3 | purpose)


@inline
def _push(phases: np.ndarray, sizes: np.ndarray, phase: int, walker: int) -> None:
    phases[phase, np.uintp(sizes[phase])] = walker
    sizes[phase] += 1


@inline
def _probe(bases: np.ndarray, fences: np.ndarray, shift: int, low: int, high: int) -> tuple[int, int]:
    """Return an edge that halves [low, high), and where it lies or ABSENT. In a hub, pages' first edges will do."""
    edge = (low + high) >> 1
    page = edge >> shift
    if bases[np.uintp(page)] != ABSENT:
        return edge, edge + bases[np.uintp(page)]
    page += page << shift < low
    return (page << shift, fences[page]) if page << shift < high else (edge, ABSENT)


@inline
def _ask_for_range(columns: np.ndarray, base: int, low: int, high: int) -> None:
    """Prefetch what the next turn of a search reads."""
    middle = (low + high) >> 1
    prefetch_many(columns, base + middle)
    prefetch_many(columns, base + (low if high - low <= NEARBY else middle))
    prefetch_many(columns, base + (high - 1 if high - low <= NEARBY else middle))


@helper
def _pick_from_pool(rows: PagedCsr, rules: Rules, own: Walkers, walker: int) -> None:
    """Bring a node of the pool, drawn by its bias, to the pool's front. Dead ends have none."""
    pool, step, total = own.pools[walker], own.state[walker, STEP] + 1, 0.0
    for turn in range(2):
        target, total = total * _luck(rules.key, own.first + walker, step, 0, FOR_POOL), 0.0
        for index, node in enumerate(pool):
            degree = rows.offsets[node + 1] - rows.offsets[node]
            if degree and (not len(rules.totals) or rules.totals[node] > 0):
                bias = call_for_number(rules.functions.vertex_bias, rules.keys, (step, degree))
                own.counters[FAULT] = own.counters[FAULT] if is_bias(bias) else BAD_BIAS
                total += bias
                if turn and total > target:
                    pool[0], pool[index], own.state[walker, NODE] = node, pool[0], node
                    return
    own.pages[walker] = DONE


@helper
def _begin(rows: PagedCsr, rules: Rules, own: Walkers) -> None:
    state, phases, sizes, offsets = own.state, own.phases, own.sizes, rows.offsets
    weighs, weighted = rules.functions.edge_bias and not rules.most, len(rules.totals) > 0
    for slot in range(sizes[BEGIN]):
        walker = np.uintp(phases[BEGIN, slot])
        tries = state[walker, TRY]
        if own.pools.shape[1] and not tries:
            _pick_from_pool(rows, rules, own, walker)
            if own.pages[walker] == DONE:
                continue
        node = np.uintp(state[walker, NODE])
        first, degree = offsets[node], offsets[node + np.uintp(1)] - offsets[node]
        if not degree or (weighted and not rules.totals[node] > 0):
            own.pages[walker] = DONE
            continue
        if weighs:
            state[walker, LOW], state[walker, HIGH], own.sums[walker, 0], phase = 0, 0, 0, WEIGH
        elif weighted:
            state[walker, LOW], state[walker, HIGH], phase = 0, degree - 1, SEARCH
            prefetch_many(rows.sums, first + degree // 2 + rows.bases[np.uintp(first >> rows.shift)])
        else:
            luck = _luck(rules.key, own.first + phases[BEGIN, slot], state[walker, STEP] + 1, tries, FOR_EDGE)
            low, phase = int(luck * degree), READ
            state[walker, LOW] = low
            prefetch_many(rows.columns, first + low + rows.bases[np.uintp(first + low >> rows.shift)])
        _push(phases, sizes, phase, walker)
    sizes[BEGIN] = 0


@helper
def _search(rows: PagedCsr, rules: Rules, own: Walkers) -> None:
    """Find the first edge whose running sum is over a drawn share of the row's weight."""
    state, phases, sizes = own.state, own.phases, own.sizes
    for walker in phases[SEARCH, : sizes[SEARCH]]:
        node, low, high = state[walker, NODE], np.int64(state[walker, LOW]), np.int64(state[walker, HIGH])
        luck = _luck(rules.key, own.first + walker, state[walker, STEP] + 1, state[walker, TRY], FOR_EDGE)
        first, target = rows.offsets[node], luck * rules.totals[node]
        while low < high:
            edge, place = _probe(rows.bases, rows.fences, rows.shift, first + low, first + high)
            if place == ABSENT:
                state[walker, PHASE], own.pages[walker] = SEARCH, edge >> rows.shift
                break
            low, high = (low, edge - first) if rows.sums[np.uintp(place)] > target else (edge - first + 1, high)
        state[walker, LOW], state[walker, HIGH] = low, high
        if low == high:
            prefetch_many(rows.columns, first + low + rows.bases[first + low >> rows.shift])
            _push(phases, sizes, READ, walker)
    sizes[SEARCH] = 0


@helper
def _weigh(rows: PagedCsr, rules: Rules, own: Walkers) -> None:
    """Add up a row's biases, and then go through it again up to a drawn share of their sum. HIGH counts the passes."""
    state, phases, sizes, offsets, sums = own.state, own.phases, own.sizes, rows.offsets, own.sums
    for walker in phases[WEIGH, : sizes[WEIGH]]:
        node, step = state[walker, NODE], state[walker, STEP] + 1
        first, degree = offsets[node], offsets[node + 1] - offsets[node]
        while True:
            if state[walker, LOW] == degree:
                if state[walker, HIGH] or not sums[walker, 0] > 0:
                    own.pages[walker] = DONE
                    break
                sums[walker, 1] = sums[walker, 0] * _luck(rules.key, own.first + walker, step, 0, FOR_EDGE)
                state[walker, LOW], state[walker, HIGH], sums[walker, 0] = 0, 1, 0
            edge = first + state[walker, LOW]
            base = rows.bases[edge >> rows.shift]
            if base == ABSENT:
                state[walker, PHASE], own.pages[walker] = WEIGH, edge >> rows.shift
                break
            other, weight = rows.columns[edge + base], rows.weights[edge + base] if len(rows.weights) else np.float32(1)
            theirs, back = offsets[other + 1] - offsets[other], other == state[walker, PREVIOUS]
            bias = call_for_number(rules.functions.edge_bias, rules.keys, (step, degree, theirs, weight, back))
            own.counters[FAULT] = own.counters[FAULT] if is_bias(bias) else BAD_BIAS
            sums[walker, 0] += bias * weight if len(rules.totals) else bias
            if state[walker, HIGH] and sums[walker, 0] > sums[walker, 1]:
                _push(phases, sizes, READ, walker)
                break
            state[walker, LOW] += 1
    sizes[WEIGH] = 0


@helper
def _read(rows: PagedCsr, rules: Rules, own: Walkers) -> None:
    state, phases, sizes = own.state, own.phases, own.sizes
    phase = JUDGE if rules.most else SETTLE
    for slot in range(sizes[READ]):
        walker = np.uintp(phases[READ, slot])
        edge = rows.offsets[np.uintp(state[walker, NODE])] + state[walker, LOW]
        base = rows.bases[np.uintp(edge >> rows.shift)]
        if base == ABSENT:
            state[walker, PHASE], own.pages[walker] = READ, edge >> rows.shift
            continue
        state[walker, NEIGHBOUR] = other = rows.columns[np.uintp(edge + base)]
        prefetch_many(rows.offsets, np.int64(other))
        _push(phases, sizes, phase, walker)
    sizes[READ] = 0


@helper
def _judge(rows: PagedCsr, rules: Rules, own: Walkers) -> None:
    """Take or refuse the edge. Whether the neighbour is linked is looked up only if the verdict depends on it."""
    state, phases, sizes, offsets = own.state, own.phases, own.sizes, rows.offsets
    for slot in range(sizes[JUDGE]):
        walker = np.uintp(phases[JUDGE, slot])
        node, other, step = np.uintp(state[walker, NODE]), np.uintp(state[walker, NEIGHBOUR]), state[walker, STEP] + 1
        edge, first, previous = offsets[node] + state[walker, LOW], offsets[other], state[walker, PREVIOUS]
        weight = rows.weights[edge + rows.bases[edge >> rows.shift]] if len(rows.weights) else np.float32(1)
        mine, degree = offsets[node + np.uintp(1)] - offsets[node], offsets[other + np.uintp(1)] - first
        back = state[walker, NEIGHBOUR] == previous
        apart = near = call_for_number(rules.functions.edge_bias, rules.keys, (step, mine, degree, weight, back))
        if previous >= 0:
            near = call_for_number(rules.functions.edge_bias, rules.keys, (step, mine, degree, weight, back, True))
        if not (0 <= apart <= rules.most and 0 <= near <= rules.most):
            own.counters[FAULT] = OVER_MOST if is_bias(apart) and is_bias(near) else BAD_BIAS
        bar = rules.most * _luck(rules.key, own.first + phases[JUDGE, slot], step, state[walker, TRY], FOR_JUDGING)
        state[walker, TRY] += 1
        if state[walker, TRY] > MOST_TRIES:
            own.counters[FAULT] = NO_LUCK
        if (bar < apart) == (bar < near):
            _push(phases, sizes, SETTLE if bar < near else BEGIN, walker)
        else:
            state[walker, LOW], state[walker, HIGH] = 0, degree
            _ask_for_range(rows.columns, rows.bases[np.uintp(first >> rows.shift)], first, first + degree)
            _push(phases, sizes, LINKED if bar < near else UNLINKED, walker)
    sizes[JUDGE] = 0


@helper
def _look_up(rows: PagedCsr, own: Walkers, phase: int) -> None:
    """Search the neighbour's row for the previous node. The walkers take turns, each halving its range once."""
    state, phases, sizes = own.state, own.phases, own.sizes
    bases, columns, shift = rows.bases, rows.columns, rows.shift
    while sizes[phase]:
        count, sizes[phase] = sizes[phase], 0
        for slot in range(count):
            walker = np.uintp(phases[phase, slot])
            first, previous = rows.offsets[np.uintp(state[walker, NEIGHBOUR])], state[walker, PREVIOUS]
            low, high, found = first + state[walker, LOW], first + state[walker, HIGH], False
            base = bases[np.uintp(low >> shift)]
            if high - low <= NEARBY and (high == low or (low >> shift == high - 1 >> shift and base != ABSENT)):
                for edge in range(low, high):
                    found |= columns[np.uintp(edge + base)] == previous
                _push(phases, sizes, SETTLE if found == (phase == LINKED) else BEGIN, walker)
                continue
            edge, place = _probe(bases, rows.fences, shift, low, high)
            if place == ABSENT:
                state[walker, PHASE], own.pages[walker] = phase, edge >> shift
                continue
            other = columns[np.uintp(place)]
            if other == previous:
                _push(phases, sizes, SETTLE if phase == LINKED else BEGIN, walker)
                continue
            low, high = edge + 1 if other < previous else low, high if other < previous else edge
            state[walker, LOW], state[walker, HIGH] = low - first, high - first
            _ask_for_range(columns, bases[np.uintp(low >> shift)], low, high)
            _push(phases, sizes, phase, walker)


@helper
def _destination(rows: PagedCsr, rules: Rules, own: Walkers, walker: int) -> int:
    """Return where `update` sends a walker, or -1."""
    state, offsets, instance = own.state, rows.offsets, own.first + walker
    node, other, step = state[walker, NODE], state[walker, NEIGHBOUR], state[walker, STEP] + 1
    mine, theirs = offsets[node + 1] - offsets[node], offsets[other + 1] - offsets[other]
    luck, back = _luck(rules.key, instance, step, 0, FOR_UPDATE), other == state[walker, PREVIOUS]
    action = call_for_integer(rules.functions.update, rules.keys, (step, mine, theirs, 0, back, False, luck))
    if action == Action.MOVE or action == Action.STAY:
        return other if action == Action.MOVE else node
    if action == Action.JUMP:
        return int(_luck(rules.key, instance, step, 0, FOR_JUMP) * (len(offsets) - 1))
    if action != Action.RESTART and action != Action.STOP:
        own.counters[FAULT] = BAD_ACTION
    return state[walker, START] if action == Action.RESTART else -1


@helper
def _settle(rows: PagedCsr, rules: Rules, own: Walkers) -> None:
    state, phases, sizes, out, log = own.state, own.phases, own.sizes, own.out, own.log
    logged, steps, pooled = own.counters[LOGGED], 0, own.pools.shape[1] > 0
    for slot in range(sizes[SETTLE]):
        walker = np.uintp(phases[SETTLE, slot])
        node, other = state[walker, NODE], np.int64(state[walker, NEIGHBOUR])
        if rules.functions.update:
            other = _destination(rows, rules, own, phases[SETTLE, slot])
        if other < 0:
            own.pages[walker] = DONE
            continue
        step, steps = state[walker, STEP] + 1, steps + 1
        state[walker, NODE], state[walker, STEP], place = other, step, phases[SETTLE, slot] * own.width + step
        state[walker, PREVIOUS], state[walker, TRY] = node, 0
        if len(out):
            out[np.uintp(place)] = other
        else:
            log[np.uintp(logged)], logged = place << 32 | other, logged + 1
        if pooled:
            own.pools[walker, 0] = other
            if len(out):
                out[place + rules.length] = node
            else:
                log[logged], logged = place + rules.length << 32 | node, logged + 1
        if step == rules.length:
            own.pages[walker] = DONE
        else:
            _push(phases, sizes, BEGIN, walker)
    sizes[SETTLE], own.counters[LOGGED] = 0, logged
    own.counters[STEPS] += steps


@helper
def _count_queues(pages: np.ndarray, waiting: np.ndarray) -> None:
    for page in pages:
        if page != DONE:
            waiting[np.uintp(page)] += 1


@kernel(CSR, RULES, WALKERS, int64[::1])
def advance(rows: PagedCsr, rules: Rules, own: Walkers, waiting: np.ndarray) -> bool:
    """Advance walkers until all are done or wait, and count each page's queue. Return False if the log filled first."""
    phases, sizes, pages, cursor, ready = own.phases, own.sizes, own.pages, 0, len(rows.bases) - 1
    while not own.counters[FAULT]:
        if not len(own.out) and own.counters[LOGGED] + 2 * ACTIVE > len(own.log):
            for walker in phases[BEGIN, : sizes[BEGIN]]:
                own.state[walker, PHASE], pages[walker] = BEGIN, ready
            sizes[BEGIN] = 0
            return False
        busy = sizes[BEGIN]
        while busy < ACTIVE and cursor < len(pages):
            if pages[cursor] != DONE and rows.bases[np.uintp(pages[cursor])] != ABSENT:
                _push(phases, sizes, own.state[cursor, PHASE], cursor)
                busy += 1
            cursor += 1
        if not busy:
            break
        _begin(rows, rules, own)
        _search(rows, rules, own)
        _weigh(rows, rules, own)
        _read(rows, rules, own)
        if rules.most:
            _judge(rows, rules, own)
            _look_up(rows, own, np.int64(LINKED))
            _look_up(rows, own, np.int64(UNLINKED))
        _settle(rows, rules, own)
    if not own.counters[FAULT]:
        _count_queues(pages, waiting)
    return True


@kernel(CSR, RULES, WALKERS, int64[::1])
def advance_uniformly(rows: PagedCsr, rules: Rules, own: Walkers, waiting: np.ndarray) -> bool:
    """Do as `advance` does, twice as quickly, for uniform walks. It copies active walkers to small arrays."""
    state, pages, out, log = own.state, own.pages, own.out, own.log
    offsets, bases, columns = rows.offsets, rows.bases, rows.columns
    walkers, keys, nodes, steps, edges = np.empty((5, ACTIVE), np.int64)
    busy, cursor, logged, taken, shift = 0, 0, own.counters[LOGGED], 0, rows.shift & 63
    while len(out) or logged + ACTIVE <= len(log):
        while busy < ACTIVE and cursor < len(pages):
            if pages[cursor] != DONE and bases[np.uintp(pages[cursor])] != ABSENT:
                walkers[busy], keys[busy] = cursor, draw64(rules.key, own.first + cursor)
                nodes[busy], steps[busy], busy = state[cursor, NODE], state[cursor, STEP], busy + 1
            cursor += 1
        if not busy:
            break
        for slot in range(busy):
            first = offsets[np.uintp(nodes[slot])]
            degree = offsets[np.uintp(nodes[slot] + 1)] - first
            edge = first + int(uniform(keys[slot], steps[slot] + 1 << 32) * degree)
            prefetch_many(columns, edge + bases[np.uintp(edge >> shift)])
            edges[slot] = edge if degree else DONE
        for slot in range(busy - 1, -1, -1):
            at, edge = np.uintp(slot), edges[np.uintp(slot)]
            base = ABSENT if edge == DONE else bases[np.uintp(edge >> shift)]
            if base != ABSENT:
                node, step, taken = np.int64(columns[np.uintp(edge + base)]), steps[at] + 1, taken + 1
                nodes[at], steps[at], place = node, step, walkers[at] * own.width + step
                prefetch_many(offsets, node)
                if len(out):
                    out[np.uintp(place)] = node
                else:
                    log[np.uintp(logged)], logged = place << 32 | node, logged + 1
                if step < rules.length:
                    continue
            walker, busy = np.uintp(walkers[at]), busy - 1
            state[walker, NODE], state[walker, STEP] = nodes[at], steps[at]
            pages[walker] = edge >> shift if base == ABSENT else DONE  # and DONE >> shift is DONE
            walkers[at], keys[at], nodes[at], steps[at] = walkers[busy], keys[busy], nodes[busy], steps[busy]
    for slot in range(busy):
        state[walkers[slot], NODE], state[walkers[slot], STEP] = nodes[slot], steps[slot]
        pages[walkers[slot]] = len(bases) - 1
    own.counters[LOGGED], own.counters[STEPS] = logged, own.counters[STEPS] + taken
    if busy or cursor < len(pages):
        return False
    _count_queues(pages, waiting)
    return True


@kernel(int64, int64, int64, int32[:, ::1])
def fill_pools(key: int, first: int, nodes: int, pools: np.ndarray) -> None:
    """Draw all but the first node of each pool, which is the start, uniformly."""
    for walker in range(len(pools)):
        for index in range(1, pools.shape[1]):
            pools[walker, index] = int(_luck(key, first + walker, 0, index, FOR_POOL) * nodes)

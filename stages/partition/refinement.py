"""Improve a level's parts by sweeps, in which each node in turn moves to the part that suits it best.

On coarse levels that is the part it has most edges to. On the finest, the halos count too. A node is held by every part
among itself and its neighbours, so moving one saves a copy of each neighbour that the old part held for it alone, and
costs a copy of each that the new part does not hold yet. Two masks a node record which parts hold it, and which have
more than one reason to. They are exact when the sweep passes the node, and err towards "held" afterwards.

Among moves that gain about the same, a node prefers the part that already trades most with the other parts around it,
which concentrates each halo in few parts (after GriNNder; Song et al. 2026).
"""

import numpy as np
from numba import float32, float64, int32, int64, uint64

from outcrop.stages.graph.compiled import given, kernel
from outcrop.stages.graph.intrinsics import prefetch
from outcrop.stages.graph.randomness import draw64, stream
from outcrop.stages.partition.limits import TRAFFIC_SIDE, Limits
from outcrop.stages.partition.sweeping import AHEAD, BLOCK, Blocks

SWEEPS = 24
SETTLED = 0.002  # stop once a sweep saves less than this share of the cost
EDGE_COST = 0.15  # of a cut edge, beside 1 for a copy of a node
NOISE = 0.3
HOT = 1.5
WORK = 1 << 24
WARM = 16
USUAL = 2
CONCENTRATION = 2.0
CANDIDATES = 6
ANCHORED = 4  # a node with this many times more edges in its part than in any other stays
PRESSURES = (0.0, 0.05, 0.1, 0.2, 0.4, 0.7, np.inf)  # the share of its edges that a node gives up to leave a full part


def refine(blocks: Blocks, part_of: np.ndarray, sizes: np.ndarray, limits: Limits, finest: bool, key: int) -> None:
    """Improve `part_of` in place. On the finest level, no part is left larger than the limits allow."""
    parts, side = limits.parts, min(limits.parts, TRAFFIC_SIDE)
    loads = np.zeros(parts, np.int32)
    np.add.at(loads, part_of, sizes)
    masks = np.zeros((len(sizes) if finest else 0, 2), np.uint64)
    traffic = np.zeros((2, side, side), np.float32)
    tally, touched = np.zeros(parts, np.float32), np.empty(parts + 1, np.int32)
    pressures = PRESSURES if finest else PRESSURES[:-3]
    warm = min(WARM, WORK // max(1, blocks.entries))
    for sweep in range(warm + SWEEPS):
        noise = NOISE + HOT * max(0, warm - sweep) / max(1, warm)
        pressure, totals = pressures[min(sweep, len(pressures) - 1)], np.zeros(3)
        halos = finest and sweep > 0
        settings = limits.smallest_part, limits.largest_part, pressure, halos, stream(key, sweep)
        for block in blocks:
            _sweep(
                *block,
                sizes,
                *settings,
                noise,
                CONCENTRATION,
                EDGE_COST,
                part_of,
                loads,
                masks,
                traffic,
                tally,
                touched,
                totals,
            )
        usual = max(1, USUAL * traffic[1].sum() / side**2)
        traffic[0] = usual / (usual + traffic[1] + traffic[1].T)
        np.fill_diagonal(traffic[0], 0)
        traffic[1] = 0
        balanced = loads.max() <= limits.largest_part or sweep >= len(pressures)
        if balanced and sweep >= warm and halos == finest and totals[0] <= SETTLED * totals[1]:
            break


@kernel(
    *(*BLOCK, given(int32), int64, int64, float64, int64, int64, float64, float64, float64),
    *(int32[::1], int32[::1], uint64[:, ::1], float32[:, :, ::1], float32[::1], int32[::1], float64[::1]),
)
def _sweep(
    first: int,
    offsets: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    sizes: np.ndarray,
    smallest: int,
    largest: int,
    pressure: float,
    halos: bool,
    key: int,
    noise: float,
    concentration: float,
    edge_cost: float,
    part_of: np.ndarray,
    loads: np.ndarray,
    masks: np.ndarray,
    traffic: np.ndarray,
    tally: np.ndarray,
    touched: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Visit the nodes of a block.

    `masks` is (nodes, 2), or empty; a part's bit is its number modulo 64. `traffic[0]` says how much of each part's halo
    each other part supplied in the last sweep, and `traffic[1]` counts that for the next. `totals` carries the gain,
    the cost, and the next part to try for a node that no neighbouring part has room for.
    """
    last, one, line = len(columns) - 1, np.uint64(1), TRAFFIC_SIDE - 1
    for row in range(len(offsets) - 1):
        node, start, stop = first + row, offsets[row], offsets[row + 1]
        own, size, count, total = part_of[node], sizes[node], 0, np.float32(0)
        once, twice = one << np.uint64(own & 63), np.uint64(0)
        for edge in range(start, stop):
            prefetch(part_of, np.int64(columns[np.uintp(min(edge + AHEAD, last))]))
            other = columns[np.uintp(edge)]
            if other != node:
                part = np.uintp(part_of[np.uintp(other)])
                weight = weights[np.uintp(edge)] if len(weights) else np.float32(1)
                touched[np.uintp(count)] = part
                count += tally[part] == 0
                tally[part] += weight
                total += weight
        inside, rival = tally[own], np.float32(0)
        once = np.uint64(0)
        for index in range(count):
            near = touched[index]
            bit = one << np.uint64(near & 63)
            twice |= bit if tally[near] > 1 else once & bit
            once |= bit
            if near != own:
                rival = max(rival, tally[near])
        full = loads[own] > largest
        best, best_gain = own, 0.0
        if full or (rival * ANCHORED > inside and loads[own] - size >= smallest):
            own_bit = one << np.uint64(own & 63)
            freed = 0
            if halos:
                freed = np.int64(once & own_bit == 0)
                for edge in range(start, stop):
                    freed += masks[np.uintp(columns[edge]), 1] & own_bit == 0
            price = edge_cost if halos else 1.0
            bar = -pressure * (total + 1) * (price + halos) if full else 0.0
            surcharge = 0.0
            for index in range(count):
                surcharge += tally[touched[index]] * traffic[0, own & line, touched[index] & line]
            for index in range(count):
                near = touched[index]
                gain = freed + price * (tally[near] - inside)
                score = gain + price * concentration * surcharge
                if near == own or loads[near] > largest - size or score + noise <= bar:
                    continue
                if tally[near] * ANCHORED < rival and not full:
                    continue
                bit = one << np.uint64(near & 63)
                if halos:
                    added = 0
                    for edge in range(start, stop):
                        added += masks[np.uintp(columns[edge]), 0] & bit == 0
                    added = freed if bit == own_bit else added
                    gain, score = gain - added, score - added
                score += noise * (np.int64(draw64(key + node, near) >> np.uint64(40)) / (1 << 23) - 1)
                if score > bar:
                    for around in range(count):
                        score -= price * concentration * tally[touched[around]] * traffic[0, near & line, touched[around] & line]
                    if score > bar:
                        best, best_gain, bar = near, gain, score
            if full and best == own and inside <= pressure * (total + 1):
                rover = np.int64(totals[2])
                while rover < len(loads) and loads[rover] >= largest:
                    rover += 1
                totals[2] = rover
                if rover < len(loads) and loads[rover] <= largest - size:
                    best = np.int32(rover)
        bit = one << np.uint64(best & 63)
        if best != own:
            part_of[node] = best
            loads[own] -= size
            loads[best] += size
            totals[0] += best_gain
            for edge in range(start, stop if len(masks) else start):
                at = np.uintp(columns[edge])
                masks[at, 0] &= masks[at, 1] | ~(one << np.uint64(own & 63))
                masks[at, 1] |= masks[at, 0] & bit
                masks[at, 0] |= bit
        if len(masks):
            masks[node, 0], masks[node, 1] = once | bit, twice | once & bit
        totals[1] += count + (tally[best] == 0) if halos else (total - tally[best]) / 2
        for index in range(count):
            near = touched[index]
            traffic[1, near & line, best & line] += (near != best) * tally[near]
            tally[near] = 0

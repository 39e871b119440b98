"""Improve a level's parts by rounds, in which each node in turn moves to the part that suits it best.

A move's score is its gain, in cut edges and on the finest level in halo rows too, with three corrections:

- An edge between two parts that have few edges between them costs extra, which concentrates each halo in few parts.
  GriNNder (Song et al. 2026) has the same aim.
- A part above its limit charges a toll, so that a node with much to gain can displace one with little to lose. The toll
  rises from round to round, and after the first, "warm", rounds a full part admits nobody. A part with too much
  volume charges a toll for that too, but never closes, since both limits cannot always be met.
- Noise, which falls over the warm rounds, lets borders leave a local minimum.
"""

from typing import Any

import numpy as np
from numba import float32, float64, int32, int64, types, uint64

from outcrop.stages.graph.adjacency import CsrBlock
from outcrop.stages.graph.jit.decorators import given, inline, kernel
from outcrop.stages.graph.jit.intrinsics import FAR_AHEAD, prefetch
from outcrop.stages.graph.jit.rng import draw64, stream
from outcrop.stages.partition.level import BLOCK, NODES, VOLUME, Blocks, sum_sizes
from outcrop.stages.partition.limits import TRAFFIC_SIDE, Limits

LEAST_WARM_ROUNDS, MOST_WARM_ROUNDS = 3, 16
WARM_ENTRIES = 1 << 25  # between those bounds, a level's warm rounds read about this many
MOST_COLD_ROUNDS = 16
SETTLED = 0.002  # stop once a round's gain, or a warm round's moves, are less than this share of the cost
EDGE_COST = 0.15  # of a cut edge, beside 1 for a row of a halo
WARM_NOISE, COLD_NOISE = 1.8, 0.3
CONCENTRATION = 8.0  # the surcharge, in edges, on the first edge between two parts
ANCHORED = 4  # a node ignores a part that has under 1/ANCHORED as many of its edges as another part
MOST_WEIGHED = 16  # weighing a part takes a pass over the row, so after these a node weighs only the most promising
# Tolls are in mean degrees, for a part that is a tenth of the mean size above its limit. The last empties any excess.
WARM_TOLLS, COLD_TOLLS = (0.1, 2.0), (2.0, 6.0, 20.0, 100.0, 1e12)
LEAST_TOLL = 0.1  # the share of that which the smallest excess pays
UNEVEN = 1.05  # a part with less than this multiple of the largest volume is not worth more rounds of tolls

RULES = types.Tuple((int64, int64, int64, int64, float64, float64, float64, int64, int64, given(float32, 2)))
STATE = types.Tuple(
    (int32[::1], int32[:, ::1], uint64[:, ::1], float32[:, ::1], float32[::1], int32[::1], float64[::1])
)


def refine(blocks: Blocks, part_of: np.ndarray, sizes: np.ndarray, limits: Limits, finest: bool, key: int) -> None:
    """Improve `part_of` in place. On the finest level, no part is left larger than the limits allow."""
    parts, side = limits.parts, min(limits.parts, TRAFFIC_SIDE)
    loads, degree = sum_sizes(sizes, part_of, parts), max(1, limits.entries / limits.nodes)
    masks = np.zeros((len(part_of) if finest else 0, 2), np.uint64)
    surcharges, traffic = np.zeros((2, side, side), np.float32)
    tally, touched = np.zeros(parts, np.float32), np.empty(parts + 1, np.int32)
    warm = min(MOST_WARM_ROUNDS, max(LEAST_WARM_ROUNDS, WARM_ENTRIES // max(1, blocks.graph.edges)))
    tolls = [*np.geomspace(*WARM_TOLLS, warm), *(COLD_TOLLS if finest else COLD_TOLLS[:2])]
    for round_ in range(warm + MOST_COLD_ROUNDS):
        halos = finest and round_ > 0  # the first round fills the masks
        # A move costs about half as much in rows as in edges.
        toll, unit = tolls[min(round_, len(tolls) - 1)], degree * (0.5 if halos else 1)
        volume_toll = min(toll, COLD_TOLLS[-2]) * unit * limits.nodes / limits.volume  # the last is for nodes alone
        noise = COLD_NOISE + (WARM_NOISE - COLD_NOISE) * max(0, warm - round_) / warm
        # The parts with room for volume may all be full of nodes. They then stay open, to take some and pass others on.
        uneven = loads[VOLUME].max() > UNEVEN * limits.largest_volume and round_ + 1 < len(tolls)
        ceiling = limits.nodes if round_ < warm or uneven else limits.largest_part
        bounds, totals = (limits.smallest_part, limits.largest_part, ceiling, limits.largest_volume), np.zeros(4)
        rules = *bounds, toll * unit, volume_toll, noise, halos, stream(key, round_), surcharges
        for block in blocks:
            _refine_block(block, sizes, rules, (part_of, loads, masks, traffic, tally, touched, totals))
        _price(traffic, surcharges)
        within = loads[NODES].max() <= limits.largest_part and loads[VOLUME].max() <= limits.largest_volume
        balanced = within or round_ + 1 >= len(tolls)
        gain, cost, _, moves = totals
        if balanced and halos == finest and (moves if round_ < warm else gain) <= SETTLED * cost:
            break


def _price(traffic: np.ndarray, surcharges: np.ndarray) -> None:
    """Turn the edges counted between parts into surcharges, which halve at the mean count, and start a new count."""
    mean = max(1, 2 * float(traffic.mean()))
    np.add(traffic, traffic.T, out=surcharges)
    surcharges += mean
    np.divide(CONCENTRATION * mean, surcharges, out=surcharges)
    np.fill_diagonal(surcharges, 0)
    traffic[:] = 0


@inline
def _bit(part: int) -> np.uint64:
    return np.uint64(1) << np.uint64(part & 63)


@inline
def _lacking(masks: np.ndarray, which: int, part: int, columns: np.ndarray, start: int, stop: int) -> int:
    """Count the neighbours whose first or second mask lacks a part."""
    count = 0
    for edge in range(start, stop):
        count += masks[np.uintp(columns[np.uintp(edge)]), which] & _bit(part) == 0
    return count


@inline
def _surcharge(surcharges: np.ndarray, part: int, tally: np.ndarray, touched: np.ndarray, count: int) -> float:
    total = 0.0
    for index in range(count):
        total += tally[touched[index]] * surcharges[part & TRAFFIC_SIDE - 1, touched[index] & TRAFFIC_SIDE - 1]
    return total


@inline
def _excess(load: int, largest: int) -> float:
    """Return the multiple of the toll that a part charges."""
    return LEAST_TOLL + 11 * (load - largest) / largest if load > largest else 0.0


@kernel(BLOCK, given(int32, 2), RULES, STATE)
def _refine_block(block: CsrBlock, sizes: np.ndarray, rules: tuple[Any, ...], state: tuple[np.ndarray, ...]) -> None:
    """Visit the nodes of a block. `totals` carries the gain, the cost, a part that has room, and the nodes moved.

    A node is held by every part among itself and its neighbours. So a move saves a row for each neighbour that the old
    part held for this node alone, and costs one for each that the new part does not hold yet. `masks` (nodes, 2) has
    the parts that hold each node, and those with more than one reason to; a part's bit is its number modulo 64. They
    are exact when the round passes the node, and err towards "held" afterwards.
    """
    first, offsets, columns, weights = block
    smallest, largest, ceiling, most_volume, toll, volume_toll, noise, halos, key, surcharges = rules
    part_of, both, masks, traffic, tally, touched, totals = state
    loads, volumes = both[NODES], both[VOLUME]
    last, price = len(columns) - 1, EDGE_COST if halos else 1.0
    for row in range(len(offsets) - 1):
        node, start, stop = first + row, offsets[row], offsets[row + 1]
        own, size, volume, count = part_of[node], sizes[NODES, node], sizes[VOLUME, node], 0
        for edge in range(start, stop):
            prefetch(part_of, np.int64(columns[np.uintp(min(edge + FAR_AHEAD, last))]))
            other = columns[np.uintp(edge)]
            if other != node:
                part = np.uintp(part_of[np.uintp(other)])
                touched[np.uintp(count)] = part
                count += tally[part] == 0
                tally[part] += weights[np.uintp(edge)] if len(weights) else np.float32(1)
        inside, rival, once, twice = tally[own], np.float32(0), np.uint64(0), np.uint64(0)
        for index in range(count):
            near = touched[index]
            twice |= _bit(near) if tally[near] > 1 else once & _bit(near)
            once |= _bit(near)
            rival = max(rival, tally[near] * np.float32(near != own))

        best, best_gain, best_score, full = own, 0.0, 0.0, loads[own] > largest or volumes[own] > most_volume
        if full or (rival * ANCHORED > inside and loads[own] - size >= smallest):
            if full:  # one more candidate, since every part nearby may be full too
                roomy, by_nodes = np.int64(totals[2]), loads[own] > largest or ceiling == largest
                while loads[roomy] >= largest if by_nodes else volumes[roomy] >= most_volume:
                    roomy = (roomy + 1) % len(loads)
                touched[count] = roomy
                fits = loads[roomy] + size <= largest and volumes[roomy] + volume <= most_volume
                totals[2] = roomy if fits else (roomy + 1) % len(loads)
            freed = _lacking(masks, 1, own, columns, start, stop) + (inside == 0) if halos else 0
            relief = price * _surcharge(surcharges, own, tally, touched, count)
            relief += toll * size * _excess(loads[own], largest)
            relief += volume_toll * volume * _excess(volumes[own], most_volume)
            weighed, promise = 0, 0.0
            for index in range(count + full):
                near = touched[index]
                if near == own or loads[near] + size > ceiling or (tally[near] * ANCHORED < rival and index < count):
                    continue
                gain = freed + price * (tally[near] - inside)
                extra = relief - toll * size * _excess(loads[near] + size, largest)
                extra -= volume_toll * volume * _excess(volumes[near] + volume, most_volume)
                extra += noise * (np.int64(draw64(key + node, near) >> np.uint64(40)) / (1 << 23) - 1)
                if gain + extra <= (best_score if weighed < MOST_WEIGHED or index == count else promise):
                    continue
                weighed, promise = weighed + 1, max(promise, gain + extra)
                if halos:
                    shared_bit = _bit(near) == _bit(own)
                    gain -= freed if shared_bit else _lacking(masks, 0, near, columns, start, stop) + (index == count)
                if gain + extra > best_score:
                    score = gain + extra - price * _surcharge(surcharges, near, tally, touched, count)
                    if score > best_score:
                        best, best_gain, best_score = near, gain, score

        if best != own:
            part_of[node] = best
            loads[own] -= size
            loads[best] += size
            volumes[own] -= volume
            volumes[best] += volume
            totals[0] += best_gain
            totals[3] += size
            for edge in range(start, stop if len(masks) else start):
                at = np.uintp(columns[edge])
                masks[at, 0] &= masks[at, 1] | ~_bit(own)
                masks[at, 1] |= masks[at, 0] & _bit(best)
                masks[at, 0] |= _bit(best)
        if len(masks):
            masks[node, 0], masks[node, 1] = once | _bit(best), twice | once & _bit(best)
        totals[1] += halos
        for index in range(count):
            near = touched[index]
            if near != best:
                traffic[near & TRAFFIC_SIDE - 1, best & TRAFFIC_SIDE - 1] += tally[near]
                totals[1] += 1 if halos else tally[near] / 2
            tally[near] = 0

"""Cut the sketch by recursive bisection, each bisection itself multilevel.

Halving goes on inside each part, so the order in which the nodes end up keeps neighbours close at every scale.
"""

import numpy as np

from outcrop.stages.graph.jit.rng import stream
from outcrop.stages.partition.fiduccia_mattheyses import exchange
from outcrop.stages.partition.label_propagation import cluster
from outcrop.stages.partition.level import NODES, VOLUME, bulk, sum_sizes
from outcrop.stages.partition.limits import SKETCH_COPIES, Limits
from outcrop.stages.partition.sketch import Sketch

SMALLEST = 48  # nodes at which a bisection stops coarsening
TRIES, STARTS = 3, 4  # each bisection coarsens TRIES times, and grows a side from STARTS random nodes on each
FEW_PARTS = 128  # a bisection gets one try if its left side is under 1/FEW_PARTS of all the parts
RESERVE = 0.4  # the share of a part's slack that is left for refinement
UNORDERED = 512  # original nodes: a group this small is not ordered further


def bisect_recursively(sketch: Sketch, parts: int, limits: Limits, key: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sketch's nodes in order, and the part of each."""
    nodes, largest = sketch.nodes, np.array([limits.largest_part, limits.largest_volume])
    aim = largest - RESERVE * (largest - sketch.sizes.sum(axis=1) / parts)
    unordered = min(UNORDERED, max(limits.largest_part, 4 * sketch.sizes[NODES].mean()))
    order, part_of, places = np.arange(nodes, dtype=np.int32), np.zeros(nodes, np.int32), np.full(nodes, -1, np.int32)
    columns, weights = (np.empty(SKETCH_COPIES * len(sketch.columns), dtype) for dtype in (np.int32, np.float32))
    pending = [(0, nodes, 0, parts)]
    while pending:
        low, high, first, count = pending.pop()
        listed = order[low:high]
        part_of[listed], sizes = first, sketch.sizes.take(listed, axis=1)
        total = sizes.sum(axis=1)
        if high - low < 2 or (count == 1 and total[NODES] <= unordered):
            continue
        places[listed] = np.arange(high - low)
        graph = sketch.merged(listed, places, sizes, columns, weights)
        places[listed] = -1
        left = count // 2
        if left:  # the slack that remains is shared among the bisections to come
            slack = np.maximum(1, aim * count / np.maximum(1, total)) ** (1 / (count - 1).bit_length())
            shares = np.outer([left / count, 1 - left / count], total)
            most = np.maximum(shares * slack, shares + total / (high - low) / 2).astype(np.int64) + 1
        else:
            most = np.array([[total[NODES] * 2 // 3, total[VOLUME]]] * 2)
        tries = TRIES if left and parts <= FEW_PARTS * left else 1
        spare = columns[len(graph.columns) :], weights[len(graph.columns) :]
        keys = (stream(key, low, high, count) + (attempt << 16) for attempt in range(tries))
        _, sides = min((_bisect(graph, most, each, *spare) for each in keys), key=lambda found: found[0])
        listed[:] = listed[np.argsort(sides, kind="stable")]
        middle = high - int(np.count_nonzero(sides))
        if left:
            pending += [(low, middle, first, left), (middle, high, first + left, count - left)]
        elif low < middle < high:
            pending += [(low, middle, first, 1), (middle, high, first, 1)]
    return order, part_of


def _bisect(
    graph: Sketch, most: np.ndarray, key: int, columns: np.ndarray, weights: np.ndarray
) -> tuple[tuple[float, float], np.ndarray]:
    """Return the excess and cut of one bisection, and its sides. Coarser graphs go in `columns` and `weights`."""
    nodes = graph.nodes
    if nodes > SMALLEST and len(graph.columns) <= len(columns):
        cap = int(most[:, NODES].sum()) // max(SMALLEST // 2, nodes // 6)
        groups, count = cluster([graph.block], bulk(graph.sizes), cap, key)
        if 3 * count <= 2 * nodes:
            listed, sizes = np.argsort(groups, kind="stable").astype(np.int32), sum_sizes(graph.sizes, groups, count)
            coarse = graph.merged(listed, groups, sizes, columns, weights)
            used, extra = len(coarse.columns), sizes.sum(axis=1) // (2 * count)
            sides = _bisect(coarse, most + extra, key + 256, columns[used:], weights[used:])[1]
            sides = sides[groups]
            return exchange(graph, sides, most, key), sides
    grown = (np.full(nodes, start & 1, np.int8) for start in range(STARTS))
    scored = ((exchange(graph, sides, most, key + start), sides) for start, sides in enumerate(grown))
    return min(scored, key=lambda attempt: attempt[0])

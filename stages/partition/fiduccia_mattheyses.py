"""Two-way refinement after Fiduccia and Mattheyses (1982).

A pass moves the best border node that has not moved yet, even at a loss, and then goes back to the best state it saw.
Sides are limited in nodes and in volume. As in Karypis and Kumar (1998), a node's kind is the one of those that it has
more than its share of, and a side that is over one limit alone gives up that kind. The gains of each side and kind lie
in a tournament tree: leaves from `width` on, and the greatest at 1.
"""

import numpy as np
from numba import float32, int8, int32, int64, types

from outcrop.stages.graph.jit.decorators import given, inline, kernel
from outcrop.stages.graph.jit.rng import draw64
from outcrop.stages.partition.level import NODES, VOLUME
from outcrop.stages.partition.sketch import SKETCH, Sketch

PASSES = 6
PATIENCE = 60  # moves without a better state that end a pass
ABSENT = -np.inf


def exchange(graph: Sketch, sides: np.ndarray, most: np.ndarray, key: int) -> tuple[float, float]:
    """Improve `sides` (0 or 1) in place. Return by what share they exceed the `most` that they may hold, and the cut.

    `most` is (sides, sizes). From a state with every node on one side, this grows the other around a random node.
    """
    nodes = len(sides)
    trees = np.empty((4, 2 << (nodes - 1).bit_length()), np.float32)
    work = trees, np.empty(nodes, np.float32), np.empty((2, nodes), np.int8), np.empty(nodes, np.int32)
    return _exchange(graph, sides, most, key, (*work, np.empty((2, 2), np.int64)))


@inline
def _enter(trees: np.ndarray, tree: int, node: int, gain: float) -> None:
    at = np.uintp(trees.shape[1] // 2 + node)
    one = np.uintp(1)
    while at and trees[tree, at] != gain:
        trees[tree, at] = gain
        gain = max(gain, trees[tree, at ^ one])
        at >>= one


@kernel(
    *(SKETCH, int8[::1], given(int64, 2), int64),
    types.Tuple((float32[:, ::1], float32[::1], int8[:, ::1], int32[::1], int64[:, ::1])),
)
def _exchange(
    graph: Sketch, sides: np.ndarray, most: np.ndarray, key: int, work: tuple[np.ndarray, ...]
) -> tuple[float, float]:
    offsets, columns, weights, sizes = graph
    trees, gains, flags, moved, over = work
    nodes, width, locked, kinds = len(sides), trees.shape[1] // 2, flags[0], flags[1]
    per_node, per_volume = 1 / max(1, most[0, NODES] + most[1, NODES]), 1 / max(1, most[0, VOLUME] + most[1, VOLUME])
    best_excess, best_cut = 0.0, 0.0
    for turn in range(PASSES):
        for tree in range(4):
            over[tree >> 1, tree & 1] = -most[tree >> 1, tree & 1]
            for at in range(2 * width):
                trees[tree, at] = ABSENT
        cut = 0.0
        for node in range(nodes):
            outside = total = np.float32(0)
            for edge in range(offsets[node], offsets[node + 1]):
                total += weights[edge]
                outside += weights[edge] * np.float32(sides[np.uintp(columns[edge])] != sides[node])
            gains[node], locked[node] = 2 * outside - total, 0
            kinds[node] = sizes[VOLUME, node] * per_volume > sizes[NODES, node] * per_node
            over[sides[node], NODES] += sizes[NODES, node]
            over[sides[node], VOLUME] += sizes[VOLUME, node]
            cut += float(outside) / 2
            if outside > 0 or total == 0:
                _enter(trees, 2 * sides[node] + kinds[node], node, gains[node])
        best_excess, count, kept = np.inf, 0, 0
        rover = int(np.int64(draw64(key, turn) >> np.uint64(1))) % nodes
        while True:
            excess_0 = max(0, over[0, NODES]) * per_node + max(0, over[0, VOLUME]) * per_volume
            excess_1 = max(0, over[1, NODES]) * per_node + max(0, over[1, VOLUME]) * per_volume
            excess = excess_0 + excess_1
            if excess < best_excess or (excess == best_excess and cut < best_cut):
                best_excess, best_cut, kept = excess, cut, count
            if count - kept >= PATIENCE:
                break
            side = np.int64(excess_1 > excess_0)
            if not excess:
                side = np.int64(max(trees[2, 1], trees[3, 1]) > max(trees[0, 1], trees[1, 1]))
            tree = 2 * side + (trees[2 * side + 1, 1] > trees[2 * side, 1])
            needed = 2 * side + (over[side, VOLUME] > 0)
            if (over[side, NODES] > 0) != (over[side, VOLUME] > 0) and trees[needed, 1] > ABSENT:
                tree = needed
            if trees[tree, 1] > ABSENT:
                at = 1
                while at < width:
                    at = 2 * at + (trees[tree, 2 * at] != trees[tree, at])
                node = at - width
            else:
                for _ in range(nodes if excess else 0):
                    if sides[rover] == side and not locked[rover]:
                        break
                    rover = (rover + 1) % nodes
                node = rover
                if not excess or sides[node] != side or locked[node]:
                    break
            _enter(trees, 2 * side + kinds[node], node, np.float32(ABSENT))
            sides[node], locked[node], moved[count] = 1 - side, 1, node
            count += 1
            for kind in range(2):
                over[side, kind] -= sizes[kind, node]
                over[1 - side, kind] += sizes[kind, node]
            cut -= gains[node]
            for edge in range(offsets[node], offsets[node + 1]):
                other = columns[edge]
                if not locked[other]:
                    gains[other] += 2 * weights[edge] if sides[other] == side else -2 * weights[edge]
                    _enter(trees, 2 * sides[other] + kinds[other], other, gains[other])
        for index in range(kept, count):
            sides[moved[index]] ^= 1
        if not kept:
            break
    return best_excess, best_cut

"""Two-way refinement after Fiduccia and Mattheyses (1982).

A pass moves the best border node that has not moved yet, even at a loss, and then goes back to the best state it saw.
Each side's gains lie in a tournament tree: leaves from `width` on, and the greatest at 1.
"""

import numpy as np
from numba import float32, int8, int32, int64, types

from outcrop.stages.graph.jit.decorators import inline, kernel
from outcrop.stages.graph.jit.rng import draw64
from outcrop.stages.partition.sketch import SKETCH, Sketch

PASSES = 6
PATIENCE = 60  # moves without a better state that end a pass
ABSENT = -np.inf


def exchange(graph: Sketch, sides: np.ndarray, most: tuple[int, int], key: int) -> tuple[int, float]:
    """Improve `sides` (0 or 1) in place. Return by how much they exceed the `most` that each may hold, and the cut.

    From a state with every node on one side, this grows the other around a random node.
    """
    nodes = len(sides)
    trees = np.empty((2, 2 << (nodes - 1).bit_length()), np.float32)
    work = trees, np.empty(nodes, np.float32), np.empty(nodes, np.int8), np.empty(nodes, np.int32)
    return _exchange(graph, sides, *most, key, work)


@inline
def _enter(trees: np.ndarray, side: int, node: int, gain: float) -> None:
    at = np.uintp(trees.shape[1] // 2 + node)
    one = np.uintp(1)
    while at and trees[side, at] != gain:
        trees[side, at] = gain
        gain = max(gain, trees[side, at ^ one])
        at >>= one


@kernel(SKETCH, int8[::1], int64, int64, int64, types.Tuple((float32[:, ::1], float32[::1], int8[::1], int32[::1])))
def _exchange(
    graph: Sketch, sides: np.ndarray, most_0: int, most_1: int, key: int, work: tuple[np.ndarray, ...]
) -> tuple[int, float]:
    offsets, columns, weights, sizes = graph
    trees, gains, locked, moved = work
    nodes, width = len(sides), trees.shape[1] // 2
    best_excess, best_cut = 0, 0.0
    for turn in range(PASSES):
        for at in range(2 * width):
            trees[0, at] = trees[1, at] = ABSENT
        over_0, over_1, cut = -most_0, -most_1, 0.0
        for node in range(nodes):
            outside = total = np.float32(0)
            for edge in range(offsets[node], offsets[node + 1]):
                total += weights[edge]
                outside += weights[edge] * np.float32(sides[np.uintp(columns[edge])] != sides[node])
            gains[node], locked[node] = 2 * outside - total, 0
            over_0 += sizes[node] * (1 - sides[node])
            over_1 += sizes[node] * sides[node]
            cut += float(outside) / 2
            if outside > 0 or total == 0:
                _enter(trees, sides[node], node, gains[node])
        best_excess, best_cut = max(0, over_0, over_1), cut
        count = kept = 0
        rover = int(np.int64(draw64(key, turn) >> np.uint64(1))) % nodes
        while count - kept < PATIENCE:
            side = np.int64(over_1 > over_0)
            if max(over_0, over_1) <= 0 and trees[1 - side, 1] > trees[side, 1]:
                side = 1 - side
            if trees[side, 1] > ABSENT:
                at = 1
                while at < width:
                    at = 2 * at + (trees[side, 2 * at] != trees[side, at])
                node = at - width
            else:
                for _ in range(nodes if max(over_0, over_1) > 0 else 0):
                    if sides[rover] == side and not locked[rover]:
                        break
                    rover = (rover + 1) % nodes
                node = rover
                if max(over_0, over_1) <= 0 or sides[node] != side or locked[node]:
                    break
            _enter(trees, side, node, np.float32(ABSENT))
            sides[node], locked[node], moved[count] = 1 - side, 1, node
            count += 1
            over_0 += sizes[node] * (2 * side - 1)
            over_1 -= sizes[node] * (2 * side - 1)
            cut -= gains[node]
            for edge in range(offsets[node], offsets[node + 1]):
                other = columns[edge]
                if not locked[other]:
                    gains[other] += 2 * weights[edge] if sides[other] == side else -2 * weights[edge]
                    _enter(trees, sides[other], other, gains[other])
            excess = max(0, over_0, over_1)
            if excess < best_excess or (excess == best_excess and cut < best_cut):
                best_excess, best_cut, kept = excess, cut, count
        for index in range(kept, count):
            sides[moved[index]] ^= 1
        if not kept:
            break
    return best_excess, best_cut

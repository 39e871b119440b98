"""Size-capped label propagation over streamed edges: each node in turn takes the commonest label around it."""

import numpy as np
from numba import float32, int32, int64

from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.compiled import given, kernel
from outcrop.stages.graph.randomness import draw64, stream
from outcrop.stages.graph.runs import NO_VALUES

SETTLED = 0.02  # stop once a sweep moves less than this share of the nodes
_LAST = np.array([-1], np.int32), np.zeros(1, np.int32), NO_VALUES


def propagate(
    graph: Adjacency, labels: np.ndarray, sizes: np.ndarray, count: int, cap: int, sweeps: int, key: int, room: int
) -> None:
    """Improve `labels`, of which there are `count`, in place. No label grows past `cap`, in the nodes' `sizes`."""
    loads = np.zeros(count, np.int32)
    np.add.at(loads, labels, sizes)
    tally, touched = np.zeros(count, np.float32), np.empty(count + 1, np.int32)
    for sweep in range(sweeps):
        state = np.array([-1, 0, 0])
        arguments = labels, sizes, loads, cap, stream(key, sweep), tally, touched, state
        for batch in graph.entries(room):
            _visit(*batch, *arguments)
        _visit(*_LAST, *arguments)
        if state[2] <= SETTLED * len(labels):
            break


@kernel(
    *(given(int32), given(int32), given(float32), int32[::1], given(int32), int32[::1]),
    *(int64, int64, float32[::1], int32[::1], int64[::1]),
)
def _visit(
    rows: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    labels: np.ndarray,
    sizes: np.ndarray,
    loads: np.ndarray,
    cap: int,
    key: int,
    tally: np.ndarray,
    touched: np.ndarray,
    state: np.ndarray,
) -> None:
    """Tally each node's edges by label, and move it when the next row begins; row -1 ends the sweep.

    `state` carries the open node, how many labels it has touched, and the moves so far, so batches may end anywhere.
    """
    node, count = state[0], state[1]
    for edge in range(len(rows)):
        if rows[edge] != node:
            if count:
                own = best = labels[node]
                most, luck = tally[own], np.uint64(0)
                for index in range(count):
                    label = touched[index]
                    if tally[label] >= most and label != own and loads[label] <= cap - sizes[node]:
                        draw = draw64(key + node, label)
                        if tally[label] > most or (best != own and draw > luck):
                            best, most, luck = label, tally[label], draw
                    tally[label] = 0
                if best != own:
                    labels[node] = best
                    loads[own] -= sizes[node]
                    loads[best] += sizes[node]
                    state[2] += 1
            node, count = rows[edge], 0
        if node >= 0 and columns[edge] != node:
            label = labels[np.uintp(columns[edge])]
            touched[count] = label
            count += tally[np.uintp(label)] == 0
            tally[np.uintp(label)] += weights[edge] if len(weights) else np.float32(1)
    state[0], state[1] = node, count

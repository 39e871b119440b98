"""Merge neighbours into groups, in rounds, by Ward's distance between their points.

A round reads the original edges to find each group's nearest neighbour. The nearest pairs then join, closest first,
while their distance stays under the round's limit as the groups grow. No graph is built in between, and no label read.
"""

import itertools
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numba import boolean, float32, int8, int32, int64

from outcrop.pipeline.base.sizes import MIB, ranges
from outcrop.pipeline.memory.disk import DiskArray, spill
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.pipeline.tasks.task_graph import Delayed
from outcrop.stages.compress import BYTES_PER_NODE, POINT_WIDTH
from outcrop.stages.compress.points import Points, free_points, load_points
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.jit.decorators import given, inline, kernel
from outcrop.stages.graph.jit.intrinsics import AHEAD, prefetch
from outcrop.stages.graph.jit.rng import draw64
from outcrop.stages.graph.sort.external_sort import EntrySource

NONE = np.iinfo(np.int64).max  # as an offer, which is a distance's bits and then the other group's number
NUMBER = 0xFFFFFFFF
PROPOSING = 0.5  # of the groups, in a round: those with the nearest neighbours
SLOW = 0.05  # after a round that merges a smaller share, the limit is raised


@dataclass(frozen=True)
class Groups:
    """Sets of merged nodes, numbered in the order of their first nodes."""

    points: Points
    of_node: DiskArray  # (nodes,) int32
    sizes: DiskArray  # (groups,) int32

    def __len__(self) -> int:
        return len(self.sizes)

    def delete(self) -> None:
        free_points([*self.points, self.of_node, self.sizes])


def merge_nodes(tasks: Tasks, graph: Adjacency, symmetric: bool, points: Points, count: int, key: int) -> Groups:
    """Return exactly `count` groups. The points are freed."""
    nodes, folder, slack = graph.nodes, tasks.scratch, 1.0
    groups = tasks.run_one("starting groups", partial(_alone, points, folder), fixed=4 * nodes, useful=0)
    rounds = itertools.count()
    while (before := len(groups)) > count:
        with tasks.scope(f"round {next(rounds)}"):
            finders = [partial(_find_nearest, share, symmetric, groups, key, folder) for share in graph.shares(tasks)]
            offers = tasks.add("matching", finders, fixed=4 * nodes + (POINT_WIDTH + 12) * before, useful=16 * MIB)
            join = Delayed(_join, groups, offers, count, slack, key, folder)
            fixed = max(BYTES_PER_NODE * before, 4 * nodes + 16 * before)
            groups = tasks.run_one("merging", join, fixed=fixed, useful=0, frees=[groups, *offers])
        slack = 2 * slack if before - len(groups) < SLOW * before else 1.0
    return groups


def _alone(points: Points, folder: Path, room: int) -> Groups:
    nodes = sum(map(len, points))
    of_node = spill(folder, np.arange(nodes, dtype=np.int32), room // 2)
    return Groups(points, of_node, spill(folder, np.ones(nodes, np.int32), room // 2))


@inline
def _distance(points: np.ndarray, sizes: np.ndarray, one: int, other: int, key: int) -> np.float32:
    """A small term that is drawn for the pair breaks ties, and lets sizes count between equal points."""
    total = np.int32(0)
    for each in range(POINT_WIDTH):
        apart = np.int32(np.int32(points[np.uintp(one), each]) - np.int32(points[np.uintp(other), each]))
        total = np.int32(total + np.int32(apart * apart))
    luck = np.float32(
        np.int64(draw64(key, np.int64(one) * np.int64(other) + one + other) >> np.uint64(40))
    ) * np.float32(2**-24)
    left, right = np.float32(sizes[np.uintp(one)]), np.float32(sizes[np.uintp(other)])
    return np.float32(left * right / (left + right) * (np.float32(total + 1) + luck))


@kernel(given(int32), given(int32), given(int8, 2), given(int32), int64, int64[::1])
def _offer(
    ones: np.ndarray, others: np.ndarray, points: np.ndarray, sizes: np.ndarray, key: int, best: np.ndarray
) -> None:
    """Offer each pair's groups to each other."""
    for pair in range(len(ones)):
        soon = np.int64(others[min(pair + AHEAD, len(ones) - 1)])
        prefetch(points, soon * POINT_WIDTH)
        prefetch(sizes, soon)
        prefetch(best, soon)
        one, other = ones[pair], others[pair]
        bits = np.int64(np.float32(_distance(points, sizes, one, other, key)).view(np.int32)) << 32
        best[np.uintp(one)] = min(best[np.uintp(one)], bits | other)
        best[np.uintp(other)] = min(best[np.uintp(other)], bits | one)


@kernel(given(int32), given(int32), boolean, given(int32), int32[:, ::1])
def _list_pairs(rows: np.ndarray, columns: np.ndarray, symmetric: bool, of_node: np.ndarray, pairs: np.ndarray) -> int:
    """List the edges between groups; of a symmetric graph, one way."""
    count = 0
    for edge in range(len(rows)):
        prefetch(of_node, np.int64(columns[min(edge + 2 * AHEAD, len(rows) - 1)]))
        one, other = of_node[np.uintp(rows[edge])], of_node[np.uintp(columns[edge])]
        pairs[0, count], pairs[1, count] = one, other
        count += (one < other) | ((one > other) & (not symmetric))
    return count


def _find_nearest(source: EntrySource, symmetric: bool, groups: Groups, key: int, folder: Path, room: int) -> DiskArray:
    points, of_node, sizes = load_points(groups.points, room), groups.of_node.read(), groups.sizes.read()
    best = np.full(len(groups), NONE)
    for rows, columns, _ in source(room // 2):
        pairs = np.empty((2, len(rows)), np.int32)
        count = _list_pairs(rows, columns, symmetric, of_node, pairs)
        _offer(pairs[0, :count], pairs[1, :count], points, sizes, key, best)
    return spill(folder, best, room // 4)


def _best_offers(offers: list[DiskArray], points: np.ndarray, sizes: np.ndarray, key: int, room: int) -> np.ndarray:
    """Groups with no neighbour are lined up by the signs of their leading components, and offered the next in line."""
    best = np.full(len(sizes), NONE)
    for found in offers:
        for low, high in ranges(0, len(best), room // 16):
            np.minimum(best[low:high], found.read(low, high), out=best[low:high])
    line = np.flatnonzero(best == NONE)
    for low, high in ranges(0, len(line), room // (4 * POINT_WIDTH)):
        line[low:high] |= np.packbits(points[line[low:high], :16] > 0, 1).view(">u2")[:, 0].astype(np.int64) << 32
    line.sort()
    lonely = line.astype(np.int32)
    _offer(lonely[:-1], lonely[1:], points, sizes, key, best)
    return best


def _join(
    groups: Groups, offers: list[DiskArray], count: int, slack: float, key: int, folder: Path, room: int
) -> Groups:
    points, sizes = load_points(groups.points, room), groups.sizes.read()
    best, roots = _best_offers(offers, points, sizes, key, room), np.arange(len(groups), dtype=np.int32)
    order = best & ~NUMBER
    order |= roots
    order.sort()
    order = order[: max(1, int(PROPOSING * np.searchsorted(order, NONE & ~NUMBER)))]
    limit = slack * np.int32(order[-1] >> 32).view(np.float32)
    _unite(order, best, limit, len(groups) - count, key, points, sizes, roots)
    kept = _renumber(roots, points, sizes)
    spilled = spill(folder, points[:kept], room // 2), spill(folder, sizes[:kept], room // 2)
    del points, sizes, best, order
    of_node = groups.of_node.read()
    for low, high in ranges(0, len(of_node), room // 32):
        of_node[low:high] = roots[of_node[low:high]]
    return Groups([spilled[0]], spill(folder, of_node, room // 2), spilled[1])


@inline
def _root(roots: np.ndarray, group: int) -> int:
    while roots[group] != group:
        roots[group] = roots[roots[group]]
        group = roots[group]
    return group


@kernel(given(int64), given(int64), float32, int64, int64, int8[:, ::1], int32[::1], int32[::1])
def _unite(
    order: np.ndarray,
    best: np.ndarray,
    limit: float,
    most: int,
    key: int,
    points: np.ndarray,
    sizes: np.ndarray,
    roots: np.ndarray,
) -> None:
    """Make at most `most` unions. The lower group of each takes the mean point and the sum of sizes."""
    for proposal in order:
        one, other = _root(roots, proposal & NUMBER), _root(roots, best[proposal & NUMBER] & NUMBER)
        if most and one != other and _distance(points, sizes, one, other, key) <= limit:
            one, other = min(one, other), max(one, other)
            share = sizes[other] / (sizes[one] + sizes[other])
            for each in range(POINT_WIDTH):
                points[one, each] = np.rint((1 - share) * points[one, each] + share * points[other, each])
            sizes[one] += sizes[other]
            roots[other] = one
            most -= 1


@kernel(int32[::1], int8[:, ::1], int32[::1])
def _renumber(roots: np.ndarray, points: np.ndarray, sizes: np.ndarray) -> int:
    """Move the groups that are left to the front, turn `roots` into their new numbers, and return their count."""
    count = 0
    for group in range(len(roots)):
        if roots[group] == group:
            for each in range(POINT_WIDTH):
                points[count, each] = points[group, each]
            sizes[count], roots[group] = sizes[group], count
            count += 1
        else:
            roots[group] = roots[roots[group]]  # a lower group, which has its new number
    return count

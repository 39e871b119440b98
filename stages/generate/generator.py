"""Draw a graph. Every draw is keyed by its edge or node, so no cut into tasks or batches changes it."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numba import int32, int64

from outcrop.pipeline.base.sizes import MIB, ranges
from outcrop.pipeline.memory.disk import DiskArray, spill
from outcrop.pipeline.stage import Context, Facts, Outcome
from outcrop.pipeline.store.arrays import ColdArray, RawArray
from outcrop.stages.generate import BYTES_PER_NODE, SHARES, Generate
from outcrop.stages.graph.edge_writer import write_edges
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.jit.decorators import given, inline, kernel
from outcrop.stages.graph.jit.gather import gather
from outcrop.stages.graph.jit.noise import add_normal
from outcrop.stages.graph.jit.rng import draw64, stream, uniform
from outcrop.stages.graph.jit.shuffle import shuffle
from outcrop.stages.graph.sort.external_sort import Entries, Rules, task_ranges
from outcrop.stages.graph.sort.runs import NO_VALUES
from outcrop.stages.graph.split_bits import count_split, draw_split

COMMUNITY = 1000  # nodes, or fewer so that each class has several communities
INSIDE = 0.8  # share of edges that stay in a community
STRAY = 0.1  # share of nodes whose label is not their community's
SIGNAL = 1.5  # length of a class's mean feature vector, against unit noise in each column
RMAT_A, RMAT_B, RMAT_C = 0.57, 0.19, 0.19  # Graph500's quadrant probabilities
EDGES, LABELS, CENTRES, NOISE = range(4)  # independent streams


def generate(stage: Generate, context: Context) -> Outcome:
    tasks, draft, count = context.tasks, context.draft, stage.nodes
    arrays = {name: draft.cold(name) for name in ("ids", "labels", "classes", "split")}
    draw_nodes = partial(_write_nodes, stage, arrays, tasks.scratch)
    node_at, labels, facts = tasks.run_one("drawing nodes", draw_nodes, fixed=count * BYTES_PER_NODE, useful=0)

    def features() -> Facts:
        target = draft.raw("features", (count, stage.width), np.float32)
        writers = [partial(_write_features, stage, labels, target, *rows) for rows in target.chunk_ranges()]
        tasks.add("drawing features", writers, fixed=4 * stage.classes * stage.width, useful=4 * MIB)  # beside the sort
        return {"features": stage.width}

    def edges() -> Facts:
        sources = [partial(_edges, stage, node_at, *span) for span in task_ranges(tasks, stage.edges, stage.edges)]
        rules = Rules(count, weighted=False, merge=True, mirror=stage.undirected)
        return write_edges(context, sources, rules, stage.edges, fixed=node_at.nbytes)

    if stage.width:
        facts |= draft.piece("features", context.identify(stage), features)
    found = draft.piece("edges", context.identify(stage), edges)
    graph = GraphFacts(count, found["edges"], symmetric=stage.undirected, **facts)
    return Outcome(graph.with_(), {"nodes": count, "features": stage.width, **found})


def _community_size(stage: Generate) -> int:
    return max(1, min(COMMUNITY, stage.nodes // (4 * stage.classes)))


def _write_nodes(
    stage: Generate, arrays: dict[str, ColdArray], folder: Path, room: int
) -> tuple[DiskArray, DiskArray, Facts]:
    """Edges are drawn between places; `node_at` shuffles those, so that ids reveal nothing of the structure."""
    arrays["ids"].write(stage.nodes, np.int64, np.arange)
    node_at = np.arange(stage.nodes, dtype=np.int32)
    shuffle(node_at, stream(stage.seed))
    labels, facts = np.empty(stage.nodes if stage.width else 0, np.int32), {}
    if stage.width:
        _draw_labels(stream(stage.seed, LABELS), node_at, _community_size(stage), stage.classes, labels)
        split = draw_split(labels, SHARES, stage.seed + 1)
        arrays["labels"].save(labels)
        arrays["classes"].save(np.arange(stage.classes))
        arrays["split"].save(split)
        facts = {"classes": stage.classes, "labels": "classes", **count_split(labels, split)}
    return spill(folder, node_at, room // 2), spill(folder, labels, room // 2), facts


def _write_features(stage: Generate, labels: DiskArray, target: RawArray, low: int, high: int, room: int) -> None:
    centres = np.zeros((stage.classes, stage.width), np.float32)
    add_normal(stream(stage.seed, CENTRES), np.arange(stage.classes), centres)
    centres *= SIGNAL / stage.width**0.5

    def batches() -> Iterator[np.ndarray]:
        for start, stop in ranges(low, high, max(1, room // (12 * stage.width + 16))):
            rows = centres[labels.read(start, stop)]
            add_normal(stream(stage.seed, NOISE), np.arange(start, stop), rows)
            yield rows

    target.write(low, high, batches())


def _edges(stage: Generate, shuffle: DiskArray, low: int, high: int, room: int) -> Iterator[Entries]:
    node_at, key = shuffle.read(), stream(stage.seed, EDGES)
    for start, stop in ranges(low, high, room // 48):
        src, dst = np.empty((2, stop - start), np.int32)
        _draw_edges(key, start, stage.nodes, _community_size(stage) if stage.kind == "communities" else 0, src, dst)
        yield gather(node_at, dst), gather(node_at, src), NO_VALUES


@inline
def _community_edge(key: int, nodes: int, size: int) -> tuple[int, int]:
    """Squaring a uniform number favours a community's first places, which makes them hubs."""
    first = int(uniform(key, 0) * nodes) // size * size
    away = int(uniform(key, 2) * nodes) // size * size  # found in any case, which costs less than a branch does
    other = first + (away - first) * (uniform(key, 1) >= INSIDE)
    src = first + int(uniform(key, 3) ** 2 * min(size, nodes - first))
    return src, other + int(uniform(key, 4) * min(size, nodes - other))


@inline
def _rmat_edge(key: int, nodes: int) -> tuple[int, int]:
    """Descend a matrix whose side is a power of two, and draw again on landing outside the graph."""
    src, dst, counter = nodes, nodes, 0
    while src >= nodes or dst >= nodes:
        src, dst, side = 0, 0, 1
        while side < nodes:
            draw = uniform(key, counter)
            src = 2 * src + (draw >= RMAT_A + RMAT_B)
            dst = 2 * dst + ((RMAT_A <= draw < RMAT_A + RMAT_B) or draw >= RMAT_A + RMAT_B + RMAT_C)
            side, counter = 2 * side, counter + 1
    return src, dst


@kernel(int64, int64, int64, int64, int32[::1], int32[::1])
def _draw_edges(key: int, first: int, nodes: int, community: int, src: np.ndarray, dst: np.ndarray) -> None:
    """Draw the places at the ends of edges from number `first` on."""
    for index in range(len(src)):
        own = draw64(key, first + index)
        src[index], dst[index] = _community_edge(own, nodes, community) if community else _rmat_edge(own, nodes)


@kernel(int64, given(int32), int64, int64, int32[::1])
def _draw_labels(key: int, node_at: np.ndarray, community: int, classes: int, labels: np.ndarray) -> None:
    for place in range(len(node_at)):
        draw = uniform(key, place)
        labels[node_at[place]] = int(draw / STRAY * classes) if draw < STRAY else place // community % classes

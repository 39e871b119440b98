"""How good a partition is, measured exactly and on disk."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.tasks import Tasks
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.runs import NO_VALUES
from outcrop.stages.graph.sorting import Entries, EntrySource, Rules, sort_entries


def measure(tasks: Tasks, graph: Adjacency, part_of: DiskArray) -> dict[str, float]:
    """Merging the pairs (part, outside in-neighbour) of the cut edges leaves the halos; the rest were repeats."""
    sources = [partial(_halo_pairs, share, part_of) for share in graph.shares(tasks)]
    rules = Rules(graph.nodes, weighted=False, merge=True)
    halos = sort_entries(tasks, "halos", sources, rules, expected=graph.edges, fixed=part_of.nbytes)
    cut = len(halos) + sum(segment.repeats for segment in halos.segments)
    return {"cut": cut / max(1, graph.edges), "expansion": 1 + len(halos) / graph.nodes}


def _halo_pairs(source: EntrySource, stored: DiskArray, room: int) -> Iterator[Entries]:
    part_of = stored.read()
    for rows, columns, _ in source(room):
        parts = part_of[rows]
        crossing = np.flatnonzero(parts != part_of[columns])
        yield parts[crossing], columns[crossing], NO_VALUES

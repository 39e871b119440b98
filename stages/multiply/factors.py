"""A factor as a CSR in the result's rows, indexed [dst, src] and normalised as a layer would have it."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.sizes import MIB, ranges
from outcrop.pipeline.memory.disk import DiskArray, spill
from outcrop.pipeline.stage import InputError, Result
from outcrop.pipeline.store.arrays import ColdArray
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.adjacency import BYTES_PER_ENTRY, Adjacency
from outcrop.stages.graph.sort.external_sort import Entries, EntrySource, Rules, sort_entries

Scales = tuple[DiskArray, DiskArray]  # each node's scale; for gcn, the weight of its loop, and otherwise nothing


def prepared(tasks: Tasks, graph: Result, rows: DiskArray | None, normalize: str) -> Adjacency:
    """Return a graph's edges, normalised, and with node i renumbered to `rows[i]` if that is given."""
    edges, scales = Adjacency.stored(graph), None
    if normalize == "none" and rows is None:
        return edges
    if normalize != "none":
        edges = edges if normalize == "gcn" else edges.unweighted()
        find = partial(_find_scales, edges, graph.cold("ids"), normalize == "gcn", tasks.scratch)
        scales = tasks.run_one("finding degrees", find, fixed=24 * edges.nodes, useful=16 * MIB)
    sources = edges.shares(tasks)
    sources = [partial(_scaled, share, scales) for share in sources] if scales else sources
    if scales and normalize == "gcn":
        sources.append(partial(_loops, scales))
    if rows is not None:
        sources = [partial(_renumbered, source, rows) for source in sources]
    rules = Rules(edges.nodes, weighted=bool(scales or edges.weights), merge=bool(scales or edges.weights))
    entries = sort_entries(
        tasks, "a factor", sources, rules, expected=edges.edges + edges.nodes, fixed=12 * edges.nodes
    )
    return Adjacency.spilled(tasks, entries, edges.nodes)


def identity(nodes: int, folder: Path, room: int) -> Adjacency:
    columns = spill(folder, np.arange(nodes, dtype=np.int32), room // 2)
    return Adjacency(spill(folder, np.arange(nodes + 1), room // 2), [columns], [])


def _find_scales(edges: Adjacency, ids: ColdArray, gcn: bool, folder: Path, room: int) -> Scales:
    """As in PyG's GCN, a node's last loop stands for all of them, and one with none gets one of weight 1."""
    degrees, loops = np.zeros(edges.nodes), np.ones(edges.nodes * gcn)
    for rows, columns, given in edges.entries(room):
        weights, apart = given if len(given) else np.ones(len(rows)), (rows == columns) & gcn
        loops[rows[apart]] = weights[apart]
        degrees[rows[0] : rows[-1] + 1] += np.bincount(rows - rows[0], weights * ~apart)
    if gcn:
        degrees += loops
        if degrees.min() < 0:
            raise InputError(
                f"the weights into node {ids.item(int(degrees.argmin()))} add up to {degrees.min():g}, and gcn takes "
                "the square root of that. Make the weights positive, or change `normalize`."
            )
        degrees **= 0.5
    np.divide(1, degrees, out=degrees, where=degrees > 0)
    return spill(folder, degrees, room // 2), spill(folder, loops, room // 2)


def _scaled(source: EntrySource, scales: Scales, room: int) -> Iterator[Entries]:
    scale = scales[0].read()
    for rows, columns, given in source(room):
        weights, kept = scale[rows] * (given if len(given) else 1), slice(None)
        if len(scales[1]):
            weights, kept = weights * scale[columns], rows != columns
        yield rows[kept], columns[kept], weights[kept].astype(np.float32)


def _loops(scales: Scales, room: int) -> Iterator[Entries]:
    for low, high in ranges(0, len(scales[0]), room // BYTES_PER_ENTRY):
        scale, loops = (each.read(low, high) for each in scales)
        yield np.arange(low, high), np.arange(low, high), (scale * loops * scale).astype(np.float32)


def _renumbered(source: EntrySource, stored: DiskArray, room: int) -> Iterator[Entries]:
    new = stored.read()
    return ((new[rows], new[columns], weights) for rows, columns, weights in source(room))

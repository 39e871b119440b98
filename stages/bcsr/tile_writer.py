"""Run `bcsr`. `outcrop.stages.graph.tiles` describes the arrays."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numba import int64, uint32, uint64

from outcrop.pipeline.base.sizes import ceil_div
from outcrop.pipeline.memory.disk import DiskArray, spill
from outcrop.pipeline.stage import Context, Facts, InputError, Outcome
from outcrop.pipeline.store.arrays import ColdArray, RawArray
from outcrop.pipeline.tasks.task_graph import Delayed
from outcrop.stages.bcsr import BYTES_PER_NODE, BYTES_PER_TILE, Bcsr
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.edge_data import EdgeData
from outcrop.stages.graph.edge_writer import add_copies, payload_arrays, placed_entries, write_edges
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.features import ORDERED_SPARSE, SPARSE
from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.graph.permutation import add_permutation, inverse
from outcrop.stages.graph.sort.external_sort import Entries, EntrySource, Rules, Segment, SortedEntries, add_sort

MAX_TILE_EDGES = (1 << 32) - 1


@dataclass(frozen=True)
class _Band:
    bits: DiskArray
    rank: DiskArray
    starts: DiskArray
    sizes: DiskArray  # (parts, 3): the words, starts and edges of each tile


def bcsr(stage: Bcsr, context: Context) -> Outcome:
    source, draft = context.inputs["input"], context.draft
    graph = GraphFacts(**GraphFacts(**source.facts).with_(bands=stage.band_count(source.facts["nodes"])))
    order = source.contents("order")
    draft.refer(source)

    def tiles() -> Facts:
        sides = []
        for side in ("in",) if graph.symmetric else ("in", "out"):
            with context.tasks.scope(side):
                sides.append(_write_tiles(side, graph, context))
        return {"bytes": sum(size for size, _ in sides), "csr_bytes": sum(size for _, size in sides)}

    def features() -> Facts:
        if graph.sparse:
            shares, rules = Adjacency.stored(source, SPARSE).shares(context.tasks), Rules(graph.features, weighted=True)
            sources = [partial(_placed_rows, share, source.cold("order")) for share in shares]
            write_edges(context, sources, rules, graph.fullest[-1], 8 * graph.nodes, ORDERED_SPARSE, graph.nodes)
            return {}
        rows = source.raw("features")
        target = draft.raw("ordered_features", rows.shape, rows.dtype)
        add_permutation(context.tasks, "features", rows, source.cold("order").load, target, fixed=8 * graph.nodes)
        # They run beside the first sort only if their spills fit in the projected scratch beside that sort's runs.
        if rows.nbytes + 8 * graph.nodes > 8 * graph.edges:
            context.tasks.wait()
        return {}

    if graph.features:
        draft.piece("ordered_features", [order, source.contents("features")], features)
    metrics = draft.piece("tiles", [order, source.contents("edges"), graph.bands], tiles)
    return Outcome(graph.with_(), metrics)


def _write_tiles(side: str, graph: GraphFacts, context: Context) -> tuple[int, int]:
    """Write the tiles of incoming or outgoing edges. Return their bytes, and those of the same tiles as CSR.

    The last tasks are only declared, so they run beside the other side's sort.
    """
    source, draft, tasks = context.inputs["input"], context.draft, context.tasks
    edges, width = Adjacency.stored(source), ceil_div(graph.nodes, graph.bands)
    data = EdgeData.stored(source) if graph.edge_words else None
    shares, rules = (data or edges).shares(tasks), Rules(width, graph.weighted, payload=data.payload if data else None)
    sources = [partial(placed_entries, share, source.cold("order"), width, side == "out") for share in shares]
    merges = add_sort(tasks, "tiles", sources, rules, expected=graph.edges, fixed=8 * graph.nodes)
    rows, counts, columns, weights = (
        [each.part(name) for each in merges.values()] for name in ("rows", "counts", "columns", "weights")
    )

    indexers = []
    for band in range(graph.bands):  # each waits only for the merges that have some of its rows
        first, last = rules.first_key(band * graph.nodes), rules.first_key((band + 1) * graph.nodes)
        segments = [each for (low, high), each in merges.items() if low < last and high > first]
        indexers.append(Delayed(_index_band, segments, band, source.cold("bounds"), tasks.scratch))
    tiles = graph.parts * graph.bands
    fixed = graph.nodes * BYTES_PER_NODE + graph.parts * BYTES_PER_TILE
    indexed = tasks.add("indexing tiles", indexers, fixed=fixed, useful=32 * graph.nodes, frees=rows + counts)
    pairs = [(columns, draft.raw(f"{side}_columns", (edges.edges,), np.uint16 if width <= 1 << 16 else np.uint32))]
    if graph.weighted:
        pairs.append((weights, draft.raw(f"{side}_values", (edges.edges,), np.uint16 if graph.counted else np.float32)))
    add_copies(tasks, "writing tiles", pairs, frees=columns + weights)
    if data:
        carried = {name: [each.part(name) for each in merges.values()] for name in ("features", "types")}
        targets = payload_arrays(context, rules, edges.edges, f"{side}_")
        copies = [(carried[name], target) for name, target in targets.items()]
        add_copies(tasks, "writing edge data", copies, frees=carried["features"] + carried["types"])
    bands = tasks.wait(indexed)  # the lengths of their spills are the shapes of the index's arrays

    index = []
    for name in ("bits", "rank", "starts"):
        spills = [getattr(band, name) for band in bands]
        index.append((spills, draft.raw(f"{side}_{name}", (sum(map(len, spills)),), spills[0].dtype)))
    add_copies(tasks, "writing the index", index, frees=[array for spills, _ in index for array in spills])
    directory = partial(_write_directory, bands, draft.raw(f"{side}_tiles", (tiles + 1, 3), np.int64))
    sizes = [band.sizes for band in bands]
    tasks.add("listing tiles", [directory], fixed=tiles * BYTES_PER_TILE, useful=0, frees=sizes)
    entry_bytes, index_bytes = (sum(array.nbytes for _, array in each) for each in (pairs, index))
    return entry_bytes + index_bytes, entry_bytes + 4 * (graph.bands * graph.nodes + tiles)


def _placed_rows(source: EntrySource, order: ColdArray, room: int) -> Iterator[Entries]:
    position = inverse(order.load())
    return ((position[rows], columns, values) for rows, columns, values in source(room))


def _index_band(segments: list[Segment], band: int, stored_bounds: ColdArray, folder: Path, room: int) -> _Band:
    bounds = stored_bounds.load()
    nodes, parts = int(bounds[-1]), len(bounds) - 1
    offsets = SortedEntries(segments).offsets(band * nodes, (band + 1) * nodes, room)
    words = int(((np.diff(bounds) + 63) // 64).sum())
    bits, rank, starts = np.zeros(words, np.uint64), np.empty(words, np.uint32), np.empty(nodes + parts, np.uint32)
    sizes = np.empty((parts, 3), np.int64)
    _index_tiles(offsets, bounds, bits, rank, starts, sizes)
    if sizes[:, 2].max() > MAX_TILE_EDGES:
        raise InputError(f"a tile would hold over {MAX_TILE_EDGES:,} edges, the limit. Raise `parts` or `bands`.")
    return _Band(*(spill(folder, array, room // 2) for array in (bits, rank, starts[: sizes[:, 1].sum()], sizes)))


@kernel(given(int64), given(int64), uint64[::1], uint32[::1], uint32[::1], int64[:, ::1])
def _index_tiles(
    offsets: np.ndarray, bounds: np.ndarray, bits: np.ndarray, rank: np.ndarray, starts: np.ndarray, sizes: np.ndarray
) -> None:
    """Turn one band's CSR offsets into the bits, ranks and starts of its tiles."""
    word = slot = 0
    for part in range(len(bounds) - 1):
        low, high, filled = bounds[part], bounds[part + 1], 0
        for row in range(high - low):
            if row & 63 == 0:
                rank[word + (row >> 6)] = filled
            if offsets[low + row + 1] > offsets[low + row]:
                bits[word + (row >> 6)] |= np.uint64(1) << np.uint64(row & 63)
                starts[slot + filled] = offsets[low + row] - offsets[low]
                filled += 1
        if high > low:
            starts[slot + filled] = offsets[high] - offsets[low]
            filled += 1
        sizes[part, 0], sizes[part, 1], sizes[part, 2] = (high - low + 63) >> 6, filled, offsets[high] - offsets[low]
        word, slot = word + sizes[part, 0], slot + filled


def _write_directory(bands: list[_Band], target: RawArray, room: int) -> None:
    sizes = np.concatenate([np.zeros((1, 3), np.int64), *(band.sizes.read() for band in bands)])
    target.write(0, len(target), [np.cumsum(sizes, axis=0, out=sizes)])

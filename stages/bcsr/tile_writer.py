"""Run `bcsr`. `outcrop.stages.graph.tiles` describes the arrays."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from outcrop.pipeline.stage import Context, Facts, InputError, Outcome, Result
from outcrop.pipeline.stage.draft import Draft
from outcrop.pipeline.store.arrays import ColdArray
from outcrop.pipeline.tasks.task_graph import Delayed, Task
from outcrop.stages.bcsr import BYTES_PER_NODE, BYTES_PER_TILE, Bcsr
from outcrop.stages.bcsr.placement import Placement
from outcrop.stages.bcsr.tile_index import Indexed, index_band, index_listed, write_directory
from outcrop.stages.graph.adjacency import Adjacency
from outcrop.stages.graph.edge_data import EdgeData
from outcrop.stages.graph.edge_sets import Sheet, sheets_of
from outcrop.stages.graph.edge_writer import add_copies, payload_arrays, write_edges
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.features import ORDERED_SPARSE, SPARSE
from outcrop.stages.graph.node_types import node_types
from outcrop.stages.graph.permutation import add_permutation, inverse
from outcrop.stages.graph.sort.external_sort import MOST_PLACES, Entries, EntrySource, Rules, Segment, add_sort


def bcsr(stage: Bcsr, context: Context) -> Outcome:
    source, draft = context.inputs["input"], context.draft
    graph = GraphFacts(**GraphFacts(**source.facts).with_(bands=stage.band_count(source.facts["nodes"])))
    order = source.contents("order")
    draft.refer(source)

    def tiles() -> Facts:
        sides = []
        for side, sheets in sheets_of(graph).sides.items():
            with context.tasks.scope(side):
                sides.append(_write_tiles(side, list(sheets.values()), graph, context))
        return {"bytes": sum(size for size, _ in sides), "csr_bytes": sum(size for _, size in sides)}

    for facts, nodes in zip(graph.types, node_types(source), strict=True):
        if facts.features:
            own = draft.member(facts.name) if graph.node_types else draft
            build = partial(_order_features, facts, nodes, own, context)
            own.piece("ordered_features", [order, nodes.contents("features")], build)
    metrics = draft.piece("tiles", [order, source.contents("edges"), graph.bands], tiles)
    return Outcome(graph.with_(), metrics)


def _order_features(graph: GraphFacts, source: Result, draft: Draft, context: Context) -> Facts:
    """`graph` and `source` are one node type."""
    if graph.sparse:
        shares, rules = Adjacency.stored(source, SPARSE).shares(context.tasks), Rules(graph.features, weighted=True)
        sources = [partial(_placed_rows, share, source.cold("order")) for share in shares]
        write_edges(context, sources, rules, graph.fullest[-1], 8 * graph.nodes, ORDERED_SPARSE, graph.nodes)
        return {}
    rows = source.raw("features")
    target = draft.raw("ordered_features", rows.shape, rows.dtype)
    add_permutation(context.tasks, "features", rows, source.cold("order").load, target, fixed=8 * graph.nodes)
    # They run beside the first sort only if their spills fit in the projected scratch beside that sort's runs.
    if rows.nbytes + 8 * graph.nodes > 4 * graph.edges:
        context.tasks.wait()
    return {}


def _write_tiles(side: str, sheets: Sequence[Sheet], graph: GraphFacts, context: Context) -> tuple[int, int]:
    """Write the tiles of incoming or outgoing edges. Return their bytes, and those of the same tiles as CSR.

    The last tasks are only declared, so they run beside the other side's sort.
    """
    source, draft, tasks = context.inputs["input"], context.draft, context.tasks
    edges, width = sum(sheet.edges for sheet in sheets), max(sheet.band_width for sheet in sheets)
    data = EdgeData.stored(source) if graph.edge_words else None
    orders = [each.cold("order") for each in node_types(source)]
    placement = Placement.of(graph, sheets, orders, data.payload if data else None)
    rules, height = Rules(width, graph.weighted, payload=placement.kept), sum(each.bands * each.rows for each in sheets)
    if height * width >= MOST_PLACES:
        raise InputError(
            f"{len(graph.links):,} edge types over {graph.nodes:,} nodes are too many to sort into tiles. Join the "
            "types that have the same ends, or give them as `edges.relation` on one kind of node."
        )
    sources = [partial(placement.entries, share) for share in (data or Adjacency.stored(source)).shares(tasks)]
    merges = add_sort(tasks, "tiles", sources, rules, expected=edges, fixed=8 * graph.nodes)
    rows, counts, columns, weights = (
        [each.part(name) for each in merges.values()] for name in ("rows", "counts", "columns", "weights")
    )

    tiles = sum(sheet.tiles for sheet in sheets)
    fixed = graph.nodes * BYTES_PER_NODE + graph.parts * BYTES_PER_TILE
    indexers = _indexers(sheets, merges, rules, context)
    indexing = tasks.add("indexing tiles", indexers, fixed=fixed, useful=32 * graph.nodes, frees=rows + counts)
    pairs = [(columns, draft.raw(f"{side}_columns", (edges,), np.uint16 if width <= 1 << 16 else np.uint32))]
    if graph.weighted:
        pairs.append((weights, draft.raw(f"{side}_values", (edges,), np.uint16 if graph.counted else np.float32)))
    add_copies(tasks, "writing tiles", pairs, frees=columns + weights)
    if rules.payload:
        carried = {name: [each.part(name) for each in merges.values()] for name in ("features", "types")}
        targets = payload_arrays(context, rules, edges, f"{side}_")
        copies = [(carried[name], target) for name, target in targets.items()]
        add_copies(tasks, "writing edge data", copies, frees=carried["features"] + carried["types"])
    indexed: list[Indexed] = tasks.wait(indexing)  # the lengths of their spills are the shapes of the index's arrays

    index = []
    for name in ("bits", "rank", "starts", "rows"):
        if spills := [each.arrays[name] for each in indexed if name in each.arrays]:
            index.append((spills, draft.raw(f"{side}_{name}", (sum(map(len, spills)),), spills[0].dtype)))
    add_copies(tasks, "writing the index", index, frees=[array for spills, _ in index for array in spills])
    directory = partial(write_directory, indexed, draft.raw(f"{side}_tiles", (tiles + 1, 3), np.int64))
    sizes = [each.sizes for each in indexed]
    tasks.add("listing tiles", [directory], fixed=tiles * BYTES_PER_TILE, useful=0, frees=sizes)
    entry_bytes, index_bytes = (sum(array.nbytes for _, array in each) for each in (pairs, index))
    return entry_bytes + index_bytes, entry_bytes + 4 * (height + tiles)


def _placed_rows(source: EntrySource, order: ColdArray, room: int) -> Iterator[Entries]:
    position = inverse(order.load())
    return ((position[rows], columns, values) for rows, columns, values in source(room))


def _indexers(
    sheets: Sequence[Sheet], merges: dict[tuple[int, int], Task[Segment]], rules: Rules, context: Context
) -> list[Delayed[Indexed]]:
    """Return a task for each band, and one for all listed sheets. Each waits only for the merges that have its rows."""

    def segments(low: int, high: int) -> list[Task[Segment]]:
        first, last = rules.first_key(low), rules.first_key(high)
        return [each for (start, stop), each in merges.items() if start < last and stop > first]

    types, folder = node_types(context.inputs["input"]), context.tasks.scratch
    indexers = [
        Delayed(index_band, segments(first, first + sheet.rows), first, types[sheet.domain].cold("bounds"), folder)
        for sheet in sheets
        if not sheet.listed
        for first in (sheet.first_row + band * sheet.rows for band in range(sheet.bands))
    ]
    if listed := [sheet for sheet in sheets if sheet.listed]:
        found = segments(listed[0].first_row, listed[-1].first_row + listed[-1].rows)
        indexers.append(Delayed(index_listed, found, listed, folder))
    return indexers

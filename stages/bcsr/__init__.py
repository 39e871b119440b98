"""The `bcsr` stage: the adjacency as bit-CSR tiles, and the features, in partition order."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field

from outcrop.pipeline.base.sizes import ceil_div
from outcrop.pipeline.stage import Count, Estimate, Facts, Resources
from outcrop.stages.base.graph_stage import GraphStage, least_sorting_room, task_buffers
from outcrop.stages.graph.edge_sets import Sheet, sheets_of
from outcrop.stages.graph.facts import GraphFacts

NODES_PER_BAND = 1 << 22
MOST_DEFAULT_BANDS = 16
BYTES_PER_NODE = 16  # one band's offsets and its index
BYTES_PER_TILE = 64


def _index_bytes(sheet: Sheet) -> int:
    if sheet.listed:
        return 8 * sheet.most_starts
    return sheet.bands * sheet.rows * 3 // 16 + 4 * min(sheet.edges, sheet.bands * sheet.rows)


class Bcsr(GraphStage):
    version = 1
    takes: ClassVar = {"input": "partition"}
    gives = frozenset({"graph", "tiles"})

    input: str
    """A `partition` result."""
    bands: Annotated[Count, Field(le=1024)] | None = None
    """How many ranges the source nodes are cut into. By default one for each 4,194,304 nodes, at most 16. A tile, the
    edges from one range into one partition, must hold under 2³² edges."""

    def band_count(self, nodes: int) -> int:
        return self.bands or max(1, min(MOST_DEFAULT_BANDS, ceil_div(nodes, NODES_PER_BAND)))

    def estimate(self, inputs: Mapping[str, Facts], buffers: int, resources: Resources) -> Estimate:
        graph = GraphFacts(**inputs["input"])
        bands, edge_bytes = self.band_count(graph.nodes), graph.edge_bytes + graph.edge_data_bytes
        sides = [list(each.values()) for each in sheets_of(replace(graph, bands=bands)).sides.values()]
        entries = [sum(sheet.edges for sheet in side) for side in sides]
        index = [sum(map(_index_bytes, side)) for side in sides]
        sizes = [edge_bytes * count // max(1, graph.edges) for count in entries]
        widest = max(4 * each.features * each.feature_bytes * (not each.sparse) for each in graph.types)
        fixed = sum(sheet.tiles for sheet in sides[0]) * BYTES_PER_TILE + widest
        features = graph.all_feature_bytes
        kinds = f" for each of {len(graph.links):,} edge type(s)" * bool(graph.node_types)
        # A side's runs are gone before its tiles are stored. They have keys of 8 bytes, and counts as floats.
        sorting = 4 * entries[0] * (1 + graph.counted) + 2 * sizes[0] + 4 * index[0]
        ordering = features * (3 if graph.sparse else 1) + 8 * graph.nodes
        return Estimate(
            graph.with_(bands=bands),
            schedule=f"sort the edges into {graph.parts:,} × {bands} tiles{kinds}{', both ways' * (len(sides) > 1)}",
            least_buffers=graph.sure_nodes * BYTES_PER_NODE + fixed + least_sorting_room(graph),
            buffers=task_buffers(
                buffers, resources.thread_count(), graph.nodes * BYTES_PER_NODE + fixed, 8 * sizes[0] + 2 * features
            ),
            store_bytes=sum(sizes) + sum(index) + features,
            scratch_bytes=max(sorting, ordering),
            moved_bytes=sizes[-1],
        )

    def load(self) -> Callable[..., Any]:
        from outcrop.stages.bcsr.tile_writer import bcsr

        return bcsr

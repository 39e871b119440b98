"""The `bcsr` stage: the adjacency as bit-CSR tiles, and the features, in partition order."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field

from outcrop.pipeline.base.sizes import ceil_div
from outcrop.pipeline.stage import Count, Estimate, Facts, Resources
from outcrop.stages.base.graph_stage import GraphStage, least_sorting_room, task_buffers
from outcrop.stages.graph.facts import GraphFacts

NODES_PER_BAND = 1 << 22
MOST_DEFAULT_BANDS = 16
BYTES_PER_NODE = 16  # one band's offsets and its index
BYTES_PER_TILE = 64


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
        index = bands * graph.nodes * 3 // 16 + 4 * min(graph.edges, bands * graph.nodes)
        fixed = graph.parts * bands * BYTES_PER_TILE + 4 * graph.features * graph.feature_bytes * (not graph.sparse)
        return Estimate(
            graph.with_(bands=bands),
            schedule=f"sort the edges into {graph.parts:,} × {bands} tiles{'' if graph.symmetric else ', both ways'}",
            least_buffers=graph.sure_nodes * BYTES_PER_NODE + fixed + least_sorting_room(graph),
            buffers=task_buffers(
                buffers,
                resources.thread_count(),
                graph.nodes * BYTES_PER_NODE + fixed,
                8 * edge_bytes + 2 * graph.all_feature_bytes,
            ),
            store_bytes=(edge_bytes + index) * (1 if graph.symmetric else 2) + graph.all_feature_bytes,
            scratch_bytes=max(
                8 * graph.edges + 2 * edge_bytes + 4 * index,
                graph.all_feature_bytes * (3 if graph.sparse else 1) + 8 * graph.nodes,
            ),
        )

    def load(self) -> Callable[..., Any]:
        from outcrop.stages.bcsr.tile_writer import bcsr

        return bcsr

"""The `partition` stage: an order of the nodes that keeps neighbours close, cut into parts."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field

from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.parameters import Count, Seed
from outcrop.pipeline.resources import Resources
from outcrop.pipeline.sizes import ceil_div
from outcrop.pipeline.stage import Estimate, Facts
from outcrop.stages.graph.facts import GraphFacts, GraphStage, task_buffers

NODES_PER_PART = 16384
BYTES_PER_NODE = 28  # a label, a size, a load and a tally each, or a sort by label


class Partition(GraphStage):
    version = 1
    takes: ClassVar = {"input": "graph"}
    gives = frozenset({"graph", "partition"})

    input: str
    parts: Annotated[Count, Field(le=1 << 20)] | None = None
    seed: Seed = 0

    def part_count(self, nodes: int) -> int:
        return self.parts or max(1, ceil_div(nodes, NODES_PER_PART))

    def estimate(self, inputs: Mapping[str, Facts], buffers: int, resources: Resources) -> Estimate:
        graph = GraphFacts(**inputs["input"])
        parts = self.part_count(graph.nodes)
        return Estimate(
            graph.with_(parts=parts),
            schedule=f"cluster while streaming the edges, then cut into {parts:,} part(s)",
            least_buffers=(graph.sure_nodes + parts) * BYTES_PER_NODE + LEAST_ROOM,
            buffers=task_buffers(
                buffers,
                resources.thread_count(),
                (graph.nodes + parts) * BYTES_PER_NODE // resources.thread_count(),
                144 * graph.edges,
            ),
            store_bytes=4 * graph.nodes + 8 * parts,
            scratch_bytes=(20 if graph.symmetric else 40) * graph.edges + 40 * graph.nodes,
        )

    def load(self) -> Callable[..., Any]:
        from outcrop.stages.partition.hierarchy import partition

        return partition

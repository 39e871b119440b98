"""The `compress` stage: merge alike neighbours, and quantise their features. After CoCoA (Han et al. 2024)."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field

from outcrop.pipeline.base.sizes import KIB
from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.stage import Estimate, Facts, Number, Resources, Result, Seed
from outcrop.stages.base.graph_stage import GraphStage, task_buffers
from outcrop.stages.compress.size_plan import SPANS, SizePlan
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.node_types import refuse_types

SAMPLE = 16384  # rows that the codebooks are trained on
POINT_WIDTH = 32  # bytes by which nodes are compared
BYTES_PER_NODE = POINT_WIDTH + 40  # while merging: its group, size and nearest neighbour, and sorting by that
BYTES_PER_LABEL = 16
BYTES_PER_COLUMN = 8 * POINT_WIDTH + 128  # two bases; or the codebook, in its several forms


def compressed(graph: GraphFacts, groups: int, edges: int, span: int) -> GraphFacts:
    graph = replace(graph, fullest=())
    if groups == graph.nodes:
        return replace(graph, span=span)
    return replace(
        graph, nodes=groups, edges=edges, weighted=True, counted=not graph.weighted, members=graph.nodes, span=span
    )


class Compress(GraphStage):
    version = 1
    revision = 1
    takes: ClassVar = {"input": "original"}
    gives = frozenset({"graph"})

    input: str
    """An ingested or generated graph with features."""
    ratio: Annotated[Number, Field(ge=1)] = 10
    """Minimum compression ratio."""
    merge: Annotated[Number, Field(gt=0, le=1)] | None = None
    """How many groups to merge into, as a share of the nodes. 1 merges nothing. By default, chosen from `ratio`."""
    seed: Seed = 0

    def estimate(self, inputs: Mapping[str, Facts], buffers: int, resources: Resources) -> Estimate:
        graph = replace(GraphFacts(**inputs["input"]), fullest=())  # it reads them dense
        refuse_types(graph, "compress")
        plan = SizePlan(graph, self.ratio, self.merge)
        if self.merge is not None and not graph.guessed:  # otherwise the true sizes decide whether nodes merge
            plan.check_edge_data()
        groups = plan.groups()
        span, edges = plan.fit(groups, graph.edges) or (SPANS[-1], graph.edges)
        merges, by_column = groups < graph.nodes, graph.features * BYTES_PER_COLUMN
        by_node = BYTES_PER_NODE if merges else BYTES_PER_LABEL
        tables = 4 * (SPANS[-1] + 4) * min(graph.nodes, SAMPLE) + 256 * KIB  # for k-means, and for pruning
        steps = f"merge into {groups:,} groups with at most {edges:,} edges, and " if merges else ""
        return Estimate(
            compressed(graph, groups, edges, span).with_(),
            schedule=f"{steps}quantise {span} column(s) to 4 bits",
            least_buffers=graph.sure_nodes * by_node + by_column + tables + LEAST_ROOM,
            buffers=task_buffers(
                buffers,
                resources.thread_count(),
                max(graph.nodes * by_node, by_column),
                8 * graph.edge_bytes + 2 * graph.all_feature_bytes,
            ),
            store_bytes=int(plan.original / self.ratio),
            scratch_bytes=max(2 * graph.all_feature_bytes, 20 * graph.edges) * merges + graph.nodes * by_node,
        )

    def doubt(self, result: Result) -> str | None:
        merged = GraphFacts(**result.facts).members
        return "its groups and edges depended on the versions of libraries" if merged else None

    def load(self) -> Callable[..., Any]:
        from outcrop.stages.compress.compressor import compress

        return compress

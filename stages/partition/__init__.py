"""The `partition` stage: parts with small halos, and an order inside each that keeps neighbours close."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field

from outcrop.pipeline.base.sizes import ceil_div, format_figure
from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.stage import Count, Estimate, Facts, Resources, Result, Seed
from outcrop.pipeline.stage.report_content import MOST_CHARTED, Bars, Entry, Section, Table
from outcrop.stages.base.graph_stage import GraphStage, task_buffers
from outcrop.stages.graph.edge_sets import goes_both_ways
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.partition.limits import Limits

NODES_PER_PART = 16384


class Partition(GraphStage):
    version = 2
    revision = 1
    takes: ClassVar = {"input": "graph"}
    gives = frozenset({"graph", "partition"})

    input: str
    """A graph."""
    parts: Annotated[Count, Field(le=1 << 20)] | None = None
    """How many partitions to make. By default, one for each 16,384 nodes."""
    seed: Seed = 0

    def part_count(self, nodes: int) -> int:
        return self.parts or max(1, ceil_div(nodes, NODES_PER_PART))

    def estimate(self, inputs: Mapping[str, Facts], buffers: int, resources: Resources) -> Estimate:
        graph = GraphFacts(**inputs["input"])
        parts, threads = self.part_count(graph.nodes), resources.thread_count()
        entries = graph.edges if goes_both_ways(graph) else 2 * graph.edges
        limits = Limits(graph.nodes, graph.edges, entries, parts)
        sure = Limits(0, 0, 0, parts) if graph.guessed else limits
        streaming = task_buffers(buffers, threads, limits.fixed_bytes // threads, 144 * graph.edges)
        keeping = limits.round_bytes + limits.kept_bytes + LEAST_ROOM
        return Estimate(
            graph.with_(parts=parts),
            schedule=f"coarsen while streaming the edges, cut into {parts:,} part(s), then refine each level",
            least_buffers=sure.fixed_bytes + LEAST_ROOM,
            buffers=max(streaming, min(keeping, buffers)),  # a run may have more room than its plan, and keep a level
            store_bytes=4 * graph.nodes + 8 * parts * len(graph.types),
            scratch_bytes=limits.coarse_bytes + 4 * entries * (not goes_both_ways(graph)) + 64 * graph.nodes,
        )

    def load(self) -> Callable[..., Any]:
        from outcrop.stages.partition.multilevel import partition

        return partition

    def doubt(self, result: Result) -> str | None:
        """Parts that are uneven in edges give the same results, so the tiles and models built on them stay."""
        return None

    @classmethod
    def sections(cls, entries: Sequence[Entry]) -> Iterable[Section]:
        rows = [
            {"stage": each.label}
            | {name: format_figure(name, value) for name, value in each.result.metrics.items()}
            | {key + " asked for" * (key in each.result.metrics): text for key, text in each.differences.items()}
            for each in entries
        ]
        cuts = {each.legend: [100 * each.result.metrics["cut"]] for each in entries[-MOST_CHARTED:]}
        chart = [Bars("% of edges", ["cut"], cuts)] * (len(cuts) > 1 and any(cut for (cut,) in cuts.values()))
        remark = (
            "Lower is better. Cut is the share of edges between parts. Expansion is the parts' nodes with their halos, "
            "over all nodes. Balance is the largest part over the mean, in nodes; edge balance is the same in edges."
        )
        yield Section("Partition quality", remark, [Table(rows), *chart])

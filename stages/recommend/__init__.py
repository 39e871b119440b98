"""The `recommend` stage: for each source, the nodes that a link model scores highest."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import StrictInt

from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.memory.devices import choose_device
from outcrop.pipeline.stage import Count, Estimate, Export, Facts, InputError, Resources, Result
from outcrop.stages.base.trained_stage import Nodes, TrainedStage
from outcrop.stages.graph.edge_types import POSITION_BYTES, pair_facts
from outcrop.stages.graph.facts import GraphFacts, PairFacts
from outcrop.stages.graph.jit.libraries import kernel_libraries
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.kernels.hardware import Hardware
from outcrop.stages.nn.core.decoder import Decoder
from outcrop.stages.nn.core.model import Model
from outcrop.stages.nn.models import trained_model
from outcrop.stages.nn.retrieval.memory import RankingMemory
from outcrop.stages.nn.retrieval.program import ends_program
from outcrop.stages.runtime.planner.estimate import Known, estimate_session

BYTES_PER_ROW = 16  # of the result
BYTES_PER_SOURCE, BYTES_PER_KNOWN = 48, 16  # of scratch: its group; and each node that it is not recommended


class Recommend(TrainedStage):
    version = 1
    header = "src,rank,dst,score"

    input: str
    """A `bcsr` result: the graph that was trained on, or any with [its features](#matching-by-name)."""
    trained: str
    """A `train` result of `task: link`."""
    k: Count = 10
    """How many nodes to list for each source. It has fewer rows if fewer candidates are left."""
    nodes: Nodes = "all"
    """The sources: all, a split of the nodes, or a file of ids. In a typed graph they are of the edges' source type."""
    exclude: Literal["train", "all", "none"] = "all"
    """The edges whose `dst` is not recommended to their `src`: the training edges, every known edge, or none."""
    relation: str | StrictInt | None = None
    """The relation to recommend along, as the column `edges.relation` spells it. A decoder with relations needs it."""

    def libraries(self, resources: Resources) -> set[str]:
        return super().libraries(resources) | kernel_libraries("nn/retrieval")

    def check(self, graph: GraphFacts, trained: Facts) -> None:
        if trained["task"] != "link":
            kind = "labels edges" if trained.get("decoder") else "labels nodes"
            raise InputError(
                f"{self.trained!r} {kind}, so it cannot say which nodes to join. Use `predict`, or train with "
                "`task: link`."
            )
        if self.relation is not None and (graph.node_types or not graph.relations):
            raise InputError(f"{self.input!r} has no `edges.relation`. Remove `relation`.")

    def excluded(self, graph: GraphFacts, decoder: Decoder) -> PairFacts | None:
        """Return the pairs that `exclude` chooses from."""
        if self.exclude == "none":
            return None
        link = graph.links[(pairs := pair_facts(graph, decoder.node_types)).link]
        if link.ends != decoder.node_types:
            source, target = (graph.types[end].name for end in decoder.node_types)
            raise InputError(
                f"{self.trained!r} joins {source} to {target}, and the pairs of {self.input!r} are of the edge type "
                f"{graph.link_names[pairs.link]!r}. Give `split_edges` the `edge_type` that was trained on."
            )
        return pairs

    def memory(self, graph: GraphFacts, model: Model, sources: int, hardware: Hardware) -> RankingMemory:
        assert model.decoder
        pairs, nodes = self.excluded(graph, model.decoder), graph.types[model.decoder.target].nodes
        known = pairs.total * (1 + pairs.undirected) if pairs else 0
        return RankingMemory(nodes, model.width, sources, known, self.k, hardware.threads, bool(hardware.gpu))

    def _estimate(
        self, graph: GraphFacts, trained: Facts, buffers: int, resources: Resources, known: Known
    ) -> Estimate:
        self.check(graph, trained)
        model, gpu = trained_model(trained, self.folder, graph), choose_device(resources).gpu
        assert model.decoder
        program, ends = ends_program(model), [graph.types[end] for end in model.decoder.node_types]
        forward = estimate_session(model.workload([program]), graph, buffers, resources)
        hardware, sources = Hardware(resources, buffers, gpu, gpu.memory if gpu else 0), self.most_nodes(ends[0])
        memory = self.memory(graph, model, sources, hardware)
        least, useful = replace(memory, nodes=max(1, ends[1].sure_nodes)).least, memory.useful
        needs = (
            forward.least_buffers + LEAST_ROOM,
            hardware.least_buffers(least.device or least.host, least.host),
            max(self.finding_bytes(graph, ends[0]), *(POSITION_BYTES * end.sure_nodes for end in ends)) + LEAST_ROOM,
        )
        size = BYTES_PER_ROW * sources * min(self.k, memory.nodes)
        spilled = 4 * model.width * sum(graph.types[program.activations[end].domain].nodes for end in program.results)
        scratch = spilled + BYTES_PER_SOURCE * sources + BYTES_PER_KNOWN * memory.known
        whom = f"{'at most ' * isinstance(self.nodes, File)}{sources:,} sources"
        return replace(
            forward,
            schedule=f"{forward.schedule}\nthen the top {self.k:,} of {memory.nodes:,} nodes for {whom}",
            least_buffers=max(needs),
            buffers=min(buffers, max(*needs, forward.buffers + LEAST_ROOM, useful.host, 32 * memory.known)),
            store_bytes=size,
            scratch_bytes=scratch + max(size, forward.scratch_bytes + 2 * model.table_bytes),
            device_bytes=max(forward.device_bytes, min(useful.device, hardware.gpu_limit)),
        )

    def load(self) -> Callable[..., Any]:
        import outcrop.stages.recommend.recommendation_table
        from outcrop.stages.recommend.run_recommend import recommend

        if isinstance(self.nodes, File):
            import outcrop.stages.io.ids.id_lists  # noqa: F401
        return recommend

    def export(self, result: Result, to: Export) -> None:
        from outcrop.stages.recommend.recommendation_table import write_recommendations

        write_recommendations(result, to)

    @classmethod
    def headline(cls, metrics: Mapping[str, Any]) -> dict[str, float]:
        return {}

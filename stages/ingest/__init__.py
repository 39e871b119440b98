"""The `ingest` stage: graph files to a stored graph."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from outcrop.pipeline.stage import Census, Estimate, Facts, Resources, Result
from outcrop.pipeline.stage.report_content import Entry, Section
from outcrop.stages.base.graph_stage import GraphStage, least_sorting_room, task_buffers
from outcrop.stages.graph.jit.libraries import kernel_libraries
from outcrop.stages.ingest.inputs.stage_keys import IngestKeys

BYTES_PER_NODE = 24  # for labels and splits while they are made, or later for the edges' offsets


class Ingest(IngestKeys, GraphStage):
    version = 3
    revision = 1
    gives = frozenset({"graph", "original"})
    takes: ClassVar = {"encode": "graph|model"}

    def references(self) -> dict[str, str]:
        return {"encode": self.encode.like} if self.encode and self.encode.like is not None else {}

    def doubt(self, result: Result) -> str | None:
        from outcrop.stages.ingest.doubts import doubt

        return doubt(self, result)

    def libraries(self, resources: Resources) -> set[str]:
        return {*super().libraries(resources), *kernel_libraries("io/ids"), "pyarrow"}

    def estimate(self, inputs: Mapping[str, Facts], buffers: int, resources: Resources) -> Estimate:
        from outcrop.stages.ingest.inputs.opened_files import Inputs
        from outcrop.stages.ingest.survey import survey

        graph = survey(self, opened := Inputs.open(self), inputs.get("encode"))
        edge_bytes = graph.edge_bytes + graph.edge_data_bytes
        useful = 8 * edge_bytes + graph.all_feature_bytes
        sorting = 8 * graph.edges + 2 * edge_bytes + 40 * graph.nodes
        # Columns that are joined or encoded are spilled first, a category as one number.
        words = graph.all_feature_bytes * isinstance(opened.features, list)
        return Estimate(
            graph.with_(),
            schedule=f"sort about {graph.edges:,} edges of {'about ' * graph.guessed}{graph.nodes:,} nodes on disk",
            least_buffers=graph.sure_nodes * BYTES_PER_NODE + least_sorting_room(graph),
            buffers=task_buffers(buffers, resources.thread_count(), graph.nodes * BYTES_PER_NODE, useful),
            store_bytes=edge_bytes + graph.all_feature_bytes + 21 * graph.nodes,
            scratch_bytes=max(sorting, 3 * graph.all_feature_bytes * graph.sparse) + words,
            rough=graph.guessed or graph.guessed_width or not opened.edges.table.counted,
        )

    def census(self, result: Result | None) -> Census:
        from outcrop.stages.ingest.census import count_inputs

        return super().census(result) if result else count_inputs(self)

    def load(self) -> Callable[..., Any]:
        from outcrop.stages.ingest.graph_writer import ingest

        return ingest

    @classmethod
    def sections(cls, entries: Sequence[Entry]) -> Iterable[Section]:
        from outcrop.stages.ingest.encoding.report import sections

        return sections(entries)

    @classmethod
    def starter(cls, folder: Path) -> str:
        from outcrop.stages.ingest.starter import starter_recipe

        return starter_recipe(folder)

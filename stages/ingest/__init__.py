"""The `ingest` stage: graph files to a stored graph."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from outcrop.pipeline.stage import Census, Estimate, Facts, Resources, Result
from outcrop.pipeline.stage.report_content import Entry, Section
from outcrop.stages.base.graph_stage import OFFSET_BYTES, GraphStage, least_sorting_room, task_buffers
from outcrop.stages.graph.jit.libraries import kernel_libraries
from outcrop.stages.ingest.inputs.stage_keys import IngestKeys

BYTES_PER_NODE = 24  # of one type, for labels and splits while they are made
KEPT_ROW_BYTES = 33  # besides its features: the pair, weight, time, split, label and target


class Ingest(IngestKeys, GraphStage):
    version = 3
    revision = 1
    gives = frozenset({"graph", "original"})
    takes: ClassVar = {"encode": "graph|model"}

    def references(self) -> dict[str, str]:
        return {} if self.like is None else {"encode": self.like}

    def doubt(self, result: Result) -> str | None:
        from outcrop.stages.ingest.doubts import doubt

        return doubt(self, result)

    def libraries(self, resources: Resources) -> set[str]:
        return {*super().libraries(resources), *kernel_libraries("io/ids"), "pyarrow"}

    def kernels(self, resources: Resources) -> list[str]:
        return []  # their modules import Arrow

    def estimate(self, inputs: Mapping[str, Facts], buffers: int, resources: Resources) -> Estimate:
        from outcrop.stages.ingest.inputs.graph_inputs import GraphInputs
        from outcrop.stages.ingest.survey import survey

        graph = survey(opened := GraphInputs.open(self), inputs.get("encode"))
        edge_bytes = graph.edge_bytes + graph.edge_data_bytes
        kept = sum(each.rows * (KEPT_ROW_BYTES + 4 * graph.links[each.link].features) for each in graph.rows)
        negatives = 12 * sum(each.val_negatives + each.test_negatives for each in graph.rows)
        useful = 8 * edge_bytes + graph.all_feature_bytes
        sorting = 8 * graph.edges + 2 * edge_bytes + 40 * graph.nodes
        # Columns that are joined or encoded are spilled first, a category as one number.
        pairs = zip(graph.types, opened.types, strict=True)
        words = sum(each.all_feature_bytes for each, own in pairs if isinstance(own.features, list))
        least = max(OFFSET_BYTES * graph.sure_nodes, *(BYTES_PER_NODE * each.sure_nodes for each in graph.types))
        return Estimate(
            graph.with_(),
            schedule=f"sort about {graph.edges:,} edges of {'about ' * graph.guessed}{graph.nodes:,} nodes on disk",
            least_buffers=least + least_sorting_room(graph),
            buffers=task_buffers(buffers, resources.thread_count(), graph.nodes * BYTES_PER_NODE, useful),
            store_bytes=edge_bytes + kept + negatives + graph.all_feature_bytes + 21 * graph.nodes,
            scratch_bytes=max(sorting, kept, 3 * graph.all_feature_bytes * graph.sparse) + words,
            rough=graph.guessed or graph.guessed_width or not all(link.edges.table.counted for link in opened.links),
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

        return [*super().sections(entries), *sections(entries)]

    @classmethod
    def starter(cls, folder: Path) -> str:
        from outcrop.stages.ingest.starter import starter_recipe

        return starter_recipe(folder)

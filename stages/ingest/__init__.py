"""The `ingest` stage: graph files to a stored graph."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import SerializeAsAny, ValidationInfo, field_validator, model_validator

from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.resources import Resources
from outcrop.pipeline.stage import Estimate, Facts
from outcrop.stages.graph.facts import SPLITS, GraphStage, task_buffers
from outcrop.stages.ingest.datasets import Dataset
from outcrop.stages.ingest.keys import EdgeFile, File, NodeFile, RandomFeatures, SplitFiles, SplitFractions

BYTES_PER_NODE = 24  # labels, splits and drawing them; or the edges' offsets


class Ingest(GraphStage):
    version = 3
    gives = frozenset({"graph", "original"})

    edges: EdgeFile | None = None
    """A path, folder or glob, or `{path, src, dst, weight}`."""
    nodes: NodeFile | None = None
    """Likewise, or `{path, id, label, split, features}`. It defines the node set and the row order."""
    dataset: Dataset | None = None
    """An OGB or GraphBolt folder, in place of `edges` and `nodes`."""
    features: SerializeAsAny[File | RandomFeatures | None] = None
    """An array with one row for each node, or `{random: 64}`."""
    labels: File | None = None
    """An array with one row for each node."""
    split: SerializeAsAny[SplitFiles | SplitFractions | None] = None
    """`{train, val, test}`: files of ids, or fractions of the labelled nodes with a `seed`. By default, the column
    `split` of `nodes`."""
    undirected: bool = False
    """Adds each edge's reverse, loops excepted. A pair listed both ways keeps its larger weight; with `duplicates:
    keep`, every row is mirrored."""
    self_loops: Literal["keep", "drop"] = "keep"
    duplicates: Literal["merge", "keep"] = "merge"
    """Merged weights add, and an unweighted graph stays unweighted."""

    # Where a key has two forms, one is chosen here, so that an error speaks of that form alone.
    @field_validator("features", mode="plain")
    @classmethod
    def _file_or_random(cls, value: Any, info: ValidationInfo) -> Any:
        form = RandomFeatures if isinstance(value, dict) and "random" in value else File
        return None if value is None else form.model_validate(value, context=info.context)

    @field_validator("split", mode="plain")
    @classmethod
    def _files_or_fractions(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None:
            return None
        files = isinstance(value, dict) and any(isinstance(value.get(name), str | dict | Path) for name in SPLITS)
        if files:  # a seed has nothing to draw
            return SplitFiles.model_validate({k: v for k, v in value.items() if k != "seed"}, context=info.context)
        return SplitFractions.model_validate(value)

    @model_validator(mode="after")
    def _one_source_of_each(self) -> Self:
        if not (self.edges or self.dataset):
            raise ValueError("there are no edges. Give `edges`, or `dataset`")
        if self.dataset and (self.edges or self.nodes):
            raise ValueError(f"`dataset` has its own nodes and edges. Remove `{'edges' if self.edges else 'nodes'}`")
        for column, key in (("label", "labels"), ("split", "split"), ("features", "features")):
            if self.nodes and getattr(self.nodes, column) is not None and getattr(self, key):
                raise ValueError(f"`nodes.{column}` and `{key}` both say where to find the {key}. Keep one")
        return self

    def libraries(self, resources: Resources) -> set[str]:
        return {*super().libraries(resources), "pyarrow"}

    def estimate(self, inputs: Mapping[str, Facts], buffers: int, resources: Resources) -> Estimate:
        from outcrop.stages.ingest.inputs import Inputs
        from outcrop.stages.ingest.survey import survey

        graph = survey(self, opened := Inputs.open(self))
        fixed = graph.nodes * BYTES_PER_NODE
        return Estimate(
            graph.with_(),
            schedule=f"sort about {graph.edges:,} edges of {'about ' * graph.guessed}{graph.nodes:,} nodes on disk",
            least_buffers=graph.sure_nodes * BYTES_PER_NODE + LEAST_ROOM,
            buffers=task_buffers(
                buffers, resources.thread_count(), fixed, 8 * graph.edge_bytes + graph.all_feature_bytes
            ),
            store_bytes=graph.edge_bytes + graph.all_feature_bytes + 21 * graph.nodes,
            scratch_bytes=max(
                8 * graph.edges + 2 * graph.edge_bytes + 40 * graph.nodes, 3 * graph.all_feature_bytes * graph.sparse
            ),
            rough=graph.guessed or not opened.edges.table.counted,
        )

    def load(self) -> Callable[..., Any]:
        from outcrop.stages.ingest.building import ingest

        return ingest

    @classmethod
    def starter(cls, folder: Path) -> str:
        from outcrop.stages.ingest.starter import starter_recipe

        return starter_recipe(folder)

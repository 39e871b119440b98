"""The `ingest` stage: graph files to a stored graph."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SerializeAsAny, ValidationInfo, field_validator, model_validator

from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.parameters import Number, Parameters, Seed, Source, find_sources
from outcrop.pipeline.resources import Resources
from outcrop.pipeline.stage import Estimate, Facts
from outcrop.stages.graph.facts import SPLITS, GraphStage, task_buffers

Format = Literal["csv", "parquet", "npy", "npz"]
SUFFIXES: dict[str, Format] = {".parquet": "parquet", ".pq": "parquet", ".npy": "npy", ".npz": "npz"}
BYTES_PER_NODE = 24  # labels, splits and drawing them; or the edges' offsets


class File(Source):
    format: Format | None = None  # by default from the name; delimited text if the name does not say
    header: bool | None = None  # whether delimited text names its columns; by default worked out

    @property
    def kind(self) -> Format:
        return self.format or SUFFIXES.get(self.path.suffix.lower(), "csv")


def _column(value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, str | int | None) or (isinstance(value, int) and value < 0):
        raise ValueError(f"expected a column's name, or its position from 0, got {value!r}")
    return value


Column = Annotated[str | int | None, BeforeValidator(_column)]


class EdgeFile(File):
    src: Column = None
    dst: Column = None
    weight: Column = None


class NodeFile(File):
    id: Column = None
    label: Column = None
    split: Column = None


class SplitFiles(Parameters):
    train: File | None = None
    val: File | None = None
    test: File | None = None


Fraction = Annotated[Number, Field(ge=0, le=1)]


class SplitFractions(Parameters):
    train: Fraction = 0.0
    val: Fraction = 0.0
    test: Fraction = 0.0
    seed: Seed = 0

    @model_validator(mode="after")
    def _at_most_all(self) -> "SplitFractions":
        if (total := self.train + self.val + self.test) > 1 + 1e-9:
            raise ValueError(f"the fractions add up to {total:g}. Make them add up to 1 or less")
        return self


class Ingest(GraphStage):
    version = 1
    gives = frozenset({"graph"})

    edges: EdgeFile
    nodes: NodeFile | None = None
    features: File | None = None
    labels: File | None = None
    split: SerializeAsAny[SplitFiles | SplitFractions | None] = None
    undirected: bool = False
    self_loops: Literal["keep", "drop"] = "keep"
    duplicates: Literal["merge", "keep"] = "merge"

    @field_validator("split", mode="plain")
    @classmethod
    def _files_or_fractions(cls, value: Any, info: ValidationInfo) -> Any:
        """Choose the form here, so that an error speaks of that form alone."""
        if value is None:
            return None
        files = isinstance(value, dict) and any(isinstance(value.get(name), str | dict) for name in SPLITS)
        if files:  # a seed has nothing to draw
            return SplitFiles.model_validate({k: v for k, v in value.items() if k != "seed"}, context=info.context)
        return SplitFractions.model_validate(value)

    def _reads_text(self) -> bool:
        return any(isinstance(source, File) and source.kind == "csv" for _, source in find_sources(self))

    def libraries(self, resources: Resources) -> set[str]:
        return {"numba", "pyarrow"} | ({"duckdb"} if self._reads_text() else set())

    def estimate(self, inputs: Mapping[str, Facts], buffers: int, resources: Resources) -> Estimate:
        from outcrop.stages.ingest.survey import survey

        graph = survey(self)
        fixed = graph.nodes * BYTES_PER_NODE
        return Estimate(
            graph.with_(),
            schedule=f"sort about {graph.edges:,} edges of {'about ' * graph.guessed}{graph.nodes:,} nodes on disk",
            least_buffers=graph.sure_nodes * BYTES_PER_NODE + LEAST_ROOM,
            buffers=task_buffers(
                buffers, resources.thread_count(), fixed, 8 * graph.edge_bytes + graph.all_feature_bytes
            ),
            store_bytes=graph.edge_bytes + graph.all_feature_bytes + 21 * graph.nodes,
            scratch_bytes=8 * graph.edges + 2 * graph.edge_bytes + 40 * graph.nodes,
        )

    def load(self) -> Callable[..., Any]:
        from outcrop.stages.ingest.building import ingest

        if self._reads_text():
            import outcrop.stages.ingest.delimited  # noqa: F401
        return ingest

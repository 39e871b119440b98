"""The `multiply` stage: a chain of sparse products, or features propagated along one."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from outcrop.pipeline.stage import Count, Estimate, Export, Facts, Finding, Number, Resources, Result
from outcrop.stages.base.graph_stage import GraphStage
from outcrop.stages.base.table_stage import TableStage
from outcrop.stages.graph.jit.libraries import CUDA_LIBRARIES, kernel_libraries
from outcrop.stages.io.export.signatures import is_written_as_ours

FEATURES = ".features"


class Multiply(GraphStage, TableStage):
    version = 1
    takes: ClassVar = defaultdict(lambda: "tiles")
    header = "src,dst,weight|id,features"
    gives = frozenset({"graph", "original"})
    unkeyed = frozenset({"to", "factors"})  # the references key the result, and not their names

    factors: Annotated[tuple[str, ...], Field(min_length=1)]
    """One or more `bcsr` results. The last is the first hop, and may be `NAME.features`."""
    normalize: Literal["none", "gcn", "mean"] = "none"
    """Normalise each factor first: `gcn` as `GCNConv` does, and `mean` as `SAGEConv` does."""
    top_k: Count | None = None
    """Keep this many of each node's in-edges, the largest in magnitude. Not with features."""
    threshold: Annotated[Number, Field(ge=0)] = 0
    """Keep the edges of at least this magnitude. Not with features."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if early := [name for name in self.factors[:-1] if name.endswith(FEATURES)]:
            raise ValueError(f"only the last factor can be features, since it is the first hop. Move {early[0]} there")
        if self.propagates and self.prunes:
            raise ValueError("`top_k` and `threshold` prune edges, and this product is features. Remove them")
        return self

    @property
    def propagates(self) -> bool:
        return self.factors[-1].endswith(FEATURES)

    @property
    def prunes(self) -> bool:
        return bool(self.top_k or self.threshold)

    @property
    def spreads(self) -> bool:  # type: ignore[override]
        return not self.propagates

    @property
    def graph_keys(self) -> list[str]:
        """Name the references that are graphs, from left to right."""
        return [f"factors.{index}" for index in range(len(self.factors) - self.propagates)]

    def references(self) -> dict[str, str]:
        last = {"factors.features": self.factors[-1].removesuffix(FEATURES)} if self.propagates else {}
        return dict(zip(self.graph_keys, self.factors, strict=False)) | last

    def libraries(self, resources: Resources) -> set[str]:
        own = kernel_libraries("multiply") | ({"pyarrow"} if self.to else set())
        if self.propagates:
            from outcrop.stages.runtime.planner.estimate import session_libraries

            return own | session_libraries(resources)
        return own | set(CUDA_LIBRARIES if resources.names_gpu else ())

    def estimate(self, inputs: Mapping[str, Facts], buffers: int, resources: Resources) -> Estimate:
        from outcrop.stages.multiply.chain import Chain

        chain = Chain(self, inputs)
        if self.propagates:
            from outcrop.stages.multiply.hops import project_hops

            return project_hops(chain, buffers, resources)
        return chain.project(buffers, resources)

    def load(self) -> Callable[..., Any]:
        if self.to:
            import outcrop.stages.multiply.product_table  # noqa: F401
        if self.propagates:
            from outcrop.stages.multiply.propagation import propagate

            return propagate
        from outcrop.stages.multiply.run_multiply import multiply

        return multiply

    def has_form(self, path: Path) -> bool:
        """Users' own edges and features have these columns too, so the file must also be written as ours are."""
        return super().has_form(path) and is_written_as_ours(path)

    def export(self, result: Result, to: Export) -> None:
        from outcrop.stages.multiply.product_table import write_edges, write_features

        (write_features if self.propagates else write_edges)(result, to)

    @classmethod
    def diagnose(cls, resources: Resources, folder: Path) -> Iterable[Finding]:
        from outcrop.stages.multiply.product_check import compare_with_scipy

        yield compare_with_scipy(resources, folder)

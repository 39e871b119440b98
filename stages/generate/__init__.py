"""The `generate` stage: a synthetic graph from a seed."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.stage import Count, Estimate, Facts, Resources, Seed, Whole
from outcrop.stages.base.graph_stage import GraphStage, task_buffers
from outcrop.stages.graph.facts import MAX_NODES, GraphFacts

SHARES = {"train": 0.6, "val": 0.2, "test": 0.2}
BYTES_PER_NODE = 24  # the shuffle of ids, labels, and drawing the split


class Generate(GraphStage):
    version = 2
    gives = frozenset({"graph", "original"})

    kind: Literal["communities", "rmat"] = "communities"
    """Communities of up to 1,000 nodes keep 80% of their edges inside. RMAT has Graph500's probabilities."""
    nodes: Annotated[Count, Field(le=MAX_NODES)]
    edges: Annotated[Whole, Field(ge=0)]
    """How many edges to draw. Repeats are then merged, so the graph may have fewer."""
    undirected: bool = False
    seed: Seed = 0
    features: Annotated[Whole, Field(ge=0, le=4096)] | None = None
    """By default 32, or for `rmat` 0. With features come labels and a 60/20/20 split."""
    classes: Annotated[Count, Field(le=1024)] = 8

    @property
    def width(self) -> int:
        """Return the feature width. A graph without features has no labels either."""
        return {"communities": 32, "rmat": 0}[self.kind] if self.features is None else self.features

    def estimate(self, inputs: Mapping[str, Facts], buffers: int, resources: Resources) -> Estimate:
        counts: dict[str, Any] = {name: round(share * self.nodes) for name, share in SHARES.items()}
        graph = GraphFacts(
            self.nodes,
            self.edges * (1 + self.undirected),
            symmetric=self.undirected,
            features=self.width,
            **({"classes": self.classes, "labels": "classes", **counts} if self.width else {}),
        )
        fixed = self.nodes * BYTES_PER_NODE + 4 * self.classes * self.width
        return Estimate(
            graph.with_(),
            schedule=f"draw {self.edges:,} edges and sort them on disk",
            least_buffers=fixed + LEAST_ROOM,
            buffers=task_buffers(
                buffers, resources.thread_count(), fixed, 8 * graph.edge_bytes + graph.all_feature_bytes
            ),
            store_bytes=graph.edge_bytes + graph.all_feature_bytes + 21 * self.nodes,
            scratch_bytes=8 * graph.edges + graph.edge_bytes + 24 * self.nodes,
            moved_bytes=graph.edge_bytes,
        )

    def load(self) -> Callable[..., Any]:
        from outcrop.stages.generate.generator import generate

        return generate

"""The `split_edges` stage: a graph without its held-out edges, and the pairs of each split."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from outcrop.pipeline.stage import Estimate, Export, Facts, InputError, Number, Resources, Result, Seed
from outcrop.stages.base.graph_stage import OFFSET_BYTES, GraphStage, least_sorting_room, task_buffers
from outcrop.stages.base.table_stage import TableStage
from outcrop.stages.graph.edge_types import all_pairs, edge_type_number, forward_types, listed_types
from outcrop.stages.graph.facts import SPLITS, GraphFacts, PairFacts, RowFacts
from outcrop.stages.io.export.signatures import is_written_as_ours

Share = Annotated[Number, Field(ge=0, lt=1)]
Way = Literal["random", "time", "column"]

VAL, TEST, SUPERVISION = 0.05, 0.1, 0.3


class SplitEdges(GraphStage, TableStage):
    version = 1
    takes: ClassVar = {"input": "original"}
    header = "src,dst,split(,relation)?"
    gives = frozenset({"graph"})

    input: str
    """An ingested or generated graph."""
    by: Way | None = None
    """`random` holds out pairs, `time` the latest rows by `edges.time`, and `column` the rows that `edges.split` names.
    By default `random`, or `column` if the graph has `edges.split` and no share is given."""
    val: Share | None = None
    """The share that is held out for validation. By default 0.05."""
    test: Share | None = None
    """The share that is held out for testing. By default 0.1."""
    edge_type: str | tuple[str, str, str] | None = None
    """In a typed graph, the type to split: its name, or `[source, name, target]`. Its reverse loses the same edges."""
    supervision: Annotated[Number, Field(gt=0, lt=1)] | None = None
    """The share of the labelled training rows that an edge task scores, and that carry no messages. By default 0.3
    where the label is also a weight, feature or relation. Elsewhere every training row does both."""
    seed: Seed = 0

    @model_validator(mode="after")
    def _leaves_training_edges(self) -> Self:
        if self.by == "column" and (self.val, self.test) != (None, None):
            raise ValueError("with `by: column`, `edges.split` says what is held out. Remove `val` and `test`")
        if (total := sum(self.shares)) > 1 - 1e-9:
            raise ValueError(f"`val` and `test` add up to {total:g}, which leaves nothing to train on. Lower them")
        return self

    @property
    def shares(self) -> tuple[float, float]:
        return VAL if self.val is None else self.val, TEST if self.test is None else self.test

    def link(self, graph: GraphFacts) -> int:
        """Return the edge type to split: the one that is named, or the only one that the keys can be about."""
        if self.edge_type is not None:
            return edge_type_number(graph, self.edge_type)
        links = forward_types(graph)
        by = self.by or ("column" if (self.val, self.test) == (None, None) else "random")
        having = [each.link for each in graph.rows if {"time": each.time, "column": each.split}.get(by)]
        having = having or [each.link for each in graph.rows if each.labels != "none"]
        if (links := [at for at in links if at in having] or links)[1:]:
            raise InputError(f"the graph has the edge types {listed_types(graph, links)}. Name one in `edge_type`.")
        return links[0]

    def name_of(self, graph: GraphFacts, link: int) -> str:
        """Say in a message whose edges are split."""
        return f"the edge type {graph.link_names[link]!r}" if graph.node_types else repr(self.input)

    def way(self, graph: GraphFacts) -> tuple[int, Way, RowFacts | None]:
        """Return the edge type, how it is split, and its rows if those are held out in place of pairs."""
        if graph.pairs:
            raise InputError(f"edges of {self.input!r} are held out already. Name the graph that was split.")
        link = self.link(graph)
        rows = next((each for each in graph.rows if each.link == link), RowFacts(link, 0, False))
        by = self.by or ("column" if rows.split and (self.val, self.test) == (None, None) else "random")
        whose = self.name_of(graph, link)
        for key, column, lacks in (
            ("by: time", "time", by == "time" and not rows.time),
            ("by: column", "split", by == "column" and not rows.split),
            ("supervision", "label", self.supervision and rows.labels == "none"),
        ):
            if lacks:
                raise InputError(f"`{key}` needs a column, and {whose} has none. Name it in ingest's `edges.{column}`.")
        return link, by, rows if by != "random" or rows.labels != "none" else None

    def scored_share(self, rows: RowFacts) -> float | None:
        """Return the share of the training rows that is scored, if those are no messages."""
        return self.supervision or (SUPERVISION if rows.copies else None)

    def _projected_pairs(self, graph: GraphFacts) -> PairFacts:
        link, by, rows = self.way(graph)
        pairs = replace(all_pairs(graph, link), **(rows.negatives if rows and by == "column" else {}))
        total = rows.rows if rows else pairs.train
        val, test = (min(total, max(bool(share), round(share * total))) for share in self.shares)
        pairs = replace(pairs, train=max(1, total - val - test), val=val, test=test)
        if not rows or rows.labels == "none":
            return pairs
        counts: dict[str, Any] = {name: getattr(pairs, name) for name in SPLITS}
        counts["train"] = max(1, round(pairs.train * (self.scored_share(rows) or 1)))
        return replace(pairs, labelled=labelled_facts(rows, counts))

    def libraries(self, resources: Resources) -> set[str]:
        return super().libraries(resources) | ({"pyarrow"} if self.to else set())

    def estimate(self, inputs: Mapping[str, Facts], buffers: int, resources: Resources) -> Estimate:
        graph = GraphFacts(**inputs["input"])
        pairs, (link, by, rows) = self._projected_pairs(graph), self.way(graph)
        total, sizes = pairs.total, [each.edges for each in graph.links]
        for at in {link, graph.links[link].reverse} - {-1}:
            sizes[at] = sizes[at] * pairs.train // total
        held = with_pairs(graph, sizes, pairs)
        edge_bytes = held.edge_bytes + held.edge_data_bytes
        list_bytes = total * (12 + (12 + 4 * pairs.labelled.target_width if pairs.labelled else 0))
        return Estimate(
            held.with_(),
            schedule=f"hold out about {pairs.val + pairs.test:,} of {total:,} {'rows' if rows else 'pairs'}, by {by}",
            least_buffers=OFFSET_BYTES * graph.sure_nodes + least_sorting_room(graph),
            buffers=task_buffers(buffers, resources.thread_count(), OFFSET_BYTES * graph.nodes, 8 * edge_bytes),
            store_bytes=edge_bytes + 8 * graph.nodes + list_bytes,
            scratch_bytes=8 * total + max(list_bytes, 8 * held.edges + 2 * edge_bytes + 16 * graph.nodes),
        )

    def load(self) -> Callable[..., Any]:
        if self.to:
            import outcrop.stages.split_edges.pair_table  # noqa: F401
        from outcrop.stages.split_edges.run_split import split_edges

        return split_edges

    def has_form(self, path: Path) -> bool:
        """Users' own edges have these columns too, so the file must also be written as ours are."""
        return super().has_form(path) and is_written_as_ours(path)

    def export(self, result: Result, to: Export) -> None:
        from outcrop.stages.split_edges.pair_table import write_pairs

        write_pairs(result, to)


def labelled_facts(rows: RowFacts, counts: Mapping[str, Any]) -> GraphFacts:
    """Describe the scored rows of each split. One-hot labels are stored as their class numbers."""
    kind = "classes" if rows.labels == "one-hot" else rows.labels
    return GraphFacts(sum(counts.values()), 0, labels=kind, classes=rows.classes, **counts)


def with_pairs(graph: GraphFacts, sizes: list[int], pairs: PairFacts) -> GraphFacts:
    """Describe the split graph, given the edges that are left of each type."""
    links = [replace(each, edges=size) for each, size in zip(graph.edge_types, sizes, strict=False)]
    return replace(graph, edges=sum(sizes), edge_types=links, pairs=pairs, rows=())

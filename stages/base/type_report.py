"""What a report shows of the graphs that have node types."""

from collections.abc import Iterator, Sequence

from outcrop.pipeline.stage.report_content import MOST_CHARTED, Entry, Section, Table
from outcrop.stages.graph.facts import SPLITS, GraphFacts


def _node_row(nodes: GraphFacts) -> dict[str, str]:
    labels = "" if nodes.labels == "none" else f"{nodes.classes:,} ({nodes.labels})"
    splits = {name: f"{getattr(nodes, name):,}" * bool(labels) for name in SPLITS}
    sizes = {"nodes": f"{nodes.nodes:,}", "features": f"{nodes.features:,}"}
    return {"node type": nodes.name, **sizes, "labels": labels, **splits}


def _edge_row(graph: GraphFacts, number: int) -> dict[str, str]:
    (source, name, target), link = graph.triple(number), graph.links[number]
    sizes = {"edges": f"{link.edges:,}", "features": f"{link.features:,}", "weighted": "yes" * link.weighted}
    reverse = "itself" if link.reverse == number else graph.links[link.reverse].name if link.reverse >= 0 else ""
    return {"edge type": name, "from": source, "to": target, **sizes, "reverse": reverse}


def type_sections(entries: Sequence[Entry]) -> Iterator[Section]:
    """A result that only reorders a graph has the types of its input, so it is left out."""
    typed = [each for each in entries if "original" in each.result.kinds and each.result.facts.get("node_types")]
    for entry in typed[-MOST_CHARTED:]:
        graph = GraphFacts(**entry.result.facts)
        nodes, edges = list(map(_node_row, graph.types)), [_edge_row(graph, at) for at in range(len(graph.links))]
        remark = f"{graph.nodes:,} nodes and {graph.edges:,} edges, by type."
        yield Section(f"Types of {entry.label}", remark, [Table(nodes), Table(edges)])

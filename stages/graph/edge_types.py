"""Which edges of a graph a link or edge task is about. Planning asks, so this imports nothing large."""

from collections.abc import Sequence
from typing import Any

from outcrop.pipeline.stage import InputError, Result, suggest
from outcrop.stages.graph.facts import GraphFacts, PairFacts

RELATION_NAMES = "relation_names"  # the array, where `edges.relation` spelt them
POSITION_BYTES = 12  # for each node, while the positions of both ends' types are found


def relation_names(result: Result) -> list[Any]:
    """Return them as they were spelt, without the inverses that `undirected` adds; or none, if they were numbered."""
    return list(result.cold(RELATION_NAMES).load().tolist()) if result.has(RELATION_NAMES) else []


def is_added(graph: GraphFacts, link: int) -> bool:
    """Tell whether `undirected` added an edge type, as the reverse of another."""
    return 0 <= graph.links[link].reverse < link


def is_named_as_reverse(graph: GraphFacts, link: int, of: int) -> bool:
    """Tell whether an edge type has the name that PyG's `ToUndirected` gives to the reverse of another."""
    one, other = graph.links[link], graph.links[of]
    return (one.source, one.name, one.target) == (other.target, f"rev_{other.name}", other.source)


def forward_types(graph: GraphFacts) -> list[int]:
    """Return the edge types that are not the reverse of another."""
    numbers = range(len(graph.links))
    named = [at for at in numbers if graph.links[at].name.startswith("rev_")]
    reverses = {at for at in named if any(is_named_as_reverse(graph, at, of) for of in numbers)}
    return [at for at in numbers if at not in reverses]


def listed_types(graph: GraphFacts, links: Sequence[int]) -> str:
    return ", ".join(graph.link_names[at] for at in links[:8]) + " and more" * (len(links) > 8)


def edge_type_number(graph: GraphFacts, name: str | Sequence[str]) -> int:
    """Find the edge type that `edge_type` names, by its name or as `[source, name, target]`."""
    if not graph.node_types:
        raise InputError("the graph has no `edge_types`, so all its edges are of one kind. Remove `edge_type`.")
    name = name if isinstance(name, str) else "__".join(name)
    found = [at for at, each in enumerate(graph.links) if name in (each.name, "__".join(graph.triple(at)))]
    if found[1:]:
        raise InputError(
            f"several edge types are called {name!r}. Set `edge_type` to one of {listed_types(graph, found)}."
        )
    if not found:
        raise InputError(f"`edge_type` is {name!r}, which is no edge type. {suggest(name, graph.link_names)}")
    return found[0]


def all_pairs(graph: GraphFacts, link: int) -> PairFacts:
    """Describe all edges of a type as training pairs. Repeats and loops are unknown, so the count is an upper bound."""
    relations = 0 if graph.node_types else graph.relations // (1 + graph.inverses)
    edges, undirected = graph.links[link].edges, graph.links[link].reverse == link
    most = min(edges, (edges + graph.types[graph.links[link].source].nodes) // 2) if undirected else edges
    return PairFacts(link, most // (1 + graph.inverses), relations=relations, undirected=undirected)


def pair_facts(graph: GraphFacts, ends: tuple[int, int] | None = None) -> PairFacts:
    """Return the pairs that `split_edges` made. In a graph that was never split, every edge is a training pair.

    Of several edge types, that is each edge of the only one between the node types `ends`.
    """
    if graph.pairs:
        return graph.pairs
    if graph.members:
        raise InputError("`compress` merged this graph's nodes, so its edges join no two of them. Name the full graph.")
    if any(each.split for each in graph.rows):
        raise InputError(
            "the graph has `edges.split`, but still has its held-out edges. Put `split_edges` before `partition`."
        )
    between = [at for at, link in enumerate(graph.links) if link.ends == ends]
    if (links := between if len(between) == 1 else forward_types(graph))[1:]:
        raise InputError(
            f"the graph has the edge types {listed_types(graph, links)}. Put `split_edges` before `partition`, and "
            "name one in its `edge_type`. With `val: 0` and `test: 0`, it holds none out."
        )
    return all_pairs(graph, links[0])

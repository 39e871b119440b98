"""The node types of a stored graph. Each has arrays of its own, such as `ids/paper` and `features/paper`."""

from collections.abc import Iterable

from outcrop.pipeline.stage import InputError, Result, suggest
from outcrop.stages.graph.facts import GraphFacts


def node_types(graph: Result) -> list[Result]:
    """Return each type as a graph of its nodes alone, numbered from 0. A graph that names none is its own one type."""
    return [graph.member(each["name"], each) for each in graph.facts.get("node_types", ())] or [graph]


def end_types(graph: Result, ends: Iterable[int]) -> list[Result]:
    """Return the node types of these numbers, such as those of a pair's `src` and `dst`."""
    types = node_types(graph)
    return [types[end] for end in ends]


def type_number(graph: GraphFacts, name: str, key: str) -> int:
    """Find the node type that a key of the recipe names."""
    names = [each.name for each in graph.node_types]
    if name not in names:
        advice = suggest(name, names) if names else f"The graph has no `node_types`, so remove `{key}`."
        raise InputError(f"`{key}` is {name!r}, which is no node type. {advice}")
    return names.index(name)


def target_type(graph: GraphFacts, name: str | None) -> int:
    """Return the type that a model learns: the one that is named, or else the only one with labels."""
    if name is not None:
        return type_number(graph, name, "target")
    labelled = [number for number, each in enumerate(graph.types) if each.labels != "none"]
    if labelled[1:]:
        listed = " and ".join(graph.types[number].name for number in labelled)
        raise InputError(f"the node types {listed} have labels. Name the one to learn in `target`.")
    return labelled[0] if labelled else 0


def refuse_types(graph: GraphFacts, stage: str) -> None:
    if graph.node_types:
        raise InputError(
            f"`{stage}` takes a graph with one kind of node, and this one has `node_types`. Ingest the edges that it "
            "is to work on as a graph of their own."
        )

"""Check that a graph has the node types, edge types and relations that a model was trained on."""

import numpy as np

from outcrop.pipeline.stage import Facts, InputError, Result
from outcrop.pipeline.stage.draft import Draft
from outcrop.stages.graph.edge_types import RELATION_NAMES, relation_names
from outcrop.stages.graph.encodings import ENCODING, stored_encoding
from outcrop.stages.graph.node_types import node_types
from outcrop.stages.nn.name_matches import feature_names, match_features, reads_features


def record_types(graph: Result, draft: Draft) -> None:
    """Store with a model what `check_types` compares."""
    if graph.has(RELATION_NAMES):
        draft.cold(RELATION_NAMES).save(graph.cold(RELATION_NAMES).load())
    for nodes in node_types(graph) if graph.facts.get("node_types") else ():
        if names := feature_names(nodes) if nodes.has("feature_names") else None:
            draft.member(nodes.facts["name"]).cold("feature_names").save(np.array(names, np.dtypes.StringDType()))


def _member(result: Result, name: str, facts: Facts) -> Result:
    """Return a node type or an edge type, with its share of the encoding."""
    member, encodings = result.member(name, facts), (stored_encoding(result) or {}).get("types", {})
    member.pieces |= {ENCODING: {"facts": encodings[name]}} if name in encodings else {}
    return member


def _relations(result: Result) -> list[str]:
    return list(map(str, relation_names(result)))


def _compare(known: list[str], found: list[str], what: str, model: str, ordered: bool) -> None:
    lacking, added = ([name for name in each if name not in other] for each, other in ((known, found), (found, known)))
    if lacking or added or (ordered and known != found):
        cause = (
            f"it lacks {lacking[0]}" if lacking else f"it adds {added[0]}" if added else "they come in another order"
        )
        raise InputError(f"the graph does not have the {what} that {model!r} was trained on: {cause}. Ingest it alike.")


def check_types(trained: Result, graph: Result) -> None:
    model, name = trained.origin["stage"], trained.facts["model"].get("name")
    numbered = name in ("rgcn", None)  # its weights may go by the number of a type
    widths, types = trained.facts.get("widths", {}), {each["name"]: each for each in graph.facts.get("node_types", ())}
    _compare(list(widths), list(types), "node types", model, False)
    names = list(types)
    found = [(names[each["source"]], each["name"], names[each["target"]]) for each in graph.facts.get("edge_types", ())]
    known = [str(tuple(each)) for each in trained.facts.get("triples", ())]
    _compare(known, list(map(str, found)), "edge types", model, numbered)
    if (numbered or trained.facts.get("decoder", {}).get("relations")) and _relations(trained):
        _compare(_relations(trained), _relations(graph), "relations", model, True)
    if not reads_features(trained):
        return
    for triple, link in zip(found, graph.facts.get("edge_types", ()), strict=True):
        facts = {"features": 0, "edge_features": link["features"]}
        match_features(*(_member(each, "__".join(triple), facts) for each in (trained, graph)))
    for kind, facts in types.items():
        own, theirs = _member(graph, kind, facts), _member(trained, kind, {"features": widths[kind]})
        if match_features(theirs, own):
            raise InputError(
                f"the features of {kind!r} come in another order than when {model!r} was trained. List them as "
                f"{feature_names(theirs)}."
            )
        if facts["features"] != widths[kind]:
            raise InputError(
                f"{kind!r} has {facts['features']} features, and {model!r} was trained on {widths[kind]}. Give a "
                "graph with the same features."
            )

"""The last lines of `ingest`'s log, which say what the graph has."""

from collections.abc import Sequence

from outcrop.pipeline.stage import Facts
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.ingest.edge_rows import link_rules
from outcrop.stages.ingest.inputs.graph_inputs import GraphInputs
from outcrop.stages.io.ids.node_set import NodeSet

MOST_NAMED = 24  # edge types
LABELS = {
    "none": "no labels",
    "classes": "{:,} classes",
    "one-hot": "{:,} classes, one-hot",
    "lists": "lists of {:,} labels",
    "numbers": "{:,} number(s) as a label",
}


def summary(graph: GraphFacts, inputs: GraphInputs, sets: Sequence[NodeSet], found: Facts) -> list[str]:
    lines = []
    for one, nodes in zip(graph.types, sets, strict=True):
        name, kind = f"{one.name}: " * bool(one.name), "text" if nodes.kind == "text" else "integers"
        lines.append(f"{name}{one.nodes:,} nodes, {nodes.origin}; ids are {kind}")
        lines.append(
            f"{name}{one.features:,} features; {LABELS[one.labels].format(one.classes)}; "
            f"{one.train:,} train, {one.val:,} val, {one.test:,} test"
        )
    lines += _edges(graph, inputs, found)
    for each in (each for each in graph.rows if each.labels != "none"):
        name = f"{graph.link_names[each.link]}: " * inputs.typed
        also = f", which are also the {' and the '.join(each.copies)}" * bool(each.copies)
        lines.append(f"{name}the edges have {LABELS[each.labels].format(each.classes)}{also}")
    return lines


def _edges(graph: GraphFacts, inputs: GraphInputs, found: Facts) -> list[str]:
    rules = [link_rules(link, 0) for link in inputs.links]
    merged = "merged" + ", their weights added" * any(each.weighted and each.merge for each in rules)
    repeats = {merged if each.merge else "kept" for each in rules}
    loops, mirror = {"dropped" if each.drop_loops else "kept" for each in rules}, all(each.mirror for each in rules)
    both = "; each goes both ways" + ", and a pair listed both ways counts once" * (rules[0].merge and not inputs.typed)
    carried = [f"{graph.edge_features:,} edge feature(s)"] * bool(graph.edge_features)
    if inputs.typed:
        carried = [
            f"({', '.join(graph.triple(at))}): {each.edges:,} edges"
            + f", {each.features:,} feature(s)" * bool(each.features)
            for at, each in enumerate(graph.links[:MOST_NAMED])
        ]
        carried += [f"{len(graph.links) - MOST_NAMED:,} more edge type(s)"] * (len(graph.links) > MOST_NAMED)
    elif graph.relations:
        carried.append(f"{graph.relations:,} edge type(s){', half of them inverses' * mirror}")
    return [
        f"{graph.edges:,} edges stored; {found['duplicates']:,} duplicate(s) {' or '.join(sorted(repeats))}; "
        f"{found['self_loops']:,} self-loop(s) {' or '.join(sorted(loops))}{both * mirror}",
        *["; ".join(carried)] * bool(carried),
    ]

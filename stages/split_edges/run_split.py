"""Run `split_edges`. The result has new edges and the lists of pairs, and refers to the input for all about nodes."""

from outcrop.pipeline.stage import Context, Facts, InputError, Outcome
from outcrop.stages.graph.facts import SPLITS, GraphFacts, PairFacts
from outcrop.stages.split_edges import SplitEdges, with_pairs
from outcrop.stages.split_edges.by_pairs import PairSplit


def split_edges(stage: SplitEdges, context: Context) -> Outcome:
    source, draft = context.inputs["input"], context.draft
    graph = GraphFacts(**source.facts)
    link, by, rows = stage.way(graph)
    whose = f"the edge type {graph.link_names[link]!r}" if graph.node_types else repr(stage.input)
    if not graph.links[link].edges:
        raise InputError(f"{whose} has no edges to split. Check what was ingested.")
    draft.refer_without(source, "edges", *(name for name in source.pieces if name.partition("/")[0] == "rows"))
    if source.has("relation_names"):
        draft.refer(source, "relation_names")

    split = PairSplit(stage, graph, link, context)

    def write_pairs() -> Facts:
        return split.write_pairs().as_facts()

    depends_on = [draft.identity, source.edition]
    pairs = PairFacts(**draft.piece("pairs", depends_on, write_pairs, slow=False))
    if not pairs.train:
        raise InputError(f"no edge of {whose} is left to train on. Lower `val` and `test`.")
    found = draft.piece("edges", depends_on, split.write_messages, slow=False)
    held = with_pairs(graph, found["sizes"], pairs)
    counts = {name: getattr(pairs, name) for name in SPLITS}
    context.say(
        f"{', '.join(f'{count:,} {name}' for name, count in counts.items())} {'rows' if rows else 'pairs'} of {whose}, "
        f"by {by}; {held.edges:,} of {graph.edges:,} edges carry messages"
    )
    return Outcome(held.with_(), counts | {"edges": held.edges, "isolated": found["isolated"]})

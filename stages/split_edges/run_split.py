"""Run `split_edges`. The result has new edges and the lists of pairs, and refers to the input for all about nodes."""

from outcrop.pipeline.stage import Context, Facts, InputError, Outcome
from outcrop.stages.graph.edge_types import RELATION_NAMES
from outcrop.stages.graph.facts import SPLITS, GraphFacts, PairFacts
from outcrop.stages.split_edges import SplitEdges, with_pairs
from outcrop.stages.split_edges.by_pairs import PairSplit
from outcrop.stages.split_edges.by_rows import RowSplit


def split_edges(stage: SplitEdges, context: Context) -> Outcome:
    source, draft = context.inputs["input"], context.draft
    graph = GraphFacts(**source.facts)
    link, by, rows = stage.way(graph)
    whose = stage.name_of(graph, link)
    if not graph.links[link].edges:
        raise InputError(f"{whose} has no edges to split. Check what was ingested.")
    if by == "random" and any(each.link == link and each.split for each in graph.rows):
        context.say("`edges.split` is not used; `by: column` holds out the rows that it names")
    draft.refer_without(source, "edges")
    if source.has(RELATION_NAMES):
        draft.refer(source, RELATION_NAMES)

    split = RowSplit(stage, graph, by, rows, context) if rows else PairSplit(stage, graph, link, context)

    def write_pairs() -> Facts:
        return split.write_pairs().as_facts()

    depends_on = [draft.identity, source.edition]
    pairs = PairFacts(**draft.piece("pairs", depends_on, write_pairs, slow=False))
    if not pairs.train:
        advice = "Mark some as train in `edges.split`" if by == "column" else "Lower `val` and `test`"
        raise InputError(f"no edge of {whose} is left to train on. {advice}.")
    found = draft.piece("edges", depends_on, split.write_messages, slow=False)
    held = with_pairs(graph, found["sizes"], pairs)
    counts = {name: getattr(pairs, name) for name in SPLITS}
    context.say(
        f"{', '.join(f'{count:,} {name}' for name, count in counts.items())} {'rows' if rows else 'pairs'} of {whose}, "
        f"by {by}; {held.edges:,} of {graph.edges:,} edges carry messages"
    )
    metrics: Facts = counts | {"edges": held.edges, "isolated": found["isolated"]}
    if pairs.labelled:
        metrics["labelled"] = {name: getattr(pairs.labelled, name) for name in SPLITS}
    return Outcome(held.with_(), metrics)

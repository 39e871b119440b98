"""The pairs of nodes that a link or edge task learns from and is scored on.

A list of pairs is (count, 3) int32: the ingest rows of `src` and `dst` within their node types, and the relation or 0.
`split_edges` stores these for each split, and later stages pass them on:

    pairs_SPLIT           the pairs, in the order of its table; an undirected one is listed once
    labelled_pairs_SPLIT  those that an edge task scores
    edge_targets_SPLIT    their labels, as float32: a class number, some numbers, or a bit for each label, 16 to a value
    edge_classes          the classes, as `classes` has those of nodes
"""

from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.stage import InputError, Result
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.graph.facts import SPLITS, GraphFacts, PairFacts


def pair_facts(graph: GraphFacts) -> PairFacts:
    if not graph.pairs:
        raise InputError("the graph has no held-out edges. Put `split_edges` before `partition`.")
    return graph.pairs


def stored_pairs(tasks: Tasks, graph: Result) -> dict[str, DiskArray]:
    """Return the list of each split that has any."""
    facts = pair_facts(GraphFacts(**graph.facts))
    return {split: graph.raw(f"pairs_{split}") for split in SPLITS if getattr(facts, split)}

"""Run `predict` on pairs: one forward pass, whose ends the pairs then stream past in their own order."""

from functools import partial

from outcrop.pipeline.memory.disk import DiskArray
from outcrop.pipeline.stage import Context, Facts, InputError, Outcome
from outcrop.stages.graph.edge_types import RELATION_NAMES
from outcrop.stages.graph.edge_writer import copy_joined
from outcrop.stages.graph.node_types import node_types
from outcrop.stages.io.formats.pair_keys import PairFile
from outcrop.stages.nn.across_ranks import EXCHANGED, pass_metrics
from outcrop.stages.nn.core.model import Model
from outcrop.stages.nn.links.objective import pairs_program
from outcrop.stages.nn.trained import load_trained
from outcrop.stages.predict import LEAST_SPOOLING, PAIRS, Predict
from outcrop.stages.predict.answers import Answers, Forms, forms_of
from outcrop.stages.runtime.program.block import Run
from outcrop.stages.runtime.program.pairs import PairShape
from outcrop.stages.runtime.scan.nodes import NodeInputs
from outcrop.stages.runtime.scan.pair_sources import ListedPairs
from outcrop.stages.runtime.session import Session


def predict_pairs(stage: Predict, model: Model, context: Context) -> Outcome:
    graph, trained, tasks = context.inputs["input"], context.inputs["trained"], context.tasks
    (pairs, relations), task = _wanted_pairs(stage, model, context), trained.facts["task"]
    arrays, metrics = _scores(forms_of(stage, task), model, pairs, context)
    if not context.ranks.leads:
        return Outcome()
    draft, arrays = context.draft, arrays | {PAIRS: pairs}
    copy_joined(tasks, "storing", [([rows], draft.raw(name, rows.shape, rows.dtype)) for name, rows in arrays.items()])
    for domain in model.domains:
        draft.refer(node_types(graph)[domain], "ids")
    if relations and graph.has(RELATION_NAMES):
        draft.refer(graph, RELATION_NAMES)
    if task != "link":
        draft.refer(trained, "classes")
    ends = [trained.facts["decoder"][end] for end in ("source", "target")]
    return Outcome({"task": task, "ends": ends, "relations": relations}, {"rows": len(pairs), **metrics})


def _wanted_pairs(stage: Predict, model: Model, context: Context) -> tuple[DiskArray, bool]:
    """Return them, and whether they have relations."""
    assert model.decoder
    graph, ends, relations = context.inputs["input"], model.decoder.node_types, model.decoder.relations
    if isinstance(stage.pairs, PairFile):
        from outcrop.stages.io.ids.pair_tables import read_pairs

        return read_pairs(context.tasks, graph, stage.pairs, "pairs", ends, relations), bool(relations)
    if not (held := model.graph.pairs) or not getattr(held, stage.pairs or ""):
        raise InputError(
            f"{stage.input!r} has no {stage.pairs} pairs. Hold some out with `split_edges`, or give `pairs` a table."
        )
    if model.graph.links[held.link].ends != ends:
        raise InputError(
            f"the pairs of {stage.input!r} are {model.graph.triple(held.link)}, and {stage.trained!r} scores other "
            "node types. Split the edge type that it was trained on, or give `pairs` a table."
        )
    return graph.raw(f"pairs_{stage.pairs}"), bool(held.relations)


def _scores(forms: Forms, model: Model, pairs: DiskArray, context: Context) -> tuple[dict[str, DiskArray], Facts]:
    assert model.decoder
    answers = partial(Answers, forms, model.decoder.outputs, context.tasks.scratch, LEAST_SPOOLING)
    if not len(pairs):
        return answers().close(), {"trainers": context.ranks.size, EXCHANGED: 0}
    shape = PairShape(PAIRS, len(pairs), lasting=False)
    loaded = load_trained(context, model, lambda model: pairs_program(PAIRS, model, shape))
    with Session.of(context) as session:
        session.reserve(LEAST_SPOOLING)
        session.prepare(model.workload([loaded.program]), NodeInputs(labelled=False))
        run, scores = Run(loaded.place(session), pairs={PAIRS: ListedPairs(PAIRS, [pairs])}), answers()
        session.run(PAIRS, run, {PAIRS: scores.append})
        return scores.close(), pass_metrics(session)

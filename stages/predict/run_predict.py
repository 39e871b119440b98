"""Run `predict`: one forward pass, whose rows are then put back in ingest order."""

from functools import partial
from pathlib import Path

import numpy as np

from outcrop.pipeline.memory.disk import DiskArray, Spool, spill
from outcrop.pipeline.stage import Context, Facts, Outcome, Result
from outcrop.stages.graph.facts import SPLITS
from outcrop.stages.graph.node_types import node_types
from outcrop.stages.graph.permutation import permute_rows, read_ascending
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.nn.across_ranks import pass_metrics
from outcrop.stages.nn.core.model import Model
from outcrop.stages.nn.trained import checked_model, load_trained
from outcrop.stages.predict import BYTES_PER_NODE, SPOOL_BYTES, Predict
from outcrop.stages.predict.answers import answers
from outcrop.stages.predict.pair_predictions import predict_pairs
from outcrop.stages.runtime.program.block import Run
from outcrop.stages.runtime.program.merged_nodes import MergedNodes, mark_groups
from outcrop.stages.runtime.ranks.results import Receiver
from outcrop.stages.runtime.scan.nodes import NodeInputs
from outcrop.stages.runtime.session import Session


def predict(stage: Predict, context: Context) -> Outcome:
    source, trained, tasks = context.inputs["input"], context.inputs["trained"], context.tasks
    stage.check_model(trained.facts)
    model = checked_model(context, stage.references(), stage.folder, stage.embeddings, stage.node_type)
    if stage.pairs:
        return predict_pairs(stage, model, context)
    stage.check_split(source := node_types(source)[model.target])
    ingest_rows, wanted, metrics = _forward(stage, model, context)
    if not context.ranks.leads:
        return Outcome()
    count, task, draft = len(ingest_rows), trained.facts["task"], context.draft
    if "logits" in wanted:
        wanted |= answers(stage, task, wanted.pop("logits"), tasks)
        draft.refer(trained, "classes")
    origins = partial(read_ascending, ingest_rows)
    for name, rows in (left := {**wanted, "rows": ingest_rows}).copy().items():
        permute_rows(tasks, name, rows, origins, draft.raw(name, rows.shape, rows.dtype), count * BYTES_PER_NODE)
        del left[name]
        if rows not in left.values():
            rows.delete()
    draft.refer(source, "ids")
    target = {"target": source.facts["name"]} if model.graph.node_types else {}
    return Outcome({"task": task} | target, {"rows": count, **metrics})


def _forward(stage: Predict, model: Model, context: Context) -> tuple[DiskArray, dict[str, DiskArray], Facts]:
    """Return the ingest row of each wanted node, and the model's results for them, in partition order; and metrics.

    Only rank 0 gets any rows.
    """
    loaded = load_trained(context, model, stage.program)
    program, folder = loaded.program, context.tasks.scratch
    source, marks, merged = node_types(context.inputs["input"])[model.target], None, None
    if isinstance(stage.nodes, File):
        from outcrop.stages.io.ids.id_lists import mark_listed

        marks = mark_listed(context.tasks, source.cold("ids"), stage.nodes)
    with Session.of(context) as session:
        if count := source.facts.get("members"):
            find = partial(_find_merged_nodes, source, program.target, marks, folder)
            marks, merged = context.tasks.run_one("finding groups", find, fixed=count * BYTES_PER_NODE, useful=0)
            session.reserve(merged.groups.nbytes + merged.values.nbytes + SPOOL_BYTES)
        session.reserve(SPOOL_BYTES * (len(program.results) + 1))
        widths = {name: program.activations[name].width for name in program.results}
        spools = {name: Spool(folder, np.float32, SPOOL_BYTES, (width,)) for name, width in widths.items()}
        session.prepare(model.workload([program]), NodeInputs(labelled=False, marks=marks))
        weights = loaded.place(session)
        session.run(program.name, Run(weights), {name: _receiver(spool, merged) for name, spool in spools.items()})
        rows = Spool(folder, np.int32, SPOOL_BYTES)
        if context.ranks.leads:
            for batch in [merged.values] if merged else session.result_rows(program.name):
                rows.append(batch)
        metrics = pass_metrics(session)
        return rows.close(), {name: spool.close() for name, spool in spools.items()}, metrics


def _find_merged_nodes(
    graph: Result, split: str | None, listed: DiskArray | None, folder: Path, room: int
) -> tuple[DiskArray, MergedNodes]:
    """Return the marks of the wanted nodes' groups, and those nodes."""
    if listed is not None:
        wanted = listed.read()
    else:
        wanted = graph.cold("split").load() & SPLITS[split] if split else np.ones(graph.facts["members"], np.uint8)
    return spill(folder, mark_groups(graph, wanted), room // 2), MergedNodes.of(graph, wanted)


def _receiver(spool: Spool, merged: MergedNodes | None) -> Receiver:
    return merged.receiver(lambda rows, _: spool.append(rows), SPOOL_BYTES) if merged else spool.append

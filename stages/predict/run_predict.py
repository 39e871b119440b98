"""Run `predict`: one forward pass, whose rows are then put back in ingest order."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from outcrop.pipeline.base.threads import Threads
from outcrop.pipeline.memory.disk import DiskArray, Spool, spill
from outcrop.pipeline.stage import Context, Facts, Outcome, Result
from outcrop.pipeline.store.arrays import RawArray
from outcrop.stages.graph.facts import SPLITS
from outcrop.stages.graph.node_types import node_types
from outcrop.stages.graph.permutation import RunSorter, add_merge, read_ascending
from outcrop.stages.io.formats.file_keys import File
from outcrop.stages.nn.across_ranks import pass_metrics
from outcrop.stages.nn.core.model import Model
from outcrop.stages.nn.trained import checked_model, load_trained
from outcrop.stages.predict import BYTES_PER_NODE, INDEX_BYTES, MERGED_BYTES, Predict
from outcrop.stages.predict.answers import Answers, Forms, forms_of
from outcrop.stages.predict.pair_predictions import predict_pairs
from outcrop.stages.runtime.program.block import Run
from outcrop.stages.runtime.program.merged_nodes import MergedNodes, mark_groups
from outcrop.stages.runtime.ranks.results import Receiver
from outcrop.stages.runtime.scan.nodes import NodeInputs
from outcrop.stages.runtime.session import Session


class _Spilled(NamedTuple):
    """The results for the wanted nodes. Only rank 0 has any rows."""

    ingest_rows: DiskArray  # in partition order
    run_rows: int
    runs: dict[str, DiskArray]  # by the name of the array: each `run_rows` of those nodes, in ingest order
    free_scratch: Callable[[], None]
    metrics: Facts


def predict(stage: Predict, context: Context) -> Outcome:
    source, trained, tasks = context.inputs["input"], context.inputs["trained"], context.tasks
    stage.check_model(trained.facts)
    model = checked_model(context, stage.references(), stage.folder, stage.embeddings, stage.node_type)
    if stage.pairs:
        return predict_pairs(stage, model, context)
    stage.check_split(source := node_types(source)[model.target])
    task, draft = trained.facts["task"], context.draft
    ingest_rows, run_rows, runs, free_scratch, metrics = _forward(stage, model, task, context)
    with Threads(1, "io") as thread:
        thread.submit(free_scratch)
        if not context.ranks.leads:
            return Outcome()
        count = len(ingest_rows)
        order = partial(_order, ingest_rows, draft.raw("rows", ingest_rows.shape, ingest_rows.dtype), tasks.scratch)
        (origins,) = tasks.add("ordering", [order], fixed=count * BYTES_PER_NODE, useful=0)
        for name, rows in runs.items():
            add_merge(tasks, name, [rows], run_rows, origins, draft.raw(name, rows.shape, rows.dtype), frees=[rows])
        tasks.wait()
    if "predictions" in runs:
        draft.refer(trained, "classes")
    draft.refer(source, "ids")
    target = {"target": source.facts["name"]} if model.graph.node_types else {}
    return Outcome({"task": task} | target, {"rows": count, **metrics})


def _forward(stage: Predict, model: Model, task: str, context: Context) -> _Spilled:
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
            session.reserve(merged.groups.nbytes + merged.values.nbytes + MERGED_BYTES)
        session.reserve(room := stage.spooling_bytes(model, program, context.budget.limit))
        session.prepare(model.workload([program]), NodeInputs(labelled=False, marks=marks))
        weights = loaded.place(session)
        batches = [merged.values] if merged else session.result_rows(program.name)
        ingest_rows = _spill_rows(batches if context.ranks.leads else (), folder, room)
        widths = {name: program.width(name) for name in program.results}
        run_rows = max(1, min(len(ingest_rows), room // 2 // (5 * sum(widths.values()) + INDEX_BYTES)))
        forms: dict[str, Forms] = {"logits": forms_of(stage, task), "embeddings": {"embeddings": np.asarray}}
        answers = {name: Answers(forms[name], each, folder, room // 2 // len(widths)) for name, each in widths.items()}
        sorters = {name: RunSorter(ingest_rows, run_rows, each, answers[name].append) for name, each in widths.items()}
        session.run(program.name, Run(weights), {name: _receiver(each, merged) for name, each in sorters.items()})
        runs = {name: rows for each in answers.values() for name, rows in each.close().items()}
        metrics = pass_metrics(session)
        return _Spilled(ingest_rows, run_rows, runs, session.keep_scratch(), metrics)


def _spill_rows(batches: Iterable[np.ndarray], folder: Path, room: int) -> DiskArray:
    spool = Spool(folder, np.int32, room)
    for batch in batches:
        spool.append(batch)
    return spool.close()


def _order(ingest_rows: DiskArray, rows: RawArray, folder: Path, room: int) -> DiskArray:
    """Store the ingest rows in order, and return where each one was."""
    (ordered := ingest_rows.read()).sort()
    rows.write(0, len(rows), [ordered])
    return spill(folder, read_ascending(ingest_rows), room // 2)


def _find_merged_nodes(
    graph: Result, split: str | None, listed: DiskArray | None, folder: Path, room: int
) -> tuple[DiskArray, MergedNodes]:
    """Return the marks of the wanted nodes' groups, and those nodes."""
    if listed is not None:
        wanted = listed.read()
    else:
        wanted = graph.cold("split").load() & SPLITS[split] if split else np.ones(graph.facts["members"], np.uint8)
    return spill(folder, mark_groups(graph, wanted), room // 2), MergedNodes.of(graph, wanted)


def _receiver(sorter: RunSorter, merged: MergedNodes | None) -> Receiver:
    return merged.receiver(lambda rows, _: sorter.append(rows), MERGED_BYTES) if merged else sorter.append

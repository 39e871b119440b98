"""Run `predict`: one forward pass, whose rows are then put back in ingest order."""

from functools import partial
from pathlib import Path

import numpy as np

from outcrop.pipeline.context import Context
from outcrop.pipeline.errors import InputError
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.sizes import KIB, ceil_div
from outcrop.pipeline.stage import Facts, Outcome
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.permuting import permute_rows
from outcrop.stages.ingest.keys import File
from outcrop.stages.predict import BYTES_PER_NODE, Predict
from outcrop.stages.train.block import Run
from outcrop.stages.train.executor import Executor
from outcrop.stages.train.models import Model
from outcrop.stages.train.nodes import Supervision
from outcrop.stages.train.opening import device_metrics
from outcrop.stages.train.training import WEIGHTS_FILE
from outcrop.stages.train.weights import load_weights

SPOOL_BYTES = 256 * KIB


def predict(stage: Predict, context: Context) -> Outcome:
    source, trained, draft, tasks = context.inputs["input"], context.inputs["trained"], context.draft, context.tasks
    graph, model = GraphFacts(**source.facts), stage.model(trained.facts)
    if graph.features != model.features:
        raise InputError(
            f"{stage.input!r} has {graph.features} features, and {stage.trained!r} was trained on {model.features}. "
            "Give a graph with the same features."
        )
    if isinstance(stage.nodes, str) and stage.nodes != "all" and not source.has("split"):
        raise InputError(f"{stage.input!r} has no split, so no {stage.nodes} nodes. Remove `nodes`, or give a split.")
    for key, module in model.keys.implied_sources():  # which can differ only for a result of another store
        if trained.identity["parameters"]["model"].get(key, {}).get("path") != context.fingerprints.contents(module):
            raise InputError(
                f"{module.path} is not what {stage.trained!r} was trained with. Restore it, or train again."
            )

    ingest_rows, outputs, metrics = _forward(stage, model, context)
    count, task = len(ingest_rows), trained.facts["task"]
    fixed = count * BYTES_PER_NODE
    choose = partial(_choose, task, outputs["logits"], tasks.scratch)
    wanted = {name: rows for name, rows in outputs.items() if name != "logits" or stage.logits}
    wanted["predictions"] = tasks.run_one(
        "predicting", choose, fixed=8 * model.classes, useful=outputs["logits"].nbytes
    )
    for name, rows in {**wanted, "rows": ingest_rows}.items():
        permute_rows(
            tasks, name, rows, partial(_ascending, ingest_rows), draft.raw(name, rows.shape, rows.dtype), fixed
        )
    draft.refer(source, "ids")
    draft.refer(trained, "classes")
    return Outcome({"task": task}, {"rows": count, **metrics})


def _forward(stage: Predict, model: Model, context: Context) -> tuple[DiskArray, dict[str, DiskArray], Facts]:
    """Return the ingest row of each wanted node, and the model's results for them, in partition order; and metrics."""
    program, folder = stage.program(model), context.tasks.scratch
    weights = load_weights(model, context.inputs["trained"].file(WEIGHTS_FILE))
    listed = None
    if isinstance(stage.nodes, File):
        from outcrop.stages.ingest.listing import mark_listed

        listed = mark_listed(context.tasks, context.inputs["input"].cold("ids"), stage.nodes)
    with Pool(context.budget) as pool:
        pool.reserve(SPOOL_BYTES * (len(program.results) + 1))
        widths = {name: program.activations[name].width for name in program.results}
        spools = {name: Spool(folder, np.float32, SPOOL_BYTES, (width,)) for name, width in widths.items()}
        executor = Executor(pool, context, model, [[program]], Supervision(labelled=False, listed=listed))
        weights = {name: executor.device.place(weight) for name, weight in weights.items()}
        executor.run(program.name, Run(weights), {name: spool.append for name, spool in spools.items()})
        nodes, rows = executor.rig.nodes, Spool(folder, np.int32, SPOOL_BYTES)
        for block in range(nodes.blocks):
            rows.append(nodes.ingest_rows[nodes.within(program.target, 0, block)])
        return rows.close(), {name: spool.close() for name, spool in spools.items()}, device_metrics(executor.device)


def _ascending(ingest_rows: DiskArray) -> np.ndarray:
    return np.argsort(ingest_rows.read()).astype(np.int32)


def _choose(task: str, logits: DiskArray, folder: Path, room: int) -> DiskArray:
    """Return class numbers; for multilabel, a bit for each label; for regression, the outputs themselves."""
    if task == "regression":
        return logits
    several = task == "multilabel"
    spool = Spool(folder, np.uint8 if several else np.int32, room // 4, (ceil_div(logits.shape[1], 8),) * several)
    for batch in logits.batches(max(1, room // (2 * logits.row_bytes + 32))):
        if several:
            spool.append(np.packbits(batch > 0, 1, "little"))
        else:
            spool.append(batch[:, 0] > 0 if task == "binary" else batch.argmax(1))
    return spool.close()

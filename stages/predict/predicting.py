"""Run `predict`: one forward pass, whose rows are then put back in ingest order."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from outcrop.pipeline.context import Context
from outcrop.pipeline.errors import InputError
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.sizes import KIB
from outcrop.pipeline.stage import Facts, Outcome
from outcrop.pipeline.store.arrays import RawArray
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.permuting import permute_rows
from outcrop.stages.predict import BYTES_PER_NODE, Predict
from outcrop.stages.train.block import Run
from outcrop.stages.train.executor import Executor
from outcrop.stages.train.models import Model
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
    if stage.nodes != "all" and not source.has("split"):
        raise InputError(f"{stage.input!r} has no split, so no {stage.nodes} nodes. Remove `nodes`, or give a split.")

    ingest_rows, outputs, metrics = _forward(stage, model, context)
    count = len(ingest_rows)
    fixed = count * BYTES_PER_NODE
    for name, rows in outputs.items():
        if name != "logits" or stage.logits:
            target = draft.raw(name, rows.shape, np.float32)
            permute_rows(tasks, name, rows, partial(_ascending, ingest_rows), target, fixed)
    targets = draft.raw("rows", (count,), np.int32), draft.raw("predictions", (count,), np.int32)
    choose = partial(_write_predictions, ingest_rows, outputs["logits"], *targets)
    tasks.run_one("choosing classes", choose, fixed=fixed + 4 * model.classes, useful=outputs["logits"].nbytes)
    draft.refer(source, "ids")
    draft.refer(trained, "classes")
    return Outcome({}, {"rows": count, **metrics})


def _forward(stage: Predict, model: Model, context: Context) -> tuple[DiskArray, dict[str, DiskArray], Facts]:
    """Return the ingest row of each wanted node, and the model's results for them, in partition order; and metrics."""
    program, folder = stage.program(model), context.tasks.scratch
    weights = load_weights(model, context.inputs["trained"].file(WEIGHTS_FILE))
    with Pool(context.budget) as pool:
        pool.reserve(SPOOL_BYTES * (len(program.results) + 1))
        widths = {name: program.activations[name].width for name in program.results}
        spools = {name: Spool(folder, np.float32, SPOOL_BYTES, (width,)) for name, width in widths.items()}
        executor = Executor(pool, context, model, [[program]], labelled=False)
        weights = {name: executor.device.place(weight) for name, weight in weights.items()}
        executor.run(program.name, Run(weights), {name: spool.append for name, spool in spools.items()})
        nodes, rows = executor.rig.nodes, Spool(folder, np.int32, SPOOL_BYTES)
        for block in range(nodes.blocks):
            rows.append(nodes.ingest_rows[nodes.within(program.target, 0, block)])
        return rows.close(), {name: spool.close() for name, spool in spools.items()}, device_metrics(executor.device)


def _ascending(ingest_rows: DiskArray) -> np.ndarray:
    return np.argsort(ingest_rows.read()).astype(np.int32)


def _write_predictions(ingest_rows: DiskArray, logits: DiskArray, rows: RawArray, target: RawArray, room: int) -> None:
    def classes() -> Iterator[np.ndarray]:
        for batch in logits.batches(max(1, room // (logits.row_bytes + 16))):
            yield batch.argmax(1).astype(np.int32)

    order = _ascending(ingest_rows)
    rows.write(0, len(order), [ingest_rows.read()[order]])
    target.write(0, len(order), [np.concatenate([np.empty(0, np.int32), *classes()])[order]])

"""Run `train`: the epochs, the evaluations, and the weights to keep."""

import math
import time
from statistics import fmean
from typing import Any

from outcrop.pipeline.context import Context
from outcrop.pipeline.errors import InputError
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.stage import Outcome
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.train import Train
from outcrop.stages.train.block import Run
from outcrop.stages.train.executor import Executor
from outcrop.stages.train.models import Model, make_model
from outcrop.stages.train.opening import device_metrics
from outcrop.stages.train.optimizer import Optimizer
from outcrop.stages.train.weights import Weights, load_weights, save_weights

WEIGHTS_FILE = "weights.pt"
UNFIT_LABELS = {
    "none": "the graph has no labels. Give `labels`, or a `label` column in `nodes`, to ingest.",
    "fractions": "the labels are not whole numbers, and this version trains multiclass models only. Give classes.",
    "lists": "some nodes have several labels, joined by ';', and this version trains multiclass models only. Give one.",
}


def train(stage: Train, context: Context) -> Outcome:
    source = context.inputs["input"]
    graph = GraphFacts(**source.facts)
    if not graph.features:
        raise InputError("the graph has no features. Give `features` to the stage that makes it.")
    if graph.labels in UNFIT_LABELS:
        raise InputError(UNFIT_LABELS[graph.labels])
    if not graph.train:
        raise InputError("there are no training nodes with a label. Mark some as train, in `split` or its column.")
    model = make_model(stage.model, graph.features, graph.classes, stage.seed, repeated=True)
    model.check()
    programs = stage.programs(model, graph)
    weights = load_weights(model, stage.init.path) if stage.init else model.initial()
    with Pool(context.budget) as pool:
        executor = Executor(pool, context, model, programs, labelled=True)
        for line in executor.describe("train").splitlines():
            context.progress.say(line)
        weights = {name: executor.device.place(weight) for name, weight in weights.items()}
        if "setup" in executor.schedules:
            executor.run("setup", Run(weights))
        weights, metrics = _epochs(stage, model, graph, executor, weights, context)
        save_weights(model, weights, context.draft.path / WEIGHTS_FILE)
    context.draft.cold("classes").save(source.cold("classes").load())
    return Outcome(model.facts(), metrics, [WEIGHTS_FILE])


def _finite(value: float, what: str, epoch: int) -> float:
    if not math.isfinite(value):
        raise InputError(f"{what} became {value} in epoch {epoch}. Lower `lr`, or scale the features.")
    return value


def _epochs(
    stage: Train, model: Model, graph: GraphFacts, executor: Executor, weights: Weights, context: Context
) -> tuple[Weights, dict[str, Any]]:
    optimizer = Optimizer(stage.optimizer, {name: weights[name] for name in model.shapes}, stage.lr, stage.weight_decay)
    losses: list[float] = []
    costs: list[dict[str, float]] = []
    history: list[dict[str, Any]] = []
    best: dict[str, Any] = {}
    kept = weights

    def meters() -> dict[str, float]:
        return {"seconds": time.perf_counter(), **executor.rig.meters()}

    def score(split: str, scored: Weights) -> float:
        return _finite(executor.run(split, Run(scored)).total / getattr(graph, split), "a logit", len(losses))

    def evaluate() -> None:
        nonlocal best, kept
        history.append({"epoch": len(losses), "score": score("val", weights)})
        if not best or history[-1]["score"] > best["score"]:
            best, kept = history[-1], {name: weight.clone() for name, weight in weights.items()}

    with context.progress.track("epoch", stage.epochs) as advance:
        for epoch in range(1, stage.epochs + 1):
            before = meters()
            run = executor.run("train", Run(weights, optimizer.gradients, stage.seed, epoch))
            losses.append(_finite(run.total, "the loss", epoch))
            optimizer.step()
            model.update_statistics(weights, run.sums)
            costs.append({name: after - before[name] for name, after in meters().items()})
            if graph.val and stage.eval_every and epoch % stage.eval_every == 0:
                evaluate()
            advance(f"loss {losses[-1]:.4f}" + (f", val {history[-1]['score']:.4f}" if history else ""))
            if best and stage.patience and len(history) - 1 - history.index(best) >= stage.patience:
                context.progress.say(f"stopped after epoch {epoch}: no better score in {stage.patience} evaluation(s)")
                break
    if graph.val and (not history or history[-1]["epoch"] < len(losses)):
        evaluate()
    _finite(sum(float(weight.float().abs().sum()) for weight in kept.values()), "a weight", len(losses))
    means = {name: fmean([cost[name] for cost in costs] or [0]) for name in executor.rig.meters()}
    return kept, {
        "loss": losses,
        "epoch_seconds": [cost["seconds"] for cost in costs],
        "val": best.get("score"),
        "test": score("test", kept) if graph.test else None,
        "history": history,
        **{name: mean if name.endswith("seconds") else round(mean) for name, mean in means.items()},
        "resumed_from": 0,
        **device_metrics(executor.device),
    }

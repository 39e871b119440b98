"""Run `train`: the epochs, the evaluations, and the weights to keep."""

import math
import time
from statistics import fmean
from typing import Any

import torch

from outcrop.pipeline.context import Context
from outcrop.pipeline.errors import InputError
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.stage import Outcome
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.train import Train
from outcrop.stages.train.block import Run
from outcrop.stages.train.executor import Executor
from outcrop.stages.train.models import Model
from outcrop.stages.train.opening import device_metrics
from outcrop.stages.train.optimizer import Optimizer
from outcrop.stages.train.weights import Weights, draw_weights, load_weights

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
    model = Model(stage.model, graph.features, graph.classes, repeated=True)
    programs = stage.programs(model, graph)
    weights = load_weights(model, stage.init.path) if stage.init else draw_weights(model, stage.seed)
    with Pool(context.budget) as pool:
        executor = Executor(pool, context, model, programs, labelled=True)
        for line in executor.describe("train").splitlines():
            context.progress.say(line)
        weights = {name: executor.device.place(weight) for name, weight in weights.items()}
        if programs[0].name == "setup":
            executor.run("setup", Run(weights))
        weights, metrics = _epochs(stage, graph, executor, weights, context)
        torch.save({name: weight.cpu() for name, weight in weights.items()}, context.draft.path / WEIGHTS_FILE)
    context.draft.cold("classes").save(source.cold("classes").load())
    return Outcome(model.facts(), metrics, [WEIGHTS_FILE])


def _finite(value: float, what: str, epoch: int) -> float:
    if not math.isfinite(value):
        raise InputError(f"{what} became {value} in epoch {epoch}. Lower `lr`, or scale the features.")
    return value


def _epochs(
    stage: Train, graph: GraphFacts, executor: Executor, weights: Weights, context: Context
) -> tuple[Weights, dict[str, Any]]:
    optimizer = Optimizer(stage.optimizer, weights, stage.lr, stage.weight_decay)
    losses: list[float] = []
    costs: list[list[float]] = []
    history: list[dict[str, Any]] = []
    best: dict[str, Any] = {}
    kept = weights

    def meters() -> tuple[float, ...]:
        moved = executor.device.transfers.moved
        return time.perf_counter(), moved["read"], moved["written"], moved["copied"], executor.ring.seconds_waiting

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
            costs.append([after - start for start, after in zip(before, meters(), strict=True)])
            if graph.val and stage.eval_every and epoch % stage.eval_every == 0:
                evaluate()
            advance(f"loss {losses[-1]:.4f}" + (f", val {history[-1]['score']:.4f}" if history else ""))
            if best and stage.patience and len(history) - 1 - history.index(best) >= stage.patience:
                context.progress.say(f"stopped after epoch {epoch}: no better score in {stage.patience} evaluation(s)")
                break
    if graph.val and (not history or history[-1]["epoch"] < len(losses)):
        evaluate()
    _finite(sum(float(weight.abs().max()) for weight in kept.values()), "a weight", len(losses))
    _, read, written, copied, waited = map(fmean, zip(*costs, strict=True)) if costs else (0.0,) * 5
    return kept, {
        "loss": losses,
        "epoch_seconds": [cost[0] for cost in costs],
        "val": best.get("score"),
        "test": score("test", kept) if graph.test else None,
        "history": history,
        "bytes_read": round(read),
        "bytes_written": round(written),
        "bytes_copied": round(copied),
        "io_wait_seconds": waited,
        "resumed_from": 0,
        **device_metrics(executor.device),
    }

"""Run `train`: the epochs, the evaluations, and the weights to keep."""

import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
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
from outcrop.stages.train.models import Model, make_model
from outcrop.stages.train.nodes import Supervision
from outcrop.stages.train.objective import ERRORS, TARGET_BYTES_PER_NODE, Objective
from outcrop.stages.train.opening import device_metrics
from outcrop.stages.train.optimizer import Optimizer
from outcrop.stages.train.programs import SCORED
from outcrop.stages.train.scoring import Scorer
from outcrop.stages.train.targets import balanced_weights, spill_targets
from outcrop.stages.train.weights import Weights, load_weights, save_weights

WEIGHTS_FILE = "weights.pt"


def train(stage: Train, context: Context) -> Outcome:
    source, tasks = context.inputs["input"], context.tasks
    graph = GraphFacts(**source.facts)
    objective = stage.objective(graph)
    if not graph.features:
        raise InputError("the graph has no features. Give `features` to ingest; `{random: 64}` will do.")
    objective.check()
    if not graph.train:
        raise InputError("there are no training nodes with a label. Mark some as train, in `split` or its column.")
    if objective.task == "multilabel" and graph.labels == "classes":
        context.say("warning: no node has more than one label. Several in a cell are joined by ';'")
    if objective.task == "multiclass" and graph.classes == 1:
        context.say("warning: there is one class, so nothing to learn. The class -1 means unlabelled")
    model = make_model(stage.model, graph.features, objective.outputs, stage.seed, repeated=True)
    model.check()
    programs = stage.programs(model, graph)
    weights = load_weights(model, stage.init.path) if stage.init else model.initial()
    targets = None if objective.plain_loss and objective.plain_score else spill_targets(tasks, source, objective)
    balance = None
    if objective.balanced:
        weigh = partial(balanced_weights, source, objective)
        balance = tasks.run_one("weighing classes", weigh, fixed=graph.nodes * TARGET_BYTES_PER_NODE, useful=0)
    with Pool(context.budget) as pool:
        room = objective.scoring_room(context.budget.free)
        pool.reserve(room + objective.ranking_bytes)
        executor = Executor(pool, context, model, programs, Supervision(labelled=True, targets=targets))
        for line in executor.describe("train").splitlines():
            context.say(line)
        weights = {name: executor.device.place(weight) for name, weight in weights.items()}
        class_weights = None if balance is None else executor.device.place(torch.from_numpy(balance))
        if "setup" in executor.schedules:
            executor.run("setup", Run(weights))
        score = partial(_score, executor, objective, tasks.scratch, room)
        weights, metrics = _epochs(stage, model, objective, executor, score, weights, class_weights, context)
        save_weights(model, weights, context.draft.path / WEIGHTS_FILE)
    context.draft.cold("classes").save(source.cold("classes").load())
    return Outcome(model.facts() | {"task": stage.task}, metrics, [WEIGHTS_FILE])


def _score(
    executor: Executor, objective: Objective, folder: Path, room: int, split: str, weights: Weights
) -> float | None:
    if objective.plain_score:
        return executor.run(split, Run(weights)).total / getattr(objective.graph, split)
    scorer = Scorer(objective, folder, room)
    executor.run(split, Run(weights), {SCORED: scorer.add})
    return scorer.score()


def _finite(value: float, what: str, epoch: int) -> float:
    if not math.isfinite(value):
        raise InputError(f"{what} became {value} in epoch {epoch}. Lower `lr`, or scale the features.")
    return value


def _epochs(
    stage: Train,
    model: Model,
    objective: Objective,
    executor: Executor,
    score_on: Callable[[str, Weights], float | None],
    weights: Weights,
    class_weights: torch.Tensor | None,
    context: Context,
) -> tuple[Weights, dict[str, Any]]:
    graph, sign = objective.graph, -1 if objective.metric in ERRORS else 1
    trained = {name: weights[name] for name in model.shapes}
    optimizer = Optimizer(stage.optimizer, trained, stage.weight_decay, stage.clip_grad_norm)
    losses: list[float] = []
    costs: list[dict[str, float]] = []
    history: list[dict[str, Any]] = []
    best: dict[str, Any] = {}
    kept = weights

    def meters() -> dict[str, float]:
        return {"seconds": time.perf_counter(), **executor.rig.meters()}

    def score(split: str, scored: Weights) -> float | None:
        if (value := score_on(split, scored)) is not None:
            return _finite(value, "a logit", len(losses))
        undefined = f"{objective.metric} is undefined, because the {split} nodes all have the same label"
        if split == "val":
            raise InputError(f"{undefined}. Change the split, or `metric`.")
        context.say(f"warning: {undefined}")
        return None

    def evaluate() -> None:
        nonlocal best, kept
        history.append({"epoch": len(losses), "score": score("val", weights)})
        if not best or sign * history[-1]["score"] > sign * best["score"]:
            best, kept = history[-1], {name: weight.clone() for name, weight in weights.items()}

    with context.progress.track("epoch", stage.epochs) as advance:
        for epoch in range(1, stage.epochs + 1):
            before = meters()
            run = executor.run("train", Run(weights, optimizer.gradients, stage.seed, epoch, class_weights))
            losses.append(_finite(run.total, "the loss", epoch))
            optimizer.step(stage.lr * stage.lr_schedule.scale(epoch, stage.epochs))
            model.update_statistics(weights, run.sums)
            costs.append({name: after - before[name] for name, after in meters().items()})
            if graph.val and stage.eval_every and epoch % stage.eval_every == 0:
                evaluate()
            advance(
                f"loss {losses[-1]:.4f}" + (f", val {objective.metric} {history[-1]['score']:.4f}" if history else "")
            )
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
        "metric": objective.metric,
        "val": best.get("score"),
        "test": score("test", kept) if graph.test else None,
        "history": history,
        **{name: mean if name.endswith("seconds") else round(mean) for name, mean in means.items()},
        "resumed_from": 0,
        **device_metrics(executor.device),
    }

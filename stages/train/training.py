"""Run `train`: check the graph, start or resume, and store the weights."""

from functools import partial
from pathlib import Path

import torch

from outcrop.pipeline.context import Context
from outcrop.pipeline.errors import InputError
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.signals import uninterrupted
from outcrop.pipeline.stage import Outcome
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.train import Train
from outcrop.stages.train.block import Run
from outcrop.stages.train.checkpoints import STATE_FILE, Checkpoints, State, lineage
from outcrop.stages.train.epochs import Trainer
from outcrop.stages.train.executor import Executor
from outcrop.stages.train.models import Model, make_model
from outcrop.stages.train.nodes import Supervision
from outcrop.stages.train.objective import TARGET_BYTES_PER_NODE, Objective
from outcrop.stages.train.programs import SCORED
from outcrop.stages.train.scoring import Scorer
from outcrop.stages.train.targets import balanced_weights, spill_targets
from outcrop.stages.train.weights import Weights, load_weights, save_weights

WEIGHTS_FILE = "weights.pt"


def train(stage: Train, context: Context) -> Outcome:
    source = context.inputs["input"]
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
    family = lineage(stage, context.draft.identity)
    checkpoints = Checkpoints(context.draft.lasting_folder(family), stage, context)
    state = checkpoints.latest() or State(load_weights(model, stage.init.path) if stage.init else model.initial())
    resumed = state.epoch
    with Pool(context.budget) as pool:
        trainer = _start(stage, model, objective, state, pool, context)
        try:
            trainer.train(state, checkpoints)
            weights, metrics = trainer.conclude(state)
        except KeyboardInterrupt:
            if state.epoch > resumed:
                with uninterrupted():
                    checkpoints.save(state)
                context.say(f"saved a checkpoint after epoch {state.epoch}; the same command goes on from there")
            raise
        save_weights(model, weights, context.folder / WEIGHTS_FILE)
        state.save(context.folder / STATE_FILE)
    context.draft.cold("classes").save(source.cold("classes").load())
    context.draft.after_commit.append(partial(checkpoints.drop, state.epoch))
    facts = model.facts() | {"task": stage.task, "lineage": family}
    return Outcome(facts, metrics | {"resumed_from": resumed}, [WEIGHTS_FILE])


def _start(stage: Train, model: Model, objective: Objective, state: State, pool: Pool, context: Context) -> Trainer:
    source, tasks, graph = context.inputs["input"], context.tasks, objective.graph
    targets = None if objective.plain_loss and objective.plain_score else spill_targets(tasks, source, objective)
    balance = None
    if objective.balanced:
        weigh = partial(balanced_weights, source, objective)
        balance = tasks.run_one("weighing classes", weigh, fixed=graph.nodes * TARGET_BYTES_PER_NODE, useful=0)
    room = objective.scoring_room(context.budget.free)
    pool.reserve(room + objective.ranking_bytes)
    executor = Executor(pool, context, model, stage.programs(model, graph), Supervision(labelled=True, targets=targets))
    for line in executor.describe("train").splitlines():
        context.say(line)
    state.move(executor.device.place)
    class_weights = None if balance is None else executor.device.place(torch.from_numpy(balance))
    if "setup" in executor.schedules:
        executor.run("setup", Run(state.weights))
    score = partial(_score, executor, objective, tasks.scratch, room)
    return Trainer(stage, model, objective, executor, score, class_weights, context)


def _score(
    executor: Executor, objective: Objective, folder: Path, room: int, split: str, weights: Weights
) -> float | None:
    if objective.plain_score:
        return executor.run(split, Run(weights)).total / getattr(objective.graph, split)
    scorer = Scorer(objective, folder, room)
    executor.run(split, Run(weights), {SCORED: scorer.add})
    return scorer.score()

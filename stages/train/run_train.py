"""Run `train`: check the graph, start or resume, and store the weights."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from outcrop.pipeline.base.signals import uninterrupted
from outcrop.pipeline.stage import Context, InputError, Outcome, Result
from outcrop.stages.graph.encodings import ENCODING, stored_encoding
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.nn.across_ranks import take_leaders
from outcrop.stages.nn.core.model import Model
from outcrop.stages.nn.name_matches import feature_names, match_labels
from outcrop.stages.nn.objectives.loss_probe import ROWS, checked_loss
from outcrop.stages.nn.objectives.user_loss import LossFunction, UserLoss
from outcrop.stages.nn.table_rows import store_tables
from outcrop.stages.nn.type_matches import check_types, record_types
from outcrop.stages.nn.weights import (
    WEIGHTS_FILE,
    Start,
    initial_weights,
    load_weights,
    save_weights,
    shares_projections,
    trained_weights,
)
from outcrop.stages.runtime.program.block import Run
from outcrop.stages.runtime.program.workload import Workload
from outcrop.stages.runtime.session import Session
from outcrop.stages.train import Train
from outcrop.stages.train.checkpoints import Checkpoints, State, lineage
from outcrop.stages.train.supervision import NodeSupervision, Supervision
from outcrop.stages.train.tables import Tables
from outcrop.stages.train.train_keys import Trained
from outcrop.stages.train.trainer import Trainer

if TYPE_CHECKING:
    from outcrop.stages.train.tensorboard_log import Board


def train(stage: Train, context: Context) -> Outcome:
    with stage.imported_loss() as function:
        return _train(stage, function, context)


def _train(stage: Train, function: LossFunction | None, context: Context) -> Outcome:
    whole = context.inputs["input"]
    graph, supervision = GraphFacts(**whole.facts), _supervision(stage, context)
    user_loss = None if stage.own_loss is None else _try_loss(function, stage.own_loss, supervision)
    model = _build(stage, graph, context)
    model.check()
    context.budget.set_aside(model.held_bytes)
    (weights, first), names = _first_weights(stage, model, supervision.labelled, context)
    take_leaders(context.ranks, weights)
    take_leaders(context.ranks, model.fixed)
    supervision.gather()
    workload = stage.workload(model, supervision.objective, user_loss)
    with Session.of(context) as session:
        tables = Tables(model, workload, session)
        checkpoints = Checkpoints(stage, tables, context)
        state = checkpoints.latest(model.tables) or State(weights)
        del weights
        resumed, rows = state.epoch, tables.arrays(checkpoints.files) or tables.first_rows(context, first)
        board = _open_board(stage, supervision.objective.metric, session, context)
        trainer = _start(stage, model, supervision, workload, state, session, tables, context)
        try:
            with uninterrupted():
                tables.load(context, rows)
                trainer.train(state, checkpoints, board)
                if tables:
                    checkpoints.save(state)
                weights, of_earlier_epoch, metrics = trainer.conclude(state)
        except KeyboardInterrupt:
            if state.epoch > resumed:
                with uninterrupted():
                    checkpoints.save(state)
                context.say(f"saved a checkpoint after epoch {state.epoch}; the same command goes on from there")
            raise
        if not context.ranks.leads:
            return Outcome()
        if board:
            board.finish(metrics)
        weights = {name: each.cpu() for name, each in weights.items()}
        checkpoints.hand_over(state, context.folder)
    own = store_tables(context, model.tables.values(), tables.kept(checkpoints.files, of_earlier_epoch), first)
    save_weights(model, weights, own, context.folder / WEIGHTS_FILE)
    if supervision.labelled:
        context.draft.cold("classes").save(supervision.labelled.cold("classes").load())
    if names:
        context.draft.cold("feature_names").save(np.array(names, np.dtypes.StringDType()))
    record_types(whole, context.draft)
    if encoding := stored_encoding(whole):
        context.draft.piece(ENCODING, encoding, lambda: encoding, slow=False)
    context.draft.after_commit.append(partial(checkpoints.drop, state.epoch))
    facts = model.facts() | {"task": stage.task, "lineage": lineage(stage, context.draft.identity)}
    return Outcome(facts, metrics | {"resumed_from": resumed}, [WEIGHTS_FILE])


def _supervision(stage: Train, context: Context) -> Supervision:
    if not stage.scores_pairs:
        return NodeSupervision(stage, context)
    from outcrop.stages.train.pair_supervision import EdgeSupervision, LinkSupervision

    return (LinkSupervision if stage.task == "link" else EdgeSupervision)(stage, context)


def _try_loss(function: Any, name: str, supervision: Supervision) -> UserLoss:
    labels = supervision.labels
    assert labels
    numbers = labels.task == "regression" and labels.graph.labels != "lists"
    return checked_loss(function, labels, name, torch.tensor(supervision.examples(ROWS)) if numbers else None)


def _open_board(stage: Train, metric: str, session: Session, context: Context) -> "Board | None":
    if not (stage.tensorboard and context.ranks.leads):
        return None
    from outcrop.stages.train.tensorboard_log import open_board

    return session.enter_context(open_board(stage.tensorboard, context.progress.title, context.draft.key, metric))


def _build(stage: Train, graph: GraphFacts, context: Context) -> Model:
    """PyG has two forms of GAT between node types. Unless the recipe chooses, take that of the first weights."""
    model, keys = stage.build(graph), stage.model
    if stage.init and graph.node_types and keys.name == "gat" and keys.shared_projection is None:
        path = context.inputs["init"].file(WEIGHTS_FILE) if isinstance(stage.init, Trained) else stage.init.path
        if shares_projections(path, list(model.tables)):
            return stage.model_copy(update={"model": keys.model_copy(update={"shared_projection": True})}).build(graph)
    return model


def _first_weights(
    stage: Train, model: Model, labelled: Result | None, context: Context
) -> tuple[Start, list[str] | None]:
    """Return them, and the names of the features in the order in which they take those."""
    graph, names = context.inputs["input"], feature_names(context.inputs["input"])
    if not isinstance(stage.init, Trained):
        return load_weights(model, stage.init.path) if stage.init else initial_weights(model), names
    trained = context.inputs["init"]
    check_types(trained, graph)
    outputs = match_labels(trained, labelled, stage.task) if labelled and _same_level(trained, model) else None
    start = trained_weights(model, trained, context, goes_on=True)
    if outputs and (stage.task == "binary" or not (model.knows_its_weights or model.decoder)):
        raise InputError(
            f"the graph has the labels of {stage.init.stage!r} in another order, and the outputs of this model cannot "
            f"be reordered. List them in `nodes.label` as {trained.cold('classes').load().tolist()}."
        )
    if outputs:
        model.reorder_outputs(start.weights, outputs)
    return start, names if model.knows_its_weights else feature_names(trained) or names


def _same_level(trained: Result, model: Model) -> bool:
    """Tell whether a result's outputs are labels of the same things as the model's: of nodes, or of edges."""
    return trained.has("classes") and ("decoder" in trained.facts) == bool(model.decoder)


def _start(
    stage: Train,
    model: Model,
    supervision: Supervision,
    workload: Workload,
    state: State,
    session: Session,
    tables: Tables,
    context: Context,
) -> Trainer:
    supervision.prepare(session, model, workload)
    for line in session.describe().splitlines():
        context.say(line)
    state.move(session.place_weights)
    for program in model.setup():
        session.run(program.name, Run(state.weights))
    return Trainer(stage, model, supervision, session, tables, context)

"""Build the programs that train a model, score it and predict with it."""

from typing import TYPE_CHECKING

from outcrop.stages.nn.core.model import Model
from outcrop.stages.nn.objectives.losses import CountCorrect, CrossEntropy, Loss, MergedLoss
from outcrop.stages.nn.objectives.objective import Objective
from outcrop.stages.runtime.program.op import Op
from outcrop.stages.runtime.program.program import TARGETS, Program
from outcrop.stages.runtime.program.row_ops import Output

if TYPE_CHECKING:
    from outcrop.stages.nn.objectives.user_loss import UserLoss

SCORED = "scored"


def training_program(
    model: Model, objective: Objective, runs: int, recompute: bool, user_loss: "UserLoss | None" = None
) -> Program:
    """If the model has tables, the caller goes on to `plan_updates`."""
    program = Program("train", "train", runs, training=True, domain=model.target)
    forward = model.forward(program, recompute)
    loss: Op = CrossEntropy((forward.logits,), "dlogits")
    if objective.graph.members:
        loss = MergedLoss((forward.logits,), "dlogits", objective, user_loss)
    elif user_loss or not objective.fused_loss:
        targets = program.constant(TARGETS, objective.target_width, model.target)
        loss = Loss((forward.logits, targets), "dlogits", objective, user_loss)
    forward.backward(program.add(loss, 0, model.classes))
    return program


def scoring_program(model: Model, objective: Objective, split: str, runs: int) -> Program:
    """It totals the right answers, or for any other metric hands out the logits and TARGETS side by side."""
    program = Program(split, split, runs, domain=model.target)
    logits = model.forward(program).logits
    if objective.fused_score:
        program.add(CountCorrect((logits,), None), 0)
    elif objective.graph.members:  # who have their TARGETS on the host
        program.results = (program.add(Output((logits,), SCORED), 0, model.classes),)
    else:
        hand = Output((logits, program.constant(TARGETS, objective.target_width, model.target)), SCORED)
        program.results = (program.add(hand, 0, model.classes + objective.target_width),)
    return program


def prediction_program(model: Model, split: str | None, embeddings: bool) -> Program:
    program = Program("predict", split, domain=model.target)
    forward = model.forward(program)
    sources = {} if model.decoder else {"logits": forward.logits}
    sources |= {"embeddings": forward.embedding} if embeddings else {}
    program.results = tuple(
        program.add(Output((source,), name), 0, program.width(source)) for name, source in sources.items()
    )
    return program

"""What is computed with a model: each program is one pass over the graph."""

from outcrop.stages.nn.core.model import Model
from outcrop.stages.nn.objectives.objective import TARGETS, Loss, MemberLoss, Objective
from outcrop.stages.runtime.program.ops import CountCorrect, CrossEntropy, Hand, Step
from outcrop.stages.runtime.program.program import Program

SCORED = "scored"


def training_program(model: Model, objective: Objective, runs: int, lean: bool) -> Program:
    program = Program("train", "train", runs, training=True)
    forward = model.forward(program, lean)
    loss: Step = CrossEntropy((forward.logits,), "dlogits")
    if objective.graph.members:
        loss = MemberLoss((forward.logits,), "dlogits", objective)
    elif not objective.plain_loss:
        loss = Loss((forward.logits, program.constant(TARGETS, objective.target_width)), "dlogits", objective)
    forward.backward(program.add(loss, 0, model.classes))
    return program


def scoring_program(model: Model, objective: Objective, split: str, runs: int) -> Program:
    """It totals the right answers, or for any other metric hands out the logits and TARGETS side by side."""
    program = Program(split, split, runs)
    logits = model.forward(program).logits
    if objective.plain_score:
        program.add(CountCorrect((logits,), None), 0)
    elif objective.graph.members:  # who have their TARGETS on the host
        program.results = (program.add(Hand((logits,), SCORED), 0, model.classes),)
    else:
        hand = Hand((logits, program.constant(TARGETS, objective.target_width)), SCORED)
        program.results = (program.add(hand, 0, model.classes + objective.target_width),)
    return program


def prediction_program(model: Model, split: str | None, embeddings: bool) -> Program:
    program = Program("predict", split)
    forward = model.forward(program)
    sources = {"logits": forward.logits} | ({"embeddings": forward.embedding} if embeddings else {})
    program.results = tuple(
        program.add(Hand((source,), name), 0, program.width(source)) for name, source in sources.items()
    )
    return program

"""What is computed with a model: each program is one pass over the graph."""

from outcrop.stages.train.graph import Program
from outcrop.stages.train.models import Model
from outcrop.stages.train.steps import CountCorrect, CrossEntropy, Hand


def training_program(model: Model, runs: int, lean: bool) -> Program:
    program = Program("train", "train", runs, training=True)
    forward = model.forward(program, lean)
    forward.backward(program.add(CrossEntropy((forward.logits,), "dlogits"), 0, model.classes))
    return program


def scoring_program(model: Model, split: str, runs: int) -> Program:
    program = Program(split, split, runs)
    program.add(CountCorrect((model.forward(program).logits,), None), 0)
    return program


def prediction_program(model: Model, split: str | None, embeddings: bool) -> Program:
    program = Program("predict", split)
    forward = model.forward(program)
    sources = {"logits": forward.logits} | ({"embeddings": forward.embedding} if embeddings else {})
    program.results = tuple(
        program.add(Hand((source,), name), 0, program.width(source)) for name, source in sources.items()
    )
    return program

"""What is computed with a model: each program is one pass over the graph."""

from outcrop.stages.train.graph import ALL, FEATURES, Program
from outcrop.stages.train.models import AGGREGATED_FEATURES, Model, stage_features
from outcrop.stages.train.steps import Add, Aggregate, CountCorrect, CrossEntropy


def setup_programs(model: Model) -> list[Program]:
    if not model.layers[0].aggregated_once:
        return []
    program = Program("setup", None)
    program.constant(FEATURES, model.features)
    step = Aggregate((stage_features(program, ALL),), AGGREGATED_FEATURES, model.norm)
    program.add(step, ALL, model.features, constant=True)
    return [program]


def training_program(model: Model, runs: int) -> Program:
    program = Program("train", "train", runs)
    *inputs, logits = model.forward(program, training=True)
    model.backward(program, inputs, program.add(CrossEntropy((logits,), "dlogits"), 0, model.classes))
    return program


def scoring_program(model: Model, split: str, runs: int) -> Program:
    program = Program(split, split, runs)
    program.add(CountCorrect((model.forward(program, training=False)[-1],), None), 0)
    return program


def prediction_program(model: Model, split: str | None, embeddings: bool) -> Program:
    program = Program("predict", split)
    *_, embedding, logits = model.forward(program, training=False)
    program.results = (logits,)
    if embeddings:
        program.results += (program.add(Add((embedding,), "embeddings"), 0, program.activations[embedding].width),)
    return program

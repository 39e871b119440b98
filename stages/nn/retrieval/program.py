"""The program that computes a model's two ends for all nodes."""

from outcrop.stages.nn.core.model import Model
from outcrop.stages.runtime.program.program import Program
from outcrop.stages.runtime.program.row_ops import Output


def ends_program(model: Model, runs: int = 1) -> Program:
    program = Program("ends", None, runs, domain=model.target)
    ends = zip(dict.fromkeys(model.forward(program).ends), ("src rows", "dst rows"), strict=False)
    program.results = tuple(program.add(Output((end,), name), 0, program.width(end)) for end, name in ends)
    return program

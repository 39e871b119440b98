"""A job is one kind of call in a user's loop: some nodes' results or their mean loss, or some pairs' scores."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outcrop.stages.loop.node_sets import NodeSet
from outcrop.stages.loop.variants import Variant
from outcrop.stages.nn.core.decoder import Decoder
from outcrop.stages.nn.core.model import Shapes, add_forward
from outcrop.stages.nn.lowering.flow import LOGITS, Flow
from outcrop.stages.nn.objectives.losses import Loss
from outcrop.stages.nn.objectives.objective import Objective
from outcrop.stages.nn.objectives.user_loss import UserLoss
from outcrop.stages.runtime.program.block import Block
from outcrop.stages.runtime.program.pairs import SCORE_GRADIENTS, PairShape, ScorePairs
from outcrop.stages.runtime.program.program import TARGETS, Program
from outcrop.stages.runtime.program.row_ops import Add, Apply, Output

RESULT = "result"
GRADIENT = "gradient"  # names the pairs on the way back, which have it as their TARGETS
PAIR_WEIGHT = "weight of the scores"  # which no weight of a model is called
RUNS = {True: 100, False: 10}  # expected of a job that is differentiated, and of one that is not
# Of a result: itself, and the last one, which the caller may still hold. Then its gradient, and a loss's temporaries.
COPIES = {False: 2, True: 4}
INDEX_BYTES = 40  # for each of its nodes: their rows and order, and labels


@dataclass
class Exchange:
    """What the ops of the running job take from the caller. Programs outlive calls, so they look here."""

    order: np.ndarray = field(default_factory=lambda: np.empty(0))  # for each row in the program's order, the caller's
    gradient: Tensor = field(default_factory=lambda: torch.empty(0))
    loss: Any = None

    def give_gradient(self, block: Block, out: Tensor) -> None:
        assert block.rows
        out.copy_(self.gradient[self.order[block.rows.first :][: len(out)]])

    def take_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        values: Tensor = self.loss(outputs, labels)
        return values


@dataclass(frozen=True)
class Job:
    variant: Variant
    target: str | None
    differentiated: bool
    objective: Objective | None = field(compare=False)
    temporaries: int | None  # of its loss, for each row; None if it has none
    nodes: NodeSet = field(compare=False)

    @property
    def shapes(self) -> Shapes:
        return self.variant.shapes

    @property
    def trained(self) -> tuple[str, ...]:
        """Name the weights that get a gradient."""
        return self.variant.trained * self.differentiated

    @property
    def signature(self) -> list[Any]:
        """Return what it computes, as JSON that is the same in every process."""
        return [self.variant.keys, self.shapes, self.trained, self.differentiated, self.temporaries]

    @property
    def host_bytes(self) -> int:
        """Return what the caller's side of it takes."""
        results = 0 if self.objective else 4 * self.variant.width * COPIES[self.differentiated]
        return self.nodes.count * (results + INDEX_BYTES)

    def program(self, name: str, flow: Flow, exchange: Exchange, recompute: bool) -> Program:
        width, domain = self.variant.width, flow.outputs[LOGITS].domain
        program = Program(name, self.target, RUNS[self.differentiated], self.differentiated, self.nodes.count, domain)
        forward, gradient = add_forward(flow, program, set(self.variant.trained), recompute), GRADIENT
        if self.objective:
            inputs = forward.logits, program.constant(TARGETS, self.objective.target_width, domain)
            loss = UserLoss(exchange.take_loss, "given to `mean_loss`", self.temporaries or 0)
            program.add(Loss(inputs, gradient if self.differentiated else None, self.objective, loss), 0, width)
        else:
            program.results = (program.add(Output((forward.logits,), RESULT), 0, width),)
        if self.differentiated and not self.objective:
            program.barrier()
            program.pause = len(program.ops)
            program.add(Apply((), gradient, partial(Exchange.give_gradient, exchange), width), 0, width, domain=domain)
        if self.differentiated:
            forward.backward(gradient)
        return program


class GivenWeight(Decoder):
    """Its weight is the caller's, and no part of the model."""

    @property
    def weight(self) -> str | None:
        return super().weight and PAIR_WEIGHT


@dataclass(frozen=True)
class PairJob(Job):
    decoder: GivenWeight
    trains_weight: bool
    most_pairs: int

    @property
    def shapes(self) -> Shapes:
        own = {PAIR_WEIGHT: (self.decoder.rows, self.variant.width)} if self.decoder.weight else {}
        return {**self.variant.shapes, **own}

    @property
    def trained(self) -> tuple[str, ...]:
        return (*super().trained, *[PAIR_WEIGHT] * self.trains_weight)

    @property
    def host_bytes(self) -> int:
        return self.most_pairs * (4 * COPIES[self.differentiated] + INDEX_BYTES)

    def program(self, name: str, flow: Flow, exchange: Exchange, recompute: bool) -> Program:
        program = Program(name, None, RUNS[self.differentiated], self.differentiated)
        forward = add_forward(flow, program, set(self.variant.trained), recompute)
        op = ScorePairs(forward.ends, None, self.decoder, PairShape(RESULT, self.most_pairs, lasting=False))
        program.add_pairs(op)
        if self.differentiated:
            program.pause = len(program.ops)
            pairs, head = replace(op.pairs, name=GRADIENT, targets=1), Add((TARGETS,), SCORE_GRADIENTS)
            back = replace(op, pairs=pairs, head=head, trained=(PAIR_WEIGHT,) * self.trains_weight)
            forward.backward(*program.add_pairs(back))
        return program

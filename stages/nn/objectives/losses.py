"""The ops that end a program: the losses, whose output is their gradient, and the count of right answers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from outcrop.stages.graph.facts import LABEL_BITS
from outcrop.stages.nn.objectives.objective import Objective
from outcrop.stages.runtime.program.op import Memory, Op, Widths

if TYPE_CHECKING:
    from torch import Tensor

    from outcrop.stages.nn.objectives.user_loss import UserLoss
    from outcrop.stages.runtime.program.block import Block

# Temporaries for each output. A plan does not import a user's loss, so it allows this many. A focal loss takes less.
USUAL_USER_TEMPORARIES = 24


@dataclass(frozen=True)
class CrossEntropy(Op):
    """Total the mean loss over the target nodes; the output is its gradient."""

    exact = True

    def run(self, block: Block) -> None:
        logits, gradient, scale = block[self.inputs[0]], block[self.output], 1 / block.target_count
        block.totals.append(block.device.cross_entropy(logits, block.labels, block.nodes, scale, gradient))


@dataclass(frozen=True)
class CountCorrect(Op):
    """Total the target nodes whose largest logit is their label's."""

    exact = True

    def run(self, block: Block) -> None:
        block.totals.append(block.device.count_correct(block[self.inputs[0]], block.labels, block.nodes))


@dataclass(frozen=True)
class Loss(Op):
    """From (logits, TARGETS), total the mean loss over the target nodes; the output is its gradient.

    The loss is the task's own, or else `user_loss`, which holds any callable. That alone may go without an output.
    """

    objective: Objective
    user_loss: UserLoss | None = None

    exact = True

    def memory(self, width: Widths) -> Memory:
        outputs = max(width(self.inputs[0]), self.objective.outputs)
        if not self.objective.has_user_loss:
            return Memory(5 * outputs + 3 * LABEL_BITS)
        own = self.user_loss.temporaries if self.user_loss else USUAL_USER_TEMPORARIES * outputs
        return Memory(2 * outputs + 3 * LABEL_BITS + own)

    def run(self, block: Block) -> None:
        self._add_terms(block, block[self.inputs[0]], block[self.inputs[1]], block.get(self.output))

    def _add_terms(self, block: Block, logits: Tensor, targets: Tensor, gradient: Tensor | None) -> None:
        import torch

        truth, nodes = self.objective.expand(targets), len(block.merged.groups) if block.merged else block.target_count
        if self.user_loss:
            labels, scale = truth[:, 0] if self.objective.task == "multiclass" else truth, 1 / nodes
            losses, *found = self.user_loss.evaluate(logits, labels, gradient is not None)
            if gradient is not None:
                gradient.copy_(found[0]).mul_(scale)
        else:
            assert gradient is not None and not self.objective.has_user_loss, "only a plan goes without the function"
            losses = self._task_losses(logits, truth, block.class_weights, gradient)
            gradient.mul_(scale := 1 / (nodes * losses.shape[1]))
        block.totals.append(losses.sum(dtype=torch.float64).mul_(scale))

    def _task_losses(self, logits: Tensor, truth: Tensor, weights: Tensor | None, gradient: Tensor) -> Tensor:
        """Return the terms, of shape (rows, 1) or (rows, outputs), and write the gradient of their sum."""
        import torch

        task = self.objective.task
        if task == "multiclass":
            losses = -torch.log_softmax(logits, 1, out=gradient).gather(1, truth)
            gradient.exp_().scatter_add_(1, truth, torch.full_like(losses, -1))
        elif task == "regression":
            losses = torch.sub(logits, truth, out=gradient).square()
            gradient.mul_(2)
        else:
            losses = torch.nn.functional.binary_cross_entropy_with_logits(logits, truth, reduction="none")
            torch.sigmoid(logits, out=gradient).sub_(truth)
        if weights is not None:
            weights = weights[truth] if task == "multiclass" else torch.where(truth > 0, weights[1], weights[0])
            losses.mul_(weights)
            gradient.mul_(weights)
        return losses


@dataclass(frozen=True)
class MergedLoss(Loss):
    """The loss on a graph of merged nodes: one term for each original training node, from its group's logits."""

    def memory(self, width: Widths) -> Memory:
        return Memory(super().memory(width).temporaries + 2 * self.objective.outputs + self.objective.target_width + 4)

    def run(self, block: Block) -> None:
        import torch

        merged, rows, logits, gradient = block.merged, block.rows, block[self.inputs[0]], block[self.output].zero_()
        assert merged and rows
        for span in merged.spans(rows.first, rows.count, rows.high - rows.low):
            groups = block.device.place(torch.from_numpy(merged.groups[span] - rows.first))
            own = logits.index_select(0, groups)
            shares = torch.empty_like(own)
            self._add_terms(block, own, block.device.place(torch.from_numpy(merged.values[span])), shares)
            gradient.index_add_(0, groups, shares)

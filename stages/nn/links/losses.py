"""The losses of link prediction, as heads of the pair op. A gap scores −∞, and so adds nothing to any of them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from outcrop.stages.runtime.program.op import Memory, Op, Widths

if TYPE_CHECKING:
    from torch import Tensor

    from outcrop.stages.runtime.program.block import Block

LinkLossName = Literal["bce", "bpr", "softmax"]


@dataclass(frozen=True)
class LinkLoss(Op):
    """Total the mean loss; the output is its gradient. With p a positive's score and n its negatives':

    bce      softplus(−p) and each softplus(n), over all pairs
    bpr      softplus(n − p), over all negatives
    softmax  log(exp p + Σ exp n) − p, over all positives
    """

    name: LinkLossName
    group: int  # a positive and its negatives
    negatives: int = 0  # where the pairs are in no groups: so many come first, and the rest are positives

    def memory(self, width: Widths) -> Memory:
        return Memory(4)

    def run(self, block: Block) -> None:
        import torch

        scores, gradient = (block[name].view(-1, self.group) for name in (self.inputs[0], self.output))
        loss = {"bce": self._bce, "bpr": self._bpr, "softmax": self._softmax}[self.name]
        terms, each = loss(block, scores, gradient)
        gradient.mul_(scale := 1 / (block.target_count // self.group * each))
        block.totals.append(terms.sum(dtype=torch.float64).mul_(scale))

    # Each writes the gradient of its terms' sum, and returns the terms and how many of them a group has.

    def _bce(self, block: Block, scores: Tensor, gradient: Tensor) -> tuple[Tensor, int]:
        from torch.nn.functional import softplus

        assert block.rows
        positives = gradient[max(0, self.negatives - block.rows.first) :, 0]
        gradient.copy_(scores)
        positives.neg_()
        terms = softplus(gradient)
        gradient.sigmoid_()
        positives.neg_()
        return terms, self.group

    def _bpr(self, block: Block, scores: Tensor, gradient: Tensor) -> tuple[Tensor, int]:
        from torch.nn.functional import softplus

        terms = softplus(margins := scores[:, 1:] - scores[:, :1])
        gradient[:, 1:] = margins.sigmoid_()
        gradient[:, 0] = margins.sum(1).neg_()
        return terms, self.group - 1

    def _softmax(self, block: Block, scores: Tensor, gradient: Tensor) -> tuple[Tensor, int]:
        import torch

        terms = -torch.log_softmax(scores, 1, out=gradient)[:, 0]
        gradient.exp_()[:, 0].sub_(1)
        return terms, 1

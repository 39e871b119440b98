"""What a task asks of a model: how many outputs, which labels, and the loss.

A plain multiclass task reads the labels as one number for each node. Every other reads the activation TARGETS: a class
number, some numbers, or a bit for each label, 16 to a value.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.sizes import KIB, MIB, ceil_div
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.runtime.program.ops import Step

if TYPE_CHECKING:
    from torch import Tensor

    from outcrop.stages.runtime.program.block import Block

Task = Literal["multiclass", "binary", "multilabel", "regression"]
Metric = Literal["accuracy", "roc_auc", "f1_micro", "f1_macro", "rmse", "mae"]
DEFAULT_METRICS: dict[Task, Metric] = {
    "multiclass": "accuracy",
    "binary": "roc_auc",
    "multilabel": "f1_micro",
    "regression": "rmse",
}
ERRORS = ("rmse", "mae")  # for regression, and lower is better
TARGETS = "targets"
BITS = 16
LEAST_SCORING_ROOM = 512 * KIB
TARGET_BYTES_PER_NODE = 24  # to put them in partition order


@dataclass(frozen=True)
class Objective:
    task: Task
    metric: Metric
    balanced: bool
    graph: GraphFacts

    @property
    def outputs(self) -> int:
        one = self.task == "binary" or (self.task == "regression" and self.graph.labels == "classes")
        return 1 if one else self.graph.classes

    @property
    def target_width(self) -> int:
        return {"lists": ceil_div(self.graph.classes, BITS), "numbers": self.graph.classes}.get(self.graph.labels, 1)

    @property
    def plain_loss(self) -> bool:
        return self.task == "multiclass" and not self.balanced and not self.graph.members

    @property
    def plain_score(self) -> bool:
        return self.task == "multiclass" and self.metric == "accuracy" and not self.graph.members

    def scoring_room(self, free: int) -> int:
        """Return the bytes for scoring on the host, besides `ranking_bytes`."""
        useful = min(
            128 * max(self.graph.val, self.graph.test) * self.outputs, (64 if self.metric == "roc_auc" else 4) * MIB
        )
        return 0 if self.plain_score else max(LEAST_SCORING_ROOM, min(useful, free // 16))

    @property
    def ranking_bytes(self) -> int:
        """Only `roc_auc` keeps anything of each node: one column's keys."""
        return 8 * max(self.graph.val, self.graph.test) * (self.metric == "roc_auc")

    @property
    def member_bytes(self) -> int:
        """In a graph of groups, each original node of a split has its group and its TARGETS in memory."""
        graph = self.graph
        return 4 * (1 + self.target_width) * (graph.train + graph.val + graph.test) * bool(graph.members)

    def check(self) -> None:
        """Refuse labels that do not suit the task."""
        kind, classes = self.graph.labels, self.graph.classes
        if kind == "none":
            raise InputError("the graph has no labels. Give `labels`, or a `label` column in `nodes`, to ingest.")
        if kind == "numbers" and self.task != "regression":
            raise InputError(
                "the labels are not whole numbers, are too many for classes, or are several columns with more than "
                "0 and 1 in them. Set `task: regression`, or mend them."
            )
        if kind == "lists" and self.task in ("multiclass", "binary"):
            raise InputError(
                "the nodes have several labels, joined by ';' or as a matrix. Set `task: multilabel`, or give one "
                "class for each node. If rows of zeros mean no label, give ingest `unlabelled: [0]`."
            )
        if self.task == "binary" and classes != 2:
            advice = "Set `task: multiclass`." if classes > 2 else "If -1 is a class, give ingest `unlabelled: []`."
            raise InputError(f"`task: binary` needs two classes, and the graph has {classes:,}. {advice}")

    def expand(self, targets: Tensor) -> Tensor:
        """Return TARGETS with a column for each output; for multiclass, the class numbers."""
        if self.graph.labels == "lists":
            shifts = _counting(targets, BITS).int()
            return ((targets.int()[:, :, None] >> shifts) & 1).flatten(1)[:, : self.outputs].float()
        if self.task == "multilabel":
            return (targets == _counting(targets, self.outputs)).float()
        return targets.long() if self.task == "multiclass" else targets


def _counting(like: Tensor, count: int) -> Tensor:
    return like.new_ones(count).cumsum(0).sub_(1)


@dataclass(frozen=True)
class Loss(Step):
    """From (logits, TARGETS), total the mean loss over the target nodes; the output is its gradient."""

    objective: Objective

    exact = True

    def temporaries(self) -> int:
        return 5 * self.objective.outputs + 3 * BITS

    def run(self, block: Block) -> None:
        self._add_terms(block, block[self.inputs[0]], block[self.inputs[1]], block[self.output])

    def _add_terms(self, block: Block, logits: Tensor, targets: Tensor, gradient: Tensor) -> None:
        import torch

        truth, task, weights = self.objective.expand(targets), self.objective.task, block.class_weights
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
        scale = 1 / (self.objective.graph.train * losses.shape[1])
        gradient.mul_(scale)
        block.totals.append(losses.sum(dtype=torch.float64).mul_(scale))


@dataclass(frozen=True)
class MemberLoss(Loss):
    """From the groups' logits alone: one term for each original training node, on its group's row."""

    def temporaries(self) -> int:
        return super().temporaries() + 2 * self.objective.outputs + self.objective.target_width + 4

    def run(self, block: Block) -> None:
        import torch

        members, rows, logits, gradient = block.members, block.rows, block[self.inputs[0]], block[self.output].zero_()
        assert members and rows
        for span in members.spans(rows.first, rows.count, rows.high - rows.low):
            groups = block.device.place(torch.from_numpy(members.groups[span] - rows.first))
            own = logits.index_select(0, groups)
            shares = torch.empty_like(own)
            self._add_terms(block, own, block.device.place(torch.from_numpy(members.values[span])), shares)
            gradient.index_add_(0, groups, shares)

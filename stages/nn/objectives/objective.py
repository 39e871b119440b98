"""What a task asks of a model: how many outputs, which labels, and the loss.

An unweighted multiclass loss, and accuracy, have fused kernels that read one label for each node. Everything else reads
the activation TARGETS: a class number, some numbers, or a bit for each label, 16 to a value.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from outcrop.pipeline.base.sizes import KIB, MIB
from outcrop.pipeline.memory.budget import LEAST_ROOM
from outcrop.pipeline.stage import Estimate, InputError
from outcrop.stages.graph.facts import LABEL_BITS, GraphFacts

if TYPE_CHECKING:
    from torch import Tensor


Task = Literal["multiclass", "binary", "multilabel", "regression"]
Metric = Literal["accuracy", "roc_auc", "average_precision", "f1_micro", "f1_macro", "rmse", "mae"]


class MetricTraits(NamedTuple):
    tasks: tuple[Task, ...] = ("multiclass", "binary", "multilabel")  # that it can score
    lower_is_better: bool = False
    ranks: bool = False  # it needs all scores in order, and so keeps a key for each node


METRICS: dict[str, MetricTraits] = {
    "accuracy": MetricTraits(),
    "roc_auc": MetricTraits(ranks=True),
    "average_precision": MetricTraits(ranks=True),
    "f1_micro": MetricTraits(),
    "f1_macro": MetricTraits(),
    "rmse": MetricTraits(("regression",), lower_is_better=True),
    "mae": MetricTraits(("regression",), lower_is_better=True),
}
DEFAULT_METRICS: dict[Task, Metric] = {
    "multiclass": "accuracy",
    "binary": "roc_auc",
    "multilabel": "f1_micro",
    "regression": "rmse",
}
LEAST_SCORING_ROOM = 512 * KIB
TARGET_BYTES_PER_NODE = 24  # to put them in partition order


@dataclass(frozen=True)
class Objective:
    task: Task
    metric: Metric
    balanced: bool
    graph: GraphFacts
    has_user_loss: bool = False  # a user's function takes the place of the task's loss

    @property
    def outputs(self) -> int:
        one = self.task == "binary" or (self.task == "regression" and self.graph.labels == "classes")
        return 1 if one else self.graph.classes

    @property
    def target_width(self) -> int:
        return self.graph.target_width

    @property
    def fused_loss(self) -> bool:
        return self.task == "multiclass" and not (self.balanced or self.has_user_loss or self.graph.members)

    @property
    def fused_score(self) -> bool:
        return self.task == "multiclass" and self.metric == "accuracy" and not self.graph.members

    def scoring_room(self, free: int) -> int:
        """Return the bytes for scoring on the host, besides `ranking_bytes`."""
        most = (64 if METRICS[self.metric].ranks else 4) * MIB
        useful = min(128 * max(self.graph.val, self.graph.test) * self.outputs, most)
        return 0 if self.fused_score else max(LEAST_SCORING_ROOM, min(useful, free // 16))

    @property
    def ranking_bytes(self) -> int:
        """Return the bytes for the keys of one column of scores, if the metric ranks them."""
        return 8 * max(self.graph.val, self.graph.test) * METRICS[self.metric].ranks

    @property
    def merged_bytes(self) -> int:
        """In a graph of groups, each original node of a split has its group and its TARGETS in memory."""
        graph = self.graph
        return 4 * (1 + self.target_width) * (graph.train + graph.val + graph.test) * bool(graph.members)

    def added_to(self, estimate: Estimate, buffers: int) -> Estimate:
        """Add the memory for ordering the labels and for scoring."""
        if self.fused_score and self.fused_loss:
            return estimate
        graph = self.graph
        held = 0 if graph.guessed else self.ranking_bytes + self.merged_bytes
        ordering = 0 if graph.guessed else graph.original_nodes * TARGET_BYTES_PER_NODE + self.merged_bytes
        least = max(estimate.least_buffers + LEAST_SCORING_ROOM + held, ordering + LEAST_ROOM)
        used = min(buffers, estimate.buffers + self.scoring_room(buffers) + held)
        return replace(estimate, least_buffers=least, buffers=used)

    def check(self) -> None:
        """Refuse labels that do not suit the task."""
        kind, classes = self.graph.labels, self.graph.classes
        if kind == "none":
            what = f"the node type {self.graph.name!r}" if self.graph.name else "the graph"
            raise InputError(f"{what} has no labels. Give `labels`, or a `label` column in `nodes`, to ingest.")
        if kind == "numbers" and self.task != "regression":
            raise InputError(
                "the labels are not whole numbers, are too many for classes, or are several columns with more than "
                "0 and 1 in them. Set `task: regression`, or mend them."
            )
        if kind == "lists" and self.task in ("multiclass", "binary"):
            raise InputError(
                "the rows have several labels, joined by ';' or as a matrix. Set `task: multilabel`, or give one "
                "class for each row. If rows of zeros mean no label, give ingest `unlabelled: [0]`."
            )
        if self.task == "binary" and classes != 2:
            advice = "Set `task: multiclass`." if classes > 2 else "If -1 is a class, give ingest `unlabelled: []`."
            raise InputError(f"`task: binary` needs two classes, and the graph has {classes:,}. {advice}")

    def expand(self, targets: Tensor) -> Tensor:
        """Return TARGETS with a column for each output; for multiclass, the class numbers."""
        if self.graph.labels == "lists":
            shifts = _counting(targets, LABEL_BITS).int()
            return ((targets.int()[:, :, None] >> shifts) & 1).flatten(1)[:, : self.outputs].float()
        if self.task == "multilabel":
            return (targets == _counting(targets, self.outputs)).float()
        return targets.long() if self.task == "multiclass" else targets


def _counting(like: Tensor, count: int) -> Tensor:
    return like.new_ones(count).cumsum(0).sub_(1)

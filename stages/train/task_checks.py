"""Refuse keys of `train` that do not go with its task."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, get_args

from outcrop.pipeline.base.errors import suggest
from outcrop.stages.nn.links.losses import LinkLossName
from outcrop.stages.nn.objectives.link_metrics import (
    AREA_METRICS,
    DEFAULT_LINK_METRIC,
    LINK_METRICS,
    RANKING_METRICS,
    is_link_metric,
)
from outcrop.stages.nn.objectives.objective import METRICS

if TYPE_CHECKING:
    from outcrop.stages.train.train_keys import TrainKeys

LINK_LOSSES = get_args(LinkLossName)


def _either(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} or {names[-1]}"


def check_metric(name: str) -> None:
    if name in METRICS or is_link_metric(name):
        return
    if (kind := f"{name.partition('@')[0].lower()}@K") in LINK_METRICS:
        raise ValueError(f"{name!r} needs a whole number of at least 1 for K. Write it like {kind[:-1]}20")
    raise ValueError(f"{name!r} is no metric. {suggest(name, {*METRICS, *LINK_METRICS})[:-1]}")


def check_task(stage: "TrainKeys") -> None:
    link, pairs = stage.task == "link", "`task: link` and `level: edge`"
    if link and stage.level == "edge":
        raise ValueError("`level: edge` predicts the labels of edges, and `task: link` which exist. Remove one of them")
    for key, given, allowed, owner in (
        ("decoder", stage.decoder, stage.scores_pairs, pairs),
        ("negatives", stage.negatives != 1, link, "`task: link`"),
        ("candidates", stage.candidates, link, "`task: link`"),
        (f"loss: {stage.loss}", stage.loss in LINK_LOSSES, link, "`task: link`"),
        ("class_weight", stage.class_weight, not link, "tasks with labels"),
        ("target", stage.node_type, not stage.scores_pairs, "tasks on nodes, and `split_edges` names the edge type"),
    ):
        if given and not allowed:
            raise ValueError(f"`{key}` is for {owner}. Remove it, or change the task")
    if link and stage.loss and stage.loss not in LINK_LOSSES:
        raise ValueError(f"`loss` is {stage.loss!r}, which is none for links. {suggest(stage.loss, LINK_LOSSES)[:-1]}")
    fitting = list(LINK_METRICS) if link else [name for name, traits in METRICS.items() if stage.task in traits.tasks]
    if stage.metric and not (is_link_metric(stage.metric) if link else stage.metric in fitting):
        task = f"a {stage.task} task"
        raise ValueError(f"`metric: {stage.metric}` does not score {task}. Use {_either(fitting)}, or set `task`")
    if stage.candidates and (stage.metric or DEFAULT_LINK_METRIC) in AREA_METRICS:
        raise ValueError(f"`candidates` is for a metric that ranks. Remove it, or use {_either(RANKING_METRICS)}")
    if stage.task == "regression" and stage.class_weight:
        raise ValueError("a regression task has no classes to weigh. Remove `class_weight`")

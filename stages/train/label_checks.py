"""Refuse labels and splits that training could learn nothing from, or could not stop by."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from outcrop.pipeline.base.sizes import KIB
from outcrop.pipeline.stage import InputError, Result
from outcrop.stages.graph.facts import SPLITS, GraphFacts

if TYPE_CHECKING:
    from outcrop.stages.train import Train

BATCH_BYTES = 128 * KIB


def training_labels(graph: Result) -> Iterator[np.ndarray]:
    """Yield batches of the training nodes' class numbers, or of their rows of `targets`."""
    splits = graph.cold("split").batches()
    first, split = next(splits)
    for low, labels in graph.cold("labels").batches():
        if low == first + len(split):  # a chunk of `split` spans whole chunks of `labels`
            first, split = next(splits)
        training = (split[low - first :][: len(labels)] & SPLITS["train"] > 0) & (labels >= 0)
        if graph.facts["labels"] == "classes":
            yield labels[training]
        elif training.any():
            targets = graph.raw("targets")
            for batch in targets.batches(max(1, BATCH_BYTES // targets.row_bytes), low, low + len(labels)):
                yield batch[training[: len(batch)]]
                training = training[len(batch) :]


def _only_label(graph: Result) -> np.ndarray | None:
    """Return the label of the training nodes, if they all have the same."""
    first = None
    for batch in filter(len, training_labels(graph)):
        first = batch[:1].copy() if first is None else first
        if (batch != first).any():
            return None
    return first


def check_supervision(stage: "Train", source: Result) -> None:
    graph = GraphFacts(**source.facts)
    if not graph.train:
        raise InputError("there are no training nodes with a label. Mark some as train, in `split` or its column.")
    if stage.patience and not graph.val:
        raise InputError(
            "`patience` stops by the validation score, and there are no validation nodes with a label. Mark some as "
            "val, in `split` or its column, or remove `patience`."
        )
    only_scores = stage.init and not stage.epochs
    if not only_scores and (label := _only_label(source)) is not None:
        named, advice = "the same labels", "Put nodes of other labels among them, in `split` or its column."
        if graph.labels == "classes":
            named = f"the label {source.cold('classes').item(label[0])!r}"
        if graph.labels == "classes" and graph.classes == 1:
            advice = "Check the column in `nodes.label`. If a value such as -1 is a class, write `unlabelled: []`."
        raise InputError(f"all {graph.train:,} training node(s) have {named}, so there is nothing to learn. {advice}")

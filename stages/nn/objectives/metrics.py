"""The metrics, as scikit-learn defines them, added up over blocks of rows. `objective.METRICS` lists them."""

import math
from pathlib import Path

import numpy as np
import torch

from outcrop.pipeline.base.sizes import ranges
from outcrop.stages.nn.objectives.objective import METRICS, Objective
from outcrop.stages.nn.objectives.ranking import Ranking

BYTES_PER_VALUE = 64


class Scorer:
    """Takes rows of logits with TARGETS beside them, and holds `room` bytes and the objective's `ranking_bytes`."""

    def __init__(self, objective: Objective, folder: Path, room: int) -> None:
        self._objective, self._size = objective, max(1, room // 2 // (BYTES_PER_VALUE * objective.outputs))
        self._rows = self._right = 0
        self._finite = True
        self._sums = np.zeros((3, objective.outputs))  # errors; or the nodes that are hits, predicted and true
        self._ranking = Ranking(objective.outputs, folder, room // 2) if METRICS[objective.metric].ranks else None

    def add(self, rows: np.ndarray) -> None:
        outputs = self._objective.outputs
        for low, high in ranges(0, len(rows), self._size):
            truth = self._objective.expand(torch.from_numpy(rows[low:high, outputs:])).numpy()
            self._add(rows[low:high, :outputs], truth)

    def _add(self, logits: np.ndarray, truth: np.ndarray) -> None:
        self._rows += len(logits)
        self._finite &= bool(np.isfinite(logits).all())
        metric, multiclass = self._objective.metric, self._objective.task == "multiclass"
        if self._objective.task == "regression":
            errors = np.abs(logits.astype(np.float64) - truth)
            self._sums[0] += (errors**2 if metric == "rmse" else errors).sum(0)
            return
        columns = np.arange(logits.shape[1])
        true = truth == columns if multiclass else truth > 0
        if self._ranking:
            self._ranking.add(_log_odds(logits) if multiclass else logits, true)
            return
        predicted = logits.argmax(1)[:, None] == columns if multiclass else logits > 0
        self._right += int(np.count_nonzero((predicted == true).all(1)))
        self._sums += [np.count_nonzero(flags, axis=0) for flags in (predicted & true, predicted, true)]

    def score(self) -> float | None:
        """Return NaN if a logit was not finite, and None if the labels leave the metric undefined."""
        metric, task = self._objective.metric, self._objective.task
        if not self._finite:
            return math.nan
        if self._ranking:
            return self._ranking.mean(metric)
        if task == "regression":
            means = self._sums[0] / self._rows
            return float(np.mean(np.sqrt(means) if metric == "rmse" else means))
        if metric == "accuracy":
            return self._right / self._rows
        hits, predicted, true = self._sums
        if task == "binary":  # the other class counts too
            misses = predicted + true - 2 * hits
            hits, predicted, true = (
                np.append(each, self._rows - rest)
                for each, rest in ((hits, hits + misses), (predicted, predicted), (true, true))
            )
        sizes = predicted + true
        if metric == "f1_micro":
            return float(2 * hits.sum() / max(1, sizes.sum()))
        scores = 2 * hits / sizes.clip(1)
        return float(np.mean(scores if task == "multilabel" else scores[sizes > 0]))


def _log_odds(logits: np.ndarray) -> np.ndarray:
    """Rank as the softmax does, without its ties near 1 in float32."""
    logs = torch.log_softmax(torch.from_numpy(logits).double(), 1)
    return (logs - torch.log(-torch.expm1(logs))).float().numpy()

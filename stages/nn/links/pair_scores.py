"""The metrics of link prediction that are found from the scores of listed pairs, as those arrive in order."""

import math
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.sizes import ranges
from outcrop.stages.nn.objectives.ranking import Ranking
from outcrop.stages.nn.retrieval.metrics import rank_values


class AgainstNegatives:
    """For a list that has some negatives, and then the positives."""

    def __init__(self, negatives: int) -> None:
        self._left, self._finite = negatives, True

    def add(self, rows: np.ndarray) -> None:
        self._finite &= bool(np.isfinite(rows).all())
        count = min(self._left, len(rows))
        self._left -= count
        for scores, positive in ((rows[:count], False), (rows[count:], True)):
            self._add(scores, positive)

    def score(self) -> float | None:
        return self._score() if self._finite else math.nan

    def _add(self, scores: np.ndarray, positive: bool) -> None:
        raise NotImplementedError

    def _score(self) -> float | None:
        raise NotImplementedError


class Area(AgainstNegatives):
    """ROC AUC or average precision. It holds `room` bytes, and a key for each pair."""

    def __init__(self, negatives: int, metric: str, folder: Path, room: int) -> None:
        super().__init__(negatives)
        self._metric, self._ranking, self._size = metric, Ranking(1, folder, room // 2), room // 128

    def _add(self, scores: np.ndarray, positive: bool) -> None:
        for low, high in ranges(0, len(scores), self._size):
            self._ranking.add(scores[low:high], np.array(positive))

    def _score(self) -> float | None:
        return self._ranking.mean(self._metric)


class PoolHits(AgainstNegatives):
    """OGB's hits@K: the share of positives that score above the K-th best negative, or 1 if there are fewer."""

    def __init__(self, negatives: int, k: int) -> None:
        super().__init__(negatives)
        self._k, self._best, self._hits, self._positives = k, np.empty(0, np.float32), 0, 0

    def _add(self, scores: np.ndarray, positive: bool) -> None:
        if positive:
            self._hits += int(np.count_nonzero(scores > (self._best[0] if len(self._best) == self._k else -np.inf)))
            self._positives += len(scores)
        elif len(scores):
            self._best = np.sort(np.append(self._best, scores))[-self._k :]

    def _score(self) -> float:
        return self._hits / self._positives


class AmongCandidates:
    """For a list in which each positive is followed by its candidates. A second column weighs the positives.

    A rank is the mean of the best and the worst that ties allow, as in OGB's MRR evaluator.
    """

    def __init__(self, group: int, metric: str) -> None:
        self._group, self._metric, self._total, self._weight = group, metric, 0.0, 0.0

    def add(self, rows: np.ndarray) -> None:
        scores = rows[:, 0].reshape(-1, self._group)
        own, others = scores[:, :1], scores[:, 1:]
        ranks = 1 + (np.count_nonzero(others > own, axis=1) + np.count_nonzero(others >= own, axis=1)) / 2
        gains = rank_values(self._metric, ranks)
        weights = rows[:: self._group, 1] if rows.shape[1] > 1 else np.ones(len(ranks))
        self._total += float(gains @ weights) if np.isfinite(own).all() and (others < np.inf).all() else math.nan
        self._weight += float(weights.sum(dtype=np.float64))

    def score(self) -> float:
        return self._total / self._weight

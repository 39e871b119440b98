"""From cells to words, and from words to features: gaps become 0 and set their flag, and categories become one-hot."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numba import boolean, float32, int64

from outcrop.pipeline.base.progress import note
from outcrop.pipeline.stage import InputError
from outcrop.stages.graph.jit.decorators import given, kernel
from outcrop.stages.ingest.encoding.column_values import ColumnValues
from outcrop.stages.ingest.encoding.treatments import Raw, Treatment


class WordWriter:
    """Turns batches of some columns into words, and counts the values for which the fitting made no feature."""

    def __init__(self, treatments: Sequence[Treatment]) -> None:
        self._treatments, self._gaps, self._unseen = treatments, [0] * len(treatments), [0] * len(treatments)
        self.width = sum(each.word_count for each in treatments)

    def words(self, batch: Sequence[ColumnValues]) -> np.ndarray:
        rows, start = np.empty((len(batch[0]), self.width), np.float32), 0
        for at, (treatment, values) in enumerate(zip(self._treatments, batch, strict=True)):
            words, unseen = treatment.coded(values)
            if isinstance(treatment, Raw) and (huge := (np.abs(words) > np.finfo(np.float32).max).any(1)).any():
                raise InputError(f"{values.place(int(huge.argmax()))}: it does not fit float32. Remove its `raw`.")
            rows[:, start : (start := start + words.shape[1])] = words
            self._gaps[at] += 0 if treatment.flagged else int(np.isnan(words[:, 0]).sum())
            self._unseen[at] += unseen
        return rows

    def note_novelties(self) -> None:
        for treatment, gaps, unseen in zip(self._treatments, self._gaps, self._unseen, strict=True):
            counts = [f"{count:,} {what}" for count, what in ((gaps, "gap(s)"), (unseen, "new value(s)")) if count]
            if counts:
                note(f"{treatment.column!r} has {' and '.join(counts)}, unlike where it was fitted; they become zeros")


@dataclass(frozen=True)
class Expansion:
    """Where each word goes."""

    features: np.ndarray  # its feature, or the first of its category's
    flags: np.ndarray  # the feature that marks its gaps, or -1
    one_hot: np.ndarray

    @classmethod
    def of(cls, treatments: Sequence[Treatment], starts: Sequence[int]) -> "Expansion":
        """`starts` has each treatment's first feature."""
        words = [
            (start + word, start + len(each.names) - 1 if each.flagged else -1, each.one_hot)
            for each, start in zip(treatments, starts, strict=True)
            for word in range(each.word_count)
        ]
        features, flags, one_hot = np.array(words, np.int64).T.copy()
        return cls(features, flags, one_hot.astype(bool))

    @classmethod
    def of_copy(cls, start: int, width: int) -> "Expansion":
        return cls(np.arange(start, start + width), np.full(width, -1), np.zeros(width, bool))

    def fill(self, words: np.ndarray, out: np.ndarray) -> None:
        """Set these words' features in `out`, which starts as zeros."""
        _expand(words, self.features, self.flags, self.one_hot, out)


@kernel(given(float32, 2), given(int64), given(int64), given(boolean), float32[:, ::1])
def _expand(words: np.ndarray, features: np.ndarray, flags: np.ndarray, one_hot: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(words)):
        for at in range(len(features)):
            word = words[row, at]
            if word != word:
                if flags[at] >= 0:
                    out[row, flags[at]] = 1
            elif not one_hot[at]:
                out[row, features[at]] = word
            elif word >= 0:
                out[row, features[at] + int(word)] = 1

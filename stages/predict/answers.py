"""Turn a model's outputs into what `predict` stores: predictions, and any logits and probabilities."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.sizes import ranges
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.stages.predict import Predict

Forms = dict[str, Callable[[np.ndarray], np.ndarray]]  # what makes an array's rows of the outputs, by its name
TEMPORARIES = 4  # copies of the outputs that a form holds at most


def forms_of(stage: Predict, task: str) -> Forms:
    forms: Forms = {"predictions": partial(_predictions, task)}
    if stage.logits and task != "link":
        forms["logits"] = np.asarray
    if stage.probabilities:
        forms["probabilities"] = partial(_probabilities, task)
    return forms


class Answers:
    """Spills each form of the outputs as they come, while those are in cache. It takes `room` bytes."""

    def __init__(self, forms: Forms, width: int, folder: Path, room: int) -> None:
        empty = {name: form(np.empty((0, width), np.float32)) for name, form in forms.items()}
        share = room * 3 // 4 // len(forms)
        self._spools = {name: Spool(folder, each.dtype, share, each.shape[1:]) for name, each in empty.items()}
        self._forms, self._batch = forms, max(1, room // 4 // (TEMPORARIES * 4 * (width + 2)))

    def append(self, outputs: np.ndarray) -> None:
        for low, high in ranges(0, len(outputs), self._batch):
            for name, form in self._forms.items():
                self._spools[name].append(form(outputs[low:high]))

    def close(self) -> dict[str, DiskArray]:
        return {name: spool.close() for name, spool in self._spools.items()}


def _predictions(task: str, logits: np.ndarray) -> np.ndarray:
    """Return class numbers; for multilabel, a bit for each label; and for regression and links, the outputs."""
    if task in ("regression", "link"):
        return logits
    if task == "multilabel":
        return np.packbits(logits > 0, 1, "little")
    return (logits[:, 0] > 0 if task == "binary" else logits.argmax(1)).astype(np.int32)


def _probabilities(task: str, logits: np.ndarray) -> np.ndarray:
    """Return the softmax of each row for multiclass, and otherwise the sigmoid, in forms that cannot overflow."""
    if task != "multiclass":
        return np.exp(-np.logaddexp(0, -logits))
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)

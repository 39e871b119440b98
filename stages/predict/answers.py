"""Turn a model's outputs into what `predict` stores: predictions, and any logits and probabilities."""

from functools import partial
from pathlib import Path

import numpy as np

from outcrop.pipeline.base.sizes import ceil_div
from outcrop.pipeline.memory.disk import DiskArray, Spool
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.predict import Predict

RAW = "regression", "link"  # the tasks whose predictions are the outputs themselves


def answers(stage: Predict, task: str, logits: DiskArray, tasks: Tasks) -> dict[str, DiskArray]:
    """Return them by the names of the result's arrays. `logits` is deleted unless it is among them."""
    found, width = {"logits": logits} if stage.logits and task != "link" else {}, logits.shape[1]
    found["predictions"] = logits
    if task not in RAW:
        choose = partial(_choose, task, logits, tasks.scratch)
        found["predictions"] = tasks.run_one("predicting", choose, fixed=8 * width, useful=logits.nbytes)
    if stage.probabilities:
        convert = partial(_probabilities, task, logits, tasks.scratch)
        found["probabilities"] = tasks.run_one("finding probabilities", convert, fixed=16 * width, useful=logits.nbytes)
    if logits not in found.values():
        logits.delete()
    return found


def _choose(task: str, logits: DiskArray, folder: Path, room: int) -> DiskArray:
    """Return class numbers; for multilabel, a bit for each label."""
    several = task == "multilabel"
    spool = Spool(folder, np.uint8 if several else np.int32, room // 4, (ceil_div(logits.shape[1], 8),) * several)
    for batch in logits.batches(max(1, room // (2 * logits.row_bytes + 32))):
        if several:
            spool.append(np.packbits(batch > 0, 1, "little"))
        else:
            spool.append(batch[:, 0] > 0 if task == "binary" else batch.argmax(1))
    return spool.close()


def _probabilities(task: str, logits: DiskArray, folder: Path, room: int) -> DiskArray:
    """Return the softmax of each row for multiclass, and otherwise the sigmoid, in forms that cannot overflow."""
    spool = Spool(folder, np.float32, room // 4, logits.shape[1:])
    for batch in logits.batches(max(1, room // (8 * logits.row_bytes + 32))):
        if task == "multiclass":
            powers = np.exp(batch - batch.max(1, keepdims=True))
            spool.append(powers / powers.sum(1, keepdims=True))
        else:
            spool.append(np.exp(-np.logaddexp(0, -batch)))
    return spool.close()

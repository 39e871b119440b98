"""Try a user's loss on a few rows before training: refuse one that blocks would change, and measure its memory."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from outcrop.stages.nn.core.peak import Peak
from outcrop.stages.nn.objectives.objective import Objective
from outcrop.stages.nn.objectives.user_loss import LossFunction, UserLoss

PIECES = (1, 5, 17)  # the rows of each, when the probe is split
ROWS = sum(PIECES)


def checked_loss(
    function: LossFunction,
    objective: Objective,
    name: str = "",
    examples: Tensor | None = None,
    width: int = 0,
    differentiated: bool = True,
) -> UserLoss:
    """`examples` are some rows of real labels, for a regression, whose function may take only certain numbers.

    `width` is that of the outputs, if it is not the objective's.
    """
    loss = UserLoss(function, name or getattr(function, "__name__", type(function).__name__))
    if isinstance(function, type) or not callable(function):
        found = "a class" if isinstance(function, type) else f"a {type(function).__name__}"
        raise loss.refusal(
            f"is {found}", 'Name a function `fn(outputs, labels)`, or an object like `MSELoss(reduction="none")`.'
        )
    outputs, labels = _draw_rows(objective, examples, width or objective.outputs)
    evaluate = partial(loss.evaluate, differentiated=differentiated)
    with Peak() as mode:
        whole = evaluate(outputs, labels)
    if not all(map(_agree, whole, evaluate(outputs, labels))):
        raise loss.refusal(
            "gives other values when it is called again on the same rows",
            "Remove its random draws and its state, since threads take the blocks in no fixed order.",
        )
    pieces = map(evaluate, outputs.split(list(PIECES)), labels.split(list(PIECES)))
    if not all(map(_agree, whole, map(torch.cat, zip(*pieces, strict=True)))):
        raise loss.refusal(
            "gives a row a value that depends on the other rows of its block, and so on the memory budget",
            "Use each row's own outputs and labels alone. Replace a sum, mean or count over rows by a constant, and "
            "do not divide by the number of rows: Outcrop takes the mean over the nodes.",
        )
    return replace(loss, temporaries=math.ceil(mode.bytes / (4 * ROWS)))


def _draw_rows(objective: Objective, examples: Tensor | None, width: int) -> tuple[Tensor, Tensor]:
    """The outputs lie between 0 and 1, where they serve as logits and as probabilities alike."""
    generator = torch.Generator().manual_seed(0)
    outputs, labels = (
        torch.rand(ROWS, each, generator=generator, dtype=torch.float32) * 0.9 + 0.05
        for each in (width, objective.outputs)
    )
    if examples is not None:
        return outputs, examples[torch.arange(ROWS) % len(examples)]
    if objective.task == "multiclass":  # from a few classes, since a count of each shows only if they repeat
        classes = torch.randperm(objective.outputs, generator=generator)[:8]
        return outputs, classes[torch.randint(len(classes), (ROWS,), generator=generator)]
    return outputs, labels if objective.task == "regression" else labels.round()


def _agree(first: Tensor, second: Tensor) -> bool:
    size = float(first.float().nan_to_num(0, 0, 0).abs().mean())
    return torch.allclose(first, second.to(first.dtype), 1e-4, 1e-4 * size, equal_nan=True)

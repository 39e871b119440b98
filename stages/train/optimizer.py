"""torch's optimisers, through their functional forms: the classes import the compiler, at 80 MiB and two seconds."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from outcrop.stages.runtime.program.workload import Weights

SGD_DEFAULTS: dict[str, Any] = {"momentum": 0, "dampening": 0, "nesterov": False, "maximize": False}
ADAM_DEFAULTS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}


class Optimizer:
    """Its moments and step counts live in `state`, which it fills in, and goes on from if they are there.

    With `fused`, a step is a few launches for all the weights together. `place` moves a tensor to their device.
    Tables are not among the weights: a program hands their blocks to `update_rows` before `step`.
    """

    def __init__(
        self,
        kind: str,
        weights: Weights,
        weight_decay: float | None,
        most_norm: float | None,
        state: Weights,
        fused: bool,
        place: Callable[[Tensor], Tensor],
    ) -> None:
        self._kind, self._weights, self._most_norm = kind, list(weights.values()), most_norm
        self._fused, self._lr, self._epoch = fused, 0.0, place(torch.zeros((), dtype=torch.float32))
        self._scale: Tensor | None = None  # that clipping gave this step's gradients
        self._decay = (0.01 if kind == "adamw" else 0.0) if weight_decay is None else weight_decay
        self.gradients = {name: torch.zeros_like(weight) for name, weight in weights.items()}

        def slot(key: str, zeros: torch.Tensor) -> torch.Tensor:
            state[key] = zeros.copy_(state[key]) if key in state else zeros
            return state[key]

        self._moments = [
            [slot(f"moment {order} of {name}", torch.zeros_like(weight)) for name, weight in weights.items()]
            for order in (() if kind == "sgd" else (1, 2))
        ]
        self._steps = [slot(f"steps of {name}", weight.new_zeros(())) for name, weight in weights.items()]

    def begin(self, epoch: int, lr: float) -> None:
        self._lr, self._scale = lr, None
        self._epoch.fill_(epoch)

    def clip(self, squares: Tensor | None = None) -> None:
        """Scale the gradients as `clip_grad_norm_` does. `squares` is the sum of those of the tables' gradients."""
        if not self._most_norm or self._scale is not None:
            return
        gradients = list(self.gradients.values())
        tables = [] if squares is None else [squares.sqrt().float()]
        self._scale = (self._most_norm / (torch.nn.utils.get_total_norm(gradients + tables) + 1e-6)).clamp(max=1)
        if gradients:
            torch._foreach_mul_(gradients, self._scale)

    def update_rows(self, gradient: Tensor, rows: Tensor, *moments: Tensor) -> None:
        """Take this step for a block of a table, in one pass. Any thread may call it."""
        gradient = gradient if self._scale is None else gradient * self._scale  # another table may share the gradient
        options: dict[str, Any] = {"lr": self._lr, "weight_decay": self._decay}
        if self._kind == "sgd":
            sgd([rows], [gradient], [None], fused=True, **options, **SGD_DEFAULTS)
        else:  # the functional form would count a step for each block
            kernel = torch._fused_adamw_ if self._kind == "adamw" else torch._fused_adam_
            kernel([rows], [gradient], [moments[0]], [moments[1]], [], [self._epoch], **options, **ADAM_DEFAULTS)

    def step(self) -> None:
        """Apply the gradients, and zero them."""
        weights, gradients = self._weights, list(self.gradients.values())
        if not weights:
            return
        self.clip()
        options: dict[str, Any] = {"lr": self._lr, "weight_decay": self._decay, "foreach": False, "fused": self._fused}
        if self._kind == "sgd":
            sgd(weights, gradients, [None] * len(weights), **options, **SGD_DEFAULTS)
        else:
            first, second = self._moments
            options["decoupled_weight_decay"] = self._kind == "adamw"
            adam(weights, gradients, first, second, [], self._steps, **options, **ADAM_DEFAULTS)
        torch._foreach_zero_(gradients)

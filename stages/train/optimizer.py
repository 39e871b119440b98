"""torch's optimisers, through their functional forms: the classes import the compiler, at 80 MiB and two seconds."""

from typing import Any

import torch
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from outcrop.stages.runtime.program.workload import Weights

SGD_DEFAULTS: dict[str, Any] = {"momentum": 0, "dampening": 0, "nesterov": False, "maximize": False}
ADAM_DEFAULTS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}


class Optimizer:
    """Its moments and step counts live in `state`, which it fills in, and goes on from if they are there.

    With `fused`, a step is a few launches for all the weights together.
    """

    def __init__(
        self,
        kind: str,
        weights: Weights,
        weight_decay: float | None,
        most_norm: float | None,
        state: Weights,
        fused: bool,
    ) -> None:
        self._kind, self._weights, self._most_norm = kind, list(weights.values()), most_norm
        self._fused = fused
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

    def step(self, lr: float) -> None:
        """Apply the gradients, and zero them."""
        weights, gradients = self._weights, list(self.gradients.values())
        if self._most_norm:
            norm = torch.nn.utils.get_total_norm(gradients)
            scale = (self._most_norm / (norm + 1e-6)).clamp(max=1)  # as in clip_grad_norm_
            torch._foreach_mul_(gradients, scale)
        options: dict[str, Any] = {"lr": lr, "weight_decay": self._decay, "foreach": False, "fused": self._fused}
        if self._kind == "sgd":
            sgd(weights, gradients, [None] * len(weights), **options, **SGD_DEFAULTS)
        else:
            first, second = self._moments
            options["decoupled_weight_decay"] = self._kind == "adamw"
            adam(weights, gradients, first, second, [], self._steps, **options, **ADAM_DEFAULTS)
        torch._foreach_zero_(gradients)

"""Refuse a trace unless its values give the whole model's outputs, gradients and buffers, on a probe of its own."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from outcrop.pipeline.base.errors import InputError
from outcrop.stages.nn.core.refusal import Refusal, blaming, refusal
from outcrop.stages.nn.recording.calls import DRAWING, plain_name
from outcrop.stages.nn.recording.recorder import OnTheCpu
from outcrop.stages.nn.recording.stand_ins import tensors_of
from outcrop.stages.nn.traced.trace import Trace
from outcrop.stages.nn.traced.whole import Whole
from outcrop.stages.nn.tracing.edge_values import joined

TOLERANCE = 1e-4  # of a tensor's norm; rounding comes to about a hundredth of that
PROBES = 3  # a ReLU within rounding of zero can make one probe differ by chance; a real difference shows in all
NO_STATE = "Keep state only in buffers that change in place, and let no result depend on an earlier call otherwise."


class NotFinite(InputError):
    """The probe does not suit the model, so nothing can be compared on it."""


class _OurDraws(OnTheCpu):
    """Gives the model the random numbers that its values drew, in turn."""

    def __init__(self, draws: Sequence[Tensor | None]) -> None:
        super().__init__()
        self._draws = iter(draws)

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result: Tensor = super().__torch_dispatch__(operation, types, arguments, keywords)
        ours = next(self._draws, None) if plain_name(operation) in DRAWING else None
        return result if ours is None or ours.shape != result.shape else result.copy_(ours.detach())


def _differ(found: Tensor, expected: Tensor, scale: float = 0.0) -> bool:
    if found.shape != expected.shape:
        return True
    found, expected = found.detach().double(), expected.detach().double()
    finite = expected.isfinite()
    return not (found - expected)[finite].norm() <= TOLERANCE * max(float(expected[finite].norm()), scale)


def _gradients(outputs: Sequence[Tensor], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    generator, trained = (
        torch.Generator().manual_seed(0),
        {name: each for name, each in weights.items() if each.requires_grad},
    )
    total = sum((each * torch.randn(each.shape, generator=generator)).sum() for each in outputs)
    if isinstance(total, Tensor) and total.requires_grad:
        total.backward()
    return {
        name: torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for name, each in trained.items()
    }


def _compare_gradients(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> None:
    # A bias before a batch norm has a gradient of pure rounding, so each weight is also held against them all.
    scale = max((float(each.nan_to_num(0, 0, 0).norm()) for each in theirs.values()), default=0.0) / 10
    for name, wanted in theirs.items():
        if _differ(ours[name], wanted, scale):
            raise refusal("gets another gradient in parts than on the whole graph", place=f"weight {name}")


def _compare(trace: Trace, seed: int, differentiated: bool) -> set[str]:
    """The second call, with other weights, shows anything that the model keeps from the first."""
    stand_ins, probe, updates = trace.stand_ins, replace(trace.probe, seed=seed), trace.updates
    ours, theirs = (stand_ins.copies(probe.counts.nodes, torch.Generator().manual_seed(seed)) for _ in range(2))
    with stand_ins.installed(theirs, probe.counts.nodes, original=True), torch.set_grad_enabled(differentiated):
        for epoch in range(2):
            found, draws = (whole := Whole(probe, ours, epoch)).of(*trace.outputs.values()), trace.findings.draws
            with _OurDraws([each and joined(whole.of(*each), each.form.axis) for each in draws]):  # type: ignore[misc]
                expected = [
                    tree_leaves(result)[at]
                    for result in [probe.call(stand_ins.model, probe.copies())]
                    for at in trace.outputs
                ]
            if not probe.mild and not all(each.isfinite().any() and not each.isnan().any() for each in expected):
                raise NotFinite("the model's output is not finite.")
            for value, one, two in zip(trace.outputs.values(), found, expected, strict=True):
                if _differ(one, two):
                    cause = "gives another result each time, or depends on something that tracing cannot see"
                    raise refusal(cause, NO_STATE, value.origin.line)
            if differentiated and not epoch:
                with blaming(
                    "finding the model's gradients", "It fails so in PyG too. Check what it changes in place."
                ):
                    wanted = _gradients(expected, theirs)
                _compare_gradients(_gradients(found, ours), wanted)
            ours |= {name: new.detach() for name, new in zip(updates, whole.of(*updates.values()), strict=True)}
            now = tensors_of(stand_ins.model)
            for name in stand_ins.registered & ours.keys():
                if _differ(ours[name], now[name]):
                    raise refusal("changes as the model runs", NO_STATE, f"buffer {name}")
                for tensor in (ours[name], theirs[name]) if ours[name].requires_grad else ():
                    tensor.detach().mul_(0.9)
    return {name for name, each in theirs.items() if each.grad is not None}


def check(trace: Trace, differentiated: bool) -> Trace:
    """Return it with the weights that the model itself gives a gradient to."""
    with torch.random.fork_rng(devices=[]):
        for seed in range(1, PROBES):
            with suppress(Refusal):
                return replace(trace, touched=_compare(trace, seed, differentiated))
        return replace(trace, touched=_compare(trace, PROBES, differentiated))

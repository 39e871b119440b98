"""One call of a bound model: its forward pass, and the backward pass that autograd asks for."""

import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.memory.disk import DiskArray, spill
from outcrop.stages.loop.jobs import GRADIENT, RESULT, Job
from outcrop.stages.loop.planned import Planned
from outcrop.stages.runtime.program.block import Run
from outcrop.stages.runtime.ranks.results import Receiver
from outcrop.stages.runtime.scan.pair_sources import ListedPairs

OnThread = Callable[[Callable[[Planned], Any]], Any]  # makes a call on the session's thread


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.cpu() if device.type == "cpu" else tensor.to(device)


class Call:
    """Forward stops before the backward scans, and keeps what they need. If another call runs meanwhile, that is
    dropped, and backward first runs forward again, with the same weights, buffers and random draws.
    """

    def __init__(self, on_thread: OnThread, job: Job, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self.on_thread, self.job, self._tensors, self._device = on_thread, job, tensors, device
        self._seed = int(torch.randint(1 << 62, ())) if job.variant.draws else 0
        self._weights = {
            name: each.detach() if isinstance(each, nn.Parameter) else each.detach().clone()
            for name, each in tensors.items()
        }
        self._sources: dict[str, ListedPairs] = {}
        self._running: Generator[None] | None = None
        self._step = 0  # at which its forward pass ran

    @property
    def parameters(self) -> list[Tensor]:
        return [self._tensors[name] for name in self.job.trained]

    def _start(self, planned: Planned, receive: Receiver) -> None:
        session, job = planned.ready(self.job), self.job
        weights = session.place_weights(self._weights)
        gradients = {name: torch.zeros_like(weights[name]) for name in job.trained}
        self._run = Run(weights, gradients, self._seed, pairs=self._sources)
        self._step = self._step or planned.lockstep.steps
        planned.paused = self._running = session.start(planned.names[job], self._run, {RESULT: receive}, True)
        next(self._running, None)

    def _update_buffers(self, planned: Planned) -> None:
        changed = {name: self._run.weights[name].clone() for name in self.job.variant.updated}
        planned.session.update(planned.names[self.job], changed, self._run)
        for name, new in changed.items():
            self._tensors[name].detach().copy_(_moved(new, self._tensors[name].device))

    def _gradients(self) -> list[Tensor]:
        found = [_moved(each, self._tensors[name].device) for name, each in self._run.gradients.items()]
        del self._run
        return found

    def results(self, planned: Planned) -> Tensor:
        planned.ready(self.job)
        order, filled = planned.order(self.job), 0
        rows = torch.empty(len(order), self.job.variant.width, dtype=torch.float32)

        def receive(block: np.ndarray) -> None:
            nonlocal filled
            rows.numpy()[order[filled : (filled := filled + len(block))]] = block

        self._start(planned, receive)
        self._update_buffers(planned)
        return rows.to(self._device)

    def back(self, planned: Planned, gradient: Tensor) -> list[Tensor]:
        planned.lockstep.check("`backward`", origin=self._step)
        gradient = planned.lockstep.leaders(gradient)
        if not self._running or planned.paused is not self._running:
            self._start(planned, lambda block: None)
        assert self._running
        try:
            with self._giving(planned, gradient):
                next(self._running, None)
        finally:
            planned.paused = None
        return self._gradients()

    @contextmanager
    def _giving(self, planned: Planned, gradient: Tensor) -> Iterator[None]:
        """Put the gradient of the results where the backward scans look for it."""
        planned.exchange.order, planned.exchange.gradient = planned.order(self.job), gradient
        try:
            yield
        finally:
            planned.exchange.gradient = gradient.new_empty(0)

    def mean_loss(self, planned: Planned, loss: Any) -> tuple[Tensor, list[Tensor]]:
        """The gradients are found at once, as a recipe's epoch finds them."""
        planned.exchange.loss = loss
        self._start(planned, lambda block: None)
        self._update_buffers(planned)
        return torch.tensor(float(self._run.total), dtype=torch.float32, device=self._device), self._gradients()


class PairCall(Call):
    def give(self, pairs: DiskArray) -> None:
        """The list is deleted with the call."""
        self._pairs, self._sources[RESULT] = pairs, ListedPairs(RESULT, [pairs])
        weakref.finalize(self, pairs.delete)

    def results(self, planned: Planned) -> Tensor:
        scores, filled = torch.empty(len(self._pairs), dtype=torch.float32), 0

        def receive(block: np.ndarray) -> None:
            nonlocal filled
            scores.numpy()[filled : (filled := filled + len(block))] = block[:, 0]

        self._start(planned, receive)
        self._update_buffers(planned)
        return scores.to(self._device)

    @contextmanager
    def _giving(self, planned: Planned, gradient: Tensor) -> Iterator[None]:
        given = spill(self._pairs.path.parent, gradient.detach().numpy()[:, None], MIB)
        self._sources[GRADIENT] = ListedPairs(GRADIENT, [self._pairs], targets=given)
        try:
            yield
        finally:
            given.delete()


class Results(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: Call, *parameters: Tensor) -> Tensor:
        context.call = call
        context.save_for_backward(*parameters)
        rows: Tensor = call.on_thread(call.results)
        return rows

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        context.saved_tensors  # noqa: B018  (torch refuses here if a parameter has changed since forward)
        return None, *context.call.on_thread(lambda planned: context.call.back(planned, gradient))


class MeanLoss(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: Call, loss: Any, *parameters: Tensor) -> Tensor:
        found: tuple[Tensor, list[Tensor]] = call.on_thread(lambda planned: call.mean_loss(planned, loss))
        context.save_for_backward(*found[1])
        return found[0]

    @staticmethod
    @once_differentiable
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(each * scale for each in context.saved_tensors)

"""A user's model, bound to a session's graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from outcrop.pipeline.stage import InputError
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.loop.jobs import Job
from outcrop.stages.loop.labels import Labels
from outcrop.stages.loop.node_sets import NodeSets
from outcrop.stages.loop.passes import Call, MeanLoss, OnThread, Results
from outcrop.stages.loop.variants import Variant, Variants
from outcrop.stages.nn.objectives.loss_probe import checked_loss
from outcrop.stages.nn.recording.stand_ins import tensors_of


class BoundModel:
    """It uses the model's own parameters and buffers, as they are at each call, and follows its modes."""

    def __init__(
        self, model: nn.Module, graph: GraphFacts, target: int, sets: NodeSets, labels: Labels, on_thread: OnThread
    ) -> None:
        self.model, self._variants = model, Variants(model, graph, target)
        self._sets, self._labels, self._on_thread = sets, labels, on_thread

    @property
    def device(self) -> torch.device:
        return next((each.device for each in self.model.parameters()), torch.device("cpu"))

    def variant(self) -> tuple[Variant, bool]:
        """Return what the model computes now, and whether that gets a gradient."""
        for name, each in self.model.named_parameters():
            if each.is_floating_point() and each.dtype != torch.float32:
                raise InputError(
                    f"the model's {name} is {each.dtype}, and Outcrop computes in float32. Call `model.float()`."
                )
        variant = self._variants.now(torch.is_grad_enabled())
        return variant, torch.is_grad_enabled() and bool(variant.trained)

    def _call(self, job: Job) -> Call:
        tensors = tensors_of(self.model)
        return Call(self._on_thread, job, {name: tensors[name] for name in job.variant.weights}, self.device)

    def __call__(self, nodes: Any = None) -> Any:
        """Return the model's output for a split's labelled nodes, a sequence of ids, a mask, or all nodes.

        Rows are in ingest order, or in that of the ids. They count against the budget.
        """
        wanted, (variant, differentiated) = self._sets.find(nodes), self.variant()
        call = self._call(Job(variant, wanted.name, differentiated, None, None, wanted))
        rows = Results.apply(call, *call.parameters)
        return variant.unpack(rows if wanted.picks is None else rows[torch.from_numpy(wanted.picks)])

    def mean_loss(self, fn: Callable[[Any, Tensor], Tensor], nodes: Any = None) -> Tensor:
        """Return the mean over some nodes of `fn(outputs, labels)`, which gives one value for each row of a block.

        Nothing of the graph's size is held.
        """
        wanted, (variant, differentiated), labels = self._sets.find(nodes), self.variant(), self._labels
        objective = labels.objective(wanted)
        if wanted.picks is not None and len(wanted.picks) > wanted.count:
            raise InputError("`nodes` repeats an id, and `mean_loss` takes each node once. Give distinct ids.")

        def loss(outputs: Tensor, truth: Tensor) -> Tensor:
            return fn(variant.unpack(outputs), labels.shaped(truth))

        name = getattr(fn, "__name__", type(fn).__name__)
        with torch.inference_mode(False):
            tried = checked_loss(loss, objective, name, labels.examples, variant.width, differentiated)
        room = 1 << tried.temporaries.bit_length()  # so that similar losses share a plan
        call = self._call(Job(variant, wanted.name, differentiated, objective, room, wanted))
        mean: Tensor = MeanLoss.apply(call, loss, *call.parameters)
        return mean

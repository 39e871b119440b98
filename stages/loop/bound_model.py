"""A user's model, bound to a session's graph."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from outcrop.pipeline.base.sizes import round_up
from outcrop.pipeline.stage import InputError
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.loop.jobs import PAIR_WEIGHT, GivenWeight, Job, PairJob
from outcrop.stages.loop.labels import Labels
from outcrop.stages.loop.node_sets import NodeSet, NodeSets
from outcrop.stages.loop.pair_lists import PairLists, broadcast, fingerprint
from outcrop.stages.loop.passes import Call, MeanLoss, OnThread, PairCall, Results
from outcrop.stages.loop.variants import EndVariants, Variant, Variants
from outcrop.stages.nn.objectives.loss_probe import checked_loss
from outcrop.stages.nn.recording.stand_ins import tensors_of

LEAST_PAIRS = 4096  # that a call is planned for


def _most_pairs(count: int) -> int:
    """Round up by at most a quarter, so that calls of similar lengths share a plan."""
    return max(LEAST_PAIRS, round_up(count, 1 << max(0, count.bit_length() - 3)))


def _checked_weight(weight: Any, width: int, relational: bool) -> Tensor:
    """Return it with a row for each relation."""
    if (
        not isinstance(weight, Tensor)
        or weight.dtype != torch.float32
        or weight.shape[-1:] != (width,)
        or weight.dim() > 2
    ):
        found = (
            f"{weight.dtype} of shape {tuple(weight.shape)}"
            if isinstance(weight, Tensor)
            else f"a {type(weight).__name__}"
        )
        raise InputError(f"`weight` is {found}. Give a float32 tensor of shape (relations, {width}).")
    if len(rows := weight.reshape(-1, width)) != 1 and not relational:
        raise InputError(f"`weight` has {len(rows)} rows. Give `relation` too, to choose one for each pair.")
    return rows


class BoundModel:
    """It uses the model's own parameters and buffers, as they are at each call, and follows its modes."""

    def __init__(
        self,
        model: nn.Module,
        graph: GraphFacts,
        target: int,
        sets: NodeSets,
        labels: Labels,
        pairs: PairLists,
        on_thread: OnThread,
        shared: bool,
    ) -> None:
        """If `shared`, other ranks make the same calls."""
        self.model, self._variants = model, Variants(model, graph, target)
        self._sets, self._labels, self._on_thread = sets, labels, on_thread
        self._graph, self._pairs, self._shared = graph, pairs, shared

    @property
    def device(self) -> torch.device:
        return next((each.device for each in self.model.parameters()), torch.device("cpu"))

    def variant(self, variants: Variants | None = None) -> tuple[Variant, bool]:
        """Return what the model computes now, and whether that gets a gradient."""
        for name, each in self.model.named_parameters():
            if each.is_floating_point() and each.dtype != torch.float32:
                raise InputError(
                    f"the model's {name} is {each.dtype}, and Outcrop computes in float32. Call `model.float()`."
                )
        variant = (variants or self._variants).now(torch.is_grad_enabled())
        return variant, torch.is_grad_enabled() and bool(variant.trained)

    def in_step(self, call: str, tensors: Mapping[str, Tensor], **given: Any) -> None:
        """Check that every rank makes this call, and give all rank 0's model, with `tensors`."""
        if self._shared:
            every = dict([*self.model.named_parameters(), *self.model.named_buffers(), *tensors.items()])
            self._on_thread(lambda planned: planned.lockstep.follow(call, every, **given))

    def _call(self, call: str, job: Job) -> Call:
        tensors = {name: each for name, each in tensors_of(self.model).items() if name in job.variant.weights}
        self.in_step(call, tensors, nodes=job.target, model=job.signature)
        return Call(self._on_thread, job, tensors, self.device)

    def __call__(self, nodes: Any = None) -> Any:
        """Return the model's output for a split's labelled nodes, a sequence of ids, a mask, or all nodes.

        Rows are in ingest order, or in that of the ids. They count against the budget.
        """
        wanted, (variant, differentiated) = self._sets.find(nodes), self.variant()
        call = self._call("`net(nodes)`", Job(variant, wanted.name, differentiated, None, None, wanted))
        rows = Results.apply(call, *call.parameters)
        return variant.unpack(rows if wanted.picks is None else rows[torch.from_numpy(wanted.picks)])

    @cached_property
    def _ends(self) -> Variants:
        return EndVariants(self.model, self._graph, *self._pairs.ends)

    def scores(self, src: Any, dst: Any, relation: Any = None, weight: Tensor | None = None) -> Tensor:
        """Return Σ z[src] · z[dst] for each pair of ids, or with a `weight`, Σ z[src] · weight[relation] · z[dst].

        z is the model's output. The first three arguments broadcast against each other, and the result has their shape.
        """
        columns, (variant, differentiated) = broadcast(src, dst, relation), self.variant(self._ends)
        tensors = {name: each for name, each in tensors_of(self.model).items() if name in variant.weights}
        decoder, trains_weight = GivenWeight("dot", *self._pairs.ends), False
        if weight is not None:
            tensors[PAIR_WEIGHT] = weight = _checked_weight(weight, variant.width, relation is not None)
            decoder = GivenWeight("distmult", *self._pairs.ends, len(weight) * (relation is not None))
            trains_weight = weight.requires_grad and torch.is_grad_enabled()
        if not (count := columns[0].size):
            return torch.empty(columns[0].shape, dtype=torch.float32, device=self.device)
        common = variant, None, differentiated or trains_weight, None, None, NodeSet(None, 0)
        job = PairJob(*common, decoder, trains_weight, _most_pairs(count))
        self.in_step("`scores`", tensors, pairs=self._shared and fingerprint(columns), model=job.signature)
        self._pairs.index_ids()
        self._on_thread(lambda planned: planned.ready(job))  # refuses too many pairs before any is written
        call = PairCall(self._on_thread, job, tensors, self.device)
        call.give(self._pairs.spilled(columns, decoder.relations))
        scores: Tensor = Results.apply(call, *call.parameters)
        return scores.view(columns[0].shape)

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

        def probe(outputs: Tensor, truth: Tensor) -> Tensor:
            probed.append(values := loss(outputs, truth))
            return values

        probed: list[Tensor] = []
        name = getattr(fn, "__name__", type(fn).__name__)
        with torch.inference_mode(False):
            tried = checked_loss(probe, objective, name, labels.examples, variant.width, differentiated)
        room = 1 << tried.temporaries.bit_length()  # so that similar losses share a plan
        call = self._call("`mean_loss`", Job(variant, wanted.name, differentiated, objective, room, wanted))
        if self._shared:
            self._on_thread(lambda planned: planned.lockstep.check_loss(probed[0]))
        mean: Tensor = MeanLoss.apply(call, loss, *call.parameters)
        return mean

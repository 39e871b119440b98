"""`outcrop.Session`: a stored graph, a budget and a device, for a training loop of the user's own."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, Self, TypeVar

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor, nn

from outcrop.pipeline.base.progress import Progress
from outcrop.pipeline.base.threads import Threads
from outcrop.pipeline.stage import InputError, Resources, Result
from outcrop.pipeline.store.locks import claimed
from outcrop.pipeline.store.store import Store
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.stages.base.stored_graph import Graph
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.graph.node_types import node_types, target_type
from outcrop.stages.loop.bound_model import BoundModel
from outcrop.stages.loop.labels import Labels
from outcrop.stages.loop.lockstep import Lockstep, OutOfStepError
from outcrop.stages.loop.node_sets import NodeSets
from outcrop.stages.loop.pair_lists import Columns, PairLists, link_of
from outcrop.stages.loop.planned import Planned
from outcrop.stages.loop.torchrun import Place, join, own_resources, share_of
from outcrop.stages.nn.recording.stand_ins import has_lazy_tensors

Found = TypeVar("Found")
Say = Callable[[str], None]


def _resources(keys: dict[str, Any]) -> Resources:
    try:
        return Resources.model_validate(keys)
    except ValidationError as error:
        first = error.errors()[0]
        known = f" The keys are {', '.join(Resources.model_fields)}." * (first["type"] == "extra_forbidden")
        raise InputError(f"Session: {'.'.join(map(str, first['loc']))}: {first['msg']}.{known}") from None


def _wait_for_gpu() -> None:
    """The caller's stream and the session's are not ordered otherwise. Waiting for an unused GPU would start it."""
    for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        if torch._C._cuda_hasPrimaryContext(index):  # type: ignore[attr-defined]
            torch.cuda.synchronize(index)


class Session:
    """The keywords are keys of a recipe's `resources`. Use it in a `with` block, or call `close`.

    On a graph with node types, nodes and labels are those of the `target` type: by default, the only one with labels.
    Pairs are of the `edge_type`: by default, the one that was split, or the only one.
    Its work runs on a thread of its own, so that the caller's streams, modes and number of threads stay as they are.
    Under `torchrun`, the processes make the same calls and share the work of each, unless `trainers` is 1.
    """

    def __init__(
        self, graph: Graph, *, target: str | None = None, edge_type: str | Sequence[str] | None = None, **resources: Any
    ) -> None:
        if not isinstance(graph, Graph) or "tiles" not in graph.result.kinds:
            found = f"the result of {graph.result.use}" if isinstance(graph, Graph) else f"a {type(graph).__name__}"
            raise InputError(
                f"Session takes a tiled graph, and got {found}. Give it that of `from_pyg`, or of a `bcsr` stage."
            )
        result, limits = graph.result, _resources(resources)
        self._facts = GraphFacts(**result.facts)
        self._target, link = target_type(self._facts, target), link_of(self._facts, edge_type)
        if target is None and self._facts.node_types[1:] and self._facts.types[self._target].labels == "none":
            if link is None:
                raise InputError(
                    'no node type has labels. Name the one whose rows the loop wants, as in `target="user"`, or the '
                    "`edge_type` whose pairs it scores."
                )
            self._target = self._facts.links[link].source
        nodes = node_types(result)[self._target]
        self._sets, self._labels = NodeSets(nodes), Labels(nodes)
        if self._facts.span:
            raise InputError("a model of your own cannot run on a compressed graph. Give the graph before `compress`.")
        self._bound: BoundModel | None = None
        place, say = Place.find(), cache(Progress("session").say)
        self._lockstep = Lockstep(partial(join, place, say) if place.trainers(limits) > 1 else None)
        torch.get_num_threads()  # torch settles a thread's count at its first use, from the last that any has set
        self._stack, self._closed = ExitStack(), False
        folder = Store(result.store).scratch_for(secrets.token_hex(), limits.scratch)
        scratch = self._stack.enter_context(claimed(folder))
        self._thread = self._stack.enter_context(Threads(1, "stage"))
        try:
            limits, tell = self._meet(result, link, limits, place, say)
        except BaseException:
            self._lockstep.leave()
            self._stack.close()
            raise
        self._planned = Planned(result, self._target, limits, scratch, tell, self._lockstep)
        self._pairs = PairLists(result, link, scratch, self._with_tasks)

    def _meet(
        self, graph: Result, link: int | None, limits: Resources, place: Place, say: Say
    ) -> tuple[Resources, Say]:
        """Return this process's resources, and how it speaks."""
        if not (lockstep := self._lockstep).shared:
            return own_resources(limits, place), say
        lockstep.follow("`Session`", {}, graph=[graph.key, graph.guard.files, self._target, link])
        return share_of(limits, lockstep.ranks), say if lockstep.ranks.leads else lambda _: None

    def _with_tasks(self, call: Callable[[Tasks], Found]) -> Found:
        def work(planned: Planned) -> Found:
            planned.lockstep.check("a first use of the graph's pairs")  # which gives up the plan that the ranks share
            return planned.with_tasks(call)

        found: Found = self._on_thread(work)
        return found

    def _abandon(self, error: BaseException) -> None:
        try:
            self._planned.give_up(error)
        finally:
            self._lockstep.leave()

    def _on_thread(self, work: Callable[[Planned], Any]) -> Any:
        def run() -> Any:
            try:
                found = work(self._planned)
            except BaseException as error:
                if self._lockstep.shared and not isinstance(error, OutOfStepError):  # the others may be anywhere
                    self._abandon(error)
                raise
            _wait_for_gpu()
            return found

        if self._closed:
            raise InputError("the session is closed. Call the model, and `backward`, inside its `with` block.")
        _wait_for_gpu()
        return self._thread.submit(run).result()

    def bind(self, model: nn.Module) -> BoundModel:
        """Return the model as a function of nodes. Lazy parameters get their shapes now."""
        if not isinstance(model, nn.Module):
            raise InputError(
                f"`bind` takes a torch.nn.Module, and got a {type(model).__name__}. Build the model first."
            )
        self._bound = BoundModel(
            model,
            self._facts,
            self._target,
            self._sets,
            self._labels,
            self._pairs,
            self._on_thread,
            self._lockstep.shared,
        )
        if has_lazy_tensors(model):
            self._bound.variant()
        self._bound.in_step("`bind`", {})
        return self._bound

    def labels(self, nodes: Any = None) -> Tensor:
        """Return the labels of some nodes, in the order of `net(nodes)`, on the device of the model last bound."""
        return self._labels.of(self._sets.find(nodes).in_order()).to(self._bound.device if self._bound else "cpu")

    def ids(self, nodes: Any = None) -> np.ndarray:
        """Return the ids of some nodes, in the order of `net(nodes)`."""
        return self._sets.ids(self._sets.find(nodes))

    def pairs(self, split: str = "train") -> Columns:
        """Return the ids of a split's `src` and `dst`, and if the graph has relations, their numbers."""
        return self._pairs.pairs(split)

    def negatives(self, split: str = "train", count: int = 1) -> Columns:
        """Return likewise `count` fresh ones for each training pair in turn, or a held-out split's fixed ones."""
        if self._lockstep.shared and split == "train":
            self._on_thread(lambda planned: planned.lockstep.follow("`negatives`", {}, count=repr(count)))
        return self._pairs.negatives(split, count)

    def describe(self) -> str:
        """Say how the calls so far run: the schedule of each layer, and what stays in memory."""
        text: str = self._on_thread(lambda planned: planned.session.describe() if planned.names else "nothing has run")
        return text

    @property
    def peak_buffer_bytes(self) -> int:
        return self._planned.peak_buffer_bytes

    def close(self) -> None:
        """Free the buffers, and remove the spills."""
        self.__exit__(None, None)

    def _end(self, error: BaseException | None) -> None:
        if error:
            return self._abandon(error)
        try:
            self._lockstep.end()
        except BaseException as refusal:
            self._abandon(refusal)
            raise
        self._planned.close()
        self._lockstep.leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        with self._stack:
            if not self._closed:
                self._closed = True
                self._thread.submit(self._end, error).result()

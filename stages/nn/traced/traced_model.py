"""Build a user's model from its class, and keep it in step with the trainer's weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from outcrop.pipeline.stage import InputError
from outcrop.pipeline.stage.user_imports import beside, import_named
from outcrop.stages.kernels.device import Device
from outcrop.stages.nn.core import batch_norm
from outcrop.stages.nn.core.model import Forward, Habit, Model
from outcrop.stages.nn.core.model_keys import ModelKeys
from outcrop.stages.nn.objectives.objective import Task
from outcrop.stages.nn.traced import whole_graph
from outcrop.stages.nn.traced.equivalence import check_weights_are_read, compare, run_whole
from outcrop.stages.nn.traced.footprint import measure
from outcrop.stages.nn.traced.in_place import check_weights_stay, without_writes
from outcrop.stages.nn.traced.outputs import find_embedding, find_logits
from outcrop.stages.nn.traced.probe import NODES, Probe
from outcrop.stages.nn.traced.program_builder import Builder, CutModel
from outcrop.stages.nn.traced.refusal import Refusal, blaming, refusal
from outcrop.stages.nn.traced.segments import cut
from outcrop.stages.nn.traced.tracer import Root, Trace, trace
from outcrop.stages.runtime.program.block import Block
from outcrop.stages.runtime.program.program import Program

PROBES = 3  # a ReLU within rounding of zero can make one probe differ by chance; a real difference shows in all


def _construct(keys: ModelKeys) -> nn.Module:
    with blaming(f"importing {keys.path}", "Check `class`, and that the module imports by itself."):
        kind = import_named(keys.path or "", keys.modules)
    with blaming(f"building {keys.path}", "Give every argument of the class in `args`."):
        model = kind(**keys.args)
    if not isinstance(model, nn.Module):
        raise InputError(f"{keys.path} makes a {type(model).__name__}. Name a subclass of torch.nn.Module.")
    return model


class TracedModel(Model):
    autograd = True

    def __init__(
        self, keys: ModelKeys, features: int, classes: int, seed: int, task: Task, weighted: bool, embeddings: bool
    ) -> None:
        super().__init__(keys, features, classes, seed)
        self._task, self._embeddings = task, embeddings
        self._columns: Tensor | None = None  # the graph's column for each of the model's, if their orders differ
        with beside(keys.folder, keys.modules), torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self._module = _construct(keys)
            whole_graph.prepare(self._module)
            self._root = Root(self._module, weighted)
            with torch.no_grad():  # which also gives lazy weights their shapes
                output = run_whole(self._root.eval(), Probe(features, 0))[0]
            if not isinstance(output, Tensor) or output.dim() not in (1, 2) or len(output) != NODES:
                found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
                raise refusal(
                    "its forward", f"returns {found} for a probe of {NODES} nodes", "Return one row of logits for each."
                )
            self._known_classes, self.classes = classes, output[0].numel()
            state = self._module.state_dict(keep_vars=True)
            first = {id(tensor): name for name, tensor in reversed(state.items())}
            self._aliases = {name: first[id(tensor)] for name, tensor in state.items() if first[id(tensor)] != name}
            self._bound = {name: tensor for name, tensor in state.items() if name not in self._aliases}
            self._trained = [name for name, tensor in self._bound.items() if tensor.requires_grad]
            with self._disturbed():
                self._cuts = {training: self._cut(training) for training in (False, True)}
        used = {name for needs in self._cuts[True].needs.values() for name in needs.weights}
        if not used:
            raise refusal("its forward", "uses no weight that is trained", "Give it a parameter.")
        self.shapes = {name: tuple(self._bound[name].shape) for name in self._trained if name in used}
        self._placed = False

    @contextmanager
    def _disturbed(self) -> Iterator[None]:
        """Weights that start at zero would hide from the probe whatever they multiply."""
        saved = {name: tensor.detach().clone() for name, tensor in self._bound.items()}
        with torch.no_grad():
            for name in self._trained:
                weight = self._bound[name]
                weight.add_(torch.randn_like(weight), alpha=0.1 if weight.dim() < 2 else 0.1 * weight.shape[-1] ** -0.5)
        yield
        with torch.no_grad():
            for name, tensor in self._bound.items():
                tensor.copy_(saved[name])
        self._initial = saved

    def _parameters(self) -> dict[str, Tensor]:
        return {name: self._bound[name] for name in self._trained}

    def _cut(self, training: bool) -> CutModel:
        self._module.train(training)
        check_weights_stay(self._root, probe := Probe(self.features, 0))
        traced = without_writes(trace(self._root), probe)
        model = self._segment(traced, probe, training)
        if not training and traced.weights.users:
            check_weights_are_read(traced, probe)
        for seed in range(PROBES):
            try:
                compare(model, Probe(self.features, seed), lambda weights, sums: self._update(model, weights, sums))
                break
            except Refusal:
                if seed == PROBES - 1:
                    raise
        if (logits := find_logits(traced, probe, self._task)) is traced.output:
            return model
        self.habits |= {Habit.PROBABILITIES}
        return self._segment(replace(traced, output=logits), probe, training)

    def _segment(self, traced: Trace, probe: Probe, training: bool) -> CutModel:
        _, values, rows = probe.run_trace(traced)
        if traced.weights.users:
            self.habits |= {Habit.WEIGHTS}
        if rows.dropped_in_place or any(node.meta.get("transient") or node.meta.get("writes") for node in traced.nodes):
            self.habits |= {Habit.IN_PLACE}
        embedding = find_embedding(traced, values) if self._embeddings and not training else traced.features
        segments = cut(traced, values, [embedding])
        needs = {segment: measure(segment, self._parameters(), training) for segment in segments}
        return CutModel(traced, values, segments, needs, rows.modules, embedding, self._parameters)

    def check(self) -> None:
        if self.classes != self._known_classes:
            raise InputError(
                f"{self.keys.path} returns {self.classes} logits for a node, and the task has {self._known_classes} "
                "classes or columns of labels; a binary task counts as one. Make `args` match."
            )

    def initial(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self._initial.items()}

    def aliases(self) -> dict[str, str]:
        return self._aliases

    def reorder_features(self, weights: dict[str, Tensor], order: Sequence[int]) -> None:
        self._columns = torch.tensor(order).argsort()

    def _reorder(self, block: Block, features: Tensor, out: Tensor) -> None:
        assert self._columns is not None
        torch.index_select(features, 1, self._columns, out=out)

    def bind(self, weights: dict[str, Tensor], training: bool, device: Device) -> None:
        self._module.train(training)
        if not self._placed:
            self._place_constants(device)
        for name, old in self._bound.items():
            self._bound[name] = (
                nn.Parameter(weights[name], old.requires_grad) if isinstance(old, nn.Parameter) else weights[name]
            )
        for name in (*self._bound, *self._aliases):
            path, _, attribute = name.rpartition(".")
            setattr(self._module.get_submodule(path), attribute, self._bound[self._aliases.get(name, name)])

    def _place_constants(self, device: Device) -> None:
        """Move the tensors that are no part of the state dict."""
        self._placed, self._columns = True, None if self._columns is None else device.place(self._columns)
        for module in {module for model in self._cuts.values() for module in model.trace.root.modules()}:
            for name, value in [*vars(module).items(), *module.named_buffers(recurse=False)]:
                if isinstance(value, Tensor):
                    setattr(module, name, device.place(value))

    def forward(self, program: Program, recompute: bool = False) -> Forward:
        return Builder(self._cuts[program.training], program).forward(None if self._columns is None else self._reorder)

    def _update(self, model: CutModel, weights: dict[str, Tensor], sums: dict[str, Tensor]) -> None:
        names = {module: name for name, module in self._module.named_modules()}
        for site, norm in enumerate(model.norms):
            if norm.training and norm.track_running_stats and f"moments {site}" in sums:
                batch_norm.update_running(weights, f"{names[norm]}.", sums[f"moments {site}"], norm.momentum)

    def update_statistics(self, weights: dict[str, Tensor], sums: dict[str, Tensor]) -> None:
        self._update(self._cuts[True], weights, sums)

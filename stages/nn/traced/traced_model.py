"""The model of a recipe that names a user's class."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from outcrop.pipeline.stage import InputError
from outcrop.pipeline.stage.user_imports import beside, import_named
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.nn.core.decoder import Decoder
from outcrop.stages.nn.core.model import Habit, Model
from outcrop.stages.nn.core.model_keys import ModelKeys
from outcrop.stages.nn.core.refusal import blaming, refusal
from outcrop.stages.nn.core.state_files import HeldRows, Rows, without_lazy
from outcrop.stages.nn.lowering.flow import DST, EMBEDDING, LOGITS, Ways
from outcrop.stages.nn.lowering.rewrites import substituted
from outcrop.stages.nn.lowering.row_steps import Features, Reordered
from outcrop.stages.nn.lowering.step import Step
from outcrop.stages.nn.lowering.tables import TableFacts
from outcrop.stages.nn.objectives.objective import Task
from outcrop.stages.nn.recording.probe import encoder_of
from outcrop.stages.nn.traced.attempts import trace
from outcrop.stages.nn.traced.deferred import Deferrals, deferring
from outcrop.stages.nn.traced.outputs import find_embedding, find_ends, find_logits
from outcrop.stages.nn.traced.trace import Shapes, Trace
from outcrop.stages.nn.tracing.sizes import Pair
from outcrop.stages.nn.tracing.value import Value
from outcrop.stages.runtime.program.features import feature_source
from outcrop.stages.runtime.program.workload import Weights

ORDER = "order of the features"


def _construct(keys: ModelKeys, graph: GraphFacts) -> tuple[nn.Module, Deferrals]:
    """Its large parameters that may be tables are not filled yet."""
    with blaming(f"importing {keys.path}", "Check `class`, and that the module imports by itself."):
        kind = import_named(keys.path or "", keys.modules)
    with (
        blaming(f"building {keys.path}", "Give every argument of the class in `args`."),
        deferring(deferrals := Deferrals()),
    ):
        model = kind(**keys.args)
    if not isinstance(model, nn.Module):
        raise InputError(f"{keys.path} makes a {type(model).__name__}. Name a subclass of torch.nn.Module.")
    counts, guessed = {each.nodes for each in graph.types}, any(each.guessed for each in (graph, *graph.types))
    matrices = (each for each in model.parameters() if each.requires_grad and not is_lazy(each) and each.dim() == 2)
    deferrals.fill_all_but(each for each in matrices if guessed or len(each) in counts)
    return model, deferrals


class TracedModel(Model):
    def __init__(
        self,
        keys: ModelKeys,
        graph: GraphFacts,
        classes: int,
        seed: int,
        task: Task,
        training: bool,
        embeddings: bool,
        own_loss: bool,
        target: int,
        decoder: Decoder | None,
    ) -> None:
        super().__init__(keys, graph.features, classes, seed, graph, target, decoder)
        self._known_classes, self._source, self._repeated = classes, feature_source(graph), training
        self._target_name = graph.types[target].name
        self._modes: dict[bool, Ways] = {}
        self._read: set[str] = set()
        with beside(keys.folder, keys.modules), torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            module, self._deferrals = _construct(keys, graph)
            traces = {
                mode: trace(module.train(mode), graph, self._choose, mode) for mode in (False, True)[: 1 + training]
            }
            state = without_lazy(module.state_dict(keep_vars=True))
            state = {name: each for name, each in state.items() if isinstance(each, Tensor)}
            for mode, found in reversed(traces.items()):
                self._add_mode(mode, found, "regression" if mode and own_loss else task, embeddings, state)
        first = {id(tensor): name for name, tensor in reversed(state.items())}
        self._aliases = {name: first[id(tensor)] for name, tensor in state.items() if first[id(tensor)] != name}
        self._initial = {name: tensor.detach() for name, tensor in state.items() if name not in self._aliases}
        self._trainable = {name: tuple(state[name].shape) for name in self._initial if state[name].requires_grad}
        self._idle = traces[training].idle
        if decoder:
            self._check_encoder(module, traces[training], state)
        self._lower_modes(self._modes)
        if training and not (self.shapes or self.tables):
            raise refusal("uses no weight that is trained", "Give it a parameter.")
        self._settle_tables({name for found in traces.values() for name in found.weights} | self.shapes.keys())

    def _check_encoder(self, module: nn.Module, found: Trace, state: Weights) -> None:
        """A decoder of the model's own would be saved as if it had been trained."""
        for name in sorted(self.decoder_draws.keys() & state.keys()):
            raise InputError(f"{self.keys.path} has a weight {name!r}, and so does the `decoder`. Rename its module.")
        for name in sorted(self._trainable.keys() - found.weights - found.idle):
            if name.startswith("decoder.") or encoder_of(module) is not module:
                raise InputError(
                    f"{self.keys.path} does not use its weight {name!r} to compute the nodes' rows, so that would not "
                    "be trained: the stage's `decoder` scores the pairs. Name the encoder alone in `class`."
                )

    def _settle_tables(self, read: set[str]) -> None:
        """Fill the large parameters that do not stream. One that the model never reads only passes through to disk."""
        for name, tensor in self._initial.items():
            if name in self.tables and self.tables[name].is_embedding:
                advice = "Rename it, or remove `embedding` from `model` if this is the nodes' own table."
                raise refusal("has the name of the table that `model.embedding` adds", advice, f"weight {name}")
            if name not in read and self._deferrals.find(tensor):
                self.tables[name] = TableFacts(name, 0, tuple(tensor.shape))
        own = [tensor for name, tensor in self._initial.items() if name in self.tables]
        self._deferrals.fill_all_but(own)
        self.held_bytes = sum(each.nbytes for each in own if not self._deferrals.find(each))

    def initial_rows(self, table: str) -> Rows:
        return self._deferrals.find(tensor := self._initial[table]) or HeldRows(tensor)

    def _lower_modes(self, modes: Mapping[bool, Ways]) -> None:
        self._lower(modes, self._source, self._repeated, self._trainable)
        used = {*self.shapes, *self._idle}
        self.shapes = {name: shape for name, shape in (self._trainable | self.shapes).items() if name in used}

    def _choose(self, shapes: Shapes, counts: Sequence[Pair]) -> list[int]:
        """Of several results, the logits are the first that has a row for each target node and the task's width."""
        if self.decoder:
            return find_ends(shapes, {self.graph.types[each].name: counts[each] for each in self.domains})
        nodes = tuple((each,) for each in counts[self.target])
        rows = {
            at: each[0][1:]
            for at, each in enumerate(shapes)
            if each and (each[0][:1], each[1][:1]) == nodes and each[0][1:] == each[1][1:] and not each[0][2:]
        }
        if not rows:
            found = next((f"shape {each[0]}" for each in shapes if each), "no tensor")
            kind = f" of the type {name!r}" if (name := self._target_name) else ""
            raise refusal(
                f"returns {found} for a probe of {nodes[0][0]} nodes{kind}", "Return one row of logits for each."
            )
        return [min(rows, key=lambda at: (rows[at] or (1,)) != (self._known_classes,))]

    def _outputs(self, found: Trace, task: Task, embeddings: bool) -> dict[str, Value]:
        output, *_ = rows = list(found.outputs.values())
        if not self.decoder:
            self.classes, logits = output.form.width, find_logits(found, output, task)
            return {LOGITS: logits} | ({EMBEDDING: find_embedding(found, output)} if embeddings else {})
        if output.form.width != rows[-1].form.width and not self.decoder.rectified:
            names = (self.graph.types[each].name for each in self.domains)
            widths = " and ".join(f"{each.form.width} for {name}" for each, name in zip(rows, names, strict=True))
            raise InputError(
                f"`decoder: {self.decoder.name}` multiplies rows of equal width, and {self.keys.path} returns "
                f"{widths}. Make them equal, or use `decoder: mlp`."
            )
        wanted = {EMBEDDING: rows[self.domains.index(self.target)]} if embeddings else {}
        return {LOGITS: output, DST: rows[-1]} | wanted

    def _add_mode(self, training: bool, found: Trace, task: Task, embeddings: bool, state: Weights) -> None:
        output, outputs = next(iter(found.outputs.values())), self._outputs(found, task, embeddings)
        for name in found.updates if not training else found.updates.keys() - state.keys():
            advice = "Change it only in training, and let it be part of the state dict."
            raise refusal("changes as the model runs", advice, f"buffer {name}")
        ways, constants = found.steps(outputs)
        self._modes[training] = [
            {**way, **self._ends({way[end].domain: way[end] for end in (LOGITS, DST) if end in way})} for way in ways
        ]
        self.fixed |= constants | {
            name: found.stand_ins.tensors[name].detach() for name in found.weights - state.keys()
        }
        self._read |= found.read
        habits = {Habit.WEIGHTS: found.reads_weights, Habit.IN_PLACE: found.recording.in_place}
        self.habits |= {
            habit for habit, has in (habits | {Habit.PROBABILITIES: outputs[LOGITS] != output}).items() if has
        }

    def check(self) -> None:
        if self.classes != self._known_classes:
            raise InputError(
                f"{self.keys.path} returns {self.classes} logits for a node, and the task has {self._known_classes} "
                "classes or columns of labels; a binary task counts as one. Make `args` match."
            )

    def _first_weights(self) -> Weights:
        return {name: tensor.clone() for name, tensor in self._initial.items() if name not in self.tables}

    def check_state(self, weights: Weights, source: str) -> None:
        for name in self._read & weights.keys():
            if not torch.equal(weights[name], self._initial[name]):
                raise InputError(
                    f"{source} has other values for {name!r} than the model is built with, and its forward reads them "
                    "in Python. Give them in `args`, or use the buffer as a tensor."
                )

    def aliases(self) -> dict[str, str]:
        return self._aliases

    def reorder_features(self, weights: Weights, order: Sequence[int]) -> None:
        def reordered(old: Step, step: Step) -> Step:
            return Reordered((step,), step.width, ORDER) if isinstance(step, Features) else step

        self.fixed[ORDER] = torch.tensor(order).argsort()
        modes = {mode: [substituted(each, reordered) for each in ways] for mode, ways in self._modes.items()}
        self._lower_modes(modes)

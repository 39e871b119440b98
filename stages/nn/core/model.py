"""A model, named or a user's own: its steps in each mode, and the programs' passes that are built from them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import asdict, dataclass
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING

from outcrop.stages.nn.core.decoder_weights import Draws, decoder_draws, decoder_ends, drawn
from outcrop.stages.nn.lowering import batch_norm
from outcrop.stages.nn.lowering.attention import Attended
from outcrop.stages.nn.lowering.builder import Builder
from outcrop.stages.nn.lowering.flow import EMBEDDING, LOGITS, Flow, Ways
from outcrop.stages.nn.lowering.row_steps import Table
from outcrop.stages.nn.lowering.step import Step, name_of
from outcrop.stages.nn.lowering.tables import TableFacts, embeddings_of, with_tables
from outcrop.stages.runtime.program.derived import parts_of
from outcrop.stages.runtime.program.features import FeatureSource
from outcrop.stages.runtime.program.program import Program
from outcrop.stages.runtime.program.workload import Weights, Workload

if TYPE_CHECKING:
    from outcrop.pipeline.stage import Facts
    from outcrop.stages.graph.facts import GraphFacts
    from outcrop.stages.nn.core.decoder import Decoder
    from outcrop.stages.nn.core.model_keys import ModelKeys
    from outcrop.stages.nn.core.state_files import Rows

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Forward:
    """A forward pass that was added to a program."""

    embedding: str
    ends: tuple[str, str]  # the rows that a decoder reads for src and for dst, which may be the same
    backward: Callable[..., object]  # adds the backward pass, given a gradient for each distinct end

    @property
    def logits(self) -> str:
        """A model with no decoder has these as both ends."""
        return self.ends[0]


def add_forward(flow: Flow, program: Program, trained: Set[str], recompute: bool = False) -> Forward:
    flow = flow.ways[-1 if recompute else 0]
    program.updates.append(partial(_update_buffers, flow))
    builder = Builder(program, flow.features, flow.kept, trained if program.training else frozenset(), recompute)
    builder.forward(flow.outputs.values())
    names = {name: builder.rows(step) for name, step in flow.outputs.items()}
    ends = [builder.rows(step) for step in flow.ends]

    def backward(*gradients: str) -> None:
        builder.backward(dict(zip(flow.ends, gradients, strict=True)))

    return Forward(names.get(EMBEDDING, ""), (ends[0], ends[-1]), backward)


def _all(flows: Iterable[Flow]) -> list[Flow]:
    return [way for flow in flows for way in flow.ways]


def setup_programs(flows: Sequence[Flow]) -> list[Program]:
    """Return the program that computes what every run would otherwise compute again, if there is such."""
    if not (kept := dict.fromkeys(step for flow in _all(flows) for step in flow.kept)):
        return []
    Builder(program := Program("setup", None), flows[0].features, kept, setting_up=True).forward(kept)
    return [program]


def lower(modes: Sequence[Ways], features: FeatureSource, repeated: bool) -> list[Flow]:
    """Return a flow for each mode. Sparse features stay so if only products read them.

    Nothing is kept unless the first mode, which runs most, keeps something.
    """
    flows = [first := Flow.of(modes[0], features, repeated)]
    flows += [Flow.of(each, features, repeated and bool(first.kept)) for each in modes[1:]]
    weights = {flow.feature_weights for flow in _all(flows)}
    if features.by_column and (None in weights or len(weights) > 1):
        return lower(modes, features.dense(), repeated)
    return flows


def workload_of(
    flows: Sequence[Flow], choices: Sequence[Sequence[Program]], shapes: Shapes, fixed: Weights
) -> Workload:
    steps = [step for flow in _all(flows) for step in flow.steps]
    by_column = frozenset(name for flow in flows if flow.features.by_column for name in flow.feature_weights or ())
    dense = {name for step in steps if not isinstance(step, Table) for name in parts_of(*step.weights)} - by_column
    by_autograd = {name for step in steps if step.by_autograd for name in step.weights}
    return Workload(choices, shapes, by_column, frozenset(shapes.keys() - dense), frozenset(by_autograd), fixed)


def may_recompute(flows: Iterable[Flow]) -> bool:
    return any(flow.lean or isinstance(step, Attended) for flow in flows for step in flow.steps)


def _update_buffers(flow: Flow, weights: Weights, sums: Weights) -> None:
    """Move the batch norms' running statistics, and any other buffer that the model changes, after a run."""
    for step in flow.steps:
        if step.updates:
            weights[step.updates].copy_(sums[name_of(step)][-1].view(weights[step.updates].shape))
    for each in flow.statistics:
        batch_norm.update_running(weights, each.prefix, sums[each.moments], each.momentum)


class Habit(Enum):
    """A feature of a user's model that revision 0 of `train` did not follow. See `nn.revisions`."""

    WEIGHTS = "reads `edge_weight`"
    PROBABILITIES = "returns probabilities"
    IN_PLACE = "works in place"


class Model:
    """The model of a recipe."""

    habits: frozenset[Habit] = frozenset()
    knows_its_weights = False  # it can tell which of them belong to a feature or an output

    def __init__(
        self,
        keys: ModelKeys,
        features: int,
        classes: int,
        seed: int,
        graph: GraphFacts,
        target: int,
        decoder: Decoder | None,
    ) -> None:
        self.decoder = decoder
        self.decoder_draws: Draws = {}
        self.graph, self.target = graph, target  # the node type that it predicts
        self.keys, self.features, self.classes, self.seed = keys, features, classes, seed
        self.fixed: Weights = {}  # tensors that it reads, and that are no part of its state
        self.tables: dict[str, TableFacts] = {}  # the weights that stream, and so are not among `shapes` or `initial`
        self.stacked: dict[str, list[str]] = {}  # keys of its state dict that hold embeddings, laid end to end
        self.held_bytes = 0  # of tables that it holds in memory all the same

    @property
    def domains(self) -> list[int]:
        """List the node types whose rows it gives."""
        return list(dict.fromkeys(self.decoder.node_types if self.decoder else [self.target]))

    @property
    def width(self) -> int:
        """Return that of its ends."""
        return self.flows[False].ends[0].width

    def _ends(self, rows: Mapping[int, Step]) -> dict[str, Step]:
        """Return a flow's outputs, given the last layer's rows by node type."""
        if not (decoder := self.decoder):
            return {LOGITS: rows[self.target]}
        src, dst = rows[decoder.source], rows[decoder.target]
        self.decoder_draws = decoder_draws(decoder, src.width, dst.width)
        return decoder_ends(decoder, src, dst)

    def _lower(self, modes: Mapping[bool, Ways], source: FeatureSource, repeated: bool, shapes: Shapes) -> None:
        """`modes` has the steps for training or not, and `shapes` the weights that may be trained."""
        ways, own = with_tables(list(modes.values()), embeddings := embeddings_of(source.graph), shapes)
        self.tables |= embeddings | own
        self.flows = dict(zip(modes, lower(ways, source, repeated), strict=True))
        used = self.flows[max(modes)].trained_weights(shapes.keys() - self.tables.keys())
        self.shapes = {name: shape for name, shape in shapes.items() if name in used}
        self.shapes |= {name: shape for name, (shape, _) in self.decoder_draws.items()}

    @property
    def table_bytes(self) -> int:
        return sum(each.nbytes for each in self.tables.values())

    def stacked_shape(self, key: str) -> tuple[int, int]:
        tables = [self.tables[name] for name in self.stacked[key]]
        return sum(each.shape[0] for each in tables), tables[0].width

    def facts(self) -> Facts:
        features = 0 if self.keys.embedding else self.features
        facts = {"model": self.keys.facts(), "features": features, "classes": self.classes, "seed": self.seed}
        graph = self.graph
        if decoder := self.decoder:
            ends = {"source": graph.types[decoder.source].name, "target": graph.types[decoder.target].name}
            facts["decoder"] = asdict(decoder) | ends
        if graph.node_types:
            facts["target"] = graph.types[self.target].name
            facts["widths"] = {each.name: 0 if each.learned else each.features for each in graph.types}
            facts["triples"] = [list(graph.triple(link)) for link in range(len(graph.links))]
        return facts

    def workload(self, *choices: Sequence[Program]) -> Workload:
        return workload_of(list(self.flows.values()), choices, self.shapes, self.fixed)

    @property
    def may_recompute(self) -> bool:
        """Tell whether `forward` heeds `recompute`."""
        return may_recompute(self.flows.values())

    def setup(self) -> list[Program]:
        return setup_programs(list(self.flows.values()))

    def forward(self, program: Program, recompute: bool = False) -> Forward:
        """With `recompute`, backward recomputes what it can in place of storing it."""
        return add_forward(self.flows[program.training], program, self.shapes.keys() | self.tables.keys(), recompute)

    def check(self) -> None:
        """Refuse a model that does not fit the task's outputs, which a plan may not know yet."""

    def initial(self) -> Weights:
        """Return the weights, trained or not, as drawn from the seed."""
        return self._first_weights() | drawn(self.decoder_draws, self.seed)

    def _first_weights(self) -> Weights:
        """Return those but the decoder's."""
        raise NotImplementedError

    def initial_rows(self, table: str) -> Rows:
        """Return the first rows of a table that is the model's own."""
        raise NotImplementedError

    def check_state(self, weights: Weights, source: str) -> None:
        """Refuse weights that the model cannot run with."""

    def aliases(self) -> dict[str, str]:
        """Map each key of the state dict that repeats a weight to that weight's name."""
        return {}

    def reorder_features(self, weights: Weights, order: Sequence[int]) -> None:
        """Prepare for a graph whose column j is the one that the weights have at `order[j]`.

        A model that `knows_its_weights` changes them. Any other reorders the features as it reads them.
        """
        raise NotImplementedError

    def reorder_outputs(self, weights: Weights, order: Sequence[int]) -> None:
        """Make output j the one that was at `order[j]`, in a model that has a decoder or `knows_its_weights`."""
        assert self.decoder
        for name in self.decoder.row_weights:
            weights[name] = weights[name][list(order)]

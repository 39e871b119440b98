"""The step for a weight that has a row for each node, and that streams like any other activation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.nn.lowering.flow import Ways
from outcrop.stages.nn.lowering.rewrites import substituted
from outcrop.stages.nn.lowering.row_steps import Features, Table
from outcrop.stages.nn.lowering.step import Back, Scope, Step, name_of, steps_of
from outcrop.stages.runtime.program.derived import parts_of
from outcrop.stages.runtime.program.program import ALL
from outcrop.stages.runtime.program.tables import Update, declare_table

BYTES_PER_NODE = 24  # of a permutation and its inverse, as they are made


@dataclass(frozen=True, eq=False)
class StreamedTable(Step):
    """The session holds its rows, in partition order. No run has it among its weights."""

    weight: str

    @property
    def weights(self) -> tuple[str, ...]:
        return (self.weight,)

    def forward(self, scope: Scope) -> Back:
        table = declare_table(scope.program, scope.output, self.width, self.domain)
        return lambda gradient: scope.program.add(Update((gradient, table), None), ALL)


@dataclass(frozen=True)
class TableFacts:
    """One of a model's tables."""

    weight: str
    domain: int
    shape: tuple[int, ...]
    is_embedding: bool = False  # `model.embedding` asks for it, so it is an array of the result and not in weights.pt
    bound: float = 0.0  # within which such a table is drawn uniformly; with none, it is drawn from a normal

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def nbytes(self) -> int:
        return 4 * math.prod(self.shape)

    @property
    def reordering_bytes(self) -> int:
        """Return what a task holds, besides its batches, to put the rows in another order."""
        return BYTES_PER_NODE * self.shape[0] + 256 * self.width

    @property
    def step(self) -> StreamedTable:
        return StreamedTable((), self.width, self.weight, on=self.domain)

    @property
    def activation(self) -> str:
        return name_of(self.step)


def embeddings_of(graph: GraphFacts) -> dict[str, TableFacts]:
    """Return the tables that `model.embedding` asks for, under the keys that they have in a state dict."""
    named = {".".join(filter(None, ["embedding", each.name, "weight"])): at for at, each in enumerate(graph.types)}
    return {
        name: TableFacts(name, at, (graph.types[at].nodes, graph.types[at].features), is_embedding=True)
        for name, at in named.items()
        if graph.types[at].learned
    }


def with_tables(
    modes: Sequence[Ways], embeddings: Mapping[str, TableFacts], trained: Mapping[str, tuple[int, ...]]
) -> tuple[Sequence[Ways], dict[str, TableFacts]]:
    """Put the embeddings in the features' place, and let the model's own tables stream. Return those too.

    One that is not trained, or that is also read as an ordinary weight, stays in memory.
    """
    steps = steps_of(step for ways in modes for outputs in ways for step in outputs.values())
    whole = {name for step in steps if not isinstance(step, Table) for name in parts_of(*step.weights)}
    looked_up = (step for step in steps if isinstance(step, Table) and step.weight in trained.keys() - whole)
    own = {step.weight: TableFacts(step.weight, step.domain, trained[step.weight]) for step in looked_up}
    by_type = {each.domain: each for each in embeddings.values()}

    def streamed(old: Step, step: Step) -> Step:
        if isinstance(step, Features) and step.domain in by_type:
            return by_type[step.domain].step
        return own[step.weight].step if isinstance(step, Table) and step.weight in own else step

    return [[substituted(each, streamed) for each in ways] for ways in modes] if own or by_type else modes, own

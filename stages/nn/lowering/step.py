"""A step makes one activation from others. A model is a graph of steps, and each step knows its own derivative."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import ClassVar, NamedTuple, Protocol, TypeVar

from outcrop.pipeline.base.files import digest
from outcrop.stages.graph.edge_sets import EdgeSet
from outcrop.stages.runtime.program.features import FeatureSource
from outcrop.stages.runtime.program.op import Op
from outcrop.stages.runtime.program.program import Program

Back = Callable[[str], object]  # adds a step's backward ops, given the gradient of its output
Node = TypeVar("Node")


class Statistics(NamedTuple):
    """A batch norm whose running statistics move after a training pass."""

    moments: str  # the sum that they move toward
    prefix: str  # of their names
    momentum: float | None


@dataclass(frozen=True, eq=False)
class Step:
    """Steps that compute the same are equal, also between a model's two modes."""

    inputs: tuple[Step, ...] = field(compare=False)
    width: int
    layer: str = field(default="", kw_only=True, compare=False)  # as a plan names it
    edges: EdgeSet = field(default=EdgeSet(), kw_only=True)  # that it reads along, if it does
    on: int | None = field(default=None, kw_only=True)  # its `domain`, where its inputs and edges do not tell
    domain: int = field(init=False, compare=False)  # the node type of its rows
    key: str = field(init=False, compare=False)

    starts_scan: ClassVar[bool] = False  # its gradient is best made in a scan of its own
    by_autograd: ClassVar[bool] = False  # torch finds its gradients

    def __post_init__(self) -> None:
        object.__setattr__(self, "domain", self._domain() if self.on is None else self.on)
        own = [repr(getattr(self, each.name)) for each in fields(self) if each.compare]
        object.__setattr__(self, "key", digest([type(self).__name__, own, [each.key for each in self.inputs]]))

    def _domain(self) -> int:
        return self.inputs[0].domain if self.inputs else 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Step) and other.key == self.key

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def weights(self) -> tuple[str, ...]:
        """Name those that it can give a gradient to. Some may be `Derived`."""
        return ()

    @property
    def varies(self) -> bool:
        """Tell whether the same inputs can give another result in the next run."""
        return bool(self.weights)

    @property
    def reach(self) -> int:
        """Return how many hops beyond its own rows it reads its inputs, or ALL."""
        return 0

    def reach_into(self, index: int) -> int:
        """Return that for one input."""
        return self.reach

    @property
    def is_total(self) -> bool:
        """Tell whether it gives one sum over all rows, in place of an activation."""
        return False

    @property
    def statistics(self) -> Statistics | None:
        return None

    @property
    def updates(self) -> str | None:
        """Name the buffer that takes its total after a run."""
        return None

    def passes_gradient(self, index: int) -> bool:
        return True

    def forward(self, scope: Scope) -> Back:
        """Add the ops that make `scope.output`."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class AlongEdges(Step):
    """It makes the rows of its edges' targets from those of their sources."""

    @property
    def reach(self) -> int:
        return 1

    def _domain(self) -> int:
        return self.edges.target


class Scope(Protocol):
    """One step's place in a program."""

    program: Program
    features: FeatureSource
    hops: int  # from the target nodes to the rows of its output that matter
    output: str
    recompute: bool  # backward recomputes what it can, in place of storing it

    def name(self, what: str) -> str:
        """Name another activation of this step."""

    def rows(self, index: int = 0) -> str:
        """Return an input's activation."""

    def add(self, op: Op, width: int = 0, beyond: bool = False, density: float = 1.0, domain: int | None = None) -> str:
        """Add an op for the step's own rows, or with `beyond` for all the rows that it reads.

        One that has no inputs is on the step's node type, unless `domain` says otherwise.
        """

    def trained(self, *weights: str | None) -> tuple[str, ...]:
        """Return those of these weights that need a gradient."""

    def needs_gradient(self, index: int = 0) -> bool: ...

    def pass_back(self, index: int, gradient: str, scale: float = 1.0) -> None:
        """Add scale · gradient to an input's gradient."""

    def pass_product(self, index: int, gradient: str, weight: str) -> None:
        """Go back through input · weightᵀ, given the gradient of that product."""


def name_of(step: Step) -> str:
    """Name its activation, or its total."""
    return f"{type(step).__name__.lower()} {step.key[:12]}"


def in_order(outputs: Iterable[Node], inputs: Callable[[Node], Sequence[Node]]) -> list[Node]:
    """List all that the outputs depend on, each after its inputs. A deep model would overflow a recursion."""
    done: dict[Node, None] = {}
    stack = [(each, False) for each in reversed(list(outputs))]
    while stack:
        node, ready = stack.pop()
        if ready:
            done[node] = None
        elif node not in done:
            stack += [(node, True), *((each, False) for each in reversed(inputs(node)))]
    return list(done)


def steps_of(outputs: Iterable[Step]) -> list[Step]:
    return in_order(outputs, lambda step: step.inputs)

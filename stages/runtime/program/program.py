"""A computation as a graph of steps over named activations."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from outcrop.stages.kernels.record_sizes import dense_row_bytes
from outcrop.stages.runtime.program.ops import Aggregate, Cut, Reduce, Step

FEATURES = "features"
LISTED = "listed"  # as a split: the nodes that a file names
ALL = 255  # as `hops`: every node


@dataclass(frozen=True)
class Activation:
    """One row for each node within `hops` of a target node. Other rows are never computed, and read as zeros."""

    width: int  # 0 for features that stay sparse
    hops: int
    density: float = 1.0  # the share of its values expected not to be zero
    constant: bool = False  # outlives the program: the features, and what is computed from them once
    half: bool = False  # it is stored as bfloat16

    @property
    def row_bytes(self) -> int:
        return dense_row_bytes(self.width, self.half)


@dataclass
class Program:
    name: str
    target: str | None  # the split whose nodes it is for; None for all nodes
    runs: int = 1
    training: bool = False
    activations: dict[str, Activation] = field(default_factory=dict)
    steps: list[tuple[Step, int]] = field(default_factory=list)  # in running order, each with its `hops`
    results: tuple[str, ...] = ()  # activations handed to the caller, block by block
    precise: set[str] = field(default_factory=set)  # activations that must never be rounded

    def halve(self, given: Collection[str]) -> None:
        """Store as bfloat16 all that can be: not what is `given`, results, codes, or the source of a fused kernel."""
        steps = [
            step for step, _ in self.steps if isinstance(step, Reduce) or (isinstance(step, Aggregate) and step.coded)
        ]
        for name in self.activations.keys() - {
            *given,
            *self.results,
            *self.precise,
            *(step.inputs[0] for step in steps),
        }:
            self.activations[name] = replace(self.activations[name], half=True)

    def reach(self, hops: int) -> int:
        return ALL if self.target is None else min(hops, ALL)

    def cut(self) -> None:
        self.steps.append((Cut((), None), 0))

    def width(self, name: str) -> int:
        return self.activations[name].width

    def add(self, step: Step, hops: int, width: int = 0, density: float = 1.0, constant: bool = False) -> str:
        hops = self.reach(hops)
        self.steps.append((step, hops))
        if step.output:
            self.activations[step.output] = Activation(width, hops, density, constant)
        return step.output or ""

    def constant(self, name: str, width: int) -> str:
        self.activations[name] = Activation(width, ALL, constant=True)
        return name

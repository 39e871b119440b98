"""A computation as a graph of ops over named activations."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from outcrop.stages.kernels.record_sizes import dense_row_bytes
from outcrop.stages.runtime.program.op import EdgeOp, Op

FEATURES = "features"
TARGETS = "targets"  # the labels, where they stream like the features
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
    """One computation over the graph, such as an epoch's forward and backward passes, or one evaluation."""

    name: str
    target: str | None  # the split whose nodes it is for; None for all nodes
    runs: int = 1  # how often it will run, which tells the planner how much its time counts
    training: bool = False
    target_count: int = 0  # of a target that is none of the graph's splits, if it is known
    activations: dict[str, Activation] = field(default_factory=dict)
    ops: list[tuple[Op, int]] = field(default_factory=list)  # in running order, each with its `hops`
    results: tuple[str, ...] = ()  # activations handed to the caller, block by block
    precise: set[str] = field(default_factory=set)  # activations that must never be rounded
    barriers: set[int] = field(default_factory=set)  # the places in `ops` at which a new scan must start
    updates: list[Callable[[Any, Any], None]] = field(default_factory=list)  # of weights, from the sums of a run
    pause: int | None = None  # one of those, at which the caller may wait, as for the gradient of the results

    @property
    def edge_ops(self) -> list[EdgeOp]:
        return [op for op, _ in self.ops if isinstance(op, EdgeOp)]

    def halve(self) -> None:
        """Store every activation as bfloat16, except the graph's own arrays, the results and the `precise` ones."""
        for name in self.activations.keys() - {FEATURES, TARGETS, *self.results, *self.precise}:
            self.activations[name] = replace(self.activations[name], half=True)

    def reach(self, hops: int) -> int:
        return ALL if self.target is None else min(hops, ALL)

    def barrier(self) -> None:
        """Start a new scan. The last one's source then leaves memory, and the next source can take its place."""
        self.barriers.add(len(self.ops))

    def width(self, name: str) -> int:
        return self.activations[name].width

    def add(self, op: Op, hops: int, width: int = 0, density: float = 1.0, constant: bool = False) -> str:
        """Add an op for the rows within `hops` of a target node. The other arguments describe its output."""
        hops = self.reach(hops)
        self.precise.update(op.precise_inputs())
        self.ops.append((op, hops))
        if op.output:
            self.activations[op.output] = Activation(width, hops, density, constant)
        return op.output or ""

    def constant(self, name: str, width: int) -> str:
        self.activations[name] = Activation(width, ALL, constant=True)
        return name

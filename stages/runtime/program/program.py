"""A computation as a graph of ops over named activations."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from outcrop.stages.kernels.record_sizes import dense_row_bytes
from outcrop.stages.runtime.program.derived import Derived
from outcrop.stages.runtime.program.op import EdgeOp, Op
from outcrop.stages.runtime.program.pairs import ScorePairs
from outcrop.stages.runtime.program.row_ops import Add

FEATURES = "features"
TARGETS = "targets"  # the labels, where they stream like the features
LISTED = "listed"  # as a split: the nodes that a file names
ALL = 255  # as `hops`: every node


def features_of(domain: int) -> str:
    """Name the activation of a node type's features."""
    return f"{FEATURES}/{domain}" if domain else FEATURES


def are_features(name: str) -> bool:
    return name.partition("/")[0] == FEATURES


@dataclass(frozen=True)
class Activation:
    """One row for each node of a type within `hops` of a target node. Others are never computed, and read as zeros."""

    width: int  # 0 for features that stay sparse
    hops: int
    density: float = 1.0  # the share of its values expected not to be zero
    constant: bool = False  # outlives the program: the features, and what is computed from them once
    half: bool = False  # it is stored as bfloat16
    domain: int = 0  # the node type
    learned: bool = False  # a constant that is part of a table, which the caller fills and training changes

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
    domain: int = 0  # the node type of its target
    activations: dict[str, Activation] = field(default_factory=dict)
    ops: list[tuple[Op, int, int]] = field(default_factory=list)  # in running order, each with its `hops` and domain
    derived: dict[Derived, None] = field(default_factory=dict)  # the weights that its ops take, and that runs lack
    results: tuple[str, ...] = ()  # activations handed to the caller, block by block
    precise: set[str] = field(default_factory=set)  # activations that must never be rounded
    barriers: set[int] = field(default_factory=set)  # the places in `ops` at which a new scan must start
    updates: list[Callable[[Any, Any], None]] = field(default_factory=list)  # of weights, from the sums of a run
    pause: int | None = None  # one of those, at which the caller may wait, as for the gradient of the results

    @property
    def edge_ops(self) -> list[EdgeOp]:
        return [op for op, *_ in self.ops if isinstance(op, EdgeOp)]

    def halve(self) -> None:
        """Store every activation as bfloat16, except the graph's own arrays, the results and the `precise` ones."""
        for name in self.activations.keys() - {TARGETS, *self.results, *self.precise}:
            self.activations[name] = replace(self.activations[name], half=not are_features(name))

    def reach(self, hops: int) -> int:
        return ALL if self.target is None else min(hops, ALL)

    def barrier(self) -> None:
        """Start a new scan. The last one's source then leaves memory, and the next source can take its place."""
        self.barriers.add(len(self.ops))

    def width(self, name: str) -> int:
        return self.activations[name].width

    def add(
        self, op: Op, hops: int, width: int = 0, density: float = 1.0, constant: bool = False, domain: int = 0
    ) -> str:
        """Add an op for the rows within `hops` of a target node. The other arguments describe its output.

        `domain` is for an op that has no inputs to tell it.
        """
        hops = self.reach(hops)
        if isinstance(op, EdgeOp):
            domain = op.domain
        elif op.inputs:
            (domain,) = {self.activations[name].domain for name in op.inputs}
        self.precise.update(op.precise_inputs())
        self.ops.append((op, hops, domain))
        if op.output:
            self.activations[op.output] = Activation(width, hops, density, constant, domain=domain)
        return op.output or ""

    def add_pairs(self, op: ScorePairs) -> tuple[str, ...]:
        """Add a pair op on copies of its inputs, which lie as its schedule needs. Return their gradients."""

        def copied(name: str, label: str) -> str:
            if label not in self.activations:
                self.add(Add((name,), label), ALL, self.width(name))
            return label

        ends = tuple(copied(name, f"paired {name}") for name in dict.fromkeys(op.inputs))
        changes = tuple(f"d{name}" for name in ends if op.head)
        self.activations |= {change: self.activations[name] for change, name in zip(changes, ends, strict=False)}
        self.precise.update(ends, changes)
        self.ops.append((replace(op, inputs=ends, input_gradients=changes), ALL, self.activations[ends[0]].domain))
        return tuple(copied(name, f"{name}.whole") for name in changes)

    def constant(self, name: str, width: int, domain: int = 0) -> str:
        self.activations[name] = Activation(width, ALL, constant=True, domain=domain)
        return name

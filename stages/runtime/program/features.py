"""The source of a graph's features, which are stored as dense rows, as a sparse matrix or as product codes.

Models and the planner ask a `FeatureSource`, and never which form it is. `scan.feature_reader` reads its blocks.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, ClassVar

from outcrop.pipeline.base.sizes import PAGE, round_up
from outcrop.stages.graph.facts import GraphFacts, code_bytes
from outcrop.stages.runtime.program.op import Memory, Op, Widths
from outcrop.stages.runtime.program.program import FEATURES, Program, features_of
from outcrop.stages.runtime.program.row_ops import Linear, WeightGradient

if TYPE_CHECKING:
    from outcrop.stages.runtime.program.block import Block


@dataclass(frozen=True)
class FeatureSource:
    """Dense rows, as node types always have. The subclasses say where the other forms differ."""

    graph: GraphFacts

    compact: ClassVar[bool] = False  # dense rows of all nodes would be far larger, so no program stores such
    by_column: ClassVar[bool] = False  # only products read them, and the weights of those lie by columns
    coded: ClassVar[bool] = False  # an aggregation decodes each neighbour as it adds it
    arrays: ClassVar[int] = 1  # that hold them in the store

    @property
    def width(self) -> int:
        return max(1, self.graph.features)  # a plan may not know it yet

    @property
    def index_bytes(self) -> int:
        """Return what the device holds throughout, in order to read them."""
        return 0

    def record_bytes(self, rows: int) -> int:
        """Return the most that reading a block takes, if that can be more than the block itself."""
        return 0

    def dense(self) -> FeatureSource:
        """Return a source for a model that needs rows, and cannot take a sparse matrix."""
        return self

    def stored(self, program: Program, domain: int = 0) -> str:
        """Declare them in a program, as they are stored."""
        return program.constant(features_of(domain), max(1, self.graph.types[domain].features), domain)

    def rows(self, program: Program, hops: int, domain: int = 0) -> str:
        """Return an activation that a row-wise op can read."""
        return self.stored(program, domain)

    def adapt(self, op: Op, dropout: float, stream: int) -> Op:
        """Return `op`, or what computes the same from this form of the features, after `dropout` on them."""
        return op


@dataclass(frozen=True)
class SparseFeatures(FeatureSource):
    """A CSR. Its activation has no width, since no block of it is ever dense."""

    compact = by_column = True
    arrays = 2

    @property
    def index_bytes(self) -> int:
        return 8 * self.graph.nodes

    def record_bytes(self, rows: int) -> int:
        return 2 * round_up(4 * self.graph.most_entries(rows) + PAGE)

    def dense(self) -> FeatureSource:
        return FeatureSource(self.graph)  # each block is made dense as it is read

    def stored(self, program: Program, domain: int = 0) -> str:
        return program.constant(FEATURES, 0)

    def adapt(self, op: Op, dropout: float, stream: int) -> Op:
        match op:
            case Linear(inputs=(source, *_), weights=(weight, *_)) if source == FEATURES:
                return SparseLinear(op.inputs, op.output, weight, dropout, stream)
            case WeightGradient(inputs=(*_, source)) if source == FEATURES:
                return SparseGradient(op.inputs, None, op.weight, dropout, stream)
        return op


@dataclass(frozen=True)
class CodedFeatures(FeatureSource):
    """Product codes, which pass for float32 values until a block of them is decoded."""

    compact = coded = True

    @property
    def index_bytes(self) -> int:
        return 192 * self.graph.features  # the codebook, as read and as laid out

    def stored(self, program: Program, domain: int = 0) -> str:
        return program.constant(FEATURES, code_bytes(self.width, self.graph.span) // 4)

    def rows(self, program: Program, hops: int, domain: int = 0) -> str:
        return program.add(Decode((self.stored(program),), "decoded features"), hops, self.width)


def feature_source(graph: GraphFacts) -> FeatureSource:
    return (SparseFeatures if graph.sparse else CodedFeatures if graph.span else FeatureSource)(graph)


@dataclass(frozen=True)
class SparseLinear(Op):
    """output = dropout(the sparse features) · weightᵀ. The weight lies by columns."""

    weight: str
    dropout: float
    stream: int  # of its masks

    def run(self, block: Block) -> None:
        rows, weight = block.sparse[self.inputs[0]], block.weights[self.weight].T
        dropout = block.dropout(self.dropout, self.stream)
        block.device.sparse_product(rows, block.nodes, dropout, weight, block[self.output])


@dataclass(frozen=True)
class SparseGradient(Op):
    """dW = gradientᵀ · dropout(the sparse features). A block touches few columns, so it adds straight to the total."""

    weight: str
    dropout: float
    stream: int  # of its masks

    def memory(self, width: Widths) -> Memory:
        return Memory(deferred=self.inputs[:1])

    def run(self, block: Block) -> None:
        rows, gradient = block.sparse[self.inputs[1]], block[self.inputs[0]]
        add = partial(block.device.sparse_gradient, rows, block.nodes, block.dropout(self.dropout, self.stream))
        block.add_in_turn(self.weight, gradient, lambda kept, whole: add(kept, whole.T))


@dataclass(frozen=True)
class Decode(Op):
    """output = the features that the input's codes stand for. Being cheap, it is repeated and never stored."""

    cheap = True

    def run(self, block: Block) -> None:
        assert block.codebook
        block.device.expand(block[self.inputs[0]], block.codebook, block[self.output])

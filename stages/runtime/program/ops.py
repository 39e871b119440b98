"""The steps that models are made of. Each reads named activations and writes at most one.

A step `Across` the edges needs other nodes' rows, so how it runs is a schedule's business. Every other step is
row-wise: it is handed one block of rows and knows nothing of where they came from.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Literal

if TYPE_CHECKING:
    from torch import Tensor

    from outcrop.stages.graph.tiles import Strip
    from outcrop.stages.kernels.device import Slab
    from outcrop.stages.runtime.program.block import Block, Subgraph

# gcn gives a node that has no loop one of weight 1, improved one of weight 2, and symmetric none.
Norm = Literal["gcn", "improved", "symmetric", "mean", "sum"]
ADDED_LOOPS: dict[Norm, float] = {"gcn": 1, "improved": 2}


@dataclass(frozen=True)
class Step:
    inputs: tuple[str, ...]
    output: str | None

    cheap: ClassVar[bool] = False  # quicker to repeat than to store
    exact: ClassVar[bool] = False  # it must see the rows that it was added for, and no more

    def temporaries(self) -> int:
        """Return how many values it allocates for each row, at most."""
        return 0

    def keeps(self) -> tuple[str, ...]:
        """Name the inputs that it copies to the outbound buffer, for work that waits for the block's turn."""
        return ()

    def sums(self) -> dict[str, tuple[int, ...]]:
        """Name, with their shapes, the float64 sums over all rows that it adds to and that later steps read."""
        return {}

    def gradients(self) -> tuple[str, ...]:
        """Name the weights whose gradient this step adds to."""
        return ()

    def run(self, block: Block) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Cut(Step):
    """Start a new sweep. What the last one gathered from then leaves memory, and the next source can take its place."""


@dataclass(frozen=True)
class Across(Step):
    """Reads its first input, the source, along edges, and any others at its own rows."""

    layer: str = field(kw_only=True)  # as a plan names it
    transposed: bool = field(default=False, kw_only=True)
    weighted: bool = field(default=False, kw_only=True)  # it reads the edges' weights, if they have any

    schedule: ClassVar[str]


@dataclass(frozen=True)
class Aggregate(Across):
    """output = Â · input, or Âᵀ · input, where Â is the adjacency indexed [dst, src] and normalised as `norm` says."""

    norm: Norm
    coded: bool = False  # the input is codes, and the output sums what they stand for

    schedule = "slab"


@dataclass(frozen=True)
class Reduce(Across):
    """A fused kernel that needs whole source rows, and takes a row's edges in any number of pieces."""

    schedule = "regather, fused"

    def begin(self, out: Tensor) -> None:
        raise NotImplementedError

    def add(self, block: Block, strip: Strip, slab: Slab, first: bool) -> None:
        """Take in those edges of a strip whose source is in `slab`. For each slab, one strip is the `first`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Regather(Across):
    """Any one-hop function. It is shown some rows at a time, each with all of its in-edges and their sources."""

    hops: int  # of those rows
    node_bytes: int  # that it allocates for each node and each edge that it is shown
    edge_bytes: int

    schedule = "regather"

    @property
    def scatters(self) -> bool:
        """Tell whether it takes the rows' gradient as a second input, and gives the gradient of its source."""
        return len(self.inputs) > 1 and self.output is not None

    def apply(self, block: Block, subgraph: Subgraph, source: Tensor, gradient: Tensor | None) -> Tensor | None:
        """Return the output for the subgraph's own nodes, or if it scatters, for all of them."""
        raise NotImplementedError


@dataclass(frozen=True)
class Apply(Step):
    """Call function(block, *inputs, output), or without the last if there is none."""

    function: Callable[..., object]
    values: int = 0  # its temporaries
    weights: tuple[str, ...] = ()  # whose gradients it adds to
    totals: tuple[tuple[str, tuple[int, ...]], ...] = ()  # its sums

    def temporaries(self) -> int:
        return self.values

    def sums(self) -> dict[str, tuple[int, ...]]:
        return dict(self.totals)

    def gradients(self) -> tuple[str, ...]:
        return self.weights

    def run(self, block: Block) -> None:
        self.function(block, *(block[name] for name in (*self.inputs, self.output) if name))


@dataclass(frozen=True)
class Columns(Step):
    """output = the input's columns from `low` on."""

    low: int

    def run(self, block: Block) -> None:
        out = block[self.output]
        out.copy_(block[self.inputs[0]][:, self.low : self.low + out.shape[1]])


@dataclass(frozen=True)
class Join(Step):
    """output = the inputs side by side, and then any padding."""

    def run(self, block: Block) -> None:
        widths = [block[name].shape[1] for name in self.inputs]
        parts = block[self.output][:, : sum(widths)].split(widths, 1)
        for part, name in zip(parts, self.inputs, strict=True):
            part.copy_(block[name])


@dataclass(frozen=True)
class Hand(Join):
    """Copy out a program's result."""

    exact = True


@dataclass(frozen=True)
class Linear(Step):
    """output = Σ inputs[k] · weights[k]ᵀ, or Σ inputs[k] · weights[k] on the way back."""

    weights: tuple[str, ...]
    backward: bool = False

    def run(self, block: Block) -> None:
        for index, (name, key) in enumerate(zip(self.inputs, self.weights, strict=True)):
            weight = block.weights[key]
            block.device.product(block[name], weight if self.backward else weight.T, block[self.output], index > 0)


@dataclass(frozen=True)
class Add(Step):
    """output = Σ inputs."""

    def run(self, block: Block) -> None:
        total = block[self.output].copy_(block[self.inputs[0]])
        for name in self.inputs[1:]:
            total.add_(block[name])


@dataclass(frozen=True)
class Decode(Step):
    """output = the features that the input's codes stand for. Being cheap, it is repeated and never stored."""

    cheap = True

    def run(self, block: Block) -> None:
        assert block.codebook
        block.device.expand(block[self.inputs[0]], block.codebook, block[self.output])


@dataclass(frozen=True)
class Activate(Step):
    """output = dropout(relu(input + bias)). The mask depends on the seed, epoch, layer, ingest row and column alone."""

    bias: str | None
    relu: bool
    dropout: float
    layer: int

    cheap = True

    def run(self, block: Block) -> None:
        bias = block.weights[self.bias] if self.bias else None
        source, key = block[self.inputs[0]], block.random_key(self.layer)
        block.device.activate(
            source, bias, self.relu, self.dropout, key, block.ingest_rows, block.nodes, block[self.output]
        )


@dataclass(frozen=True)
class MaskGradient(Step):
    """Back through dropout and ReLU, from (gradient, their output). Only non-zero outputs pass, so no mask is kept."""

    scale: float

    def run(self, block: Block) -> None:
        block.device.mask_gradient(block[self.inputs[0]], block[self.inputs[1]], self.scale, block[self.output])


@dataclass(frozen=True)
class WeightGradient(Step):
    """dW = gradientᵀ · input, from (gradient, input); for a bias, the sum of the rows of (gradient,)."""

    weight: str

    def gradients(self) -> tuple[str, ...]:
        return (self.weight,)

    def run(self, block: Block) -> None:
        gradient, out = block[self.inputs[0]], block.gradient(self.weight)
        if len(self.inputs) == 1:
            block.device.sum_rows(gradient, out)
        else:
            block.device.weight_gradient(gradient, block[self.inputs[1]], out)


@dataclass(frozen=True)
class LinearBack(Step):
    """From (gradients..., input): each dW = gradientᵀ · input, and output = Σ gradient · W.

    The input came out of a ReLU, whose way back masks the output, so that is right only where the input is not zero.
    """

    weights: tuple[str, ...]

    def gradients(self) -> tuple[str, ...]:
        return self.weights

    def run(self, block: Block) -> None:
        source, out = block[self.inputs[-1]], block[self.output]
        for index, (name, key) in enumerate(zip(self.inputs, self.weights, strict=False)):
            block.device.linear_back(block[name], source, block.weights[key], block.gradient(key), out, index > 0)


@dataclass(frozen=True)
class SparseLinear(Step):
    """output = dropout(the sparse features) · weightᵀ. The weight lies by columns."""

    weight: str
    dropout: float

    def run(self, block: Block) -> None:
        rows, weight = block.sparse[self.inputs[0]], block.weights[self.weight].T
        block.device.sparse_product(rows, block.nodes, block.input_dropout(self.dropout), weight, block[self.output])


@dataclass(frozen=True)
class SparseGradient(Step):
    """Its way back, from (gradient, features). A block touches few of the columns, so it adds straight to the total."""

    weight: str
    dropout: float

    def keeps(self) -> tuple[str, ...]:
        return self.inputs[:1]

    def run(self, block: Block) -> None:
        rows, gradient, dropout = block.sparse[self.inputs[1]], block[self.inputs[0]], block.input_dropout(self.dropout)
        add = partial(block.device.sparse_gradient, rows, block.nodes, dropout)
        block.add_in_turn(self.weight, gradient, lambda kept, whole: add(kept, whole.T))


@dataclass(frozen=True)
class CrossEntropy(Step):
    """Total the mean loss over the target nodes; the output is its gradient."""

    exact = True

    def run(self, block: Block) -> None:
        logits, gradient, scale = block[self.inputs[0]], block[self.output], 1 / block.target_count
        block.totals.append(block.device.cross_entropy(logits, block.labels, block.nodes, scale, gradient))


@dataclass(frozen=True)
class CountCorrect(Step):
    """Total the target nodes whose largest logit is their label's."""

    exact = True

    def run(self, block: Block) -> None:
        block.totals.append(block.device.count_correct(block[self.inputs[0]], block.labels, block.nodes))

"""A decoder scores a pair of nodes from their rows z, which the encoder gives.

    dot       Σ z[src] · z[dst]
    distmult  Σ z[src] · rel_emb[row] · z[dst]
    mlp       lin_out(relu(lin_src(z[src]) + lin_dst(z[dst])))[row]

`row` is the pair's relation, or in an edge task each output in turn. A model with a decoder ends in two activations,
its `ends`, which for `mlp` are already projected. So each decoder is a sum over columns, and can take them in slabs.
"""

from dataclasses import dataclass
from typing import Literal

DecoderName = Literal["dot", "distmult", "mlp"]


@dataclass(frozen=True)
class Decoder:
    name: DecoderName
    source: int = 0  # node types
    target: int = 0
    relations: int = 0  # that have a row each; with 0, a pair's relation is not read
    outputs: int = 1  # for each pair; over 1 only without `relations`

    @property
    def node_types(self) -> tuple[int, int]:
        return self.source, self.target

    @property
    def rows(self) -> int:
        return max(self.relations, self.outputs)

    @property
    def rectified(self) -> bool:
        """Tell whether a column's term is relu(a + b), in place of a · b."""
        return self.name == "mlp"

    @property
    def weight(self) -> str | None:
        """Name the matrix of shape (rows, width) that weighs the terms."""
        return {"dot": None, "distmult": "decoder.rel_emb", "mlp": "decoder.lin_out.weight"}[self.name]

    @property
    def bias(self) -> str | None:
        return "decoder.lin_out.bias" if self.name == "mlp" else None

    @property
    def row_weights(self) -> tuple[str, ...]:
        """Name those of the weight and the bias that it has. Each has a row for every relation or output."""
        return tuple(filter(None, (self.weight, self.bias)))

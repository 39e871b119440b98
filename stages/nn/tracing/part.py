"""A part of a graph, on which values are computed: a block of nodes, a chunk with its edges, or a whole probe."""

from collections.abc import Sequence

import torch
from torch import Tensor

from outcrop.stages.nn.core.refusal import blaming
from outcrop.stages.nn.tracing.value import Domain, Side, Value
from outcrop.stages.runtime.program.block import Block, Subgraph


class Part:
    """See `Rows`. It remembers all that it has computed."""

    def __init__(self, block: Block, subgraph: Subgraph | None = None) -> None:
        self.block, self.subgraph, self.weights, self.drawing = block, subgraph, block.weights, True
        self.arrays = subgraph.arrays if subgraph else {}
        self.anchor = subgraph.edges if subgraph else torch.as_tensor(block.ingest_rows)
        self.values: dict[Value, Tensor] = {}
        self._own = subgraph.own if subgraph else len(block.nodes)
        self.cuts: Sequence[int] = 0, self._own
        self._indexes: dict[tuple[object, ...], Tensor] = {}

    def __getitem__(self, value: Value) -> Tensor:
        if value not in self.values:
            self.values[value] = self._compute(value)
        return self.values[value]

    def _compute(self, value: Value) -> Tensor:
        try:
            return value.compute(self)
        except (RuntimeError, LookupError, ValueError):
            with blaming("running the model", "It fails so on this graph in PyG too.", value.origin.line):
                raise

    def count(self, domain: Domain | None) -> int:
        if domain and domain.parent:
            return len(self.kept(domain)) if domain.mask else self.count(domain.parent)
        return self.subgraph.edges.shape[1] if self.subgraph and domain and domain.on_edges else self._own

    def kept(self, domain: Domain) -> Tensor:
        if (domain,) not in self._indexes:
            assert domain.mask
            self._indexes[domain,] = self[domain.mask].nonzero()[:, 0]
        return self._indexes[domain,]

    def numbers(self, domain: Domain, side: Side) -> Tensor:
        if (domain, side) not in self._indexes:
            if domain.parent:
                numbers = self.numbers(domain.parent, side)
                numbers = numbers.index_select(0, self.kept(domain)) if domain.mask else numbers
            elif domain.on_edges and self.subgraph:
                numbers = self.subgraph.edges[int(side == "target")]
            else:
                numbers = self.anchor.new_ones(self._own).long().cumsum(0) - 1
            self._indexes[domain, side] = numbers
        return self._indexes[domain, side]

    def ids(self, domain: Domain, side: Side) -> Tensor:
        if (domain, side, "ids") not in self._indexes:
            numbers, subgraph = self.numbers(domain, side), self.subgraph
            if subgraph:
                ids = subgraph.ingest_rows.index_select(0, subgraph.places.index_select(0, numbers))
            else:
                ids = self.block.own_ingest_rows().index_select(0, numbers)
            self._indexes[domain, side, "ids"] = ids.long()
        return self._indexes[domain, side, "ids"]

    def gather(self, value: Value, numbers: Tensor) -> Tensor:
        return self[value].index_select(value.form.axis, numbers)

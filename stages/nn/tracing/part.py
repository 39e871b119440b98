"""A part of a graph, on which values are computed: a block of nodes, a chunk with its edges, or a whole probe."""

from collections.abc import Sequence

from torch import Tensor

from outcrop.stages.nn.core.refusal import blaming
from outcrop.stages.nn.recording.calls import Counts
from outcrop.stages.nn.tracing.edge_values import taken
from outcrop.stages.nn.tracing.value import Domain, Lookup, Side, Value
from outcrop.stages.runtime.program.block import Block


class Part:
    """See `Rows`. It remembers all that it has computed."""

    def __init__(self, block: Block, counts: Counts, anchor: Tensor) -> None:
        self.block, self.counts, self.anchor, self.weights, self.drawing = block, counts, anchor, block.weights, True
        self.values: dict[Value, Tensor] = {}
        self._indexes: dict[tuple[object, ...], Tensor] = {}

    def _count(self, whole: Domain) -> int:
        """Return how many nodes of a type are its own, or how many edges it has of one."""
        raise NotImplementedError

    def _ends(self, whole: Domain, side: Side) -> Tensor:
        """Return the number of each edge's node."""
        raise NotImplementedError

    def _ids(self, nodes: Domain, numbers: Tensor) -> Tensor:
        raise NotImplementedError

    def array(self, name: str, domain: Domain) -> Tensor:
        raise NotImplementedError

    def cuts(self, nodes: Domain) -> Sequence[int]:
        return 0, self._count(nodes)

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
        return self._count(domain) if domain else 0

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
            elif domain.on_edges:
                numbers = self._ends(domain, side)
            else:
                numbers = self.anchor.new_ones(self._count(domain)).long().cumsum(0) - 1
            self._indexes[domain, side] = numbers
        return self._indexes[domain, side]

    def ids(self, domain: Domain, side: Side) -> Tensor:
        if (domain, side, "ids") not in self._indexes:
            self._indexes[domain, side, "ids"] = self._ids(domain.nodes(side), self.numbers(domain, side)).long()
        return self._indexes[domain, side, "ids"]

    def gather(self, value: Value, numbers: Tensor) -> Tensor:
        return taken(value.form, self[value], numbers, self.block.device)

    def at_ends(self, value: Value, domain: Domain, side: Side) -> Tensor:
        return self.gather(value, self.numbers(domain, side))

    def look_up(self, value: Value, domain: Domain, side: Side) -> Lookup:
        return Lookup(self[value], numbers := self.numbers(domain, side), self[value], numbers)

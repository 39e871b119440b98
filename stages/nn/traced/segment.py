"""A segment is the values between some stored ones and the next. It is computed on one part of the graph at a time.

Nothing on the edges is ever stored. Backward computes the segment again, and asks autograd.
"""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from outcrop.stages.nn.recording.calls import Counts
from outcrop.stages.nn.tracing.applied import Applied, is_applied
from outcrop.stages.nn.tracing.edge_values import INDEX_BYTES, Reduced
from outcrop.stages.nn.tracing.message_sums import MessageSum
from outcrop.stages.nn.tracing.part import Part
from outcrop.stages.nn.tracing.sources import Given, Weight
from outcrop.stages.nn.tracing.value import Along, Domain, Form, Lookup, Side, Value, ancestors, other
from outcrop.stages.runtime.program.block import Block, Subgraph

LIMB = 24  # the bits of a whole number that a float32 holds


def _has_limbs(form: Form) -> bool:
    return bool(form.domain) and form.dtype in (torch.int32, torch.int64)


def columns_of(form: Form) -> int:
    """Return how many float32 columns store it."""
    return form.width * (1 + _has_limbs(form))


def packed(form: Form, tensor: Tensor) -> Tensor:
    rows = form.as_rows(tensor)
    return (torch.cat([rows >> LIMB, rows & (1 << LIMB) - 1], 1) if _has_limbs(form) else rows).float()


def unpacked(form: Form, rows: Tensor) -> Tensor:
    if not form.domain:
        return rows.to(form.dtype).reshape(form.shape)
    if _has_limbs(form):
        high, low = rows.long().chunk(2, 1)
        rows = (high << LIMB) + low
    return form.from_rows(rows.to(form.dtype))


class SegmentPart(Part):
    """It reads the stored values from `sources`, and notes each read of those that are `wanted` a gradient.

    With a subgraph, the sources of the far type are its gathered copy. Any others have just its own nodes' rows.
    Values that are `repeated` are computed for all the nodes of that type that its edges touch, as a part of their own.
    """

    def __init__(
        self,
        block: Block,
        subgraph: Subgraph | None,
        segment: "Segment",
        sources: Mapping[Value, Tensor],
        wanted: Set[Value],
    ) -> None:
        super().__init__(block, segment.counts, subgraph.edges if subgraph else torch.as_tensor(block.ingest_rows))
        self.reads: list[tuple[Value, Tensor | None, Tensor]] = []  # with the places of their rows in the source
        self._subgraph, self._segment, self._sources, self._wanted = subgraph, segment, sources, wanted
        self._repeated = segment.repeated
        self._halo_part: Part | None = None

    @property
    def subgraph(self) -> Subgraph:
        assert self._subgraph
        return self._subgraph

    def _count(self, whole: Domain) -> int:
        if whole.on_edges:
            return self.subgraph.edges.shape[1]
        return self._subgraph.own if self._subgraph else len(self.block.nodes)

    def _ends(self, whole: Domain, side: Side) -> Tensor:
        return self.subgraph.edges[int(side == "target")]

    def _ids(self, nodes: Domain, numbers: Tensor) -> Tensor:
        if not self._subgraph:
            return self.block.own_ingest_rows().index_select(0, numbers)
        return self._subgraph.ingest_rows.index_select(0, self._subgraph.places.index_select(0, numbers))

    def array(self, name: str, domain: Domain) -> Tensor:
        return self.subgraph.arrays[name]

    @property
    def _first_far(self) -> int:
        """Return the first number of a node of the far type."""
        assert self._segment.along
        return self.subgraph.own * self._segment.along.edges.is_bipartite

    @property
    def _halo(self) -> Part:
        """Return the part of all those nodes. Before Python 3.12, threads would take turns at a `cached_property`."""
        if not self._halo_part:
            places = (subgraph := self.subgraph).places[self._first_far :]
            nodes = replace(subgraph, own=len(places), edges=subgraph.edges[:, :0], places=places)
            self._halo_part = part = SegmentPart(self.block, nodes, self._segment, self._sources, self._wanted)
            part.reads, part.weights, part._repeated = self.reads, self.weights, set()
        return self._halo_part

    def _in_halo(self, numbers: Tensor) -> Tensor:
        return numbers - self._first_far if self._first_far else numbers

    def _read(self, value: Value, places: Tensor | None, rows: Tensor) -> Tensor:
        if value in self._wanted:
            self.reads.append((value, places, rows := rows.detach().requires_grad_()))
        return unpacked(value.form, rows)

    def _compute(self, value: Value) -> Tensor:
        if value in self._repeated:
            own = value.form.sized(self.count(value.domain))[value.form.axis]
            return self._halo[value].narrow(value.form.axis, 0, own)
        if value not in self._sources:
            return super()._compute(value)
        if self._segment.is_far(value):
            return self._read_far(value, self.subgraph.places[: self.subgraph.own])
        return self._read(value, None, self._sources[value])

    def _read_far(self, value: Value, places: Tensor) -> Tensor:
        return self._read(value, places, self.block.device.take_rows(self._sources[value], places))

    def gather(self, value: Value, numbers: Tensor) -> Tensor:
        if value in self._repeated:
            return self._halo.gather(value, self._in_halo(numbers))
        if not self._segment.is_far(value) or value not in self._sources:
            return super().gather(value, numbers)
        return self._read_far(value, self.subgraph.places.index_select(0, numbers))

    def at_ends(self, value: Value, domain: Domain, side: Side) -> Tensor:
        """Its own nodes are read once, so their gradients are added up here, and not as the chunk commits."""
        gather = super().gather if side == self._segment.side else self.gather
        return gather(value, self.numbers(domain, side))

    def look_up(self, value: Value, domain: Domain, side: Side) -> Lookup:
        """A stored value is read where it lies. Its stand-in for autograd has only the shape of the halo's rows."""
        if not domain.on_edges or side == self._segment.side:
            return super().look_up(value, domain, side)
        numbers = self._in_halo(self.numbers(domain, side))
        if value in self._repeated:
            return Lookup(self._halo[value], numbers, self._halo[value], numbers)
        source, places = self._sources[value], self.subgraph.places[self._first_far :]
        stand_in = self._read(value, places, source[:1].expand(len(places), -1)) if value in self._wanted else source
        return Lookup(source, places.index_select(0, numbers), stand_in, numbers)


@dataclass(frozen=True)
class Cost:
    """Bytes for each node, for each edge, and for each node times the most edges of any."""

    node: int = 0
    edge: int = 0
    padded: int = 0


@dataclass(frozen=True)
class Segment:
    root: Value
    stored: tuple[tuple[Value, int], ...]  # each with the step's input that holds it
    along: Along | None  # None if it reads no edge
    opaque: Mapping[Value, Cost] = field(repr=False)  # as measured
    counts: Counts = field(repr=False)

    @property
    def side(self) -> Side | None:
        """Return the end of their edges that its own nodes are."""
        return self.along.side if self.along else None

    def is_far(self, value: Value) -> bool:
        """Tell whether it is on the type at the other end."""
        return bool(self.along and value.form.domain == self.along.edges.nodes(other(self.along.side)))

    @cached_property
    def members(self) -> list[Value]:
        stored = dict(self.stored)
        return [each for each in ancestors([self.root], stored.__contains__) if each not in stored]

    @cached_property
    def repeated(self) -> set[Value]:
        """Return the members that it computes for its halo as well."""
        found = {each for value in self.members for each in value.far_inputs(self.side)}
        for value in reversed(self.members):
            found.update(need for need in value.needs if value in found)
        return {each for each in self.members if each in found and each.form.on_nodes}

    @cached_property
    def _dying(self) -> dict[Value, list[Value]]:
        last = {need: value for value in self.members for need in value.needs}
        return {value: [need for need in set(value.needs) if last[need] == value] for value in self.members}

    @cached_property
    def _overwritten(self) -> dict[Value, Value]:
        """A sum or a ReLU on the edges takes the place of an input that nothing else reads, and so stays in cache."""
        uses, found = Counter(need for value in self.members for need in value.needs), dict[Value, Value]()
        for value in self.members:
            simple = isinstance(value, Applied) and value.arguments == value.inputs and not value.template.keywords
            if simple and is_applied(value, "add", "relu") and value.form.domain and value.domain.on_edges:
                fresh = (each for each in value.inputs if is_applied(each, "add", "linear") and each.form == value.form)
                found.update((value, each) for each in fresh if uses[each] == 1)
        return found

    @cached_property
    def reached(self) -> set[Value]:
        """Return the values, stored ones too, that the root's gradient reaches."""
        found = {self.root} if self.root.learns else set()
        for value in reversed(self.members):
            found.update(each for each in value.inputs if each.learns and value in found)
        return found

    @property
    def weights(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.members if isinstance(each, Weight) and each in self.reached)

    @property
    def arrays(self) -> dict[str, int]:
        """Return the width of each of the edges' arrays that it reads."""
        return {each.name: each.form.width for each in self.members if isinstance(each, Given)}

    @cached_property
    def cost(self) -> Cost:
        """All its values and their gradients are counted as if they were there at once."""
        stored = 8 * sum(columns_of(each.form) for each, _ in self.stored if each.form.domain)
        sizes = {False: stored, True: 0}
        for value in self.members:
            if domain := value.over if isinstance(value, Applied) else value.form.domain:
                sizes[domain.on_edges] += value.row_bytes
            sizes[True] += value.row_bytes * (2 * isinstance(value, Reduced) + (value in self.repeated))
        sizes[True] += stored * bool(self.repeated)  # each edge may bring a node with it
        if isinstance(self.root, MessageSum):
            sizes[True] += INDEX_BYTES * len(self.root.far_inputs(self.side))
        opaque = [self.opaque[each] for each in self.members if each in self.opaque]
        node, edge = sizes[False] + sum(each.node for each in opaque), sizes[True] + sum(each.edge for each in opaque)
        return Cost(node, edge, sum(each.padded for each in opaque))

    @property
    def scattered_bytes(self) -> int:
        """Return what an edge takes besides in backward: a `MessageSum` has a gradient for each node of the halo."""
        return sum(4 * each.form.width for each in self.root.far_inputs(self.side) if each.learns)

    @cached_property
    def on_cpu(self) -> "Segment | None":
        """Return the same as a CPU's threads compute it; or None, since an opaque module is changed while it runs."""
        if not self.along or any(each in self.opaque for each in self.members):
            return None
        return replace(self, root=MessageSum.of(self.root, self.members) or self.root)

    @cached_property
    def widest(self) -> int:
        """Return the bytes for an edge of its widest value.

        That is 0 if it has products to repeat for its halo, of which larger chunks have fewer for each edge.
        """
        if any(isinstance(each, Applied) and not each.is_pointwise for each in self.repeated):
            return 0
        forms = [each.form for each in self.members if each.form.domain and each.domain.on_edges]
        return max((each.width * each.dtype.itemsize for each in forms), default=0)

    def _up_to_root(self, part: Part) -> None:
        for value in self.members[:-1]:
            if spent := self._overwritten.get(value):
                rest = [part[each] for each in value.inputs if each != spent]
                part.values[value] = part[spent].add_(*rest) if rest else part[spent].relu_()
            if value not in self.repeated:
                part[value]
            for dead in self._dying[value]:
                part.values.pop(dead, None)

    def forward(self, part: Part) -> Tensor:
        with torch.no_grad():
            self._up_to_root(part)
            return part[self.root]

    def backward(
        self, part: SegmentPart, gradient: Tensor, weights: Sequence[str]
    ) -> list[tuple[Value, Tensor | None, Tensor]]:
        """Add to the weights' gradients, and return the part's reads with a gradient in place of each."""
        part.weights = part.weights | {name: part.weights[name].detach().requires_grad_() for name in weights}
        # On a GPU, autograd would otherwise work on a thread of its own.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            self._up_to_root(part)
            starts = [
                pair
                for pair in self.root.backward_from(part, unpacked(self.root.form, gradient))
                if pair[0].requires_grad
            ]
            part.values.clear()
            leaves = [*(part.weights[name] for name in weights), *(rows for *_, rows in part.reads)]
            outputs, gradients = [pair[0] for pair in starts], [pair[1] for pair in starts]
            found = torch.autograd.grad(outputs, leaves, gradients, allow_unused=True) if starts else ()
        for name, share in zip(weights, found, strict=False):
            if share is not None:
                part.block.add(name, share)
        pairs = zip(part.reads, found[len(weights) :], strict=False)
        return [(value, places, share) for (value, places, _), share in pairs if share is not None]

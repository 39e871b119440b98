"""A layer or an aggregation whose operations cannot be followed, such as an LSTM over each node's neighbours.

It runs as it is, on some nodes at a time with all of their edges. The check on a probe shows whether that is exact.
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outcrop.stages.nn.core.arguments import leaves, mapped
from outcrop.stages.nn.recording.calls import Layer
from outcrop.stages.nn.recording.equivalents import RELATIONAL
from outcrop.stages.nn.recording.stand_ins import in_modes, swapped
from outcrop.stages.nn.tracing.edge_values import joined
from outcrop.stages.nn.tracing.sizes import Count
from outcrop.stages.nn.tracing.sources import Ends
from outcrop.stages.nn.tracing.value import Along, Domain, Pieces, Rows, Side, Value, other

# Some modules fail where there is no edge, and PyG's median where the first node has none. A spare node prevents that.
SPARE_LOOPS = 2


class _Edges(NamedTuple):
    """Those of some nodes, by node and then by the id of the other end."""

    places: Tensor  # among the part's
    nodes: dict[Domain, Tensor]  # by type, the numbers of all that the module is shown
    own: Tensor  # as places in `nodes`
    ends: dict[Side, Tensor]  # likewise
    spare: int  # loops that come first, on a node of their own


@dataclass(frozen=True, eq=False, repr=False)
class Opaque(Value):
    layer: Layer
    state: dict[str, Pieces]  # the module's own tensors
    arguments: dict[str, Any]
    domains: tuple[Domain, ...]  # of its edges
    side: Side
    padding: Value | None  # the most edges that a node has, for an aggregation that pads the others to as many

    @property
    def collects(self) -> Along:
        return Along(next(each.whole for each in self.domains if each.on_edges), self.side)

    def far_inputs(self, own: Side | None) -> tuple[Value, ...]:
        return tuple(each for each in self.inputs if each.form.domain == self.collects.edges.nodes(other(self.side)))

    @property
    def needs(self) -> tuple[Value, ...]:
        return self.inputs + tuple(mask for domain in self.domains for mask in domain.masks)

    def _edges(self, rows: Rows, low: int, high: int) -> _Edges:
        far = other(self.side)
        ends = {side: joined([rows.numbers(each, side) for each in self.domains]) for side in (self.side, far)}
        keys = (ends[self.side] << 31) + joined([rows.ids(each, far) for each in self.domains])
        places = ((ends[self.side] >= low) & (ends[self.side] < high)).nonzero()[:, 0]
        places = places.index_select(0, keys.index_select(0, places).argsort(stable=True))
        used = {side for each in self.inputs if isinstance(each, Ends) and each.domain.on_edges for side in each.sides}
        ends = {side: numbers.index_select(0, places) for side, numbers in ends.items() if side in used}
        types = {side: self.collects.edges.nodes(side) for side in (self.side, far)}
        own = rows.numbers(self.domain, self.side)[low:high]
        if spare := not (len(places) and any(each.form.on_nodes for each in self.inputs)):
            ends = {side: torch.cat([numbers.new_full((SPARE_LOOPS,), -1), numbers]) for side, numbers in ends.items()}
        seen = [(self.domain, own), *((types[side], numbers) for side, numbers in ends.items())]
        nodes = {
            each: torch.cat([own.new_full((int(spare),), -1), *(part for at, part in seen if at == each)]).unique()
            for each in types.values()
        }
        ends = {side: torch.searchsorted(nodes[types[side]], numbers) for side, numbers in ends.items()}
        return _Edges(places, nodes, torch.searchsorted(nodes[self.domain], own), ends, SPARE_LOOPS * spare)

    def _of_nodes(self, rows: Rows, value: Value, numbers: Tensor) -> Tensor:
        """The spare node has the row of another; or zeros, if there is none."""
        if len(real := numbers[numbers >= 0]):
            return rows.gather(value, numbers.clamp(min=real[0])).clone(memory_format=torch.contiguous_format)
        return numbers.new_zeros(value.form.sized(len(numbers)), dtype=value.form.dtype)

    def _argument(self, rows: Rows, edges: _Edges, leaf: Any) -> Any:
        if isinstance(leaf, Count):
            on_nodes = leaf.domains[0].is_nodes
            return leaf.times * (len(edges.nodes[leaf.domains[0]]) if on_nodes else len(edges.places) + edges.spare)
        if not isinstance(leaf, Pieces):
            return leaf
        if not leaf.domains:
            return rows[leaf[0]].clone()
        if leaf.on_nodes:
            return self._of_nodes(rows, leaf[0], edges.nodes[leaf[0].domain])
        if isinstance(leaf[0], Ends):
            return leaf[0].arranged(edges.ends).contiguous()
        found = joined([rows[each] for each in leaf], axis := leaf.form.axis).index_select(axis, edges.places)
        return torch.cat([found.new_zeros(leaf.form.sized(edges.spare)), found], axis)

    def _run(self, rows: Rows, low: int, high: int) -> Tensor:
        edges, module = self._edges(rows, low, high), self.layer.module
        state, named = mapped(lambda leaf: self._argument(rows, edges, leaf), (self.state, self.arguments))
        if self.padding:
            named["max_num_elements"] = max(1, int(rows[self.padding]))
        if isinstance(module, RELATIONAL) and self.state["weight"].domains:
            state["in_channels_l"] = state["weight"].shape[1]
        call = inspect.BoundArguments(inspect.signature(module.forward), named)
        with swapped(module, state | in_modes(module, self.layer.modes)):
            result: Tensor = module.forward(*call.args, **call.kwargs)
        return result.index_select(self.form.axis, edges.own)

    def compute(self, rows: Rows) -> Tensor:
        return joined([self._run(rows, *span) for span in pairwise(rows.cuts(self.domain))], self.form.axis)


def inputs_of(*trees: Any) -> tuple[Value, ...]:
    return tuple(dict.fromkeys(value for tensor in leaves(trees, Pieces) for value in tensor))

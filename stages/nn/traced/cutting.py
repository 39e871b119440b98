"""Cut a model's values into steps.

A value on the nodes is stored if a native step makes or reads it, if it is read from the far end of an edge, or if two
segments share it. So the cuts fall at `propagate`. What lies between them forms the segments, and a value on the edges
belongs to each segment that needs it.

A lean cut stores only a layer's input and output. Each chunk then computes the layer's projections for its halo too.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from outcrop.stages.graph.edge_sets import EdgeSet, edge_sets
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.nn.lowering.step import Step
from outcrop.stages.nn.recording.calls import Counts
from outcrop.stages.nn.rules.operation import NormCall
from outcrop.stages.nn.traced.native import Native, native
from outcrop.stages.nn.traced.segment import Cost, Segment, columns_of
from outcrop.stages.nn.traced.segment_steps import Computed
from outcrop.stages.nn.tracing.applied import Applied, Detached, Reshaped, Top, is_total, unreshaped
from outcrop.stages.nn.tracing.draws import Dropped
from outcrop.stages.nn.tracing.sources import Ends, Filled, Given
from outcrop.stages.nn.tracing.value import Along, Value, ancestors, nodes_of

CHEAP = Filled, Ends, Reshaped, Detached  # quicker to repeat than to store


def _along(root: Value) -> Along | None:
    over = root.over if isinstance(root, Applied) else None
    return Along(over.whole, "target") if over and over.on_edges else root.collects


def _stays_inside(value: Value, owners: set[Value]) -> bool:
    """Among edges, only what leads from one sum over them to the next stays, as in a softmax."""
    if isinstance(value, CHEAP):
        return True
    along = _along(next(iter(owners)))
    inside = (
        along == value.collects if value.collects else not along or (isinstance(value, Applied) and value.is_pointwise)
    )
    return inside and len(owners) == 1


def _can_be_repeated(value: Value, owners: set[Value], fused: Native | None) -> bool:
    """Tell whether its one segment can compute it for a halo, from what is no wider than the layer's input."""
    owner, *others = owners
    if others or not _along(owner) or not value.form.on_nodes or value.collects:
        return False
    if isinstance(value, Dropped):
        return not isinstance(value.inputs[0], Given)  # the features, which may be sparse
    if not isinstance(value, Applied) or (fused and not value.is_pointwise and value.name != "linear"):
        return False
    source = value.inputs[0].inputs[0] if isinstance(value.inputs[0], Dropped) else value.inputs[0]
    narrows_features = isinstance(source, Given) and source.form.width > value.form.width
    return value.is_pointwise or (value.origin.layer == owner.origin.layer and not narrows_features)


class Cutter:
    """A small output is computed from the totals and weights by a segment of its own."""

    def __init__(
        self,
        graph: GraphFacts,
        outputs: Sequence[Value],
        batch_norms: Mapping[Value, NormCall],
        opaque: Mapping[Value, Cost],
        lean: bool,
    ) -> None:
        self._batch_norms, self._opaque, self._lean = batch_norms, opaque, lean
        self._edge_sets, self._counts = edge_sets(graph), Counts.of(graph)
        self._cuts = {each for each in outputs if each.form.domain}
        self._owners = defaultdict[Value, set[Value]](set, {each: {each} for each in outputs if not each.form.domain})
        self._far: set[Value] = set()  # those that a segment needs for its halo
        self._steps: dict[Value, Step] = {}
        order = ancestors(outputs)
        natives = {value: self._place(value) for value in reversed(order) if value in self._cuts or self._owners[value]}
        for value in filter(self._cuts.__contains__, order):
            found = natives[value]
            self._steps[value] = found.make(*map(self.__getitem__, found.inputs)) if found else self.computed(value)

    def _is_cut(self, value: Value, fused: Native | None) -> bool:
        owners = self._owners[value]
        if value in self._cuts or is_total(value):
            return True
        if self._lean and (isinstance(value, CHEAP) or _can_be_repeated(value, owners, fused)):
            return False
        return value.form.on_nodes and (bool(fused) or value in self._far or not _stays_inside(value, owners))

    def _place(self, value: Value) -> Native | None:
        """All that read the value have been placed. Return its step, if it is cut and has a native one."""
        found = native(value, self._batch_norms, self._edge_sets)
        if self._is_cut(value, found):
            self._cuts.add(value)
            if found := Native(value.inputs, lambda same: same) if unreshaped(value) != value else found:
                self._cuts.update(found.inputs)
                return found
        owners = {value} if value in self._cuts else self._owners[value]
        self._cuts.update(value.inputs * isinstance(value, Top))
        self._far.update(*(value.far_inputs(along and along.side) for along in map(_along, owners)))
        for need in value.needs:
            self._owners[need] |= owners
            self._far.update([need] * (value in self._far and value not in self._cuts and bool(need.form.domain)))
        return None

    def __getitem__(self, value: Value) -> Step:
        return self._steps[value]

    def computed(self, root: Value, buffer: str | None = None) -> Step:
        stored = [each for each in ancestors(root.needs, self._steps.__contains__) if each in self._steps]
        steps, along = dict.fromkeys(map(self.__getitem__, stored)), _along(root)
        over = root.over if isinstance(root, Applied) else root.inputs[0].domain if isinstance(root, Top) else None
        own = (root.form.domain or over or nodes_of(0)).target
        inputs = sorted(steps, key=lambda step: (step.is_total, not step.is_total and step.domain == own))
        places = tuple((each, inputs.index(self[each])) for each in stored)
        segment = Segment(root, places, along, self._opaque, self._counts)
        edges = self._edge_sets[along.edges.link or 0] if along else EdgeSet()
        return Computed(
            tuple(inputs), columns_of(root.form), segment, buffer, layer=root.origin.layer, edges=edges, on=own
        )

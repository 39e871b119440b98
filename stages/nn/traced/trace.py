"""A trace is what a model computes in one mode, as values. `steps` cuts it for the lowering."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from outcrop.stages.nn.core.peak import Peak
from outcrop.stages.nn.core.refusal import Refusal, refusal
from outcrop.stages.nn.lowering.flow import Ways
from outcrop.stages.nn.recording.calls import Recording, Use
from outcrop.stages.nn.recording.probe import FIRST, SECOND, Probe
from outcrop.stages.nn.recording.record import record
from outcrop.stages.nn.recording.stand_ins import COUNTER, StandIns
from outcrop.stages.nn.rules.operation import Findings
from outcrop.stages.nn.rules.translator import LayerCall, Translator
from outcrop.stages.nn.traced.cutting import Cutter
from outcrop.stages.nn.traced.fused import NeighbourSum
from outcrop.stages.nn.traced.fusion import Fusion
from outcrop.stages.nn.traced.segment import Cost
from outcrop.stages.nn.traced.whole import Whole, constants_of
from outcrop.stages.nn.tracing.applied import detached
from outcrop.stages.nn.tracing.opaque import Opaque
from outcrop.stages.nn.tracing.sizes import Pair
from outcrop.stages.nn.tracing.sources import Given, Weight
from outcrop.stages.nn.tracing.value import Pieces, Value, ancestors

# Of each leaf of a model's result, on the first probe and the second; None for one that is no tensor.
Shapes = Sequence[tuple[tuple[int, ...], tuple[int, ...]] | None]
# It is also given each node type's count on the two probes, and returns the places of the leaves that are wanted.
Choice = Callable[[Shapes, Sequence[Pair]], Sequence[int]]
STATISTICS = "running_mean", "running_var", COUNTER


def _reads_weights(value: Value) -> bool:
    return (
        value.weighted if isinstance(value, NeighbourSum) else isinstance(value, Given) and value.name == "edge_weights"
    )


@dataclass(frozen=True)
class Trace:
    stand_ins: StandIns
    probe: Probe
    opaque: Set[str]  # the layers that run as they are
    recording: Recording  # on the first probe
    outputs: dict[int, Value]  # by their places among the leaves of the result
    updates: dict[str, Value]  # what a run leaves in the buffers that it changes
    findings: Findings
    layers: list[LayerCall]
    read: set[str]  # the buffers whose values Python has read
    stashed: list[str]  # the attributes that it sets to a number that may have a gradient, such as a second loss
    touched: Set[str] = frozenset()  # the weights that torch gives a gradient, be it only zeros

    @cached_property
    def values(self) -> list[Value]:
        moving = (value for value, norm in self.findings.batch_norms.items() if norm.training)
        return ancestors([*self.outputs.values(), *self.updates.values(), *moving])

    @property
    def reads_weights(self) -> bool:
        """Those of the edges."""
        return any(map(_reads_weights, self.values))

    @property
    def weights(self) -> set[str]:
        return {each.name for each in self.values if isinstance(each, Weight)} | self.updates.keys()

    @property
    def idle(self) -> set[str]:
        """Name the weights whose gradient is zeros and not None, as in a layer that computes all types at once.

        They change no result, but weight decay changes them.
        """
        return set(self.touched) - set(self.trained) - self.stand_ins.tables.keys()

    @property
    def trained(self) -> list[str]:
        """Name the weights that the outputs' gradient reaches."""
        reached = ancestors(self.outputs.values(), lambda value: not value.learns)
        return sorted({each.name for each in reached if isinstance(each, Weight) and each.learns})

    def whole(self) -> Whole:
        """Return the probe, with disturbed weights."""
        return Whole(self.probe, self.stand_ins.copies(self.probe.counts.nodes, torch.Generator().manual_seed(0)))

    def _measure(self, value: Opaque) -> Cost:
        """Nodes and edges are each given all of it. An edge may bring a node with it."""
        whole, along = self.whole(), value.collects
        nodes, edges = whole.count(value.domain), whole.count(along.edges)
        inputs = [each.detach().requires_grad_(each.requires_grad) for each in whole.of(*value.needs)]
        whole.values, whole.divides = dict(zip(value.needs, inputs, strict=True)), False
        with Peak() as peak:
            if (result := whole[value]).requires_grad:
                torch.autograd.grad(result.sum(), [each for each in inputs if each.requires_grad], allow_unused=True)
        if value.padding:
            return Cost(padded=peak.bytes // (nodes * int(whole.numbers(*along).bincount().max())))
        return Cost(peak.bytes // nodes, peak.bytes // (nodes if value.far_inputs(None) else edges))

    def steps(self, outputs: Mapping[str, Value]) -> tuple[Ways, dict[str, Tensor]]:
        """Return the steps for these values and for all that changes a buffer; and the constants that they read."""
        # Where several calls share running statistics, their order counts, and only `updates` has that.
        calls = {
            value: replace(norm, moves=norm.prefix + STATISTICS[0] not in self.findings.moved_again)
            for value, norm in self.findings.batch_norms.items()
        }
        norms = {value: norm for value, norm in calls.items() if norm.training and norm.moves}
        moved = {norm.prefix + name for norm in norms.values() for name in STATISTICS}
        updates = {name: detached(value) for name, value in self.updates.items() if name not in moved}
        named = {**outputs, **{f"batch norm {value}": value for value in norms}}
        with torch.enable_grad():
            costs: dict[Value, Cost] = {each: self._measure(each) for each in self.values if isinstance(each, Opaque)}
        values, ways = [*named.values(), *updates.values()], []
        for cutter in (Cutter(self.probe.graph, values, calls, costs, lean) for lean in (False, True)):
            steps = {name: cutter[value] for name, value in named.items()}
            ways.append(steps | {name: cutter.computed(value, name) for name, value in updates.items()})
        return ways[: 1 + (ways[0] != ways[1])], constants_of(values)


def _updates(recording: Recording, translator: Translator, stand_ins: StandIns) -> dict[str, Value]:
    found = translator.findings.updates | {name: translator[use][0] for name, use in recording.written.items()}
    for name, value in found.items():
        if isinstance(stand_ins.tensors[name], torch.nn.Parameter):
            raise refusal(
                "changes as the model runs", "Change it between steps, in a loop of your own.", f"weight {name}"
            )
        if name not in stand_ins.registered or name in translator.read or value.form.domain:
            advice = "Keep state in a buffer that has no row for each node, and that only tensors' operations read."
            raise refusal("changes as the model runs", advice, f"tensor {name}")
    return found


def _stashed(recording: Recording, translator: Translator) -> list[str]:
    def may_learn(use: Use) -> bool:
        try:
            return translator[use][0].learns
        except Refusal:
            return True

    return [name for name, use in recording.assigned.items() if may_learn(use)]


def _check_weights_are_read(trace: Trace) -> None:
    """Some layers silently ignore the argument."""
    for call in (each for each in trace.layers if each.outermost and each.output in trace.values):
        given = [value for each in call.arguments.values() if isinstance(each, Pieces) for value in each]
        floats = [value for value in given if value.form.dtype.is_floating_point and not value.form.on_nodes]
        passed = ancestors(floats, lambda value: value.form.on_nodes)
        used = ancestors([call.output], {value for value in given if value.form.on_nodes}.__contains__)
        if any(isinstance(each, Given) and _reads_weights(each) for each in passed) and not any(
            map(_reads_weights, used)
        ):
            advice = "Use a layer that reads them, such as an attention layer with `edge_dim=1`, or do not pass them."
            raise refusal("is given the edges' weights and ignores them", advice, f"layer {call.layer.name}")


def first_recording(stand_ins: StandIns, probe: Probe, opaque: Set[str]) -> Recording:
    return record(stand_ins, replace(probe, size=FIRST), opaque)


def make_trace(stand_ins: StandIns, probe: Probe, opaque: Set[str], choose: Choice) -> Trace:
    first = first_recording(stand_ins, probe, opaque)
    second = record(stand_ins, replace(probe, size=SECOND), opaque, first.kept)
    translator = Translator(probe.graph, first, second, stand_ins, Fusion(probe))
    shapes = [{made.number: made.shape for call in each.calls for made in call.results} for each in (first, second)]
    leaves: list[Any] = tree_leaves(first.output)
    wanted = choose(
        [(shapes[0][each.number], shapes[1][each.number]) if isinstance(each, Use) else None for each in leaves],
        list(zip(first.counts.nodes, second.counts.nodes, strict=True)),
    )
    outputs, updates = {at: translator[leaves[at]][0] for at in wanted}, _updates(first, translator, stand_ins)
    found = outputs, updates, translator.findings, translator.layers, translator.read, _stashed(first, translator)
    _check_weights_are_read(trace := Trace(stand_ins, probe, opaque, first, *found))
    return trace

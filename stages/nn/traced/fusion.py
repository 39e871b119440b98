"""Replace traced values by those that have kernels of their own, whatever class computed them.

A sum whose coefficients come from the graph alone is held against each normalisation that the kernels know, on a probe.
The check against the whole model then covers the result, on another.
"""

import math
from dataclasses import replace
from itertools import product
from typing import Any, get_args

import torch
from torch_geometric.nn import GATConv, SumAggregation

from outcrop.stages.nn.core.arguments import leaves
from outcrop.stages.nn.recording.probe import Probe
from outcrop.stages.nn.rules.translator import LayerCall
from outcrop.stages.nn.traced.factors import as_neighbour_sums, is_infinite, is_of_the_graph
from outcrop.stages.nn.traced.fused import NeighbourAttention, NeighbourSum, adjacency
from outcrop.stages.nn.traced.whole import Whole
from outcrop.stages.nn.tracing.applied import Applied, is_applied, is_total, reshaped
from outcrop.stages.nn.tracing.edge_values import Reduced, Scattered
from outcrop.stages.nn.tracing.locality import call
from outcrop.stages.nn.tracing.opaque import Opaque
from outcrop.stages.nn.tracing.sizes import Number
from outcrop.stages.nn.tracing.sources import Constant, Ends, IsLoop, Weight
from outcrop.stages.nn.tracing.value import EDGES, NODES, Form, Pieces, Value, ancestors
from outcrop.stages.runtime.program.op import Norm

SMOOTH = {"add", "div", "expand", "mul", "neg", "nan_to_num", "pow", "reciprocal", "rsqrt", "sqrt", "sub", "to"}
STEPPED = {"clamp", "clamp_min", "eq", "gt", "isinf", "lt", "masked_fill", "ne", "where"}
TOLERANCE = 2e-6
EDGE_INDEX = Pieces.of(Ends.of(Form(EDGES, (2, 1), torch.int64, 1), "source", "target"))


def _shows_on_a_probe(value: Value) -> bool:
    """A clamp at 100, say, would bite only on a real graph's degrees. So could a tiny number added to its weights."""
    if value.varies or (value.form.domain and not all(isinstance(mask, IsLoop) for mask in value.domain.masks)):
        return False
    if not value.inputs:
        return is_of_the_graph(value)
    if not isinstance(value, Applied):
        return not (
            is_total(value) or isinstance(value, Opaque) or (isinstance(value, Reduced) and value.reduce != "put")
        )
    given = leaves((value.arguments, value.template.keywords))
    numbers = [each for each in given if isinstance(each, int | float)]
    numbers += [number for each in given if isinstance(each, Constant) for number in each.tensor.flatten().tolist()]
    if value.is_total or any(isinstance(each, Number) for each in given):
        return False
    if value.name in SMOOTH:
        return value.name not in ("add", "sub") or all(abs(each) >= 0.01 for each in numbers if each)
    if value.form.domain and value.domain.on_edges and not any(map(is_infinite, (value, *value.inputs))):
        return False
    return value.name in STEPPED and set(numbers) <= {0, 1, math.inf}


def _scaled(value: Value) -> Value | None:
    """Return what it is a multiple of, row by row, if that multiple comes from the graph alone."""
    if not (isinstance(value, Applied) and value.name in ("mul", "div") and value.form.domain == NODES):
        return None
    for rows, scale in (value.arguments, value.arguments[::-1])[: 1 + (value.name == "mul")]:
        scale = scale.inputs[0] if is_applied(scale, "expand") else scale
        by_node = isinstance(scale, Value) and scale.form.domain and scale.form.width == 1 and is_of_the_graph(scale)
        if by_node and isinstance(rows, Value) and rows.form == value.form:
            return rows
    return None


def _is_usual_gat(conv: Any) -> bool:
    """Tell whether it is PyG's own layer, with the settings that the kernel has and no hook on what runs inside it."""
    if type(conv) is not GATConv or type(conv.aggr_module) is not SumAggregation:
        return False
    hooks = [hooks for each in conv.modules() for name, hooks in vars(each).items() if "forward_" in name and hooks]
    inner = [each for each in hooks if each is not conv._forward_hooks and each is not conv._forward_pre_hooks]
    settings = conv.add_self_loops, conv.negative_slope, conv.flow, conv.dropout < 1
    return settings == (True, 0.2, "source_to_target", True) and not inner


class Fusion:
    """See `Fuser`."""

    def __init__(self, probe: Probe) -> None:
        self._probe, whole = probe, Whole(probe, {})
        kinds = product((norm for norm in get_args(Norm) if norm != "sum"), {False, probe.graph.weighted})
        self._matrices = {kind: adjacency(whole, *kind).double() for kind in kinds}
        self._sources: dict[Value, Value] = {}  # what each sum, or multiple of one, is over
        self._done: dict[Value, Value] = {}

    def value(self, value: Value) -> Value:
        if value not in self._done:
            self._done[value] = self._fused(value)
        return self._done[value]

    def _fused(self, value: Value) -> Value:
        """A rule may have put a sum beneath its result, as for `base + Σ`."""
        if type(value) is Scattered and (found := as_neighbour_sums(value)):
            return self._normalised(found[0], found[1][0].source)
        if isinstance(value, Applied) and value.name == "add" and any(type(each) is Scattered for each in value.inputs):
            inputs = tuple(self.value(each) if isinstance(each, Scattered) else each for each in value.inputs)
            return replace(value, inputs=inputs)
        return self._normalised(value, self._sources.get(rows)) if (rows := _scaled(value)) else value

    def _normalised(self, value: Value, source: Value | None) -> Value:
        if not source:
            return value
        self._sources[value] = source
        for each in filter(None, (_scaled(source), source)):
            between = (step for step in ancestors([value], each.__eq__) if step != each)
            if all(map(_shows_on_a_probe, between)) and (found := self._matched(value, each)):
                return found
        return value

    def _matched(self, value: Value, source: Value) -> Value | None:
        """Find c, d and Â for which value = c·Â·source + d·source."""
        whole, form = Whole(self._probe, {}), value.form
        x = torch.randn(self._probe.nodes, form.width, generator=torch.Generator().manual_seed(0))
        whole.values[source] = source.form.from_rows(x)
        wanted, x = form.as_rows(whole.of(value)[0])[:, :8].double().flatten(), x[:, :8].double()
        for ((norm, weighted), matrix), transposed in product(self._matrices.items(), (False, True)):
            terms = torch.stack([((matrix.T if transposed else matrix) @ x).flatten(), x.flatten()], 1)
            scales = torch.linalg.solve(terms.T @ terms, terms.T @ wanted)
            if (terms @ scales - wanted).norm() < TOLERANCE * wanted.norm():
                own = reshaped(source, form.shape, form.axis)
                total: Value = NeighbourSum((own,), form, norm, weighted, transposed)
                scale, diagonal = (float(f"{each:.6g}") for each in scales.tolist())
                total = total if abs(scale - 1) < TOLERANCE else call("mul", total, scale)
                return total if abs(diagonal) < TOLERANCE * abs(scale) else call("add", total, own, alpha=diagonal)
        return None

    def layer(self, found: LayerCall) -> Value:
        x, names = found.arguments.get("x"), ("lin.weight", "att_src", "att_dst", "bias")
        conv: Any = found.layer.module
        if not (_is_usual_gat(conv) and set(names[:3]) <= found.state.keys() <= set(names)):
            return found.output
        weights = [
            each[0] if isinstance(each := found.state[name], Pieces) else None for name in names if name in found.state
        ]
        given = (
            found.arguments == {"x": x, "edge_index": EDGE_INDEX} and isinstance(x, Pieces) and x.domains == (NODES,)
        )
        if not (x and given and all(isinstance(each, Weight) and not each.form.domain for each in weights)):
            return found.output
        rate = conv.dropout * conv.training
        attended = NeighbourAttention(
            (x[0], *filter(None, weights[:3])), found.output.form, rate, found.stream * bool(rate)
        )
        return call("add", attended, weights[3]) if weights[3:] else attended

"""Replace traced values by those that have kernels of their own, whatever class computed them.

A sum whose coefficients come from the graph alone is held against each normalisation that the kernels know, on a probe.
The check against the whole model then covers the result, on another.
"""

import math
from dataclasses import replace
from functools import cache, partial, reduce
from itertools import product
from typing import Any, get_args

import torch
from torch import Tensor

from outcrop.stages.nn.core.arguments import leaves
from outcrop.stages.nn.recording.probe import Probe
from outcrop.stages.nn.rules.translator import LayerCall
from outcrop.stages.nn.traced.factors import as_neighbour_sums, is_infinite, is_of_the_graph
from outcrop.stages.nn.traced.fused import NeighbourSum, adjacency
from outcrop.stages.nn.traced.known_layers import attention, relational
from outcrop.stages.nn.traced.softmax_sums import as_query_sum
from outcrop.stages.nn.traced.whole import Whole
from outcrop.stages.nn.tracing.applied import Applied, is_applied, is_total, reshaped
from outcrop.stages.nn.tracing.edge_values import Reduced, Scattered
from outcrop.stages.nn.tracing.locality import call
from outcrop.stages.nn.tracing.opaque import Opaque
from outcrop.stages.nn.tracing.sizes import Number
from outcrop.stages.nn.tracing.sources import Constant, IsLoop
from outcrop.stages.nn.tracing.value import Domain, Value, ancestors
from outcrop.stages.runtime.program.op import Norm

SMOOTH = {"add", "div", "expand", "mul", "neg", "nan_to_num", "pow", "reciprocal", "rsqrt", "sqrt", "sub", "to"}
STEPPED = {"clamp", "clamp_min", "eq", "gt", "isinf", "lt", "masked_fill", "ne", "where"}
TOLERANCE = 2e-6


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
    if not (isinstance(value, Applied) and value.name in ("mul", "div") and value.form.on_nodes):
        return None
    for rows, scale in (value.arguments, value.arguments[::-1])[: 1 + (value.name == "mul")]:
        scale = scale.inputs[0] if is_applied(scale, "expand") else scale
        by_node = isinstance(scale, Value) and scale.form.domain and scale.form.width == 1 and is_of_the_graph(scale)
        if by_node and isinstance(rows, Value) and rows.form == value.form:
            return rows
    return None


def _unstacked(value: Value) -> Value | None:
    """Return the sum or mean of a stack, as `HeteroConv` takes it over the edge types, as one of the stack's terms."""
    if not (isinstance(value, Applied) and is_applied(value, "sum", "mean") and value.form.on_nodes):
        return None
    stack, rank = value.inputs[0], len(value.inputs[0].form.shape)
    if not (isinstance(stack, Applied) and stack.name == "stack" and value.arguments[1:2]):
        return None
    terms, *dim = stack.arguments
    fitting = value.arguments[1] in ([at := next(iter(dim), 0) % rank], [at - rank])
    if not (fitting and all(each.form == value.form for each in terms)):
        return None
    total: Value = reduce(partial(call, "add"), terms)
    return total if value.name == "sum" else call("div", total, len(terms))


class Fusion:
    """See `Fuser`."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self._matrices = probe, cache(self._normalisations)
        self._sources: dict[Value, tuple[Value, Domain]] = {}  # what each sum, or multiple of one, is over
        self._done: dict[Value, Value] = {}

    def _normalisations(self, edges: Domain) -> dict[tuple[Norm, bool], Tensor]:
        norms = ["mean"] if edges.is_bipartite else [norm for norm in get_args(Norm) if norm != "sum"]
        kinds: Any = product(norms, {False, self._probe.graph.links[edges.link or 0].weighted})
        return {kind: adjacency(Whole(self._probe, {}), edges, *kind).double() for kind in kinds}

    def value(self, value: Value) -> Value:
        if value not in self._done:
            self._done[value] = self._fused(value)
        return self._done[value]

    def _fused(self, value: Value) -> Value:
        """A rule may have put a sum beneath its result, as for `base + Σ`."""
        if type(value) is Scattered and value.collects and (found := as_neighbour_sums(value)):
            source = found[1][0].source
            return self._normalised(found[0], (source, value.collects.edges) if source else None)
        if type(value) is Scattered and (attended := as_query_sum(value)):
            return attended
        if same := relational(value, self._probe.graph) if isinstance(value, Opaque) else _unstacked(value):
            return same
        if isinstance(value, Applied) and value.name == "add" and any(type(each) is Scattered for each in value.inputs):
            inputs = tuple(self.value(each) if isinstance(each, Scattered) else each for each in value.inputs)
            return replace(value, inputs=inputs)
        return self._normalised(value, self._sources.get(rows)) if (rows := _scaled(value)) else value

    def _normalised(self, value: Value, over: tuple[Value, Domain] | None) -> Value:
        if not over:
            return value
        source, edges = self._sources[value] = over
        for each in filter(None, (_scaled(source), source)):
            between = (step for step in ancestors([value], each.__eq__) if step != each)
            if all(map(_shows_on_a_probe, between)) and (found := self._matched(value, each, edges)):
                return found
        return value

    def _matched(self, value: Value, source: Value, edges: Domain) -> Value | None:
        """Find c, d and Â for which value = c·Â·source + d·source. Between two types, d is 0."""
        whole, form = Whole(self._probe, {}), value.form
        x = torch.randn(whole.count(source.domain), form.width, generator=torch.Generator().manual_seed(0))
        whole.values[source] = source.form.from_rows(x)
        wanted, x = form.as_rows(whole.of(value)[0])[:, :8].double().flatten(), x[:, :8].double()
        directions = [source.domain != edges.nodes("source")] if edges.is_bipartite else [False, True]
        for ((norm, weighted), matrix), transposed in product(self._matrices(edges).items(), directions):
            terms = [((matrix.T if transposed else matrix) @ x).flatten(), x.flatten()]
            columns = torch.stack(terms[: 2 - edges.is_bipartite], 1)
            scales = torch.linalg.solve(columns.T @ columns, columns.T @ wanted)
            if (columns @ scales - wanted).norm() < TOLERANCE * wanted.norm():
                own = reshaped(source, form.shape, form.axis)
                total: Value = NeighbourSum((own,), form, edges, norm, weighted, transposed)
                scale, diagonal, *_ = (float(f"{each:.6g}") for each in [*scales.tolist(), 0])
                total = total if abs(scale - 1) < TOLERANCE else call("mul", total, scale)
                return total if abs(diagonal) < TOLERANCE * abs(scale) else call("add", total, own, alpha=diagonal)
        return None

    def layer(self, found: LayerCall) -> Value:
        return attention(found) or found.output

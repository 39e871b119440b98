"""Take a sum of messages apart, where each is a weighted copy of its source:

    Σ a[u]·w·b[v]·h[u]  =  b · A·(a·h)        w is the edge's stored weight, or 1

The factors a and b may be anything that the nodes have, so the sum itself takes the slab schedule.
"""

import math
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import torch

from outcrop.stages.nn.traced.fused import NeighbourSum
from outcrop.stages.nn.tracing.applied import Applied, is_applied, reshaped, unreshaped
from outcrop.stages.nn.tracing.edge_values import Gathered, Scattered, Selected, selected
from outcrop.stages.nn.tracing.locality import call
from outcrop.stages.nn.tracing.sizes import Number
from outcrop.stages.nn.tracing.sources import Constant, Filled, Given, IsLoop, has_only_loops
from outcrop.stages.nn.tracing.value import Form, Side, Value, ancestors, other


def is_infinite(mask: Any) -> bool:
    """Tell whether it is `x == inf` or the like."""
    return is_applied(mask, "isinf") or (is_applied(mask, "eq") and mask.arguments[1] == math.inf)


def _factors(value: Any, power: int = 1) -> list[tuple[Any, int]]:
    """Return numbers and values, each with the power 1 or -1, whose product this is."""
    if isinstance(value, Filled):
        return [(value.fill, power)]
    if not isinstance(value, Value) or not value.form.domain:
        return [(value, power)]
    if isinstance(value, Selected) or unreshaped(value) != value or is_applied(value, "expand"):
        return _factors(value.inputs[0], power)
    if isinstance(value, Applied) and not value.template.keywords:
        first, *others = value.arguments
        if value.name in ("mul", "div", "multiply", "divide", "true_divide"):
            return _factors(first, power) + _factors(others[0], -power if "div" in value.name else power)
        if value.name in ("neg", "reciprocal"):
            return [(-1, 1), *_factors(first, power)] if value.name == "neg" else _factors(first, -power)
        if value.name == "masked_fill" and isinstance(others[0], Filled) and not others[0].fill:
            return _factors(first, power)
        if (
            value.name == "masked_fill"
            and is_infinite(others[0])
            and others[0].inputs == (first,)
            and _is_zero(others[1])
        ):
            return _factors(first, power)  # since infinite factors count as zero anyway
    return [(value, power)]


def _is_zero(fill: Any) -> bool:
    return not fill.tensor.any() if isinstance(fill, Constant) else fill == 0


def is_of_the_graph(value: Value) -> bool:
    """Tell whether it depends on nothing but the edges and their weights."""
    return not any(
        each.varies or (isinstance(each, Given) and each.name != "edge_weights") for each in ancestors([value])
    )


@dataclass
class Factored:
    source: Value | None = None
    weights: Value | None = None  # the stored ones
    far: list[tuple[Any, int]] = field(default_factory=list)
    own: list[tuple[Any, int]] = field(default_factory=list)  # numbers and small values too


def factored(message: Value, side: Side) -> Factored | None:
    """`side` is the end that the message goes to."""
    found, width = Factored(), message.form.width
    for factor, power in _factors(message):
        if isinstance(factor, int | float | Number) or (not factor.form.domain and factor.form.width == 1):
            found.own.append((factor, power))
        elif isinstance(factor, Given) and factor.name == "edge_weights" and power == 1 and not found.weights:
            found.weights = factor
        elif not isinstance(factor, Gathered):
            return None
        elif factor.side != side and power == 1 and not found.source and _is_copied(factor, message):
            found.source = factor.inputs[0]
        elif factor.form.width == 1:
            (found.own if factor.side == side else found.far).append((factor.inputs[0], power))
        else:
            return None
    usual = all(isinstance(mask, IsLoop) and not mask.answer for mask in message.domain.masks)
    return found if usual and (found.source or width == 1) else None


def _is_copied(factor: Value, message: Value) -> bool:
    own, theirs = factor.form, message.form
    alike = own.dtype == torch.float32 and (
        own.on(None) == theirs.on(None) or (own.is_plain and theirs.is_plain and own.width == theirs.width)
    )
    return alike and (own.width > 1 or not is_of_the_graph(factor.inputs[0]))


def _times(value: Value, factors: list[tuple[Any, int]]) -> Value:
    """A factor may be infinite at a node that has no edge, where PyG never reads it. There it counts as zero."""
    scale, number = Filled((), Form(value.domain, (1,)), 1.0), 1.0
    total: Value = scale
    for factor, power in factors:
        if isinstance(factor, int | float):
            number *= factor**power if factor else 0
        else:
            factor = reshaped(factor, (1,)) if isinstance(factor, Value) else factor
            total = call("mul" if power > 0 else "div", total, factor)
    if total != scale:
        scale_form = [1] * len(value.form.shape), value.form.axis
        value = call("mul", value, reshaped(call("nan_to_num", total, 0.0, 0.0, 0.0), *scale_form))
    return value if number == 1 else call("mul", value, number)


def _summed(message: Value, parts: Factored, side: Side) -> Value:
    edges = message.domain.whole
    form, far = message.form.on(edges.nodes(side)), message.form.on(edges.nodes(other(side)))
    source = _times(reshaped(parts.source, far.shape, far.axis) if parts.source else Filled((), far, 1.0), parts.far)
    total: Value = NeighbourSum((source,), form, edges, "sum", bool(parts.weights), side == "source")
    if has_only_loops(message.domain) is False:
        loops = edges.within(IsLoop((), Form(edges, (1,), torch.bool), True))
        weights = selected(parts.weights, loops) if parts.weights else Filled((), Form(loops, (1,)), 1.0)
        total = call("sub", total, _times(source, [(Scattered((weights,), Form(form.domain, (1,)), "target"), 1)]))
    return _times(total, parts.own)


def as_neighbour_sums(value: Scattered) -> tuple[Value, list[Factored]] | None:
    """Return the same sum with no value on the edges, if there is such; and how it was taken apart."""
    on_edges = [each for each in value.inputs if each.domain.on_edges]
    parts = [found for each in on_edges if (found := factored(each, value.side))]
    if not parts or len(parts) < len(on_edges) or value.form.dtype != torch.float32:
        return None
    terms = [_summed(each, found, value.side) for each, found in zip(on_edges, parts, strict=True)]
    if loops := tuple(each for each in value.inputs if not each.domain.on_edges):
        terms.append(Scattered(loops, value.form, value.side))
    return reduce(partial(call, "add"), terms), parts

"""Recognise attention among traced values, whatever class computed it:

    Σ dropout(softmax(score))·x[u]      over each node v's in-edges

A head's score is Σ q[v]·k[u], Σ a·leaky(q[v] + k[u]) or leaky(q[v] + k[u]), perhaps scaled. The rows q, k and x may be
anything that the nodes have. Each operand is held to the width that it must have, so none is broadcast unnoticed.
"""

import math
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch

from outcrop.stages.kernels.device import QueryAttention
from outcrop.stages.nn.traced.fused import QuerySum
from outcrop.stages.nn.tracing.applied import Applied, Detached, is_applied, reshaped, unreshaped
from outcrop.stages.nn.tracing.draws import Dropped
from outcrop.stages.nn.tracing.edge_values import Gathered, Reduced, Scattered
from outcrop.stages.nn.tracing.locality import call
from outcrop.stages.nn.tracing.sources import Constant, Filled, IsLoop, Weight
from outcrop.stages.nn.tracing.value import Side, Value

NEGLIGIBLE = 1e-8  # beside a softmax's divisor, which is at least 1 once the greatest score is taken off


@dataclass(frozen=True)
class Scoring:
    heads: int
    ends: frozenset[Value]  # the queries and the keys. A score treats them alike, and a loop does not tell them apart
    slope: float | None = None
    vector: Value | None = None
    scale: float = 1.0
    factors: tuple[tuple[str, Value], ...] = ()  # small tensors that it is multiplied or divided by


@dataclass(frozen=True)
class Weighing:
    """What must be the same for the edges and for any added loops."""

    scoring: Scoring
    values: Value
    total: Value
    top: Value | None
    dropout: tuple[float, int]  # its rate and its stream


@dataclass(frozen=True)
class Message:
    weighing: Weighing
    sides: dict[Side, Value]  # of the scoring's ends
    score: Value
    weight: Value  # exp(score - top)


def _is_like(leaf: Any, width: int) -> TypeGuard[Value]:
    return (
        isinstance(leaf, Value) and leaf.form.is_plain and (leaf.form.dtype, leaf.form.width) == (torch.float32, width)
    )


def _arguments(value: Value, *names: str) -> tuple[Any, ...]:
    """Return those of one of these operations, or nothing."""
    value = unreshaped(value)
    return (
        value.arguments
        if isinstance(value, Applied) and is_applied(value, *names) and not value.template.keywords
        else ()
    )


def _operands(value: Value, *names: str) -> list[Value]:
    """Return those of one of these operations, if it takes them entry by entry."""
    found = _arguments(value, *names)
    return list(map(unreshaped, found)) if all(_is_like(each, value.form.width) for each in found) else []


def _at(value: Value, side: Side) -> Value | None:
    """Return what it is gathered from, if that is at this end of its edges."""
    value = unreshaped(value)
    fitting = isinstance(value, Gathered) and (value.side == side or not value.domain.on_edges)
    return unreshaped(value.inputs[0]) if fitting else None


def _unscaled(value: Value) -> tuple[Value, float, tuple[tuple[str, Value], ...]]:
    """Return what it is a multiple of; the number; and the small tensors, each with its operation."""
    for name in ("mul", "div"):
        pair = _arguments(value, name)
        for rows, factor in (pair, pair[::-1])[: 1 + (name == "mul")] if len(pair) == 2 else ():
            if not (_is_like(rows, value.form.width) and rows.form.domain):
                continue
            if isinstance(factor, int | float) and factor:
                inner, scale, factors = _unscaled(rows)
                return inner, scale * factor if name == "mul" else scale / factor, factors
            if _is_like(factor, 1) and not factor.form.domain:
                inner, scale, factors = _unscaled(rows)
                return inner, scale, (*factors, (name, factor))
    return unreshaped(value), 1.0, ()


def _terms(value: Value) -> Value:
    """Return what it sums over each head's channels, which come last. With one channel, that may be itself."""
    terms, dims, *_ = (*_arguments(value, "sum"), None, None)
    if not (isinstance(terms, Value) and dims and _is_like(terms, terms.form.width)):
        return value
    shape = terms.form.shape
    summed = {each % len(shape) for each in dims}
    return (
        terms
        if math.prod(size for at, size in enumerate(shape) if at > min(summed) and at not in summed) == 1
        else value
    )


def _product(value: Value) -> list[Value]:
    """Return the two things whose dot product it is, head by head; or for leaky(q + k) alone, that and ones."""
    if value.form.width == 1 and (pair := [each for each in _arguments(value, "linear", "matmul") if each is not None]):
        return list(map(unreshaped, pair)) if all(_is_like(each, pair[0].form.width) for each in pair) else []
    terms = _terms(value)
    return _operands(terms, "mul") or [unreshaped(terms), Constant.of(torch.ones(terms.form.width))]


def _scoring(score: Value) -> tuple[Scoring, dict[Side, Value]] | None:
    value, scale, factors = _unscaled(score)
    pair, slope, vector = sorted(_product(value), key=lambda each: not each.form.domain), None, None
    if len(pair) != 2:
        return None
    if isinstance(pair[1], Weight | Constant) and not (pair[1].form.domain or factors):
        if given := _arguments(pair[0], "leaky_relu"):
            slope = given[1] if given[1:] else 0.01
        elif given := _arguments(pair[0], "relu"):
            slope = 0.0
        if not isinstance(slope, int | float):
            return None
        pair, vector = _operands(given[0], "add"), pair[1]
    else:
        pair, scales, small = map(list, zip(*map(_unscaled, pair), strict=True))
        scale, factors = scale * math.prod(scales), sum(small, factors)
    ends = [(each.side, unreshaped(each.inputs[0])) for each in pair if isinstance(each, Gathered)]
    if len(ends) != 2:
        return None
    return Scoring(score.form.width, frozenset(rows for _, rows in ends), slope, vector, scale, factors), dict(ends)


def _is_by_head(shares: Value, values: Value) -> bool:
    """Tell whether each entry of the first multiplies consecutive entries of the second."""
    own, theirs = shares.form.shape, values.form.shape
    leading = (theirs[:at] + (1,) * (len(theirs) - at) for at in range(1, len(theirs) + 1))
    return bool(shares.form.domain) and _is_like(shares, shares.form.width) and own in leading


def _weighed(shares: Value, values: Value) -> Message | None:
    shares, dropout = unreshaped(shares), (0.0, 0)
    if isinstance(shares, Dropped):
        dropout, shares = (shares.rate, shares.stream), shares.inputs[0]
    if not (quotient := _operands(shares, "div")) or not (exponent := _operands(quotient[0], "exp")):
        return None
    (weight, divisor), (score, *shift) = quotient, exponent
    if (difference := _operands(score, "sub")) and _at(difference[1], "target"):
        score, *shift = difference
    if not ((total := _at(divisor, "target")) and (scored := _scoring(score))):
        return None
    top = _at(shift[0], "target") if shift else None
    return Message(Weighing(scored[0], values, total, top, dropout), scored[1], score, weight)


def _message(value: Value) -> Message | None:
    pair = _arguments(value, "mul")
    for shares, rows in (pair, pair[::-1]) if pair else ():
        fitting = _is_like(rows, value.form.width) and isinstance(shares, Value) and _is_by_head(shares, rows)
        if fitting and (values := _at(rows, "source")) and (found := _weighed(shares, values)):
            return found
    return None


def _undetached(value: Value) -> Value:
    value = unreshaped(value)
    return unreshaped(value.inputs[0]) if isinstance(value, Detached) else value


def _is_softmax(messages: list[Message]) -> bool:
    """Tell whether the divisor adds up just these weights, and any shift is the greatest of just these scores."""
    total, top = messages[0].weighing.total, messages[0].weighing.top
    if top:
        top = _undetached(top)
        if not (isinstance(top, Reduced) and (top.reduce, top.side) == ("amax", "target")):
            return False
        unbounded = not top.include_self or top.inputs[0] == Filled((), top.form, -math.inf)
        if not unbounded or list(map(_undetached, top.messages)) != [each.score for each in messages]:
            return False
        if (pair := _arguments(total, "add")) and isinstance(pair[1], float) and 0 <= pair[1] <= NEGLIGIBLE:
            total = unreshaped(pair[0])
    weights = [each.weight for each in messages]
    return type(total) is Scattered and total.side == "target" and list(map(unreshaped, total.inputs)) == weights


def as_query_sum(value: Scattered) -> Value | None:
    """Return the same sum with no value on the edges, if it is such attention."""
    if not (value.collects and value.side == "target" and _is_like(value, value.form.width)):
        return None
    edges, pieces = value.collects.edges, sorted(value.inputs, key=lambda each: not each.domain.on_edges)
    masks, added = pieces[0].domain.masks, [each.domain for each in pieces[1:]]
    if not all(isinstance(mask, IsLoop) and not mask.answer for mask in masks):
        return None
    if added and (edges.is_bipartite or added != [edges.loops]):
        return None
    messages = [found for each in value.inputs if (found := _message(each))]
    if len(messages) < len(pieces) or len({each.weighing for each in messages}) > 1 or not _is_softmax(messages):
        return None
    found = messages[value.inputs.index(pieces[0])]
    if len(found.sides) != 2:
        return None
    weighing, scoring, queries, keys = (
        found.weighing,
        found.weighing.scoring,
        found.sides["target"],
        found.sides["source"],
    )
    for name, factor in scoring.factors:
        queries = call(name, queries, reshaped(factor, ()))
    shape = scoring.heads, keys.form.width, value.form.width, keys == weighing.values
    attention = QueryAttention(*shape, scoring.slope, scoring.scale, bool(masks), bool(added))
    inputs = queries, keys, weighing.values, *filter(None, [scoring.vector])
    return QuerySum(inputs, value.form, edges, attention, *weighing.dropout)

"""Rules for what spans all rows, such as a mean, a softmax or a batch norm. Each is built from sums and maxima."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

from outcrop.stages.nn.core.refusal import refusal
from outcrop.stages.nn.rules.edges import collect
from outcrop.stages.nn.rules.operation import NormCall, Operation, Rule
from outcrop.stages.nn.rules.shapes import cast, filled
from outcrop.stages.nn.tracing.applied import Top, detached, reshaped
from outcrop.stages.nn.tracing.locality import call, each, piecewise
from outcrop.stages.nn.tracing.sizes import Number
from outcrop.stages.nn.tracing.sources import Filled, Weight
from outcrop.stages.nn.tracing.value import Form, Pieces, Value

Dims = list[int]
NORM_TENSORS = "weight", "bias", "running_mean", "running_var"


def _sum(x: Pieces, dims: Dims) -> Pieces:
    """Like the others here, it keeps the dimensions."""
    return each("sum", x, dims, True)


def _count(x: Pieces, dims: Dims) -> Pieces:
    def rows(value: Value) -> Value:
        if value.domain.masks:
            return call("sum", filled(Form(value.domain, (1,)), 1))
        return call("mul", filled(Form(None, ()), 1), Number(value.domain.whole))

    return Pieces.of(
        call("mul", reduce(partial(call, "add"), map(rows, x)), math.prod(x.form.shape[at] for at in dims))
    )


def _mean(x: Pieces, dims: Dims) -> Pieces:
    return each("div", _sum(x, dims), _count(x, dims))


def _variance(x: Pieces, dims: Dims, correction: float) -> Pieces:
    """The mean needs no gradient here, as the deviations add up to zero."""
    deviations = each("sub", x, _mean(x, dims).map(detached))
    return each("div", _sum(each("square", deviations), dims), each("sub", _count(x, dims), correction))


def _top(x: Pieces, dims: Dims) -> Pieces:
    def top(value: Value) -> Value:
        dtype = value.form.dtype
        form = Form(None, tuple(1 if at in dims else size for at, size in enumerate(value.form.shape)), dtype)
        if isinstance(value, Filled):
            return filled(form, value.fill)
        if not value.domain.is_nodes:
            lowest = filled(
                value.form.on(value.domain.nodes()),
                -math.inf if dtype.is_floating_point else -(2**30) * (dtype != torch.bool),
            )
            value = collect(lowest, [value], ["target"], "amax")
        return Top((value,), form, tuple(dims))

    return Pieces.of(reduce(partial(call, "maximum"), map(top, x.map(detached))))


def _greatest(x: Pieces, dims: Dims) -> Pieces:
    """Ties share the gradient evenly. Edges are first taken by node, so that what is compared is stored."""
    if not any(value.learns for value in x):
        return _top(x, dims)
    if not x.on_nodes:
        x = Pieces.of(collect(filled(x.form.on(x[0].domain.nodes()), -math.inf), x, ["target"] * len(x), "amax"))
    hits = each("eq", x.map(detached), _top(x, dims))
    return each("div", _sum(each("where", hits, x, 0.0), dims), _sum(hits, dims))


def _shifted(x: Pieces, dims: Dims) -> tuple[Pieces, Pieces]:
    """Return x less its maximum, and the sum of the exponentials of that."""
    shifted = each("sub", x, _top(x, dims))
    return shifted, _sum(each("exp", shifted), dims)


def _deviation(op: Operation, x: Pieces, dims: Dims) -> list[Pieces]:
    correction = next((float(op[name]) for name in ("correction", "unbiased") if op[name] is not None), 1.0)
    variance = _variance(x, dims, correction)
    return [each("sqrt", variance) if op.name.startswith("std") else variance, _mean(x, dims)]


def _norm(op: Operation, x: Pieces, dims: Dims) -> list[Pieces]:
    power, size = next((op[name] for name in ("ord", "p") if op[name] is not None), 2), each("abs", x)
    if power == math.inf:
        return [_greatest(size, dims)]
    if not isinstance(power, int | float) or power <= 0:
        raise refusal(f"takes the norm {power!r} over all rows")
    return [each("pow", _sum(each("pow", size, power), dims), 1 / power)]


def _extreme(op: Operation, x: Pieces, dims: Dims) -> list[Any]:
    found = each("neg", _greatest(each("neg", x), dims)) if "min" in op.name else _greatest(x, dims)
    return [found, refusal("asks which row is the greatest or the least")]


def _reduction(reduce: Callable[[Operation, Pieces, Dims], list[Any]], op: Operation) -> list[Any] | None:
    x, dims = op.first, op["dim"]
    if not x.domains or op["other"] is not None:
        return None
    rank = len(x.form.shape)
    dims = [at % rank for at in ([dims] if isinstance(dims, int) else dims or range(rank))]
    if x.form.axis not in dims:
        return None
    x = x.map(lambda value: cast(value, op["dtype"])) if op["dtype"] else x
    return [
        found.map(lambda value: reshaped(value, op.shapes[0]))
        if isinstance(found, Pieces) and not found.domains
        else found
        for found in reduce(op, x, dims)
    ]


def _move_statistics(op: Operation, x: Pieces, dims: Dims) -> float | None:
    """Return the momentum."""
    findings, momentum = op.findings, op["momentum"]
    counter, findings.counter = findings.counter, None
    share = call("reciprocal", cast(counter, torch.float32)) if counter else momentum
    for name, found in (("running_mean", _mean(x, dims)), ("running_var", _variance(x, dims, 1))):
        if op[name]:
            if not isinstance(weight := op[name][0], Weight):
                raise refusal("moves running statistics that are no buffer of the model", "Register them as buffers.")
            new = call("mean", detached(found[0]), [at for at in range(len(x.form.shape)) if at != 1])
            findings.moved_again |= {weight.name} & findings.updates.keys()
            findings.updates[weight.name] = call("lerp", findings.updates.get(weight.name, weight), new, share)
    return None if counter else momentum


def _normalized(op: Operation, x: Pieces, dims: Dims) -> Pieces:
    result = each("mul", each("sub", x, _mean(x, dims)), each("rsqrt", each("add", _variance(x, dims, 0), op["eps"])))
    for name, how in (("weight", "mul"), ("bias", "add")):
        if op[name]:
            by_channel = reshaped(op[name][0], [size if at == 1 else 1 for at, size in enumerate(x.form.shape)])
            result = each(how, result, Pieces.of(by_channel))
    return result


def _batch_norm(op: Operation) -> Pieces | None:
    x, momentum = op.first, op["momentum"]
    dims = [at for at in range(len(x.form.shape)) if at > 1 or (not at and op.name == "batch_norm")]
    if not x.domains or x.form.axis not in dims:
        return None
    if training := bool(op["training"] or op["use_input_stats"]):
        momentum = _move_statistics(op, x, dims)
    result = _normalized(op, x, dims) if training else piecewise(op.template)
    names = [op[name][0].name if op[name] and isinstance(op[name][0], Weight) else "" for name in NORM_TENSORS]
    prefix, usual = (
        names[0].removesuffix("weight"),
        x.form.is_matrix and op.name == "batch_norm",
    )
    if usual and names == [prefix + name for name in NORM_TENSORS]:
        op.findings.batch_norms[result[0]] = NormCall(x[0], prefix, op["eps"], training, momentum)
    return result


def _softmax(op: Operation, x: Pieces, dims: Dims) -> list[Pieces]:
    shifted, total = _shifted(x, dims)
    if op.name == "logsumexp":
        return [each("add", each("log", total), _top(x, dims))]
    return [each("sub", shifted, each("log", total)) if "log" in op.name else each("div", each("exp", shifted), total)]


_REDUCTIONS: dict[str, Callable[[Operation, Pieces, Dims], list[Any]]] = {
    "mean": lambda op, x, dims: [_mean(x, dims)],
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), _deviation),
    **dict.fromkeys(("norm", "linalg_vector_norm", "frobenius_norm"), _norm),
    **dict.fromkeys(("max", "min", "amax", "amin"), _extreme),
    **dict.fromkeys(("softmax", "log_softmax", "logsumexp"), _softmax),
}
RULES: dict[str, Rule] = {
    **{name: partial(_reduction, reduce) for name, reduce in _REDUCTIONS.items()},
    **dict.fromkeys(("batch_norm", "instance_norm"), _batch_norm),
}

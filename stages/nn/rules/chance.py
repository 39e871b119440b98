"""Rules for the operations that draw random numbers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from outcrop.stages.nn.core.refusal import refusal
from outcrop.stages.nn.recording.calls import DRAWING
from outcrop.stages.nn.rules.operation import Operation, Rule
from outcrop.stages.nn.rules.shapes import cast, filled
from outcrop.stages.nn.tracing.draws import Dropped, Uniform
from outcrop.stages.nn.tracing.locality import call, each
from outcrop.stages.nn.tracing.value import Form, Pieces

PIECE_STEP = 1 << 24  # between the streams of pieces that have the same edges or nodes


def _streams(op: Operation, forms: list[Form]) -> list[int]:
    kinds = [form.domain and form.domain.on_edges for form in forms]
    return [op.stream + PIECE_STEP * kinds[:at].count(kind) for at, kind in enumerate(kinds)]


def _dropout(op: Operation) -> Pieces:
    x, rate = op.first, op["p"]
    if not (op["train"] and 0 < rate < 1):
        return each("mul", x, 0) if op["train"] and rate else x
    streams = _streams(op, [value.form for value in x])
    ones = (
        Dropped((filled(value.form, 1),), value.form, rate, stream) for value, stream in zip(x, streams, strict=True)
    )
    op.findings.draws[-1] = Pieces(call("sign", value) for value in ones)
    return Pieces(Dropped((value,), value.form, rate, stream) for value, stream in zip(x, streams, strict=True))


def _normal(op: Operation, uniform: Pieces) -> Pieces:
    found = each("special_ndtri", uniform)
    return each("add", each("mul", found, op["std"]), op["mean"]) if op.name == "normal" else found


def _integers(op: Operation, uniform: Pieces) -> Pieces:
    if not isinstance(op["high"], int):
        raise refusal("draws nodes or edges at random", "Draw a mask with `torch.rand`, or permute nothing.")
    return each("add", each("floor", each("mul", uniform, op["high"] - (op["low"] or 0))), op["low"] or 0)


def _draw(shape: Callable[[Operation, Pieces], Pieces], op: Operation) -> Pieces:
    forms = [replace(form, dtype=torch.float32) for form in op.forms()]
    uniform = Pieces(Uniform((), form, stream) for form, stream in zip(forms, _streams(op, forms), strict=True))
    op.findings.draws[-1] = found = shape(op, uniform).map(lambda value: cast(value, op.dtype))
    return found


def _refuse(op: Operation) -> Pieces:
    raise refusal(
        f"calls `{op.name}`", "Draw with `rand`, `randn`, `bernoulli` or dropout, which follow the node or edge."
    )


_SHAPES: dict[str, Callable[[Operation, Pieces], Pieces]] = {
    **dict.fromkeys(("rand", "rand_like"), lambda op, uniform: uniform),
    **dict.fromkeys(("randn", "randn_like", "normal"), _normal),
    **dict.fromkeys(("randint", "randint_like"), _integers),
    "uniform": lambda op, uniform: each("add", each("mul", uniform, op["to"] - op["from"]), op["from"]),
    "bernoulli": lambda op, uniform: each("lt", uniform, op.first if op["p"] is None else op["p"]),
    "exponential": lambda op, uniform: each("div", each("log", uniform), -op["lambd"]),
}
RULES: dict[str, Rule] = {
    **dict.fromkeys(DRAWING, _refuse),
    **{name: partial(_draw, shape) for name, shape in _SHAPES.items()},
    "dropout": _dropout,
}

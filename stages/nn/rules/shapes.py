"""Rules for the operations that make tensors, or change only their shape or type."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from outcrop.stages.nn.core.refusal import refusal
from outcrop.stages.nn.recording.views import RESHAPES
from outcrop.stages.nn.rules.operation import Operation, Rule, is_row_axis
from outcrop.stages.nn.tracing.applied import Template, detached, reshaped
from outcrop.stages.nn.tracing.edge_values import gathered
from outcrop.stages.nn.tracing.locality import applied, each, piecewise, rearranged
from outcrop.stages.nn.tracing.sizes import Number
from outcrop.stages.nn.tracing.sources import Constant, Ends, Filled, Weight
from outcrop.stages.nn.tracing.value import Form, Pieces, Value

INDEXES = torch.int32, torch.int64


def _keeps_rows(source: Pieces, forms: Sequence[Form]) -> bool:
    """Tell whether each row has the same entries under the new shape."""
    old, new = source.form, forms[0]
    before = math.prod(old.shape[: old.axis]) == math.prod(new.shape[: new.axis])
    return (
        before and old.width == new.width and [each.form.domain for each in source] == [each.domain for each in forms]
    )


def _reshape(op: Operation) -> Pieces:
    if op.dtype != op.first.form.dtype or not _keeps_rows(op.first, forms := op.forms()):
        raise refusal("reshapes a tensor so that its rows are no longer nodes or edges")
    return Pieces(reshaped(value, forms[0].shape, forms[0].axis) for value in op.first)


def _move(op: Operation) -> Pieces:
    """For an operation that only picks and repeats entries."""
    whole = op.name in ("select", "slice", "expand") and math.prod(op.shapes[0]) > 0
    if whole and _keeps_rows(op.first, op.forms()):
        return _reshape(op)
    if op.name == "expand" and all(isinstance(value, Filled) for value in op.first):
        return Pieces(Filled((), form, value.fill) for value, form in zip(op.first, op.forms(), strict=True))
    return piecewise(op.template).map(rearranged)


def _cat(op: Operation) -> Pieces:
    parts: list[Pieces] = [part for part in op["tensors"] if part.domains or part.form.width]
    if not any(is_row_axis(part, op["dim"]) for part in parts):
        return piecewise(replace(op.template, arguments=(parts, op["dim"]), keywords={})).map(rearranged)
    if len({(part.form.shape, part.form.axis, bool(part.domains)) for part in parts}) > 1:
        raise refusal("adds rows that are no nodes or edges to those that are")
    values = [cast(value, op.dtype) for part in parts for value in part]
    return Pieces(
        gathered(each, each.domain.loops, "target") if each.form.on_nodes and values[1:] else each for each in values
    )


def cast(value: Value, dtype: torch.dtype) -> Value:
    form = replace(value.form, dtype=dtype)
    if form == value.form:
        return value
    if isinstance(value, Ends) and dtype in INDEXES:
        return value.on(form)
    if isinstance(value, Filled):
        return filled(form, value.fill)
    return applied(Template("to", torch.Tensor.to, (value, dtype), {}))


def filled(form: Form, fill: Any) -> Value:
    one = torch.tensor(fill).to(form.dtype)
    return Filled((), form, one.item()) if form.domain else Constant.of(one.expand(form.shape))


def _fill(op: Operation) -> Pieces | None:
    fill = next((op[name] for name in ("fill_value", "value", "s") if op[name] is not None), int("ones" in op.name))
    if isinstance(fill, Pieces):
        return None
    ones = Pieces(filled(form, 1 if isinstance(fill, Number) else fill) for form in op.forms())
    return each("mul", ones, fill).map(lambda value: cast(value, op.dtype)) if isinstance(fill, Number) else ones


def _arange(op: Operation) -> Pieces | None:
    if not (form := op.forms()[0]).domain:
        return None
    if not form.on_nodes or form.width > 1 or op["start"] or op["step"] not in (None, 1):
        raise refusal("numbers rows other than the nodes, whose order is not kept")
    return Pieces.of(cast(Ends.of(replace(form, dtype=torch.int64), "target"), op.dtype))


def _hidden(op: Operation) -> Pieces:
    base, new, view = op.template.arguments
    if any(value.learns for value in base) or view != "detach":
        advice = "Assign the result to a name instead, as in `h = h.clamp(0, 1)`."
        if isinstance(base[0], Weight):
            raise refusal(f"changes the weight {base[0].name}", f"{advice} Or change it in a loop of your own.")
        raise refusal("changes a tensor in place in a way that is hidden from its gradient", advice)
    found: Pieces = new.map(detached)
    return found


FILLS = [
    f"{before}{name}{after}"
    for name in ("zeros", "ones", "empty", "full")
    for before, after in (("", ""), ("new_", ""), ("", "_like"))
]
RULES: dict[str, Rule] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(
        ("expand", "flip", "permute", "repeat", "roll", "select", "slice", "stack", "t", "transpose"), _move
    ),
    **dict.fromkeys((*FILLS, "fill", "zero", "scalar_tensor"), _fill),
    **dict.fromkeys(("to", "_to_copy", "type_as"), lambda op: op.first.map(lambda value: cast(value, op.dtype))),
    "arange": _arange,
    "cat": _cat,
    "detach": lambda op: op.first.map(detached),
    "hidden": _hidden,
}

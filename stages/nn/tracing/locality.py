"""Make a value of any call, by trying the call on a few random rows: whole, and divided in two.

If the two halves give the whole's rows, it works row by row. If they add up to the whole, it is a sum over rows.
Anything else would depend on how the graph is divided, and is refused. No table of torch's operations is needed.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket

from outcrop.stages.nn.core.arguments import leaves, mapped
from outcrop.stages.nn.core.peak import Peak
from outcrop.stages.nn.core.refusal import Refusal, refusal
from outcrop.stages.nn.recording.calls import Counts
from outcrop.stages.nn.tracing.applied import Applied, Slot, Template
from outcrop.stages.nn.tracing.edge_values import gathered
from outcrop.stages.nn.tracing.sizes import Count, Number
from outcrop.stages.nn.tracing.sources import Constant, Ends, Filled, moved
from outcrop.stages.nn.tracing.value import Domain, Form, Pieces, Value

HALVES = [5, 2, 6, 0], [3, 1, 4]
ROWS = sum(map(len, HALVES))
MOST_TRIALS = 2048  # that are remembered
PLAIN = int, float, str, type(None), Slot, Count, Number, torch.dtype, torch.device, torch.layout, torch.memory_format

_trials: dict[tuple[Any, ...], tuple[Form, bool, int]] = {}  # a result's form, whether it has rows, and their bytes

Ranges = Mapping[Value, tuple[int, int]]  # of whole numbers, which may be indexes


def _run(template: Template, tensors: Sequence[Tensor], rows: int) -> Tensor:
    """Any size of graph will do for a number that depends on it."""
    domains = [each.of for each in leaves((template.arguments, template.keywords), Number)]
    types = 1 + max((max(each.target, each.link or 0) for each in domains), default=0)
    return template(tensors, rows, Counts((11,) * types, (23,) * types))


@dataclass(frozen=True)
class _Trial:
    result: Tensor
    gradients: list[Tensor]  # as rows, of the inputs that have rows
    bytes: int


def _example(value: Value, ranges: Ranges, generator: torch.Generator) -> Tensor:
    form, shape = value.form, value.form.sized(ROWS)
    if isinstance(value, Constant):
        return value.tensor
    if isinstance(value, Filled):
        return torch.full(shape, value.fill, dtype=form.dtype)
    if form.dtype.is_floating_point or form.dtype.is_complex:
        return torch.empty(shape, dtype=form.dtype).uniform_(0.1, 0.9, generator=generator)
    low, high = (0, 1) if form.dtype == torch.bool else ranges.get(value, (0, 0))
    return torch.randint(low, min(high, low + 1000) + 1, shape, generator=generator).to(form.dtype)


def _taken(form: Form, tensor: Tensor, places: Sequence[int]) -> Tensor:
    return form.from_rows(form.as_rows(tensor)[list(places)]).contiguous() if form.domain else tensor


def _try(
    template: Template, inputs: Sequence[Value], tensors: Sequence[Tensor], places: Sequence[int], gradient: Tensor
) -> _Trial:
    given = [_taken(value.form, each, places) for value, each in zip(inputs, tensors, strict=True)]
    wanted = {
        value: each.requires_grad_()
        for value, each in zip(inputs, given, strict=True)
        if value.learns and value.form.domain
    }
    with Peak() as peak, torch.enable_grad():
        result, found = _run(template, given, len(places)), list[Tensor]()
        if result.requires_grad:
            found += torch.autograd.grad(result, list(wanted.values()), gradient, materialize_grads=True)
    return _Trial(
        result.detach(), [value.form.as_rows(each) for value, each in zip(wanted, found, strict=False)], peak.bytes
    )


def _agree(first: Tensor, second: Tensor) -> bool:
    size = float(first.double().nan_to_num(0, 0, 0).abs().mean()) if first.numel() else 0
    slack = 1e-3 if first.dtype.itemsize > 2 else 5e-2
    return torch.allclose(first.double(), second.double(), slack, slack * size, equal_nan=True)


def pairs_refusal() -> Refusal:
    advice = "Group a product as `a @ (b.T @ c)`, or compute only the pairs that are edges, from `a[edge_index[0]]`."
    return refusal("makes a tensor with an entry for each pair of nodes or edges", advice)


def _form(whole: Tensor, half: Tensor, domain: Domain) -> Form | None:
    if whole.dim() != half.dim():
        return None
    axes = [at for at, size in enumerate(whole.shape) if size != half.shape[at]]
    if axes[1:]:
        raise pairs_refusal()
    shape = tuple(size // ROWS if at in axes else size for at, size in enumerate(whole.shape))
    form = Form(domain if axes else None, shape, whole.dtype, *axes[:1])
    return form if (form.sized(ROWS), form.sized(len(HALVES[0]))) == (whole.shape, half.shape) else None


def _examine(
    template: Template, inputs: Sequence[Value], domain: Domain, ranges: Ranges, pointwise: bool
) -> tuple[Form, int]:
    """Return the form of the result, and the bytes for each row."""
    generator, order = torch.Generator().manual_seed(0), [place for half in HALVES for place in half]
    tensors = [_example(each, ranges, generator) for each in inputs]
    first = [_taken(value.form, each, HALVES[0]) for value, each in zip(inputs, tensors, strict=True)]
    result = _run(template, tensors, ROWS)
    form = _form(result, _run(template, first, len(HALVES[0])), domain)
    least = 2 * form.width * result.dtype.itemsize if form and form.domain else 0
    if form and pointwise:
        return form, least
    if form:
        gradient = torch.rand(result.shape, generator=generator).to(result.dtype)
        whole, *halves = (
            _try(template, inputs, tensors, places, _taken(form, gradient, places)) for places in (range(ROWS), *HALVES)
        )
        if form.domain:
            pairs = [(form.as_rows(whole.result)[order], torch.cat([form.as_rows(each.result) for each in halves]))]
        else:
            pairs = [(whole.result, halves[0].result.double() + halves[1].result.double())]
        for found, *parts in zip(whole.gradients, *(each.gradients for each in halves), strict=True):
            pairs.append((found[order], torch.cat(parts)))
        if all(_agree(*pair) for pair in pairs):
            return form, max(least, math.ceil((whole.bytes - halves[1].bytes) / len(HALVES[0])))
    raise refusal(f"calls `{template.name}`, which gives a row a result that depends on the other rows or on chance")


def _trial_key(template: Template, inputs: Sequence[Value], ranges: Ranges) -> tuple[Any, ...] | None:
    """Return all that a trial depends on, if the call is one of torch's own operations with plain arguments."""
    own = isinstance(template.function, OpOverload | OpOverloadPacket) and str(template.function).startswith("aten.")
    if not (own and all(isinstance(each, PLAIN) for each in leaves((template.arguments, template.keywords)))):
        return None
    examples = (
        each.key
        if isinstance(each, Constant | Filled)
        else (each.form.on(None), bool(each.form.domain), each.learns, ranges.get(each))
        for each in inputs
    )
    return repr(template), torch.get_default_dtype(), torch.is_autocast_enabled("cpu"), *examples


def _examine_once(
    template: Template, inputs: Sequence[Value], domain: Domain, ranges: Ranges, pointwise: bool
) -> tuple[Form, int]:
    """A run traces its model six times, and layers repeat. A call that moves torch's generator is never skipped."""
    key = _trial_key(template, inputs, ranges)
    if key and (known := _trials.get(key)):
        form, has_rows, size = known
        return form.on(domain if has_rows else None), size
    state = torch.get_rng_state()
    form, size = _examine(template, inputs, domain, ranges, pointwise)
    if key and torch.equal(state, torch.get_rng_state()):
        if len(_trials) >= MOST_TRIALS:
            _trials.clear()
        _trials[key] = form.on(None), bool(form.domain), size
    return form, size


def applied(template: Template, ranges: Ranges | None = None, domain: Domain | None = None) -> Value:
    """The template's arguments hold values. `domain` is that of its counts."""
    inputs = list(dict.fromkeys(leaves((template.arguments, template.keywords), Value)))
    domain = next((each.form.domain for each in inputs if each.form.domain), domain)
    numbers = leaves((template.arguments, template.keywords), Number)
    arguments, keywords = mapped(
        lambda leaf: Slot(inputs.index(leaf)) if isinstance(leaf, Value) else leaf,
        (template.arguments, template.keywords),
    )
    template = replace(template, arguments=arguments, keywords=keywords)
    pointwise = torch.Tag.pointwise in getattr(template.function, "tags", ()) or template.name in ("masked_fill", "to")
    try:
        if domain:
            form, size = _examine_once(template, inputs, domain, ranges or {}, pointwise)
        else:
            generator = torch.Generator().manual_seed(0)
            result = _run(template, [_example(each, ranges or {}, generator) for each in inputs], 0)
            if not numbers and all(isinstance(each, Constant) for each in inputs):
                return Constant.of(result)
            form, size = Form(None, tuple(result.shape), result.dtype), 0
    except (RuntimeError, LookupError, ValueError, TypeError) as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise refusal(f"calls `{template.name}`, which fails on a part of the rows ({cause})") from error
    return Applied(tuple(inputs), form, template, domain, pointwise, size)


def piecewise(template: Template, ranges: Ranges | None = None) -> Pieces:
    """The template's arguments hold pieces. Apply it to the first of each, then to the second, and so on."""
    tree = template.arguments, template.keywords
    if any(
        each.domains == (each[0].domain.loops,) for each in leaves(tree, Pieces) if each.domains
    ):  # added loops lie in the order of their nodes
        tree = mapped(_as_loops, tree)
    tensors = sorted((each for each in leaves(tree, Pieces) if each.domains), key=_is_movable)
    domains = next((each.domains for each in (*tensors, *leaves(tree, Count))), ())
    if any(each.domains != domains for each in (*filterfalse(_is_movable, tensors), *leaves(tree, Count))):
        raise refusal(f"calls `{template.name}` on tensors whose rows are not the same nodes or edges")

    def piece(number: int, domain: Domain | None) -> Value:
        def pick(leaf: Any) -> Any:
            if not isinstance(leaf, Pieces):
                return leaf
            return (
                (leaf[number] if leaf.domains == domains else moved(leaf[0], domain))
                if leaf.domains and domain
                else leaf[0]
            )

        arguments, keywords = mapped(pick, tree)
        return applied(replace(template, arguments=arguments, keywords=keywords), ranges, domain)

    first, *others = found = [piece(*each) for each in enumerate(domains)] or [piece(0, None)]
    for each in () if first.form.domain else others:
        first = call("add", first, each)
    return Pieces(found if first.form.domain else [first])


def _as_loops(leaf: Any) -> Any:
    on_nodes = isinstance(leaf, Pieces) and leaf.on_nodes
    return Pieces.of(gathered(leaf[0], leaf[0].domain.loops, "target")) if on_nodes else leaf


def _is_movable(tensor: Pieces) -> bool:
    """Two domains can have the same counts on both probes, and a fresh tensor may then be put down to either."""
    return all(isinstance(each, Filled) and each.fill == tensor[0].fill for each in tensor)  # type: ignore[attr-defined]


def _operation(name: str) -> Callable[..., Any]:
    function: Callable[..., Any] = getattr(torch.ops.aten, name)
    return function


def call(name: str, *arguments: Any, **keywords: Any) -> Value:
    """Apply one of torch's operations to values."""
    return applied(Template(name, _operation(name), arguments, keywords))


def each(name: str, *arguments: Any, **keywords: Any) -> Pieces:
    """Apply one of torch's operations to pieces."""
    return piecewise(Template(name, _operation(name), arguments, keywords))


def rearranged(value: Value) -> Value:
    """Return an operation that only moves node ids about as `Ends`, so that they can still index the nodes."""
    if not isinstance(value, Applied) or not value.form.domain or value.form.dtype not in (torch.int32, torch.int64):
        return value
    if not value.inputs or not all(isinstance(each, Ends | Constant) for each in value.inputs):
        return value
    marks = {"source": torch.full((2,), -1), "target": torch.full((2,), -2)}
    tensors = [each.arranged(marks) if isinstance(each, Ends) else each.tensor for each in value.inputs]  # type: ignore
    row = value.form.as_rows(_run(value.template, tensors, 2))[0].tolist()
    return Ends.of(value.form, *("source" if mark == -1 else "target" for mark in row)) if {*row} <= {-1, -2} else value

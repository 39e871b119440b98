"""Find a model's logits, which may lie before a final sigmoid or softmax, its last layer's input, and its ends."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from outcrop.stages.nn.core.arguments import leaves
from outcrop.stages.nn.core.refusal import refusal
from outcrop.stages.nn.objectives.objective import Task
from outcrop.stages.nn.recording.probe import NAME_THE_ENCODER
from outcrop.stages.nn.traced.trace import Shapes, Trace
from outcrop.stages.nn.tracing.applied import is_applied
from outcrop.stages.nn.tracing.sizes import Pair
from outcrop.stages.nn.tracing.value import Pieces, Value, ancestors

DRAWS = 24  # of random weights; logits keep one sign through all of them about once in 2^24 times
PRODUCTS = ("linear", "bilinear", "matmul", "mm", "addmm", "einsum")


def find_ends(shapes: Shapes, counts: Mapping[str, Pair]) -> list[int]:
    """Return the place among an encoder's results of each node type's rows, given its counts on the probes."""
    places = []
    for name, (first, second) in counts.items():
        found = [
            at
            for at, each in enumerate(shapes)
            if each and len(each[0]) == 2 and each == ((first, each[0][1]), (second, each[0][1]))
        ]
        kind = f" of the type {name!r}" * bool(name)
        if found[1:]:
            advice = "Return only the one that the decoder is to read."
            raise refusal(f"returns {len(found)} matrices with a row for each node{kind}", advice)
        if not found:
            raise refusal(f"returns no matrix with a row for each node{kind}", NAME_THE_ENCODER)
        places += found
    return places


@torch.no_grad()
def find_logits(trace: Trace, output: Value, task: Task) -> Value:
    """Return the value that the task's loss takes.

    Binary cross-entropy of sigmoid(h), and the negative log of softmax(h), are the usual losses on the logits h.
    """
    if task == "regression":
        return output
    link: Callable[[Tensor], Tensor] = partial(torch.softmax, dim=1) if task == "multiclass" else torch.sigmoid
    (whole := trace.whole()).of(output)

    def leads_to(logits: Tensor, result: Tensor) -> bool:
        return torch.allclose(
            link(logits.reshape(len(result), -1)), result.reshape(len(result), -1).float(), 1e-3, 1e-30
        )

    for value in reversed(ancestors([output])):
        form = value.form
        fits = (form.domain, form.width, form.dtype, form.axis) == (
            output.form.domain,
            output.form.width,
            torch.float32,
            0,
        )
        if fits and leads_to(whole[value], whole[output]):
            # Extreme logits show a clamp that the probe's mild ones pass.
            extreme = 8 * torch.randn(whole[value].shape, generator=torch.Generator().manual_seed(0))
            (again := trace.whole()).values[value] = extreme
            if leads_to(extreme, again.of(output)[0]):
                return value
    _refuse_probabilities(trace, output, task)
    return output


def _refuse_probabilities(trace: Trace, output: Value, task: Task) -> None:
    """Logits can be anything. Probabilities, and their logarithms, stay in range whatever the weights are."""
    generator = torch.Generator().manual_seed(0)

    def run(drawn: bool) -> Tensor:
        whole = trace.whole()
        whole.drawing, trained = False, {name: each for name, each in whole.weights.items() if each.requires_grad}
        whole.weights |= {name: torch.randn(each.shape, generator=generator) for name, each in trained.items() if drawn}
        return whole.of(output)[0]

    def stays_within(low: float, high: float) -> bool:
        return not any(((found := run(draw > 0)) < low).any() or (found > high).any() for draw in range(DRAWS + 1))

    if task == "multiclass":  # where the logarithms of probabilities serve as logits, and so does a ReLU's output
        found = (run(False) > 0).all() and stays_within(0, 1 + 1e-5)
    else:
        found = stays_within(0, 1 + 1e-5) or stays_within(-math.inf, 0)
    if found:
        last, other = ("softmax", "binary` or `multilabel") if task == "multiclass" else ("sigmoid", "multiclass")
        raise refusal(
            f"returns probabilities or their logarithms, and not as one final {last}, which `task: {task}` would take",
            f"Return the logits, or end with a {last}, or set `task: {other}`.",
            output.origin,
        )


def find_embedding(trace: Trace, output: Value) -> Value:
    """Return the input of the last layer, dense or message-passing, on the deepest path to the output.

    A path's depth is its message-passing layers, and then its dense ones. So a skip connection is never that path.
    """
    calls = {call.output: call for call in trace.layers if call.outermost}
    last: dict[Value, tuple[int, int, Value | None]] = {}
    for value in ancestors([output]):
        hops, dense, source = max(
            (last[each] for each in value.inputs), key=lambda path: path[:2], default=(0, 0, None)
        )
        rows = [each for each in value.inputs if each.form.domain]
        if value in calls:
            given = next(iter(calls[value].arguments.values()))
            ends = [each[0] for each in leaves(given, Pieces) if each.form.domain == value.form.domain]
            hops, source = hops + 1, next(iter(ends), None)
        elif is_applied(value, *PRODUCTS) and not value.origin.modules and 0 < len(rows) < len(value.inputs):
            dense, source = dense + 1, rows[0]
        last[value] = hops, dense, source
    if not (source := last[output][2]) or (source.form.domain, source.form.dtype) != (
        output.form.domain,
        torch.float32,
    ):
        advice = "Remove `embeddings`, or end the model with a Linear or message-passing layer."
        raise refusal("has no last layer whose input is a row for each node", advice)
    return source

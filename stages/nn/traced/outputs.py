"""Find a model's logits, which may lie before a final sigmoid or softmax, and the input of its last layer."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, fx

from outcrop.stages.nn.objectives.objective import Task
from outcrop.stages.nn.traced.probe import NODES, Probe
from outcrop.stages.nn.traced.refusal import refusal
from outcrop.stages.nn.traced.segments import Value
from outcrop.stages.nn.traced.tracer import Trace

DRAWS = 24  # of random weights; logits keep one sign through all of them about once in 2^24 times
PRODUCTS = ("linear", "bilinear", "matmul", "mm", "addmm", "einsum")


def find_logits(trace: Trace, probe: Probe, task: Task) -> fx.Node:
    """Return the node whose values the task's loss takes.

    Binary cross-entropy of sigmoid(h), and the negative log of softmax(h), are the usual losses on the logits h.
    """
    if task == "regression":
        return trace.output
    seen, values, _ = probe.run_trace(trace)
    link: Callable[[Tensor], Tensor] = partial(torch.softmax, dim=1) if task == "multiclass" else torch.sigmoid

    def leads_to(logits: Tensor, output: Tensor) -> bool:
        return torch.allclose(link(logits.reshape(NODES, -1)), output.reshape(NODES, -1).float(), 1e-3, 1e-30)

    for node in reversed(trace.operations):
        fits = values[node].row_shape is not None and seen[node].numel() == seen[trace.output].numel()
        if fits and leads_to(seen[node], seen[trace.output]):
            extreme = 8 * torch.randn_like(seen[node])  # which shows a clamp that the probe's mild values pass
            if leads_to(extreme, probe.run_trace(trace, {node: extreme})[0][trace.output]):
                return node
    _refuse_probabilities(trace, probe, task)
    return trace.output


def _refuse_probabilities(trace: Trace, probe: Probe, task: Task) -> None:
    """Logits can be anything. Probabilities, and their logarithms, stay in range whatever the weights are."""
    root = trace.root

    def run(drawn: bool) -> Tensor:
        state = {name: torch.randn_like(each) for name, each in root.named_parameters() if drawn}
        state |= {name: each.clone() for name, each in root.named_buffers()}
        with torch.no_grad(), probe.whole() as rows:
            rows.dropping = False
            return rows.call(torch.func.functional_call, root, state, probe.arguments())

    def stays_within(low: float, high: float) -> bool:
        return not any(((found := run(draw > 0)) < low).any() or (found > high).any() for draw in range(DRAWS + 1))

    if task == "multiclass":  # where the logarithms of probabilities serve as logits, and so does a ReLU's output
        found = (run(False) > 0).all() and stays_within(0, 1 + 1e-5)
    else:
        found = stays_within(0, 1 + 1e-5) or stays_within(-math.inf, 0)
    if found:
        last, other = ("softmax", "binary` or `multilabel") if task == "multiclass" else ("sigmoid", "multiclass")
        raise refusal(
            trace.output.meta["place"],
            f"returns probabilities or their logarithms, and not as one final {last}, which `task: {task}` would take",
            f"Return the logits, or end with a {last} outside the message-passing layers, or set `task: {other}`.",
        )


def _is_dense_layer(trace: Trace, node: fx.Node, values: dict[fx.Node, Value]) -> bool:
    if node.meta["inside"] or not values[node].from_features:
        return False
    if node.op == "call_module":
        return any(each.dim() > 1 for each in trace.root.get_submodule(str(node.target)).parameters())
    has_weight = any(not values[each].from_features for each in node.all_input_nodes)
    return has_weight and getattr(node.target, "__name__", node.target) in PRODUCTS


def find_embedding(trace: Trace, values: dict[fx.Node, Value]) -> fx.Node:
    """Return the input of the last layer, dense or message-passing, on the deepest path to the output.

    A path's depth is its message-passing layers, and then its dense ones. So a skip connection is never that path.
    """
    calls = {call.output: call for call in trace.calls}
    last: dict[fx.Node, tuple[int, int, fx.Node | None]] = {}
    for node in trace.nodes[:-1]:
        paths = [last[each] for each in node.all_input_nodes]
        hops, dense, source = max(paths, key=lambda path: path[:2], default=(0, 0, None))
        if node in calls:
            hops, source = hops + 1, calls[node].source
        elif _is_dense_layer(trace, node, values):
            dense, source = dense + 1, next(each for each in node.all_input_nodes if values[each].from_features)
        last[node] = hops, dense, source
    if (source := last[trace.output][2]) is None or values[source].row_shape is None:
        advice = "Remove `embeddings`, or end the model with a Linear or message-passing layer."
        raise refusal("its forward", "has no last layer whose input is a row for each node", advice)
    return source

"""Refuse a cut model unless it gives the whole one's outputs, gradients and statistics on the probe graph."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch_geometric.nn import MessagePassing

from outcrop.stages.nn.traced.probe import NODES, Probe
from outcrop.stages.nn.traced.program_builder import Builder, CutModel
from outcrop.stages.nn.traced.refusal import blaming, refusal
from outcrop.stages.nn.traced.tracer import Root, Trace, is_leaf
from outcrop.stages.runtime.program.block import Run
from outcrop.stages.runtime.program.program import Program

TOLERANCE = 1e-4  # of a tensor's norm; rounding comes to about a hundredth of that


def _differ(found: Tensor, expected: Tensor, scale: float = 0.0) -> bool:
    if found.shape != expected.shape:
        return True
    found, expected = (each.detach().double().nan_to_num(0, 0, 0) for each in (found, expected))
    return bool((found - expected).norm() > TOLERANCE * max(float(expected.norm()), scale))


def run_whole(root: Root, probe: Probe) -> tuple[Any, list[Any]]:
    """Return the model's own output, and that of each layer that it calls."""
    outputs: list[Any] = []
    depth, rows = [0], probe.whole()
    rows.edges = edges = torch.from_numpy(probe.edges)  # outside the layers, they are the rows of `edge_weight`

    def enter(*_: Any) -> None:
        depth[0] += 1

    def leave(layer: nn.Module, inputs: Any, output: Any) -> None:
        depth[0] -= 1
        rows.edges = rows.edges if depth[0] else edges
        outputs.extend([output.detach().clone()] if isinstance(output, Tensor) and not depth[0] else [])

    layers = [module for module in root.modules() if isinstance(module, MessagePassing)]
    hooks = [
        hook for each in layers for hook in (each.register_forward_pre_hook(enter), each.register_forward_hook(leave))
    ]
    call = f"forward(x, edge_index{', edge_weight=edge_weight' * root.weighted})"
    advice = f"It was called as {call} with {probe.x.shape[1]} features, like the graph's. Check `args`"
    advice += ", and that each layer which is given `edge_weight` takes it." if root.weighted else "."
    try:
        with blaming("running the model", advice), rows:
            return rows.call(root, *probe.arguments()), outputs
    finally:
        for hook in hooks:
            hook.remove()


def check_weights_are_read(trace: Trace, probe: Probe) -> None:
    """Refuse a layer that is given the edges' weights and ignores them, as `GATConv` does with no `edge_dim`."""
    seen = probe.run_trace(trace)[0]
    for leaf in filter(is_leaf, trace.nodes):
        given = [each for each in leaf.all_input_nodes if each.meta["by_edge"] and isinstance(seen[each], Tensor)]
        moved = {each: seen[each].roll(1) for each in given}
        if all(torch.equal(moved[each], seen[each]) for each in given) or not isinstance(seen[leaf], Tensor):
            continue
        if torch.equal(probe.run_node(trace, leaf, seen | moved, probe.whole()), seen[leaf]):
            advice = "Use a layer that reads them, such as an attention layer with `edge_dim=1`, or do not pass them."
            raise refusal(leaf.meta["place"], "is given the edges' weights and ignores them", advice)


def compare(cut: CutModel, probe: Probe, update: Callable[[dict[str, Tensor], dict[str, Tensor]], None]) -> None:
    """`update` moves the running statistics, given them and the sums."""
    model, trace, parameters = cut.trace.root.model, cut.trace, cut.parameters()
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}

    def restore() -> None:
        for name, buffer in model.named_buffers():
            buffer.copy_(before[name])

    output, layers = run_whole(trace.root, probe)
    gradient, expected = torch.randn_like(output), dict[str, Tensor | None]()
    if model.training and output.requires_grad:
        with blaming("finding the model's gradients", "It fails so in PyG too. Check what it changes in place."):
            found = torch.autograd.grad(output, list(parameters.values()), gradient, allow_unused=True)
        expected = dict(zip(parameters, found, strict=True))
    after = {name: buffer.clone() for name, buffer in model.named_buffers()}
    restore()
    seen, _, _ = probe.run_trace(trace)
    restore()
    ops = [(call.output, result) for call, result in zip(trace.calls, layers, strict=False)]
    for node, result in (*ops, (trace.output, output)):
        if _differ(seen[node], result):
            cause = "gives another result each time, or depends on something that tracing cannot see"
            raise refusal(node.meta["place"], cause, "Use dropout for randomness, and keep no state between calls.")

    def watch(own: np.ndarray, node: fx.Node, value: Any) -> None:
        whole, by_row = seen[node], cut.values[node].row_shape is not None
        if not by_row and (not isinstance(value, Tensor) or NODES in whole.shape):
            return  # its rows are checked wherever they next lie by node
        scale = float(whole.double().nan_to_num(0, 0, 0).norm()) * (len(own) / NODES) ** 0.5
        if _differ(value, whole[own] if by_row else whole, scale):
            raise refusal(node.meta["place"], "gives another result on a partition than on the whole graph")

    program = Program("probe", None, training=model.training)
    run = Run({}, {name: torch.zeros_like(each) for name, each in parameters.items()})
    forward = Builder(cut, program).forward()
    if expected:
        forward.backward(program.constant("gradient", output[0].numel()))
    with torch.no_grad():
        results = probe.run_program(program, run, {"gradient": gradient.reshape(NODES, -1)}, watch)
    if _differ(results[forward.logits], output.reshape(NODES, -1)):
        raise refusal(trace.output.meta["place"], "gives another result on partitions than on the whole graph")
    # A bias before a batch norm has a gradient of pure rounding, so each weight is also held against them all.
    scale = max((float(each.norm()) for each in expected.values() if each is not None), default=0.0) / 10
    for name, wanted in expected.items():
        if _differ(run.gradients[name], run.gradients[name] * 0 if wanted is None else wanted, scale):
            raise refusal(f"weight {name}", "gets another gradient on partitions than on the whole graph")
    if model.training:
        update(before, run.sums)
    for name, wanted in after.items():
        if _differ(before[name], wanted):
            raise refusal(
                f"buffer {name}", "changes as the model runs", "Keep no state but batch norm's between calls."
            )

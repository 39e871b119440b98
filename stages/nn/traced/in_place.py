"""Rewrite a trace so that no operation changes a tensor which another one reads.

A cut model follows values from node to node, and would lose `h.clamp_(0, 9)` if nothing used its result. So such an
operation is given a copy of the tensor, and whatever reads `h` or a view of it afterwards reads that copy:

    h.clamp_(0, 9)              copy = h.clone(); done = copy.clamp_(0, 9); h2 = after(copy, done)
    return head(h)              return head(h2)

Writes are found from the operations' schemas, not from values, so one that changes nothing on the probe counts too.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from outcrop.stages.nn.traced.equivalence import run_whole
from outcrop.stages.nn.traced.probe import Probe
from outcrop.stages.nn.traced.refusal import refusal
from outcrop.stages.nn.traced.tracer import Root, Trace, aggregate, computed_weights, is_leaf

ADVICE = "Use the form of the operation that returns a new tensor."


def _storages(value: Any) -> set[int]:
    tensors = [each for each in tree_leaves(value) if isinstance(each, Tensor) and each.layout == torch.strided]
    return {each.untyped_storage().data_ptr() for each in tensors} - {0}


class Writes(TorchDispatchMode):
    """Notes the storages that operations write to."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: set[int] = set()

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        schema = operation._schema.arguments
        given = dict(zip((each.name for each in schema), arguments, strict=False)) | (keywords or {})
        written = [given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write]
        self.storages |= _storages(written)
        return operation(*arguments, **(keywords or {}))


def check_weights_stay(root: Root, probe: Probe) -> None:
    """Refuse a model that writes to its own weights or buffers, inside a layer or outside. Batch norms may."""
    norms = [module for module in root.modules() if isinstance(module, _BatchNorm)]
    statistics = _storages([list(norm.buffers()) for norm in norms])
    state: dict[str, Tensor] = {f"weight {name}": each for name, each in root.model.named_parameters()}
    state |= {f"buffer {name}": each for name, each in root.model.named_buffers()}
    before = {place: each.detach() for place, each in state.items()}
    with Writes() as writes:
        run_whole(root, probe)
    for place, tensor in state.items():
        if (storage := _storages(tensor)) & (writes.storages - statistics) or storage != _storages(before[place]):
            raise refusal(place, "changes as the model runs", "Keep no state but batch norm's between calls.")


def after(tensor: Tensor, change: object) -> Tensor:
    return tensor


@dataclass
class Effects:
    """What the nodes did to each other's tensors on the probe."""

    views: dict[fx.Node, fx.Node] = field(default_factory=dict)  # a node -> the input whose storage it shares
    targets: dict[fx.Node, list[fx.Node]] = field(default_factory=dict)  # a node -> the inputs that it writes to
    returns_target: set[fx.Node] = field(default_factory=set)

    def base(self, node: fx.Node) -> fx.Node:
        return self.base(self.views[node]) if node in self.views else node


def _observe(trace: Trace, probe: Probe) -> Effects:
    effects, rows, live = Effects(), probe.whole(), dict(zip(trace.nodes, probe.arguments(), strict=False))
    for node in trace.operations:
        with Writes() as writes:
            result = live[node] = probe.run_node(trace, node, live, rows)
        inputs = sorted(node.all_input_nodes, key=lambda each: each is not node.kwargs.get("out"))
        shared = [each for each in inputs if _storages(live[each]) & _storages(result)]
        written = [each for each in inputs if _storages(live[each]) & writes.storages]
        if is_leaf(node):  # it cannot be repeated as a view is, so whatever it hands back counts as changed
            written, shared = written + shared, []
        if shared:
            effects.views[node] = shared[0]
        if not written:
            continue
        effects.targets[node], base = written, effects.base(written[0])
        if result is live[written[0]]:
            effects.returns_target.add(node)
        if is_leaf(node):
            continue
        if base.op == "get_attr" or not isinstance(live[base], Tensor) or set(map(effects.base, written)) != {base}:
            raise refusal(node.meta["place"], "changes a constant, or one of several tensors, in place", ADVICE)
        if live[base].requires_grad and (node.meta["no_grad"] or not getattr(live[written[0]], "requires_grad", True)):
            raise refusal(node.meta["place"], "changes a tensor in place, hidden from its gradient", ADVICE)
    return effects


class _Rewriter:
    def __init__(self, trace: Trace, effects: Effects) -> None:
        self._graph, self._effects = trace.output.graph, effects
        self._arguments = {node: (node.args, node.kwargs) for node in trace.nodes}
        self._latest: dict[fx.Node, fx.Node] = {}  # a tensor that was changed -> the node that has its values now
        self._seen: dict[fx.Node, fx.Node | None] = {}  # a view -> what its base was when it was taken
        self._spoiled: dict[fx.Node, fx.Node] = {}  # a tensor -> the leaf that changed it

    def read(self, node: fx.Node) -> fx.Node:
        """Return a node with the values that the tensor of `node` has at this point."""
        base = self._effects.base(node)
        if leaf := self._spoiled.get(base):
            raise refusal(leaf.meta["place"], "changes or returns an argument that is used again", ADVICE)
        latest = self._latest.get(base)
        return node if latest is None or self._seen.get(node) is latest else self._view(node, latest, {})

    def _view(self, node: fx.Node, base: fx.Node, meta: dict[str, bool]) -> fx.Node:
        """Take the same view of another `base`."""
        if node not in self._effects.views:
            return base
        parent = self._effects.views[node]
        source = self._view(parent, base, meta)
        if node in self._effects.returns_target:
            return source
        if node in self._effects.targets:
            raise refusal(node.meta["place"], "changes a tensor in place and returns a view of it", ADVICE)
        given = fx.node.map_arg(self._arguments[node], lambda each: source if each is parent else self.read(each))
        return self._add(node, node.op, node.target, *given, meta)

    def _add(self, like: fx.Node, op: str, target: Any, args: Any, kwargs: Any, meta: dict[str, bool]) -> fx.Node:
        node = self._graph.create_node(op, target, args, kwargs)
        node.meta = like.meta | {"transient": False} | meta
        return node

    def visit(self, node: fx.Node) -> None:
        effects, changed = self._effects, dict[fx.Node, fx.Node]()
        targets = effects.targets.get(node, [])
        with self._graph.inserting_before(node):
            if targets and not is_leaf(node):
                base, transient = effects.base(targets[0]), {"transient": True}
                copy = self._add(node, "call_method", "clone", (self.read(base),), {}, transient)
                changed[targets[0]] = self._view(targets[0], copy, transient)
            given = fx.node.map_arg(self._arguments[node], lambda each: changed.get(each) or self.read(each))
            node.args, node.kwargs = given
        if changed:
            node.meta["transient"] = True
            with self._graph.inserting_after(node):
                self._latest[base] = self._add(node, "call_function", after, (copy, node), {}, {})
        elif targets:
            node.meta["writes"] = True
            self._spoiled |= dict.fromkeys(map(effects.base, targets), node)
        else:
            self._seen[node] = self._latest.get(effects.base(node))


def without_writes(trace: Trace, probe: Probe) -> Trace:
    """Return the rewritten trace. It takes over the nodes of the given one."""
    rewriter, calls = _Rewriter(trace, _observe(trace, probe)), {call.output: call for call in trace.calls}
    for node in trace.nodes[3:]:
        if (call := calls.get(node)) and call.source:
            with node.graph.inserting_before(node):
                calls[node] = replace(call, source=rewriter.read(call.source))
        rewriter.visit(node)
        if node.target is aggregate and node.args[1] not in (None, trace.weights):
            raise computed_weights(node.meta["place"])
    nodes = list(trace.output.graph.nodes)
    return Trace(trace.root, nodes, list(calls.values()), nodes[-1].all_input_nodes[0])

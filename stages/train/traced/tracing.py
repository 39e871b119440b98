"""Record a model's forward pass with torch.fx, with its message-passing layers as leaves."""

import traceback
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn
from torch_geometric.nn import MessagePassing

from outcrop.stages.train.steps import Norm
from outcrop.stages.train.traced.lowering import lowered
from outcrop.stages.train.traced.refusal import blaming, model_line, refusal


def aggregate(x: Tensor) -> Tensor:
    """The target of the nodes that stand for Â·x, with Â normalised as their `meta["norm"]` says."""
    raise AssertionError("a schedule runs this")


class Root(nn.Module):
    """Calls the model as a recipe does, so that its other arguments keep their defaults."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, edge_index: Tensor) -> Any:
        return self.model(x, edge_index)


@dataclass(frozen=True)
class Call:
    """One call of a message-passing layer."""

    name: str
    source: Any
    output: Any


@dataclass(frozen=True)
class Trace:
    """Each node's `meta` has its `place` in the user's words, and for a step across the edges its `layer`."""

    root: Root
    nodes: list[fx.Node]
    calls: list[Call]

    @property
    def features(self) -> fx.Node:
        return self.nodes[0]

    @property
    def edges(self) -> fx.Node:
        return self.nodes[1]

    @property
    def output(self) -> fx.Node:
        return self.nodes[-1].all_input_nodes[0]


def is_leaf(node: fx.Node) -> bool:
    return node.op == "call_module" and "layer" in node.meta


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._layer = ""

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, MessagePassing) or super().is_leaf_module(module, name)

    def create_node(self, *arguments: Any, **keywords: Any) -> fx.Node:
        node, frames = super().create_node(*arguments, **keywords), traceback.extract_stack()
        start = max(index for index, frame in enumerate(frames) if frame.name == "trace" and frame.filename == __file__)
        line = model_line(frames[start:]) or "its forward"
        node.meta["place"] = f"layer {self._layer} at {line}" if self._layer else line
        if self._layer and (node.target is aggregate or (node.op == "call_module" and self._is_layer(node.target))):
            node.meta["layer"] = self._layer
        return node

    def _is_layer(self, name: Any) -> bool:
        return isinstance(self.root.get_submodule(name), MessagePassing)

    def _aggregate(self, x: Any, norm: Norm) -> fx.Proxy:
        total = self.create_proxy("call_function", aggregate, (x,), {})
        total.node.meta["norm"] = norm
        return total

    def call_module(self, module: nn.Module, forward: Any, arguments: Any, keywords: Any) -> Any:
        if not isinstance(module, MessagePassing):
            return super().call_module(module, forward, arguments, keywords)
        name = self.path_of_module(module).removeprefix("model.")
        self._layer = f"{name} ({type(module).__name__})"
        given = dict(zip(("x", "edge_index", *range(len(arguments))), arguments, strict=False)) | keywords
        x, edges, output = given.pop("x", None), given.pop("edge_index", None), None
        if (
            isinstance(edges, fx.Proxy)
            and edges.node.target == "edge_index"
            and all(each is None for each in given.values())
        ):
            output = lowered(module, x, self._aggregate)
        if output is None:
            output = super().call_module(module, forward, arguments, keywords)
        source = x[0] if isinstance(x, tuple | list) else x
        self.calls.append(Call(self._layer, getattr(source, "node", None), output.node))
        self._layer = ""
        return output


def trace(model: nn.Module) -> Trace:
    """fx freezes `training`, so this is the pass of the mode that the model is in."""
    tracer, root = _Tracer(), Root(model)
    advice = "Keep Python's control flow off the values and sizes of `x` and `edge_index` outside the layers."
    with blaming("tracing the model with torch.fx", advice):
        traced = Trace(root, list(tracer.trace(root).nodes), tracer.calls)
    if not isinstance(traced.nodes[-1].args[0], fx.Node):
        raise refusal("its forward", "does not return one tensor", "Return the logits alone.")
    for user in traced.edges.users:
        if not is_leaf(user):
            advice = "Pass it to message-passing layers as it comes, and do the rest in an earlier stage."
            raise refusal(user.meta["place"], "computes with `edge_index` outside a layer", advice)
    return traced

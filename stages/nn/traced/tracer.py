"""Record a model's forward pass with torch.fx, with its message-passing layers as leaves."""

import inspect
import operator
import re
import traceback
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.proxy import Attribute
from torch_geometric.nn import GCNConv, MessagePassing

from outcrop.stages.nn.traced.refusal import blaming, model_line, refusal
from outcrop.stages.nn.traced.sum_layers import lowered
from outcrop.stages.runtime.program.op import Norm

AUGMENTED = ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor")  # +=, -= and so on
CASTS = ("float", "to", "type_as", "contiguous", "flatten", "squeeze")  # they leave a float32 vector as it is


def aggregate(x: Tensor, edge_weight: Tensor | None) -> Tensor:
    """The target of the nodes that stand for Â·x, with Â normalised as their `meta["norm"]` says."""
    raise AssertionError("a schedule runs this")


class Root(nn.Module):
    """Calls the model as a recipe does: with `edge_weight` if it takes that and the graph is `weighted`."""

    def __init__(self, model: nn.Module, weighted: bool) -> None:
        super().__init__()
        others = dict(list(inspect.signature(model.forward).parameters.items())[2:])
        self.model, self.weighted = model, weighted and "edge_weight" in others
        if not weighted and "edge_weight" in others and others["edge_weight"].default is inspect.Parameter.empty:
            advice = "Name their column in `edges.weight`, or give the argument the default None."
            raise refusal("its forward", "needs `edge_weight`, and the graph has no weights", advice)
        for name, other in others.items() if weighted and not self.weighted else ():
            if re.fullmatch(r"(edge_?|e_?)?(w|weights?)", name) and other.default in (None, other.empty):
                advice = "Call it `edge_weight`, or leave the graph's weights out with `edges.weight: false`."
                raise refusal("its forward", f"takes `{name}`, which would not get the graph's weights", advice)

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor) -> Any:
        return self.model(x, edge_index, edge_weight=edge_weight) if self.weighted else self.model(x, edge_index)


@dataclass(frozen=True)
class Call:
    """One call of a message-passing layer."""

    name: str
    source: Any
    output: Any


@dataclass(frozen=True)
class Trace:
    """`nodes` are the three arguments, the operations in running order, and the return statement.

    A node's `meta` can have these:
        place      where it is, in the user's words
        inside     it is part of a call of a message-passing layer
        layer      the name of that layer, for an op that reads along edges
        by_edge    it is `edge_weight`, or is computed from that outside the layers
        no_grad    it ran under `torch.no_grad`
        transient  its tensor is changed in place, so it is never stored
        writes     it is a leaf that changes one of its arguments
    """

    root: Root
    nodes: list[fx.Node]
    calls: list[Call]
    output: fx.Node

    @property
    def features(self) -> fx.Node:
        return self.nodes[0]

    @property
    def edges(self) -> fx.Node:
        return self.nodes[1]

    @property
    def weights(self) -> fx.Node:
        return self.nodes[2]

    @property
    def operations(self) -> list[fx.Node]:
        return self.nodes[3:-1]


def is_leaf(node: fx.Node) -> bool:
    return node.op == "call_module" and "layer" in node.meta


def reads_weights(node: fx.Node) -> bool:
    return any(each.meta["by_edge"] for each in node.all_input_nodes)


class _Proxy(fx.Proxy):
    """Records `h += y` and `h[i] = y` as they are. fx's own proxy turns the first into `h = h + y`."""

    def _record(self, function: Any, *arguments: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", function, (self, *arguments), {})

    __setitem__ = partialmethod(_record, operator.setitem)

    def __getattr__(self, name: str) -> Attribute:
        return _Attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            place = model_line(traceback.extract_stack()) or "its forward"
            raise refusal(place, "assigns to a tensor's `.data`", "Compute a new tensor instead.")
        super().__setattr__(name, value)


for _name in AUGMENTED:
    setattr(_Proxy, f"__{_name}__", partialmethod(_Proxy._record, getattr(operator, _name)))


class _Attribute(_Proxy, Attribute):
    pass


def _is_argument(value: Any, name: str) -> bool:
    return type(value) is _Proxy and value.node.op == "placeholder" and value.node.target == name


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._layer = ""

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, MessagePassing) or super().is_leaf_module(module, name)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **named: Any) -> fx.Proxy:
        if kind == "call_method" and _is_argument(args[0], "edge_weight"):
            flattens = target in ("view", "reshape") and [repr(each) for each in args[1:]] == ["-1"]
            if flattens or target in CASTS:  # the probe notices a cast that does change the weights
                return args[0]
        return super().create_proxy(kind, target, args, kwargs, *rest, **named)

    def create_node(self, *arguments: Any, **keywords: Any) -> fx.Node:
        node, frames = super().create_node(*arguments, **keywords), traceback.extract_stack()
        start = max(index for index, frame in enumerate(frames) if frame.name == "trace" and frame.filename == __file__)
        line = model_line(frames[start:]) or "its forward"
        node.meta["place"] = f"layer {self._layer} at {line}" if self._layer else line
        if self._layer and (node.target is aggregate or (node.op == "call_module" and self._is_layer(node.target))):
            node.meta["layer"] = self._layer
        by_edge = node.target == "edge_weight" if node.op == "placeholder" else reads_weights(node)
        node.meta["by_edge"] = by_edge and "layer" not in node.meta
        node.meta |= {"inside": bool(self._layer), "no_grad": not torch.is_grad_enabled()}
        return node

    def _is_layer(self, name: Any) -> bool:
        return isinstance(self.root.get_submodule(name), MessagePassing)

    def _aggregate(self, x: Any, weights: Any, norm: Norm) -> fx.Proxy:
        total = self.create_proxy("call_function", aggregate, (x, weights), {})
        total.node.meta["norm"] = norm
        return total

    def call_module(self, module: nn.Module, forward: Any, arguments: Any, keywords: Any) -> Any:
        if not isinstance(module, MessagePassing):
            return super().call_module(module, forward, arguments, keywords)
        name = self.path_of_module(module).removeprefix("model.")
        self._layer = f"{name} ({type(module).__name__})"
        given = inspect.signature(module.forward).bind(*arguments, **keywords).arguments
        x, output = given.pop(next(iter(given))), None
        edges, weights = given.pop("edge_index", None), given.pop("edge_weight", None)
        if _is_argument(edges, "edge_index") and all(each is None for each in given.values()):
            if weights is None or _is_argument(weights, "edge_weight"):
                output = lowered(module, x, weights, self._aggregate)
            elif type(module) is GCNConv and module.normalize:
                raise computed_weights(f"layer {self._layer}")
        if output is None:
            output = super().call_module(module, forward, arguments, keywords)
        source = x[0] if isinstance(x, tuple | list) else x
        self.calls.append(Call(self._layer, getattr(source, "node", None), output.node))
        self._layer = ""
        return output


def computed_weights(place: str) -> Exception:
    advice = "Pass `edge_weight` to it as it comes, and change the weights in the file of edges."
    return refusal(place, "sums over the stored weights of the edges, and is given others", advice)


def trace(root: Root) -> Trace:
    """fx freezes `training`, so this is the pass of the mode that the model is in."""
    tracer = _Tracer()
    advice = "Keep Python's control flow off the values and sizes of its arguments outside the layers."
    with blaming("tracing the model with torch.fx", advice):
        nodes = list(tracer.trace(root).nodes)
    if not isinstance(output := nodes[-1].args[0], fx.Node):
        raise refusal("its forward", "does not return one tensor", "Return the logits alone.")
    traced = Trace(root, nodes, tracer.calls, output)
    for user in traced.edges.users:
        if not is_leaf(user):
            advice = "Pass it to message-passing layers as it comes, and do the rest in an earlier stage."
            raise refusal(user.meta["place"], "computes with `edge_index` outside a layer", advice)
    return traced

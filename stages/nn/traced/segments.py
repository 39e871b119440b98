"""Cut a trace into segments, and run one.

A segment makes one stored activation from others. It is an aggregation, or row-wise operations, which may start with
one message-passing layer. What lies inside a segment is never stored: backward computes it again.
"""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any

from torch import Tensor, fx
from torch.utils._pytree import tree_map_only

from outcrop.stages.nn.traced.refusal import refusal
from outcrop.stages.nn.traced.tracer import Trace, aggregate, is_leaf
from outcrop.stages.nn.traced.whole_graph import Rows

Edges = tuple[Tensor, Tensor | None]  # `edge_index` and `edge_weight`


@dataclass(frozen=True)
class Value:
    """What a node gave on the probe graph."""

    from_features: bool
    row_shape: tuple[int, ...] | None  # if it is float32 with a row for each node, and so can be stored
    density: float
    trained: bool  # it depends on a trained weight
    dropouts: range  # its sites
    norms: range


def _sees_edges(node: fx.Node) -> bool:
    return is_leaf(node) or node.meta["by_edge"]


def run_node(trace: Trace, node: fx.Node, values: dict[fx.Node, Any], rows: Rows, dropping: bool) -> Any:
    arguments, keywords = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    target: Any = node.target
    if node.op == "get_attr":
        return reduce(getattr, target.split("."), trace.root)
    if node.op == "call_module":
        target = trace.root.get_submodule(target)
    elif node.op == "call_method":
        target, arguments = getattr(arguments[0], target), arguments[1:]
    rows.edges = values[trace.edges] if _sees_edges(node) else None
    with rows if dropping else nullcontext():
        return rows.call(target, *arguments, **keywords)


@dataclass(eq=False)
class Segment:
    trace: Trace
    values: dict[fx.Node, Value]
    root: fx.Node
    nodes: list[fx.Node] = field(default_factory=list)  # in running order, ending with the root

    @cached_property
    def inputs(self) -> list[fx.Node]:
        used = dict.fromkeys(each for node in self.nodes for each in node.all_input_nodes)
        return [node for node in used if node not in self.nodes and node not in (self.trace.edges, self.trace.weights)]

    @cached_property
    def leaves(self) -> list[fx.Node]:
        return list(filter(is_leaf, self.nodes))

    @property
    def crosses(self) -> bool:
        return bool(self.leaves) or self.root.target is aggregate

    @property
    def norms(self) -> list[int]:
        return [site for node in self.nodes for site in self.values[node].norms]

    @cached_property
    def _dead(self) -> dict[fx.Node, list[fx.Node]]:
        """Map each node to the values that it is the last to use."""
        last = {each: node for node in self.nodes for each in node.all_input_nodes}
        return {node: [each for each in node.all_input_nodes if last[each] is node] for node in self.nodes}

    def evaluate(self, inputs: Sequence[Tensor], rows: Rows, edges: Edges | None = None) -> Tensor:
        """With `edges`, the inputs have a subgraph's rows. The layer sees all of those, and what follows it only the
        own rows.
        """
        names, own = rows.names, slice(rows.own if edges is not None else None)
        whole = {
            node: x.view(len(x), *self.values[node].row_shape or ())
            for node, x in zip(self.inputs, inputs, strict=True)
        }
        # Copies, in case an operation writes to its input only for values that the probe lacks.
        values: dict[fx.Node, Any] = {
            node: x[own].clone() for node, x in whole.items() if any(not is_leaf(user) for user in node.users)
        }
        values |= zip((self.trace.edges, self.trace.weights), edges or (), strict=False)
        for node in self.nodes:
            value, leaf = self.values[node], is_leaf(node)
            rows.dropouts, rows.norms = value.dropouts.start, value.norms.start
            rows.names = names if _sees_edges(node) or names is None else names[own]
            given = values | whole if leaf else values
            if node.meta.get("writes"):
                given = tree_map_only(Tensor, Tensor.clone, given)
            result = run_node(self.trace, node, given, rows, bool(value.dropouts))
            values[node] = result[own] if leaf else result
            if rows.watch and not node.meta["by_edge"]:
                rows.watch(node, values[node])
            for each in self._dead[node]:
                values.pop(each, None)
        return values[self.root].reshape(len(values[self.root]), -1)


def _stored_inputs(node: fx.Node, values: dict[fx.Node, Value]) -> list[fx.Node]:
    """Return what an op that reads along edges reads from other nodes."""
    inputs = [each for each in node.all_input_nodes if values[each].from_features]
    if not inputs or any(values[each].row_shape is None for each in (node, *inputs)):
        cause = "takes or returns something other than float32 rows of nodes, computed from `x`"
        raise refusal(node.meta["place"], cause, "Give it features and `edge_index`, and take one tensor from it.")
    return inputs


def _assign(trace: Trace, values: dict[fx.Node, Value], stored: Collection[fx.Node]) -> list[Segment]:
    """Rows that two segments need are stored too. Anything else that they share is computed by each."""
    owners: dict[fx.Node, list[Segment]] = {}
    segments = []
    for node in reversed(trace.operations):
        owners[node] = list(dict.fromkeys(owner for user in node.users for owner in owners.get(user, ())))
        if node is trace.output or (
            owners[node] and values[node].row_shape is not None and (node in stored or owners[node][1:])
        ):
            segments.append(segment := Segment(trace, values, node))
            owners[node] = [segment]
        for owner in owners[node]:
            owner.nodes.insert(0, node)
    return segments[::-1]


def cut(trace: Trace, values: dict[fx.Node, Value], wanted: Collection[fx.Node]) -> list[Segment]:
    """Return the segments in running order. Each of `wanted` is the root of one."""
    stored = set(wanted)
    for node in trace.operations:
        if node.meta["by_edge"] and values[node].from_features:
            advice = "Pass it to message-passing layers, as it comes or after operations on each edge by itself."
            raise refusal(node.meta["place"], "combines `edge_weight` with `x` outside a layer", advice)
        if "layer" in node.meta:
            stored.update(_stored_inputs(node, values), [node] * (node.target is aggregate))
        elif values[node].norms:  # its sums then cost no second run of what comes before
            stored.update(node.all_input_nodes)
    while True:
        segments = _assign(trace, values, stored)
        # What follows a layer stays with it only if it reads nothing that the layer does not.
        apart = {
            leaf
            for each in segments
            for leaf in each.leaves
            if each.leaves[1:] or not set(each.inputs) <= set(leaf.all_input_nodes)
        }
        if apart <= stored:
            return segments
        stored |= apart

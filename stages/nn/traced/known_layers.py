"""PyG's layers that have a kernel for all that they do. Each function returns a layer's output from that, or None."""

from collections.abc import Mapping
from typing import Any

import torch
from torch_geometric.nn import GATConv, MeanAggregation, SumAggregation

from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.nn.recording.equivalents import RELATIONAL
from outcrop.stages.nn.rules.translator import LayerCall
from outcrop.stages.nn.traced.fused import NeighbourAttention, RelationSum
from outcrop.stages.nn.tracing.locality import call
from outcrop.stages.nn.tracing.opaque import Opaque
from outcrop.stages.nn.tracing.sources import Ends, Given, Weight
from outcrop.stages.nn.tracing.value import Domain, Form, Pieces, Value
from outcrop.stages.runtime.program.op import Norm

NORMS: dict[type, Norm] = {SumAggregation: "sum", MeanAggregation: "mean"}


def _is_plain(conv: Any) -> bool:
    """Tell whether its messages go the usual way, with no hook on what runs inside it."""
    hooks = [hooks for each in conv.modules() for name, hooks in vars(each).items() if "forward_" in name and hooks]
    inner = [each for each in hooks if each is not conv._forward_hooks and each is not conv._forward_pre_hooks]
    return conv.flow == "source_to_target" and not inner


def _edges(index: Any) -> Domain | None:
    """Return the edges, if this is the `edge_index` of a type as the graph has it."""
    edges = index.domains[0].whole if isinstance(index, Pieces) and index.domains else None
    usual = edges and edges.on_edges and index == (Ends.of(Form(edges, (2, 1), torch.int64, 1), "source", "target"),)
    return edges if usual else None


def _ends(x: Any, edges: Domain) -> list[Value]:
    """Return the rows of the sources and of the targets, if there are both."""
    pair = x if type(x) is tuple else (x, x)
    found = [each[0] for each in pair if isinstance(each, Pieces) and each.on_nodes and each.form.is_matrix]
    return found if [each.domain for each in found] == [edges.nodes("source"), edges.nodes()] else []


def _weights(state: Mapping[str, Any]) -> dict[str, Value]:
    """Return a layer's tensors, if all are the model's own and none has a row for each node."""
    found = {name: each[0] for name, each in state.items() if isinstance(each, Pieces) and not each.domains}
    return found if len(found) == len(state) and all(isinstance(each, Weight) for each in found.values()) else {}


def attention(found: LayerCall) -> Value | None:
    conv: Any = found.layer.module
    if type(conv) is not GATConv or type(conv.aggr_module) is not SumAggregation or not _is_plain(conv):
        return None
    edges, weights = _edges(found.arguments.get("edge_index")), _weights(found.state)
    matrices = ("lin.weight",) * 2 if conv.lin is not None else ("lin_src.weight", "lin_dst.weight")
    usual = conv.negative_slope == 0.2 and conv.dropout < 1 and found.arguments.keys() == {"x", "edge_index"}
    if not (usual and edges and weights.keys() - {"bias"} == {*matrices, "att_src", "att_dst"}):
        return None
    if not (ends := _ends(found.arguments["x"], edges)) or (conv.add_self_loops and edges.is_bipartite):
        return None
    inputs = ends[0], weights[matrices[0]], weights["att_src"], weights["att_dst"]
    shared = ends[0] == ends[1] and matrices[0] == matrices[1]
    own = () if shared else (call("linear", ends[1], weights[matrices[1]]),)
    rate = conv.dropout * conv.training
    attended = NeighbourAttention(
        inputs + own, found.output.form, edges, conv.add_self_loops, rate, found.stream * bool(rate)
    )
    return call("add", attended, weights["bias"]) if "bias" in weights else attended


def relational(value: Opaque, graph: GraphFacts) -> Value | None:
    conv: Any = value.layer.module
    given, weights = value.arguments, _weights(value.state)
    if type(conv) not in RELATIONAL or not _is_plain(conv) or not (norm := NORMS.get(type(conv.aggr_module))):
        return None
    if not (edges := _edges(given.get("edge_index"))) or not (ends := _ends(given.get("x"), edges)):
        return None
    stored = given.get("edge_type") == (Given((), Form(edges, (1,), torch.int64), "edge_types"),)
    if not (stored and weights and conv.num_relations >= graph.relations):
        return None
    matrices = (weights[name] for name in ("weight", "comp") if name in weights)
    total: Value = RelationSum((ends[0], *matrices), value.form, edges, norm)
    total = call("add", total, call("matmul", ends[1], weights["root"])) if "root" in weights else total
    return call("add", total, weights["bias"]) if "bias" in weights else total

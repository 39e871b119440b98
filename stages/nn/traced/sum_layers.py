"""Lower PyG's layers that only sum over in-neighbours to an aggregation and products, so they take the slab schedule.

This also gives `GCNConv` the whole graph's degrees. A subclass is never lowered, and the probe checks the rest.
"""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.fx import Proxy
from torch_geometric.nn import GCNConv, GINConv, GraphConv, SAGEConv, aggr

from outcrop.stages.runtime.program.op import Norm

Summing = Callable[[Any, Any, Norm], Any]  # takes x, the edges' weights or None, and the norm
NORMS: dict[type, Norm] = {aggr.SumAggregation: "sum", aggr.MeanAggregation: "mean"}


def _product(linear: Any, shape: Any, x: Any, weights: Any, norm: Norm, aggregate: Summing) -> Any:
    """Return linear(Â·x), aggregating on the narrower side."""
    if shape[1] <= shape[0]:
        return linear(aggregate(x, weights, norm))
    total = aggregate(F.linear(x, linear.weight), weights, norm)
    return total if linear.bias is None else total + linear.bias


def lowered(layer: Any, x: Any, weights: Any, aggregate: Summing) -> Any:
    """Trace the layer's ops on x, or return None if it must run as it is."""
    norm, kind = NORMS.get(type(layer.aggr_module)), type(layer)
    if not norm or not isinstance(x, Proxy) or layer.flow != "source_to_target" or layer._forward_hooks:
        return None

    def product(linear: nn.Module, source: Any, norm: Norm) -> Any:
        weight = linear._parameters["weight"]  # as an attribute, it would be traced
        assert weight is not None
        return _product(linear, weight.shape, source, weights, norm, aggregate)

    if kind is GCNConv and (norm == "sum" or not layer.normalize):
        loops: Norm = "improved" if layer.improved and weights is not None else "gcn"  # PyG heeds it only with weights
        out = product(layer.lin, x, (loops if layer.add_self_loops else "symmetric") if layer.normalize else norm)
        return out if layer.bias is None else out + layer.bias
    if kind is SAGEConv:
        out = product(layer.lin_l, layer.lin(x).relu() if layer.project else x, norm)
        out = out + layer.lin_r(x) if layer.root_weight else out
        return F.normalize(out, p=2.0, dim=-1) if layer.normalize else out
    if kind is GraphConv:
        return product(layer.lin_rel, x, norm) + layer.lin_root(x)
    if kind is GINConv:
        return layer.nn(aggregate(x, None, norm) + (1 + layer.eps) * x)
    return None

"""Other ways to write the `forward` of some of PyG's layers. They compute the same, in a form that streams well.

The check on a probe holds them against the layers themselves.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import FastRGCNConv, HGTConv, RGCNConv
from torch_geometric.typing import EdgeType

RELATIONAL = RGCNConv, FastRGCNConv

ByType = dict[str, Tensor]


def _attended(scored: list[tuple[Tensor, Tensor, Tensor]], like: Tensor) -> Tensor:
    """Return Σ softmax(scores)·values, where the softmax is over all the edges into a node, of whatever type.

    Each edge type gives its targets (E), scores (E, H) and values (E, H, D). The result is `like` (N, H, D).
    """
    nodes, heads, width = like.shape
    tops = (
        like.new_full((nodes, heads), -math.inf).scatter_reduce(
            0, targets[:, None].expand_as(scores), scores.detach(), "amax"
        )
        for targets, scores, _ in scored
    )
    top, sums = reduce(torch.maximum, tops), []
    for targets, scores, values in scored:
        shares = (scores - top.index_select(0, targets)).exp()
        messages = torch.cat([(values * shares[..., None]).flatten(1), shares], 1)
        sums.append(like.new_zeros(nodes, heads * (width + 1)).index_add(0, targets, messages))
    weighted, total = reduce(torch.add, sums).split([heads * width, heads], 1)
    return weighted.reshape(like.shape) / (total[..., None] + 1e-16)


def _by_edge_type(conv: Any, x_dict: ByType, edge_index_dict: dict[EdgeType, Tensor]) -> ByType:
    """`HGTConv` puts the nodes of all types into one matrix. This keeps them apart."""
    heads, width = conv.heads, conv.out_channels // conv.heads
    projected = {
        name: [part.reshape(-1, heads, width) for part in rows.tensor_split(3, 1)]
        for name, rows in conv.kqv_lin(x_dict).items()
    }
    scored: dict[str, list[Any]] = {name: [] for name in projected if name in conv.dst_node_types}
    for edge_type, (sources, targets) in edge_index_dict.items():
        (keys, _, values), queries = projected[edge_type[0]], projected[edge_type[2]][1]
        own = slice(conv.edge_types_map[edge_type], None, len(conv.edge_types))
        keys, values = (
            torch.einsum("nhd,hde->nhe", rows, matrices.weight[own]).contiguous().index_select(0, sources)
            for rows, matrices in ((keys, conv.k_rel), (values, conv.v_rel))
        )
        scale = conv.p_rel["__".join(edge_type)] / math.sqrt(width)
        scored[edge_type[2]].append((targets, (queries.index_select(0, targets) * keys).sum(2) * scale, values))
    sums = {
        name: _attended(each, projected[name][1]) if each else torch.zeros_like(projected[name][1])
        for name, each in scored.items()
    }
    found: ByType = conv.out_lin({name: nn.functional.gelu(each.flatten(1)) for name, each in sums.items()})
    for name, out in found.items():
        if out.size(-1) == x_dict[name].size(-1):
            share = conv.skip[name].sigmoid()
            found[name] = share * out + (1 - share) * x_dict[name]
    return found


def _in_its_order(conv: Any, x_dict: ByType, edge_index_dict: dict[EdgeType, Tensor]) -> Any:
    """`HGTConv` silently mixes up its weights unless the edge types come in the order of its metadata."""
    ordered = sorted(edge_index_dict, key=conv.edge_types_map.__getitem__)
    return HGTConv.forward(conv, x_dict, {each: edge_index_dict[each] for each in ordered})


def forwards(model: nn.Module, original: bool) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
    """Yield the layers that get another `forward`, each with that. An `original` one runs PyG's own code."""
    for module in model.modules():
        if isinstance(module, HGTConv) and type(module).forward is HGTConv.forward:
            yield module, partial(_in_its_order if original else _by_edge_type, module)

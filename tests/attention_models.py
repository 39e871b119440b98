"""Attention as PyG has it and as users write it: that which has a fused kernel, and near misses that have none."""

import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch_geometric import utils

W = 6


def heads(rows):
    return rows.view(len(rows), 2, -1)


def softmax(scores, targets, nodes):
    return utils.softmax(scores, targets, num_nodes=nodes)


def unshifted(scores, targets, nodes, eps=None):
    totals = utils.scatter(weights := scores.exp(), targets, 0, nodes)
    return weights / (totals + eps if eps else totals)[targets]


class ByHand(nn.Module):
    """`score` takes the layer, the queries and the keys. Those are narrower than the values."""

    def __init__(self, score, edges=lambda index, nodes: index, normalise=softmax, message=lambda x: x, end=1):
        super().__init__()
        self.q, self.k, self.v, self.one = (
            nn.Linear(W, 4),
            nn.Linear(W, 4),
            nn.Linear(W, W),
            nn.Linear(4, 1, bias=False),
        )
        self.a, self.heat = nn.Parameter(torch.randn(2, 2)), nn.Parameter(torch.tensor(0.7))
        self.score, self.edges, self.normalise, self.message, self.end = score, edges, normalise, message, end

    def forward(self, x, edge_index):
        sources, targets = ends = self.edges(edge_index, len(x))
        scores = self.score(self, heads(self.q(x))[targets], heads(self.k(x).relu())[sources])
        shares = self.normalise(scores, ends[self.end], len(x))
        return utils.scatter(shares[..., None] * self.message(heads(self.v(x))[sources]), targets, 0, len(x)).flatten(1)


class Paired(nn.Module):
    """Its sources and its targets have different rows."""

    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, edge_index):
        return self.conv((x, x[:, :3].sin()), edge_index)


class Inspected(nn.Module):
    """It uses the shares too, so its queries and keys get gradients for more rows than its values do."""

    def __init__(self):
        super().__init__()
        self.conv = gnn.TransformerConv(W, W)

    def forward(self, x, edge_index):
        rows, ((sources, _), shares) = self.conv(x, edge_index, return_attention_weights=True)
        return rows + utils.scatter(shares.square(), sources, 0, len(x))


class Maxima(nn.Module):
    """The gradient of a maximum is added to one that all rows have."""

    def __init__(self):
        super().__init__()
        self.lin, self.maximum = nn.Linear(W, W), gnn.SimpleConv("max")

    def forward(self, x, edge_index):
        return self.maximum(x := x.relu(), edge_index) + self.maximum(self.lin(x).relu(), edge_index) + x.mean(0)


def dot(layer, q, k):
    return (q * k).sum(2)


def hooked():
    (conv := gnn.GATv2Conv(W, W)).register_message_forward_hook(lambda layer, inputs, message: message.sin())
    return conv


FUSED = {
    "GATv2Conv": lambda: [
        gnn.GATv2Conv(W, 3, heads=2, residual=True),
        gnn.GATv2Conv(W, W, heads=3, concat=False, share_weights=True, negative_slope=1.5, bias=False),
        Paired(gnn.GATv2Conv((W, 3), W, add_self_loops=False)),
    ],
    "TransformerConv": lambda: [
        gnn.TransformerConv(W, 2, heads=3, beta=True),
        Paired(gnn.TransformerConv((W, 3), W, heads=2, concat=False, root_weight=False)),
        gnn.GATConv(W, 3, heads=2, negative_slope=0.1),
    ],
    "by hand": lambda: [
        ByHand(lambda m, q, k: (k * (q * 0.5)).sum(-1) / m.heat, lambda e, n: utils.add_self_loops(e, num_nodes=n)[0]),
        ByHand(lambda m, q, k: (m.a * (q + k).relu()).sum(2), lambda e, n: utils.remove_self_loops(e)[0], unshifted),
        ByHand(lambda m, q, k: m.one(F.leaky_relu(q + k).flatten(1))),
    ],
}
UNFUSED = {
    "other scores": lambda: [
        ByHand(lambda m, q, k: (q * k).sum(1)),
        ByHand(lambda m, q, k: (q * k[:, :1]).sum(2)),
        ByHand(lambda m, q, k: (m.a * F.leaky_relu(q - k)).sum(2)),
        ByHand(lambda m, q, k: dot(m, k, k)),
    ],
    "other sums": lambda: [
        ByHand(dot, end=0),
        ByHand(dot, normalise=lambda *given: unshifted(*given, eps=1e-16)),
        ByHand(dot, lambda e, n: e[:, e[0] < e[1]]),
        hooked(),
    ],
}


class Stack(nn.Module):
    def __init__(self, features, classes, convs):
        super().__init__()
        self.first, self.convs, self.last = nn.Linear(features, W), nn.ModuleList(convs), nn.Linear(W, classes)

    def forward(self, x, edge_index):
        x = self.first(x)
        for conv in self.convs:
            x = x + conv(x, edge_index).tanh()
        return self.last(x)

"""Models as users write them. Recipes in the tests find this module as an installed one."""

from itertools import pairwise

import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch_geometric.utils import degree


class EdgeMlp(gnn.MessagePassing):
    """Batch norm and dropout inside the layer, over edges and over nodes."""

    def __init__(self, inward, outward):
        super().__init__(aggr="mean")
        self.before = nn.Linear(inward, outward)
        self.edge = nn.Sequential(nn.Linear(2 * outward, outward), nn.BatchNorm1d(outward), nn.Tanh(), nn.Dropout(0.2))
        self.after = nn.Sequential(nn.BatchNorm1d(outward, momentum=None), nn.Dropout(0.1))

    def forward(self, x, edge_index):
        x = F.dropout(self.before(x), 0.1, self.training)
        return self.after(self.propagate(edge_index, x=x) + x)

    def message(self, x_i, x_j):
        return self.edge(torch.cat([x_i, x_j - x_i], 1))


class Gated(gnn.MessagePassing):
    def __init__(self, inward, outward, **options):
        super().__init__(aggr="mean", **options)
        self.lin = nn.Linear(inward, outward)

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=self.lin(x))

    def message(self, x_i, x_j):
        return x_j * torch.sigmoid((x_i * x_j).mean(1, keepdim=True))


class OwnDegrees(Gated):
    def forward(self, x, edge_index):
        return super().forward(x / (1 + degree(edge_index[1], len(x)))[:, None], edge_index)


class Squashed(gnn.GATv2Conv):
    """No fused kernel has its message."""

    def message(self, x_j, alpha):
        return (x_j * alpha[..., None]).tanh()


class SquashedGat(gnn.GATConv):
    def message(self, x_j, alpha):
        return (x_j * alpha[..., None]).tanh()


LAYERS = {
    "gcn": gnn.GCNConv,
    "gcn without loops": lambda a, b: gnn.GCNConv(a, b, add_self_loops=False, bias=False, cached=True),
    "sage": lambda a, b: gnn.SAGEConv(-1, b, project=False, normalize=True),
    "sage max": lambda a, b: gnn.SAGEConv(a, b, aggr="max"),
    "gatv2": lambda a, b: gnn.GATv2Conv(a, b // 2, heads=2, dropout=0.2),
    "squashed": lambda a, b: Squashed(a, b // 2, heads=2, dropout=0.2),
    "transformer": lambda a, b: gnn.TransformerConv(a, b // 2, heads=2, dropout=0.2, beta=True),
    "gin": lambda a, b: gnn.GINConv(gnn.MLP([a, b, b], dropout=0.2), train_eps=True),
    "graph": lambda a, b: gnn.GraphConv(a, b, aggr="mean"),
    "gated": Gated,
    "edge mlp": EdgeMlp,
    "two hops": lambda a, b: gnn.TAGConv(a, b, K=2),
    "reversed": lambda a, b: Gated(a, b, flow="target_to_source"),
    "own degrees": OwnDegrees,
}


class Net(nn.Module):
    def __init__(self, features, classes, layers, hidden=16, norm=False, jump=None, dropout=0.0):
        super().__init__()
        widths = [features] + [hidden] * len(layers)
        self.convs = nn.ModuleList(LAYERS[name](a, b) for name, a, b in zip(layers, widths, widths[1:], strict=False))
        self.norms = nn.ModuleList(gnn.BatchNorm(hidden) if norm else nn.Identity() for _ in layers)
        self.jump = jump and gnn.JumpingKnowledge(jump, hidden, len(layers))
        self.head = nn.Linear(hidden * (len(layers) if jump == "cat" else 1), classes)
        self.unused, self.dropout = nn.Linear(2, 2), dropout

    def forward(self, x, edge_index, edge_weight=None):
        outputs = []
        for conv, norm in zip(self.convs, self.norms, strict=True):
            h = F.dropout(F.elu(norm(conv(x, edge_index)), inplace=True), self.dropout, self.training)
            x = x + h if outputs else h
            outputs.append(x)
        return self.head(self.jump(outputs) if self.jump else x)


class Plain(nn.Module):
    """Its layers take the general regather schedule."""

    def __init__(self, widths):
        super().__init__()
        self.convs = nn.ModuleList(SquashedGat(a, b) for a, b in pairwise(widths))

    def forward(self, x, edge_index):
        for conv in self.convs[:-1]:
            x = conv(x, edge_index).relu()
        return self.convs[-1](x, edge_index)


class Branches(nn.Module):
    """A layer called twice, one with two inputs, tied and frozen weights, and a path taken only in training."""

    def __init__(self, features, classes):
        super().__init__()
        self.first, self.frozen = nn.Linear(features, 8), nn.Linear(features, 8).requires_grad_(False)
        self.conv, self.both = gnn.GATConv(8, 8), gnn.TransformerConv((8, 8), 8)
        self.again, self.head = self.conv, nn.Linear(8, classes)
        self.register_buffer("shift", torch.full((8,), 0.5), persistent=False)

    def forward(self, x, edge_index):
        h, fixed = self.first(x).tanh(), self.frozen(x)
        a = self.conv(h, edge_index) + self.again(h * self.shift, edge_index)
        left, right = self.both((fixed, a), edge_index).chunk(2, dim=1)
        h = torch.cat([right, left], 1).view(x.size(0), 2, 4).softmax(2).flatten(1) + h
        return self.head(h * 2 if self.training else h)


class Faulty(nn.Module):
    def __init__(self, features, classes, fault):
        super().__init__()
        self.conv, self.fault = gnn.GCNConv(features, classes), fault
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, edge_index):
        h = self.conv(x, edge_index)
        if self.fault == "branch" and h.sum() > 0:  # branch
            h = -h
        if self.fault == "counted":
            self.calls.add_(1)
        if self.fault == "remembered":
            h, self.last = h + getattr(self, "last", 0), h.detach()
        return h.mean(0, keepdim=True) if self.fault == "pooled" else h


class Squeezed(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.conv, self.head = gnn.GATv2Conv(features, 8), nn.Linear(8, 1)

    def forward(self, x, edge_index):
        return self.head(self.conv(x, edge_index).relu()).squeeze(-1)

"""Models as a user would write them from PyG's layers."""

from functools import partial
from itertools import pairwise

import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn

HIDDEN, DROPOUT = 256, 0.5


class Stack(nn.Module):
    """Three layers, as the named models of the benchmarks have."""

    def __init__(self, kind, features, classes):
        super().__init__()
        self.convs = nn.ModuleList()
        for inward, outward in pairwise([features, HIDDEN, HIDDEN, classes]):
            if kind != "gat":
                self.convs.append({"gcn": gnn.GCNConv, "sage": gnn.SAGEConv}[kind](inward, outward))
            elif outward == HIDDEN:
                self.convs.append(gnn.GATConv(inward, outward // 4, heads=4, dropout=DROPOUT))
            else:
                self.convs.append(gnn.GATConv(inward, outward, heads=4, concat=False, dropout=DROPOUT))

    def forward(self, x, edge_index):
        for conv in self.convs[:-1]:
            x = F.dropout(conv(x, edge_index).relu(), DROPOUT, self.training)
        return self.convs[-1](x, edge_index)


class Squashed(gnn.GATv2Conv):
    """No fused kernel has its message, so it takes the general regather schedule."""

    def message(self, x_j, alpha):
        return (x_j * alpha[..., None]).tanh()


class Difference(gnn.MessagePassing):
    def __init__(self, inward, outward):
        super().__init__(aggr="mean")
        self.lin = nn.Linear(inward, outward)

    def forward(self, x, edge_index):
        x = self.lin(x)
        return x + self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return (x_j - x_i).tanh()


def attending(kind, inward, outward, last):
    """Four heads, which the last layer averages."""
    return kind(inward, outward if last else outward // 4, heads=4, concat=not last)


MESSAGES = {
    "gatv2": partial(attending, gnn.GATv2Conv),
    "transformer": partial(attending, gnn.TransformerConv),
    "difference": lambda inward, outward, last: Difference(inward, outward),
    "squashed": lambda inward, outward, last: Squashed(inward, outward),
}


class Messages(nn.Module):
    """Three layers whose messages depend on both ends of an edge."""

    def __init__(self, kind, features, classes, hidden=128):
        super().__init__()
        widths = enumerate(pairwise([features, hidden, hidden, classes]))
        self.convs = nn.ModuleList(MESSAGES[kind](inward, outward, at == 2) for at, (inward, outward) in widths)

    def forward(self, x, edge_index):
        for conv in self.convs[:-1]:
            x = conv(x, edge_index).relu()
        return self.convs[-1](x, edge_index)


class Appnp(nn.Module):
    """The model of PyG's citation benchmark, with its width of 64."""

    def __init__(self, features, classes, normalize=True):
        super().__init__()
        self.first, self.second = nn.Linear(features, 64), nn.Linear(64, classes)
        self.spread = gnn.APPNP(K=10, alpha=0.1, normalize=normalize)

    def forward(self, x, edge_index):
        x = F.dropout(self.first(F.dropout(x, DROPOUT, self.training)).relu(), DROPOUT, self.training)
        return self.spread(self.second(x), edge_index)


class Gine(nn.Module):
    def __init__(self, features, classes, edge_features, hidden=128):
        super().__init__()
        self.convs = nn.ModuleList(
            gnn.GINEConv(gnn.MLP([inward, hidden, outward], norm=None), edge_dim=edge_features)
            for inward, outward in pairwise([features, hidden, hidden, classes])
        )

    def forward(self, x, edge_index, edge_attr):
        for conv in self.convs[:-1]:
            x = conv(x, edge_index, edge_attr).relu()
        return self.convs[-1](x, edge_index, edge_attr)

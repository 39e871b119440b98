"""Models with edge weights, in-place operations and final activations, as users write them."""

import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn


class Weighted(nn.Module):
    """Layers with and without weights, on both schedules."""

    def __init__(self, features, classes):
        super().__init__()
        self.gcn, self.improved = gnn.GCNConv(features, 8), gnn.GCNConv(8, 8, improved=True)
        self.plain, self.loopless = gnn.GCNConv(8, 8), gnn.GCNConv(8, 8, add_self_loops=False)
        self.mean, self.sage, self.most = gnn.GraphConv(8, 8, "mean"), gnn.SAGEConv(8, 8), gnn.GraphConv(8, 8, "max")
        self.gat, self.gate = gnn.GATConv(8, classes, edge_dim=2, add_self_loops=False), nn.Linear(1, 2)

    def forward(self, x, edge_index, edge_weight=None):
        h = self.gcn(x, edge_index, edge_weight).tanh()
        a = self.improved(h, edge_index, edge_weight=edge_weight.float()) + self.plain(h, edge_index)
        b = self.loopless(h, edge_index, edge_weight) + self.mean(h, edge_index, edge_weight) + self.sage(h, edge_index)
        h = a.tanh() + b.tanh() + self.most(h, edge_index, F.dropout(edge_weight, 0.2, self.training)).tanh()
        return self.gat(h, edge_index, self.gate(edge_weight.log1p().view(-1, 1)))


class Dropping(gnn.SAGEConv):
    def forward(self, x, edge_index):
        h = super().forward(x.mul_(0.5), edge_index)
        F.dropout(h, 0.2, self.training, inplace=True)
        return h


class InPlace(nn.Module):
    """No result is used. The clamps change nothing unless the features are far larger than the probe's."""

    def __init__(self, features, classes):
        super().__init__()
        self.first, self.second, self.head = gnn.GCNConv(features, 8), Dropping(8, 8), nn.Linear(8, classes)
        self.relu, self.drop = nn.ReLU(inplace=True), nn.Dropout(0.1, inplace=True)

    def forward(self, x, edge_index):
        x.clamp_(-40, 40)
        torch.mul(x, 0.9, out=x)
        h = self.first(x, edge_index)
        alias, left = h, h[:, :4]
        F.dropout(h, 0.3, self.training, inplace=True)
        left.clamp_(max=12)
        alias += 0.5
        h[:, 6] = 1
        h[:, 4:6] *= 2
        h.view(-1, 2, 4)[:, 1].add_(left.tanh())
        h[h < -20] = 0
        self.drop(h)
        h.mul_(0.1)
        out = self.second(h + left.sum(1, keepdim=True) / 4, edge_index)
        out += h
        self.relu(out)
        return self.head(out)


def _without_gradient(model, h, *_):
    with torch.no_grad():
        h.clamp_(max=1e6)
    return h


def _assigning_data(model, h, *_):
    h.data = h.data.clamp(max=1e6)
    return h


STEPS = {
    "none": lambda model, h, *_: h,
    "sigmoid": lambda model, h, *_: torch.sigmoid(h).squeeze(-1),
    "sigmoid method": lambda model, h, *_: h.view(-1).sigmoid_(),
    "sigmoid module": lambda model, h, *_: model.sigmoid(h),
    "sigmoid by hand": lambda model, h, *_: 1 / (1 + torch.exp(-h)),
    "sigmoid to evaluate": lambda model, h, *_: h if model.training else h.sigmoid(),
    "softmax": lambda model, h, *_: F.softmax(h, dim=1),
    "softmax module": lambda model, h, *_: model.softmax(h),
    "log_softmax": lambda model, h, *_: h.log_softmax(-1),
    "logsigmoid": lambda model, h, *_: F.logsigmoid(h),
    "clamped sigmoid": lambda model, h, *_: h.sigmoid().clamp(1e-6, 1 - 1e-6),
    "dropped sigmoid": lambda model, h, *_: F.dropout(h.sigmoid(), 0.5, model.training),
    "softmax over nodes": lambda model, h, *_: h.softmax(0),
    "weights as size": lambda model, h, edges, weights: model.sage(h, edges, weights),
    "ignored weights": lambda model, h, edges, weights: model.gat(h, edges, weights),
    "computed weights": lambda model, h, edges, weights: model.gcn(h, edges, weights.abs()),
    "changed weights": lambda model, h, edges, weights: (weights.clamp_(max=1e6), model.gcn(h, edges, weights))[1],
    "scaled weights": lambda model, h, edges, weights: model.graph(h, edges, weights / weights.max()),
    "weights on nodes": lambda model, h, edges, weights: h * weights.mean(),
    "clamped weight": lambda model, h, *_: (model.head.weight.data.clamp_(-1e6, 1e6), h)[1],
    "changed argument": lambda model, h, edges, _: model.dropping(h, edges) + h,
    "changed under a gradient": lambda model, h, *_: F.dropout(h.relu(), 0.5, model.training, inplace=True),
    "without gradient": _without_gradient,
    "assigning data": _assigning_data,
}


class Headed(nn.Module):
    """One layer, a head, a skip connection, and then one of STEPS."""

    def __init__(self, features, classes, step="none"):
        super().__init__()
        self.conv, self.head, self.skip = gnn.SAGEConv(features, 8), nn.Linear(8, classes), nn.Linear(features, classes)
        self.step, self.sigmoid, self.softmax = step, nn.Sigmoid(), nn.Softmax(1)
        if "weight" in step or "argument" in step:
            kinds = {"gcn": gnn.GCNConv, "sage": gnn.SAGEConv, "gat": gnn.GATConv, "graph": gnn.GraphConv}
            for name, kind in (kinds | {"dropping": Dropping}).items():
                self.add_module(name, kind(classes, classes))

    def forward(self, x, edge_index, edge_weight=None):
        h = self.head(self.conv(x, edge_index).relu()) + self.skip(x)
        return STEPS[self.step](self, h, edge_index, edge_weight)


class Misnamed(Headed):
    def forward(self, x, edge_index, weights=None):
        return super().forward(x, edge_index, weights)

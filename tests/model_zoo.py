"""Models as PyG's examples and published code have them."""

import math
from functools import partial

import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from looping import CLASSES, EDGE_FEATURES, FEATURES, NODES
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric import utils

W = 8


class Propagated(nn.Module):
    def __init__(self, features=FEATURES, classes=CLASSES, dropout=0.0):
        super().__init__()
        self.first, self.second, self.dropout = nn.Linear(features, W), nn.Linear(W, classes), dropout
        self.spread = gnn.APPNP(4, 0.1, dropout=dropout, cached=True)

    def forward(self, data):
        x = F.dropout(self.first(data.x).relu(), self.dropout, self.training)
        return self.spread(self.second(x), data.edge_index).log_softmax(1)


class Two(nn.Module):
    """Two layers of one kind."""

    def __init__(self, kind, **options):
        super().__init__()
        self.first, self.second = (
            kind(FEATURES, W, **options),
            kind(W * (3 if kind is gnn.MixHopConv else 1), CLASSES, **options),
        )

    def forward(self, x, adj_t):
        return self.second(self.first(x, adj_t).relu(), adj_t)[:, :CLASSES]


class Dna(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(FEATURES, W), nn.Linear(W, CLASSES)
        self.convs = nn.ModuleList(gnn.DNAConv(W, 2, 2, cached=True) for _ in range(2))

    def forward(self, x, edge_index):
        so_far = self.first(x).relu().view(-1, 1, W)
        for conv in self.convs:
            so_far = torch.cat([so_far, conv(so_far, edge_index).relu().view(-1, 1, W)], dim=1)
        return self.last(so_far[:, -1])


class Initial(nn.Module):
    """GCNII, then LightGCN's mean of layers."""

    def __init__(self):
        super().__init__()
        self.first, self.last, self.light = nn.Linear(FEATURES, W), nn.Linear(W, CLASSES), gnn.LGConv()
        self.convs = nn.ModuleList(gnn.GCN2Conv(W, 0.1, 0.5, at + 1, shared_weights=bool(at)) for at in range(2))

    def forward(self, x, edge_index, edge_weight):
        x = start = self.first(x).relu()
        for conv in self.convs:
            x = conv(x, start, edge_index, edge_weight).relu()
        layers = [x, once := self.light(x, edge_index), self.light(once, edge_index)]
        return self.last(torch.stack(layers, 1).mean(1))


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.nodes, self.edges, self.last = nn.Linear(FEATURES, W), nn.Linear(EDGE_FEATURES, W), nn.Linear(W, CLASSES)
        convs = (gnn.GENConv(W, W, t=1.0, learn_t=True, norm="layer") for _ in range(2))
        self.layers = nn.ModuleList(
            gnn.DeepGCNLayer(conv, nn.LayerNorm(W), nn.ReLU(inplace=True), "res+", ckpt_grad=True) for conv in convs
        )

    def forward(self, x, edge_index, edge_attr):
        x, edge_attr = self.nodes(x), self.edges(edge_attr)
        for layer in self.layers:
            x = layer(x, edge_index, edge_attr)
        return self.last(checkpoint(torch.tanh, x, use_reentrant=True) if x.requires_grad else x.tanh())


class Learned(nn.Module):
    """It has no use for features."""

    def __init__(self, nodes=NODES, classes=CLASSES):
        super().__init__()
        self.table, self.own, self.num_nodes = nn.Embedding(nodes, W), nn.Parameter(torch.zeros(nodes, classes)), nodes
        self.first, self.second = gnn.GCNConv(W, W), gnn.SAGEConv(W, classes)

    def forward(self, edge_index):
        x = self.table(torch.arange(self.num_nodes, device=edge_index.device))
        return self.second(self.first(x, edge_index).relu() + self.table.weight, edge_index) + self.own


class Thinned(nn.Module):
    def __init__(self, rate=0.3):
        super().__init__()
        self.first, self.second, self.rate = gnn.GCNConv(FEATURES, W), gnn.GATConv(W, CLASSES), rate

    def forward(self, x, edge_index, edge_weight):
        edge_index, kept = utils.dropout_edge(edge_index, self.rate, training=self.training)
        return self.second(self.first(x, edge_index, edge_weight[kept]).relu(), edge_index)


class Several(nn.Module):
    def __init__(self, features=FEATURES, classes=CLASSES):
        super().__init__()
        self.first, self.second = gnn.GCNConv(features, W), gnn.GATConv(W, classes)

    def forward(self, x, edge_index):
        hidden = self.first(x, edge_index).relu()
        out, (_, attention) = self.second(hidden, edge_index, return_attention_weights=True)
        return out, hidden, attention, hidden.square().mean()


class ByHand(gnn.MessagePassing):
    """The GCN layer of PyG's tutorial, which counts degrees at either end."""

    def __init__(self, inward, outward, end=1):
        super().__init__(aggr="add")
        self.lin, self.bias, self.end = nn.Linear(inward, outward, bias=False), nn.Parameter(torch.zeros(outward)), end

    def forward(self, x, edge_index):
        edge_index, _ = utils.add_self_loops(edge_index, num_nodes=x.size(0))
        row, col = edge_index
        scale = utils.degree(edge_index[self.end], x.size(0), dtype=x.dtype).pow(-0.5)
        scale[scale == float("inf")] = 0
        return self.propagate(edge_index, x=self.lin(x), norm=scale[row] * scale[col]) + self.bias

    def message(self, x_j, norm):
        return norm.view(-1, 1) * x_j


class Normed(nn.Module):
    def __init__(self, *norms):
        super().__init__()
        self.first, self.norms, self.second = gnn.GCNConv(FEATURES, W), nn.ModuleList(norms), gnn.GCNConv(W, CLASSES)

    def forward(self, x, edge_index):
        x = self.first(x, edge_index)
        return self.second(sum(norm(x).tanh() for norm in self.norms), edge_index)


class Gates(nn.Module):
    """Its activations on the edges pass from layer to layer, through a batch norm."""

    def __init__(self):
        super().__init__()
        self.nodes, self.edges, self.last = nn.Linear(FEATURES, W), nn.Linear(EDGE_FEATURES, W), nn.Linear(W, CLASSES)
        self.mixes = nn.ModuleList(nn.Sequential(nn.Linear(3 * W, W), nn.BatchNorm1d(W)) for _ in range(2))

    def forward(self, x, edge_index, edge_attr):
        (sources, targets), x, e = edge_index, self.nodes(x), self.edges(edge_attr)
        for mix in self.mixes:
            e = e + mix(torch.cat([x[sources], x[targets], e], 1)).tanh()
            x = x + torch.zeros_like(x).index_add_(0, targets, e.sigmoid() * x[sources]).tanh()
        return self.last(x)


class Rated(nn.Module):
    """It has nothing but the ratings on the edges."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(gnn.GINEConv(nn.Linear(16, 16), edge_dim=1, aggr="mean") for _ in range(2))
        self.last = nn.Linear(16, 1)

    def forward(self, data):
        x = data.edge_attr.new_zeros(data.num_nodes, 16)
        for conv in self.convs:
            x = conv(x, data.edge_index, data.edge_attr / 10).relu()
        return self.last(x)


class Switched(nn.Linear):
    def __init__(self, features, classes):
        super().__init__(features, classes)
        self.register_buffer("sign", torch.ones(()))

    def forward(self, x):
        return super().forward(x if self.sign > 0 else -x)


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return gradient / 2


class Branching(gnn.MessagePassing):
    """It cannot be followed, and is exact on any part all the same."""

    def __init__(self):
        super().__init__(aggr="mean")
        self.lin = nn.Linear(W, W)

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x.nan_to_num() if x.isnan().any() else x)

    def message(self, x_i, x_j):
        return self.lin(x_j - x_i).tanh()


class Stepped(nn.Module):
    """A dense layer, then a function of (model, h, data), and a head."""

    def __init__(self, step, **modules):
        super().__init__()
        self.first, self.step, self.last = nn.Linear(FEATURES, W), step, gnn.Linear(-1, CLASSES)
        self.conv, self.gate = gnn.GraphConv(W, W, aggr="mean"), nn.Parameter(torch.rand(W))
        self.register_buffer("average", torch.zeros(W))
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, data):
        return self.last(self.step(self, self.first(data.x).tanh(), data).tanh())


def _averaging(model, h, g):
    if model.training:
        model.average.mul_(0.9).add_(h.detach().mean(0), alpha=0.1)
    return h - model.average


def _masked(model, h, g):
    h, chosen = h.clone(), g.x[:, 0] > 0
    h[chosen] = h[chosen] * model.gate
    return h + h[~chosen].mean(0)


def _sparse(model, h, g):
    matrix = torch.sparse_coo_tensor(g.edge_index.flip(0), g.edge_weight, (len(h), len(h)), check_invariants=False)
    return torch.sparse.mm(matrix, h) / 8 + matrix.t() @ h / 8


STEPS = {
    "linear attention": lambda m, h, g: (
        h @ (h.T @ h.sin()) / h.size(0) + torch.einsum("na,nb->ab", h, h).diag() / len(h)
    ),
    "maximum and softmax": lambda m, h, g: h * h.softmax(0) * 9 + h.max(0).values - h.amin() + h.std(0) + h / h.norm(),
    "virtual node": lambda m, h, g: h + gnn.global_mean_pool(h, one := torch.zeros(len(h), dtype=torch.long))[one],
    "sizes": lambda m, h, g: h / math.sqrt(g.num_nodes) * (g.num_edges / g.num_nodes),
    "bounds beyond the graph": lambda m, h, g: h[:NODES] * (2 if len(h) < 999 else 3),
    "reversed edges": lambda m, h, g: m.conv(h, g.edge_index.flip(0), g.edge_weight.log1p()),
    "both ways": lambda m, h, g: m.conv(h, torch.cat([g.edge_index, g.edge_index.flip(0)], 1)),
    "scaled weights": lambda m, h, g: m.conv(
        h, g.edge_index, g.edge_weight / g.edge_weight.max() - g.edge_weight.mean()
    ),
    "pruned": lambda m, h, g: m.conv(h, g.edge_index[:, (g.x[g.edge_index[0]] * g.x[g.edge_index[1]]).sum(1) > 0]),
    "softmax by source": lambda m, h, g: m.conv(
        h, g.edge_index, utils.softmax(h[g.edge_index].prod(0).sum(1), g.edge_index[0], num_nodes=len(h))
    ),
    "learned scales": lambda m, h, g: m.conv(h, g.edge_index, h[:, 0][g.edge_index[0]] * h[:, 1][g.edge_index[1]]),
    "clamped degrees": lambda m, h, g: (
        utils.scatter(h[g.edge_index[0]], g.edge_index[1], 0, len(h))
        / torch.bincount(g.edge_index[1], minlength=len(h)).clamp(1, 60)[:, None]
    ),
    "own gradient": lambda m, h, g: Halved.apply(h) + (h * m.gate).detach(),
    "moving average": _averaging,
    "masked nodes": _masked,
    "sparse matrix": _sparse,
}


def beside(module, step=lambda m, h, g: m.other(h, g.edge_index)):
    return lambda: Stepped(step, other=module())


# The first ones are those that the manual names.
MODELS = {
    "APPNP": Propagated,
    "Cheb": partial(Two, gnn.ChebConv, K=3),
    "SG": partial(Two, gnn.SGConv, K=2),
    "TAG": partial(Two, gnn.TAGConv),
    "ARMA": partial(Two, gnn.ARMAConv, num_stacks=2, num_layers=2, shared_weights=True),
    "MixHop": partial(Two, gnn.MixHopConv),
    "DNA": Dna,
    "GCN2 and LG": Initial,
    "LINKX": partial(gnn.models.LINKX, NODES, FEATURES, W, CLASSES, 2, 2, 2),
    "DeepGCNLayer": Deep,
    "embedding": Learned,
    "dropout_edge": partial(Thinned, 1e-9),
    "tuple": Several,
    "degrees by hand": partial(Two, ByHand),
    "out-degrees by hand": partial(Two, ByHand, end=0),
    "GraphNorm": lambda: Normed(gnn.GraphNorm(W)),
    "median": partial(Two, gnn.SAGEConv, aggr="median"),
    "LSTM": partial(Two, gnn.SAGEConv, aggr="lstm"),
    "edge activations": Gates,
    "other norms": lambda: Normed(
        gnn.LayerNorm(W),
        gnn.InstanceNorm(W, track_running_stats=True),
        gnn.PairNorm(),
        gnn.GraphSizeNorm(),
        gnn.DiffGroupNorm(W, 2),
        gnn.MeanSubtractionNorm(),
    ),
    "maximum": partial(Two, gnn.SAGEConv, aggr="max"),
    "sorted first": beside(
        lambda: gnn.SAGEConv(W, W, gnn.aggr.GRUAggregation(W, W)),
        lambda m, h, g: m.other(h, utils.sort_edge_index(g.edge_index, sort_by_row=False)),
    ),
    "branching layer": beside(Branching),
    "spectral norm": beside(
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(W, W)), lambda m, h, g: m.other(h)
    ),
    "Sequential": beside(
        lambda: gnn.Sequential("x, edge_index", [(gnn.GCNConv(W, W), "x, edge_index -> x"), nn.PReLU()])
    ),
    **{name: partial(Stepped, step) for name, step in STEPS.items()},
}

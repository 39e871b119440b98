"""Every layer in `torch_geometric.nn.conv`, as it is built and called."""

import torch
import torch_geometric.nn as gnn
from looping import CLASSES, EDGE_FEATURES, FEATURES, RELATIONS
from torch import nn

W = 8  # columns in and out
E = EDGE_FEATURES


def mlp(inward, outward=W):
    return nn.Sequential(nn.Linear(inward, W), nn.Tanh(), nn.Linear(W, outward))


def plain(conv, x, g):
    return conv(x, g.edge_index)


def weighted(conv, x, g):
    return conv(x, g.edge_index, g.edge_weight)


def featured(conv, x, g):
    return conv(x, g.edge_index, g.edge_attr)


def typed(conv, x, g):
    return conv(x, g.edge_index, g.edge_type)


def with_first(conv, x, g):
    return conv(x, x.sin(), g.edge_index, g.edge_weight)


def placed(conv, x, g):
    return conv(x, g.x[:, :3], g.edge_index)


def signed(conv, x, g):
    return conv(x, g.edge_index[:, g.edge_type > 0], g.edge_index[:, g.edge_type == 0])


# Each has what builds it, given its class, and what calls it.
LAYERS = {
    "AGNNConv": (lambda kind: kind(), plain),
    "APPNP": (lambda kind: kind(K=3, alpha=0.1), weighted),
    "ARMAConv": (lambda kind: kind(W, W, num_stacks=2, num_layers=2), weighted),
    "AntiSymmetricConv": (lambda kind: kind(W, num_iters=2), plain),
    "CGConv": (lambda kind: kind(W, E, aggr="mean", batch_norm=True), featured),
    "ChebConv": (lambda kind: kind(W, W, K=3), weighted),
    "ClusterGCNConv": (lambda kind: kind(W, W, diag_lambda=0.5), plain),
    "DNAConv": (
        lambda kind: kind(W, heads=2, groups=2),
        lambda conv, x, g: plain(conv, torch.stack([x, x.sin()], 1), g),
    ),
    "DirGNNConv": (lambda kind: kind(gnn.GCNConv(W, W)), plain),
    "EGConv": (lambda kind: kind(W, W, ["symnorm", "max", "mean"], num_heads=2, num_bases=2), plain),
    "EdgeConv": (lambda kind: kind(mlp(2 * W)), plain),
    "FAConv": (lambda kind: kind(W), lambda conv, x, g: conv(x, x.sin(), g.edge_index)),
    "FastRGCNConv": (lambda kind: kind(W, W, RELATIONS, num_bases=2), typed),
    "FeaStConv": (lambda kind: kind(W, W, heads=2), plain),
    "FiLMConv": (lambda kind: kind(W, W, RELATIONS), typed),
    "GATConv": (lambda kind: kind(W, W // 2, heads=2), plain),
    "GATv2Conv": (lambda kind: kind(W, W // 2, heads=2, edge_dim=E), featured),
    "GCN2Conv": (lambda kind: kind(W, alpha=0.1, theta=0.5, layer=1), with_first),
    "GCNConv": (lambda kind: kind(W, W), weighted),
    "GENConv": (lambda kind: kind(W, W, learn_t=True, msg_norm=True, edge_dim=E), featured),
    "GINConv": (lambda kind: kind(mlp(W), train_eps=True), plain),
    "GINEConv": (lambda kind: kind(mlp(W), edge_dim=E), featured),
    "GMMConv": (lambda kind: kind(W, W, dim=E, kernel_size=2), featured),
    "GPSConv": (lambda kind: kind(W, gnn.GCNConv(W, W), heads=2), plain),
    "GatedGraphConv": (lambda kind: kind(W, 2), weighted),
    "GeneralConv": (lambda kind: kind(W, W, E, heads=2, attention=True), featured),
    "GraphConv": (lambda kind: kind(W, W), weighted),
    "HypergraphConv": (lambda kind: kind(W, W), plain),
    "LEConv": (lambda kind: kind(W, W), weighted),
    "LGConv": (lambda kind: kind(), weighted),
    "MFConv": (lambda kind: kind(W, W, max_degree=4), plain),
    "MixHopConv": (lambda kind: kind(W, W), weighted),
    "NNConv": (lambda kind: kind(W, W, mlp(E, W * W), aggr="mean"), featured),
    "PDNConv": (lambda kind: kind(W, W, E, 4), featured),
    "PNAConv": (
        lambda kind: kind(
            W,
            W,
            ["mean", "min", "max", "std"],
            ["identity", "amplification", "attenuation"],
            torch.tensor([9, 20, 30, 9]),
            E,
            2,
        ),
        featured,
    ),
    "PPFConv": (
        lambda kind: kind(mlp(W + 4), mlp(W)),
        lambda conv, x, g: conv(x, g.x[:, :3], g.x[:, 3:6], g.edge_index),
    ),
    "PointGNNConv": (lambda kind: kind(mlp(W, 3), mlp(W + 3), mlp(W)), placed),
    "PointNetConv": (lambda kind: kind(mlp(W + 3), mlp(W)), placed),
    "PointTransformerConv": (lambda kind: kind(W, W, attn_nn=mlp(W)), placed),
    "RGATConv": (lambda kind: kind(W, W // 2, RELATIONS, heads=2), typed),
    "RGCNConv": (lambda kind: kind(W, W, RELATIONS), typed),
    "ResGatedGraphConv": (lambda kind: kind(W, W, edge_dim=E), featured),
    "SAGEConv": (lambda kind: kind(W, W), plain),
    "SGConv": (lambda kind: kind(W, W, K=2), weighted),
    "SSGConv": (lambda kind: kind(W, W, alpha=0.1, K=2), weighted),
    "SignedConv": (lambda kind: kind(W, W // 2, first_aggr=True), signed),
    "SimpleConv": (lambda kind: kind("mean", "self_loop"), plain),
    "SuperGATConv": (lambda kind: kind(W, W // 2, heads=2), plain),
    "TAGConv": (lambda kind: kind(W, W, K=2), weighted),
    "TransformerConv": (lambda kind: kind(W, W // 2, heads=2, beta=True, edge_dim=E), featured),
    "WLConv": (lambda kind: kind(), lambda conv, x, g: x + conv(g.x.argmax(1), g.edge_index)[:, None] % 2),
    "WLConvContinuous": (lambda kind: kind(), weighted),
}
LEFT_OUT = {
    "are for [several kinds of node](own-models.md#node-types-and-edge-types)": [
        "HANConv",
        "HEATConv",
        "HGTConv",
        "HeteroConv",
    ],
    "need an optional package": [
        *("CuGraphGATConv", "CuGraphRGCNConv", "CuGraphSAGEConv", "DynamicEdgeConv", "FusedGATConv", "GravNetConv"),
        *("PANConv", "SplineConv", "XConv"),
    ],
    "are for meshes, or are the base class": ["MeshCNNConv", "MessagePassing"],
}


class Around(nn.Module):
    """A layer between two dense ones, so that a gradient has to pass through it."""

    def __init__(self, name):
        super().__init__()
        build, self.call = LAYERS[name]
        self.before, self.conv, self.after = (
            nn.Linear(FEATURES, W),
            build(getattr(gnn.conv, name)),
            gnn.Linear(-1, CLASSES),
        )

    def forward(self, data):
        return self.after(self.call(self.conv, self.before(data.x).tanh(), data).tanh())

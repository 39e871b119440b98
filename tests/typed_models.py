"""Models for graphs with types, as PyG's examples have them. Each is built from the graph's metadata."""

from itertools import cycle

import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch_geometric import utils

W = 8
CONVS = {
    "sage": lambda within: gnn.SAGEConv((-1, -1), W),
    "sage max": lambda within: gnn.SAGEConv((-1, -1), W, aggr="max"),
    "graph": lambda within: gnn.GraphConv((-1, -1), W),
    "gat": lambda within: gnn.GATConv(-1 if within else (-1, -1), W // 2, heads=2, add_self_loops=within),
    "transformer": lambda within: gnn.TransformerConv((-1, -1), W // 2, heads=2),
    "gcn": lambda within: gnn.GCNConv(-1, W) if within else gnn.SAGEConv((-1, -1), W, aggr="sum"),
    "gin": lambda within: gnn.GINConv(nn.Sequential(gnn.Linear(-1, W), nn.Tanh()), train_eps=True),
    "median": lambda within: gnn.SAGEConv((-1, -1), W, aggr="median"),
    "unfollowed": lambda within: Unfollowed(),
}


def triples(metadata):
    return metadata[0], [tuple(each) for each in metadata[1]]


class Unfollowed(gnn.SimpleConv):
    """It runs as it is, since NumPy counts the edges."""

    def forward(self, x, edge_index):
        source, own = x if isinstance(x, tuple) else (x, x)
        degrees = (edge_index[1].cpu().numpy()[:, None] == range(len(own))).sum(0)
        return super().forward((source, own), edge_index) * own / (own.new_tensor(degrees)[:, None] + 1)


class Inputs(nn.Module):
    """Projects the features, and learns a row for each node of a type that has none."""

    def __init__(self, metadata, tables):
        super().__init__()
        self.project = gnn.HeteroDictLinear(-1, W, types=[name for name in metadata[0] if name not in tables])
        self.tables = nn.ModuleDict({name: nn.Embedding(nodes, W) for name, nodes in tables.items()})

    def forward(self, x_dict):
        return self.project(x_dict) | {name: table.weight for name, table in self.tables.items()}


class Hetero(nn.Module):
    """A `HeteroConv` for each of `aggrs`, whose edge types take turns with `convs`. Other types keep their rows."""

    def __init__(self, metadata, tables, target, classes, convs=("sage",), aggrs=("sum", "sum")):
        super().__init__()
        self.inputs, self.head, self.target = Inputs(metadata, tables), gnn.Linear(-1, classes), target
        kinds = cycle(convs)
        self.convs = nn.ModuleList(
            gnn.HeteroConv({each: CONVS[next(kinds)](each[0] == each[2]) for each in triples(metadata)[1]}, aggr)
            for aggr in aggrs
        )

    def forward(self, x_dict, edge_index_dict):
        x_dict = self.inputs(x_dict)
        for conv in self.convs:
            x_dict = x_dict | {name: x.tanh() for name, x in conv(x_dict, edge_index_dict).items()}
        return self.head(x_dict[self.target])


class Whole(Hetero):
    """It takes the graph, and gives each edge type's weights and features to its layer."""

    def __init__(self, metadata, tables, target, classes, widths):
        super().__init__(metadata, tables, target, classes, ["graph"], ["sum"])
        self.edges = gnn.HeteroConv(
            {
                each: gnn.GATv2Conv(W, W, edge_dim=widths.get(each[1]), add_self_loops=False)
                for each in triples(metadata)[1]
            }
        )

    def forward(self, data):
        x_dict = self.inputs(data.x_dict)
        x_dict |= self.convs[0](x_dict, data.edge_index_dict, edge_weight_dict=data.edge_weight_dict)
        x_dict |= self.edges(x_dict, data.edge_index_dict, edge_attr_dict=data.edge_attr_dict)
        return {name: self.head(x) * data[name].num_nodes / data.num_nodes for name, x in x_dict.items()}


class Plain(nn.Module):
    def __init__(self, classes, conv):
        super().__init__()
        self.first, self.second = CONVS[conv](False), CONVS[conv](False)
        self.skip, self.norm, self.head = gnn.Linear(-1, W), nn.LayerNorm(W), gnn.Linear(-1, classes)

    def forward(self, x, edge_index):
        x = self.norm(self.first(x, edge_index) + self.skip(x)).relu()
        return self.head(self.second(x, edge_index))


class Converted(nn.Module):
    """`to_hetero` needs an edge type into every type."""

    def __init__(self, metadata, tables, target, classes, conv="sage", aggr="sum"):
        super().__init__()
        reached = [name for name in metadata[0] if name in {each[2] for each in metadata[1]}]
        kept = reached, [each for each in triples(metadata)[1] if each[0] in reached]
        self.inputs, self.gnn = Inputs(metadata, tables), gnn.to_hetero(Plain(classes, conv), kept, aggr)

    def forward(self, x, edge_index):
        return self.gnn(self.inputs(x), edge_index)


class Attending(nn.Module):
    def __init__(self, metadata, tables, target, classes, conv, layers=1):
        super().__init__()
        self.inputs, self.head, self.target = Inputs(metadata, tables), nn.Linear(W, classes), target
        self.convs = nn.ModuleList(getattr(gnn, conv)(-1, W, triples(metadata), heads=2) for _ in range(layers))

    def forward(self, x_dict, edge_index_dict):
        x_dict = self.inputs(x_dict)
        for conv in self.convs:
            x_dict = x_dict | {name: x for name, x in conv(x_dict, edge_index_dict).items() if x is not None}
        return self.head(x_dict[self.target])


class ByHand(nn.Module):
    """It skips empty edge types, sends rows against the edges, and takes a mean and a batch norm over a type."""

    def __init__(self, metadata, tables, target, classes):
        super().__init__()
        self.sizes, self.target, self.inputs = dict(tables), target, Inputs(metadata, tables)
        self.gate, self.norm, self.head = nn.Linear(2 * W, W), nn.BatchNorm1d(W), nn.Linear(W, classes)

    def forward(self, x_dict, edge_index_dict):
        x_dict = self.inputs(x_dict)
        x_dict |= {name: self.inputs.tables[name](torch.arange(nodes)) for name, nodes in self.sizes.items()}
        for (source, _, target), (sources, targets) in edge_index_dict.items():
            if sources.numel():
                gates = self.gate(torch.cat([x_dict[source][sources], x_dict[target][targets]], 1)).sigmoid()
                back = utils.scatter(gates, sources, dim_size=len(x_dict[source]), reduce="mean")
                x_dict[source] = x_dict[source] + back + gates.mean(0)
        return self.head(self.norm(x_dict[self.target]) + sum(x.mean(0) for x in x_dict.values()))


class Relations(nn.Module):
    """With `nodes`, it has no features, as in PyG's example on AIFB."""

    def __init__(self, features, classes, relations, conv="RGCNConv", nodes=None, **options):
        super().__init__()
        self.first, self.featureless = getattr(gnn, conv)(nodes or features, W, relations, **options), bool(nodes)
        self.second, self.head = getattr(gnn, conv)(W, W, relations, **options), nn.Linear(W, classes)

    def forward(self, x, edge_index, edge_type):
        x = self.first(None if self.featureless else x, edge_index, edge_type)
        return self.head(self.second(F.relu(x), edge_index, edge_type))

"""Encoders and link models, as users write them."""

import torch
from torch import nn
from torch_geometric.nn import GATConv, GCNConv, GraphSAGE, Linear, SAGEConv, to_hetero


class EncodeDecode(nn.Module):
    """It has no `forward`."""

    def __init__(self, features):
        super().__init__()
        self.first, self.second = GCNConv(features, 12), GATConv(12, 8)

    def encode(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index).sigmoid()

    def decode(self, z, edge_label_index):
        return (z[edge_label_index[0]] * z[edge_label_index[1]]).sum(1)


class ScoresPairs(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.conv = SAGEConv(features, 8)

    def forward(self, x, edge_index, edge_label_index):
        return self.conv(x, edge_index)[edge_label_index].prod(0).sum(1)


class ScoresEdges(ScoresPairs):
    def forward(self, x, edge_index):
        return super().forward(x, edge_index, edge_index)


class OwnDecoder(ScoresPairs):
    def __init__(self, features, name):
        super().__init__(features)
        self.decoder = nn.ModuleDict({name: nn.Linear(8, 8)})

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)


class TwoResults(ScoresPairs):
    def forward(self, x, edge_index):
        return (rows := self.conv(x, edge_index)), rows.exp()


class Factors(nn.Module):
    """A table for users, and the movies' features as they are."""

    def __init__(self, users, width):
        super().__init__()
        self.user = nn.Embedding(users, width)

    def forward(self, x_dict, edge_index_dict):
        return {"movie": x_dict["movie"], "user": self.user.weight}


class Recommender(nn.Module):
    def __init__(self, users, widths):
        super().__init__()
        links = [("user", "rates", "movie"), ("movie", "rev_rates", "user")]
        self.user, self.gnn = nn.Embedding(users, 6), to_hetero(GraphSAGE(-1, 8, 2), (["user", "movie"], links))
        self.out = nn.ModuleDict({name: Linear(8, width) for name, width in widths.items()})

    def forward(self, x_dict, edge_index_dict):
        x = {"user": self.user(torch.arange(self.user.num_embeddings)), "movie": x_dict["movie"]}
        rows = self.gnn(x, edge_index_dict)
        return {name: self.out[name](rows[name]) for name in ("movie", "user")}
